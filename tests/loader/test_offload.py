"""Experts that do not fit in memory stay on disk, and give the same bits."""

import ctypes
import mmap
import os
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from stoker.backends.cpu import abi, packing
from stoker.backends.cpu.library import Kernels, ThreadPool
from stoker.checkpoint import weight_cache
from stoker.errors import RequestError, StartError
from stoker.machine import Memory
from tests.checkpoint.test_weight_cache import wait_for_the_disk
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.internals import inside, plan_of
from tests.support.running import BEST_KERNELS, all_logprobs, start
from tests.support.tiers import slow

KV_BYTES = 1 << 20
SMALL = {"kv_cache_memory_bytes": KV_BYTES, "max_model_len": 64, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = random_model("qwen3_moe", num_experts=32, moe_intermediate_size=256)
    return save(model, tmp_path_factory.mktemp("experts"))


@pytest.fixture
def with_room_for(folder, monkeypatch, tmp_path):
    """Leaves memory for a share of the experts, and returns the logprobs from before that."""
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(weight_cache, "is_in_memory", lambda path: False)  # as /tmp may be

    def limit(share, **settings):
        with running(folder, **SMALL | settings) as llm:
            ranks, expected = plan_of(llm).decoder.executables, logprobs(llm)
        needed = KV_BYTES + sum(each.weight_bytes + each.workspace_bytes for each in ranks)
        room = needed - int((1 - share) * sum(each.offloadable_bytes for each in ranks))
        monkeypatch.setattr("stoker.machine.memory", lambda: Memory(room, room))
        return expected

    return limit


@contextmanager
def running(folder, **settings):
    llm = start(folder, **settings)
    yield llm
    inside(llm).close()


def logprobs(llm):
    return all_logprobs(llm, random_tokens(30), new=4)[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16"},
        {"quantization": "int4", "dtype": "bfloat16", "weight_cache_bytes": 0},
        {"load_format": "dummy"},
        pytest.param({"tensor_parallel_size": 2, "enable_expert_parallel": True}, marks=slow),
    ],
)
def test_half_of_the_experts_fit_and_the_bits_are_the_same(folder, with_room_for, settings, caplog):
    expected = with_room_for(0.5, **settings)
    for _ in ("packs", "maps"):
        with running(folder, **SMALL | settings) as llm:
            plan = plan_of(llm)
            offload = plan.decoder.offload
            assert 0.4 <= offload.resident_bytes / offload.expert_bytes <= 0.501
            assert plan.summary["experts"] in caplog.text
            assert torch.equal(logprobs(llm), expected)
        wait_for_the_disk()
    assert "damaged" not in caplog.text


def test_a_model_that_fits_is_left_alone(folder, with_room_for):
    with_room_for(1)
    with running(folder, **SMALL) as llm:
        assert "experts" not in plan_of(llm).summary


def test_it_needs_room_for_some_experts_and_a_disk(folder, with_room_for, monkeypatch):
    with_room_for(0.5)
    with monkeypatch.context() as patch, pytest.raises(StartError, match="to a larger disk"):
        patch.setattr(weight_cache, "SPARE_DISK_BYTES", 1 << 60)
        start(folder, **SMALL)
    with_room_for(0.05)
    with pytest.raises(StartError, match="is available"):
        start(folder, **SMALL)


def test_a_file_past_the_limit_is_not_kept_and_weights_are_not_replaced(
    folder, with_room_for, caplog
):
    expected = with_room_for(0.5)
    with running(folder, **SMALL, weight_cache_bytes=1000, enable_sleep_mode=True) as llm:
        assert "raise --weight-cache-bytes" in caplog.text
        assert not any(weight_cache.cache_folder().iterdir())
        with pytest.raises(RequestError, match="experts stay on disk"):
            llm.sleep(level=2)
        with pytest.raises(RequestError, match="experts stay on disk"):
            llm.update_weights(folder)
        llm.sleep(level=1)
        llm.wake_up()
        assert torch.equal(logprobs(llm), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="it empties the file cache as Linux does")
def test_only_the_chosen_experts_are_read_ahead(tmp_path):
    count, size = 6, 1 << 20
    with (tmp_path / "experts").open("w+b") as file:
        file.write(os.urandom(count * size))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)

    def shares_in_memory():
        pages = np.zeros(count * size // mmap.PAGESIZE, np.uint8)
        extent = ctypes.c_void_p(mapping.ctypes.data), ctypes.c_size_t(len(mapping))
        assert ctypes.CDLL(None).mincore(*extent, ctypes.c_void_p(pages.ctypes.data)) == 0
        return (pages & 1).reshape(count, -1).mean(axis=1).tolist()

    if any(shares_in_memory()):
        pytest.skip("this file system is in memory")
    starts = np.cumsum([0, 0, 3, 0, 0, 1, 1], dtype=np.int32)
    routing = abi.Routing(count, 2, starts=starts.ctypes.data, num_held=count)
    matrix = abi.Matrix(data=mapping.ctypes.data, num_panels=4, panel_bytes=size // 4)
    packing.Packer(ThreadPool(Kernels(*BEST_KERNELS), 2)).run([abi.ReadAheadOp(routing, matrix)])
    deadline = time.monotonic() + 60  # the reads go on by themselves
    while sum(shares_in_memory()) < 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert shares_in_memory() == [0, 1, 0, 0, 1, 1]
