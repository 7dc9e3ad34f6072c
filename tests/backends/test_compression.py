"""bfloat16 weights that are read in 12 bits must give the very bits that 16 would."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
import torch

from stoker.backends.cpu import executable
from stoker.backends.cpu.library import Kernels, supported_instruction_sets
from stoker.backends.cpu.lowering import Lowering
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.internals import inside, plan_of
from tests.support.running import CPU_KERNELS, all_logprobs, start


def with_rare_sizes(weight):
    weight[torch.rand_like(weight) < 0.003] *= 2.0**-40
    weight[torch.rand_like(weight) < 0.002] = 0


def with_all_sizes(weight):
    """Every other panel has too many exponents to be compressed."""
    for panel in weight.split(32)[::2]:
        panel *= 2.0 ** -torch.randint(0, 60, panel.shape)


def pruned(weight):
    weight[torch.rand_like(weight) < 0.5] = 0


@pytest.mark.parametrize("kernels", CPU_KERNELS, indirect=True)
@pytest.mark.parametrize("change", [with_rare_sizes, with_all_sizes, pruned])
def test_no_bit_changes(change, kernels, tmp_path, monkeypatch):
    model = random_model("mixtral", hidden_size=328, num_hidden_layers=1, head_dim=16)
    for weight in model.parameters():
        if weight.ndim > 1:
            change(weight.data.flatten(0, -2))
    folder = save(model.bfloat16(), tmp_path)

    def logprobs(compress):
        def lower(spec, nodes, pages, at, _compress, fixed):
            return Lowering(spec, nodes, pages, at, compress, fixed)

        monkeypatch.setattr(executable, "Lowering", lower)
        llm = start(folder, dtype="bfloat16", **kernels)
        found = all_logprobs(llm, random_tokens(60), new=3)[1]
        checksums = inside(llm).control.checksums()
        llm.update_weights(folder)  # which compresses in place, as a start does not
        assert inside(llm).control.checksums() == checksums
        return found

    expected = logprobs(compress=False)
    assert expected.isfinite().all()
    assert torch.equal(logprobs(compress=True), expected)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it asks Linux which pages are in memory")
@pytest.mark.skipif(not Kernels(supported_instruction_sets()[0]).compresses, reason="no gaps")
def test_the_plan_counts_what_stays_in_memory(tmp_path, monkeypatch):
    model = random_model("llama", hidden_size=960, intermediate_size=14336, num_hidden_layers=1)
    folder, regions, fill = save(model.bfloat16(), tmp_path), [], executable.fill
    monkeypatch.setattr(executable, "fill", lambda *args: regions.append(args[1]) or fill(*args))
    llm = start(folder, dtype="bfloat16", weight_cache_bytes=0)
    weights, planned = regions[-1].bytes, plan_of(llm).decoder.footprint.weight_bytes

    def resident_bytes():
        pages = np.zeros(-(-len(weights) // mmap.PAGESIZE), np.uint8)
        extent = ctypes.c_void_p(weights.ctypes.data), ctypes.c_size_t(len(weights))
        assert ctypes.CDLL(None).mincore(*extent, ctypes.c_void_p(pages.ctypes.data)) == 0
        return int((pages & 1).sum()) * mmap.PAGESIZE

    expected = all_logprobs(llm, random_tokens(9))[1]
    assert resident_bytes() <= planned < 0.9 * len(weights)
    llm.update_weights(folder)
    assert torch.equal(all_logprobs(llm, random_tokens(9))[1], expected)
    assert resident_bytes() <= planned
