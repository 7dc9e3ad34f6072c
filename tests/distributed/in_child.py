"""What tests have an engine's process do. It imports this file."""

import pytest

from stoker.distributed import engine_child
from stoker.loader.engines import ReplicaLoader


def count_kept(_runner):
    return len(engine_child._KEPT)


class OnFakeGpu(ReplicaLoader):
    def plan(self):
        from tests.gpu.fake_gpu import FakeGpu

        FakeGpu(pytest.MonkeyPatch(), triton=False)
        sizes = super().plan()
        OnFakeGpu.kernels = sizes.summary["kernels"]
        return sizes._replace(device=self.args.device)

    @staticmethod
    def opened(_runner):
        return OnFakeGpu.kernels.partition("(")[2].partition(")")[0]
