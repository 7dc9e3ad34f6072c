"""The GPU's runner as one rank among several, with padded steps. The ranks are threads."""

from dataclasses import replace

import pytest

from stoker.backends.torch.backend import Buckets, TorchBackend
from stoker.backends.torch.hardware import open_hardware
from stoker.backends.torch.kernel_set import KernelSet
from tests.distributed.test_passes import EXPERTS, STAGES, TENSOR, assert_alike, plan


@pytest.mark.parametrize("variant", ["gpt-oss", "gemma4-moe"])
def test_ranks_agree_with_one(variant, checkpoint):
    kernels = KernelSet(triton=False, graphs=False)
    backend = TorchBackend(open_hardware("cpu"), kernels, Buckets(), async_scheduling=False)
    planned = plan(checkpoint(variant)[1], backend="torch")
    planned = replace(planned, components=[replace(planned.decoder, backend=backend)])
    assert_alike(planned, TENSOR, STAGES, EXPERTS)
