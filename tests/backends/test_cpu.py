"""What the CPU backend promises besides its numbers."""

import gc
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from stoker import SamplingParams
from stoker.backends.cpu import backend, library, selftest, sources
from stoker.backends.cpu.ceilings import measure_ceilings
from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.weights.online_quant import INT8, UNEVEN4
from tests.backends import comparison
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.internals import plan_of
from tests.support.running import CPU_KERNELS, all_logprobs, generate, start

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SUPPORTED = library.supported_instruction_sets()
FASTEST = SUPPORTED[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("model"))


def threads():
    return set(Path("/proc/self/task").iterdir())


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@linux
def test_threads_sleep_when_idle_and_end_with_the_model(folder):
    before = threads()
    llm = start(folder, threads=3)
    all_logprobs(llm, random_tokens(20))
    ours = threads() - before
    assert len(ours) >= 3

    def states():
        return {(task / "stat").read_text().rpartition(") ")[2][0] for task in ours & threads()}

    assert wait_until(lambda: states() == {"S"})
    del llm
    gc.collect()
    assert wait_until(lambda: not states())


@linux
def test_the_cache_takes_memory_only_as_it_fills(folder):
    before = resident_bytes()
    llm = start(folder, kv_cache_memory_bytes=1 << 30)
    all_logprobs(llm, random_tokens(20))
    assert resident_bytes() - before < 200 << 20


@pytest.mark.parametrize("kernels", CPU_KERNELS, indirect=True)
def test_one_requests_nan_reaches_no_other(kernels, tmp_path):
    model = random_model("llama")
    model.model.embed_tokens.weight.data[0] = torch.nan
    llm = start(save(model, tmp_path), enable_prefix_caching=False, **kernels)
    params, healthy = SamplingParams(temperature=0, max_tokens=4, logprobs=5), random_tokens(5)
    [expected] = generate(llm, [healthy], params)
    poisoned, beside = generate(llm, [[0] * 64, healthy], params)
    assert poisoned.outputs[0].finish_reason == "error"
    # These get the pages that the poisoned request has given back.
    after = generate(llm, [healthy] * 5, params)
    assert all(result.outputs == expected.outputs for result in [beside, *after])


@pytest.mark.skipif(FASTEST == "portable", reason="there is nothing to fall back from")
def test_kernels_that_fail_their_check_are_replaced_aloud(folder, monkeypatch, caplog):
    monkeypatch.setattr(backend, "agrees_with_portable", lambda kernels, dtype: False)
    assert plan_of(start(folder, isa="auto")).summary["kernels"].startswith("portable")
    assert "failed their start-up check" in caplog.text
    with pytest.raises(StartError, match="failed their start-up check"):
        start(folder, isa="auto", strict=True)


@pytest.mark.parametrize("kernels", CPU_KERNELS, indirect=True)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_sound_kernels_pass_the_check_with_room_to_spare(kernels, dtype):
    ours = selftest._logprobs(library.Kernels(kernels["isa"]), dtype)
    portable = selftest._logprobs(library.Kernels("portable"), dtype)
    assert np.abs(np.subtract(ours, portable)).max() < selftest.TOLERANCE / 4
    assert np.std(portable) > 3 * selftest.TOLERANCE


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    for name in {*library.INSTRUCTION_SETS, "avx2", "neon"} - {*SUPPORTED}:
        with pytest.raises(StartError, match=f"This processor cannot run .* auto, {FASTEST}"):
            library.Kernels(name)


def test_a_checkout_refuses_a_library_of_other_sources(tmp_path, monkeypatch):
    copy, open_anew = shutil.copytree(sources.SOURCES, tmp_path / "k"), library._open.__wrapped__
    monkeypatch.setattr(sources, "SOURCES", copy)
    (copy / "abi.h~").write_text("An editor's backup.")
    open_anew()
    (copy / "abi.h").write_text((copy / "abi.h").read_text().replace("int64_t", "int32_t", 1))
    with pytest.raises(StartError, match=r"built from other sources .* `python hatch_build.py`"):
        open_anew()
    shutil.rmtree(copy)  # as in a wheel
    open_anew()


def test_a_library_without_a_checksum_is_refused_too(monkeypatch):
    monkeypatch.setattr(library, "LIBRARY", np.random.mtrand.__file__)
    with pytest.raises(StartError, match="built from other sources"):
        library._open.__wrapped__()


def test_a_mistyped_isa_is_offered_those_of_this_architecture():
    with pytest.raises(
        StartError, match=f"one of auto, {', '.join(library.INSTRUCTION_SETS)}, not"
    ):
        EngineArgs("m", isa="sse")


@pytest.mark.parametrize("isa", SUPPORTED)
@pytest.mark.parametrize("case", comparison.CASES)
def test_every_format_agrees_with_the_portable_kernels(isa, case):
    comparison.check(isa, case)


@pytest.mark.parametrize("isa", SUPPORTED)
def test_a_marked_token_and_named_logprobs_agree_with_numpy(isa):
    comparison.check_marked_and_named(isa)


@pytest.mark.slow
@pytest.mark.parametrize("forms", [[None], [None, INT8, UNEVEN4]])
def test_ceilings_are_physically_plausible(forms):
    ceilings = measure_ceilings("auto", "bfloat16", 1, dict.fromkeys(forms, 1))
    assert 1e8 < ceilings.bytes_per_second < 1e12
    assert 1e8 < ceilings.flops_per_second < 1e13
