"""Each fault must cost one line and some speed, and never the answer."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from stoker import SamplingParams, machine
from stoker.backends.torch import hardware, ops, trials
from stoker.backends.torch.selftest import suite
from stoker.backends.torch.selftest.child import Outcome, failure
from stoker.backends.torch.triton import MODULES, RARE
from stoker.cli.doctor import environment
from stoker.cli.doctor.report import Report
from stoker.config.engine import EngineArgs
from stoker.errors import EngineError, StartError
from stoker.loader.devices import open_backend
from tests.gpu.test_models import short_errors
from tests.models.variants import TOLERANCE
from tests.support.checkpoints import random_tokens
from tests.support.running import SUPPORTED, generate, start

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_cpu_kernels = pytest.mark.skipif(not SUPPORTED, reason="the CPU kernels are not built")
needs_zig = pytest.mark.skipif(not suite.zig_script(), reason="ziglang is not installed")


@pytest.fixture(autouse=True)
def own_results(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", os.environ.get("CC", "cc"))  # so that it is put back
    monkeypatch.delenv("STOKER_DEVICE", raising=False)


@pytest.fixture
def attempts(tmp_path, monkeypatch):
    """Gives the checks that children have tried since it was last called."""
    path = tmp_path / "attempts"
    monkeypatch.setattr(suite, "_TRIALS", "tests.gpu.faulty_trials")
    monkeypatch.setenv("ATTEMPTS", str(path))

    def since():
        checks = path.read_text().split() if path.exists() else []
        path.unlink(missing_ok=True)
        return checks

    return since


@pytest.fixture
def self_test(attempts, monkeypatch):
    """Gives the checks that failed."""

    def self_test(gpu="a GPU", dtype="bfloat16", **faults):
        monkeypatch.setenv("FAULTS", json.dumps(faults))
        monkeypatch.setenv("GPU", gpu)
        outcomes = suite.run(suite.Setup("cuda:0", dtype), suite.CHECKS, lambda: gpu)
        return {check: each for check, each in outcomes.items() if each.status != "works"}

    return self_test


def lines(caplog):
    ours = (record for record in caplog.records if record.name == "stoker")
    return [record.message for record in ours if record.levelno >= logging.WARNING]


def test_every_op_is_a_rung():
    assert set(suite.CHECKS) > MODULES.keys()


def test_a_result_is_kept_for_each_gpu_and_setup(self_test, attempts):
    for arguments, tried in [({}, 1), ({}, 0), ({"gpu": "other"}, 1), ({"dtype": "float16"}, 1)]:
        assert self_test(**arguments) == {}
        assert attempts() == [*suite.CHECKS] * tried
    assert (self_test(), self_test(gpu="other"), attempts()) == ({}, {}, [])


def test_another_driver_is_tried_again(self_test, attempts, tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "_DRIVER_FILES", [tmp_path / "driver"])
    for version in ("570", "580"):
        (tmp_path / "driver").write_text(version)
        assert (self_test(), attempts()) == ({}, [*suite.CHECKS])


@pytest.mark.parametrize(
    "damage", ["", "[]", '{"version": 1, "checks": {"torch": 3}}', "\xff", '"version": 0']
)
def test_a_damaged_result_counts_as_none(damage, self_test, attempts, tmp_path):
    self_test(), attempts()
    [path] = tmp_path.glob("selftest/*/*")
    older = path.read_text().replace(f'"version": {suite.VERSION}', damage)
    path.write_text(older if damage.startswith('"version"') else damage, "latin-1")
    assert (self_test(), attempts()) == ({}, [*suite.CHECKS])


def test_a_result_that_cannot_be_kept_is_said(self_test, tmp_path, caplog):
    (tmp_path / "selftest").write_text("in the way")
    assert self_test() == {}
    assert "each start checks again" in caplog.text


def test_the_ladder_goes_on_after_a_crash_and_retries_only_what_may_pass(
    self_test, attempts, monkeypatch
):
    faults = {"linear": "crash", "route": "CUDA out of memory", "graphs": "no"}
    assert self_test(**faults) == {
        "linear": ("crashes", "killed by SIGSEGV"),
        "route": ("fails", "RuntimeError: CUDA out of memory"),
        "graphs": ("fails", "RuntimeError: no"),
    }
    assert attempts() == [*suite.CHECKS]
    assert (self_test().keys(), attempts()) == ({"linear"}, ["route", "graphs"])


def test_a_hang_is_given_up_on(self_test, monkeypatch):
    monkeypatch.setattr(suite, "TIMEOUT_SECONDS", 0.2)
    assert self_test(torch="hang") == {"torch": ("hangs", "no answer in 0.2 s")}


def test_no_kernel_is_tried_without_triton_which_is_tried_at_each_start(self_test, attempts):
    assert (self_test(triton="no").keys(), attempts()) == ({"triton"}, ["torch", "triton"])
    assert (self_test(), attempts()) == ({}, [*suite.CHECKS[1:]])


@pytest.mark.slow
@needs_zig
@pytest.mark.parametrize("compiler", [None, "/bin/false"])
def test_zig_stands_in_for_a_compiler_that_is_missing_or_fails(
    compiler, self_test, attempts, monkeypatch
):
    monkeypatch.setenv("PATH", "")
    for is_first in (True, False):
        monkeypatch.setenv("CC", compiler) if compiler else monkeypatch.delenv("CC")
        assert self_test(triton="compile") == {}
        assert bool(attempts()) == is_first
        assert Path(os.environ["CC"]).name == "zig-cc"


def test_with_no_compiler_at_all_the_cure_is_named(self_test, monkeypatch):
    monkeypatch.setattr(suite, "zig_script", lambda: None)
    monkeypatch.delenv("CC")
    _, hint = environment.fallbacks.describe(["triton"], self_test(triton="compile")["triton"])
    assert "pip install ziglang" in hint


@needs_zig
@pytest.mark.slow
def test_zig_builds_tritons_own_driver_module(tmp_path, monkeypatch):
    driver = pytest.importorskip("triton.backends.nvidia.driver")
    from triton.runtime.build import _build

    monkeypatch.setenv("PATH", "")
    suite._use_zig()
    (tmp_path / "stub.c").write_text("int cuInit(unsigned flags) { return 0; }")
    stub = [
        os.environ["CC"],
        "-O3",
        "-shared",
        "-o",
        tmp_path / "libcuda.so.1",
        tmp_path / "stub.c",
    ]
    subprocess.run(stub, check=True)
    source, folder = str(Path(driver.dirname, "driver.c")), str(tmp_path)
    built = _build(
        "cuda_utils", source, folder, [folder], driver.include_dirs, driver.libraries, []
    )
    assert b"PyInit_cuda_utils" in Path(built).read_bytes()


def spoiled(result):
    if isinstance(result, tuple):
        parts = [spoiled(result[0]), *result[1:]]
        return result._make(parts) if hasattr(result, "_make") else tuple(parts)
    return result * 1.1 if result.is_floating_point() else result.flip(0)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
def test_the_trial_finds_a_wrong_answer(name, monkeypatch):
    plain_op, setup = getattr(ops, name), suite.Setup("cpu")
    monkeypatch.setattr(trials, "kernel", lambda _: plain_op)
    assert trials.attempt(name, *setup) == "passed"
    wrong = {"sample": lambda logits, params: plain_op(logits.flip(1), params)}
    wrong["cache_rows"] = lambda x, *others: plain_op(spoiled(x), *others)
    for each in "choose", "choose_by_head":  # whose lists are sound, but not the best
        wrong[each] = lambda queries, *others: plain_op(queries.flip(1), *others)
    wrong = wrong.get(name, lambda *args, **options: spoiled(plain_op(*args, **options)))
    monkeypatch.setattr(trials, "kernel", lambda _: wrong)
    with pytest.raises(trials.WrongAnswer):
        trials.attempt(name, *setup)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convolve", "delta_rule", "selective_scan"])
@pytest.mark.parametrize("lost", ["reads", "writes"])
def test_the_trial_finds_a_state_that_is_not_read_or_not_written(name, lost, monkeypatch):
    def forgetful(x, states, slots, *others, **options):
        slots = slots._replace(**{lost: torch.full_like(slots.reads, -1)})
        return getattr(ops, name)(x, states, slots, *others, **options)

    monkeypatch.setattr(trials, "kernel", lambda _: forgetful)
    with pytest.raises(trials.WrongAnswer):
        trials.attempt(name, *suite.Setup("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("name", RARE)
def test_a_rare_kernel_passes_its_trial(name):
    pytest.importorskip("triton")
    assert trials.attempt(name, *suite.Setup(DEVICE)) == "passed"


@pytest.mark.slow
def test_real_trials_find_a_crash_and_a_missing_toolkit(attempts, checkpoint, monkeypatch, caplog):
    """A run-time build for an fp8 cache lacked cuda_fp8.h. Every other kernel must pass."""
    pytest.importorskip("triton")
    faults = {"route": "crash", "attend": "fatal error: cuda_fp8.h: No such file or directory"}
    monkeypatch.setenv("REAL", "1")
    monkeypatch.setenv("FAULTS", json.dumps(faults))
    settings = {"device": DEVICE, "backend": "triton", "dtype": "bfloat16", "kv_cache_dtype": "fp8"}
    assert short_errors(*checkpoint("qwen3"), **settings).mean() < 0.15
    crash, toolkit = lines(caplog)
    assert crash.startswith("The Triton kernel for route failed (killed by SIGSEGV")
    assert "cuda_fp8.h" in toolkit and "plain PyTorch runs instead, without CUDA graphs" in toolkit
    assert attempts() == [check for check in suite.CHECKS if check not in RARE]
    with pytest.raises(StartError, match=r"route failed .* --strict"):
        start(checkpoint("qwen3")[1], **settings, strict=True)
    assert attempts() == []


@needs_cpu_kernels
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            "raise ImportError('libcusparseLt.so.0: cannot open shared object file')",
            "from the wheel nvidia-cusparselt",
        ),
        ("import os; os.kill(os.getpid(), 4)", "instructions that this processor lacks"),
    ],
)
def test_a_torch_that_cannot_load_leaves_the_cpu(
    source, cause, checkpoint, tmp_path, monkeypatch, caplog
):
    model = checkpoint("qwen2")
    (tmp_path / "torch.py").write_text(source)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(machine, "has_gpu", lambda: True)
    assert short_errors(*model).max() < TOLERANCE
    [line] = lines(caplog)
    assert cause in line and "so the model runs on the CPU" in line
    for insisting in ({"strict": True}, {"device": "cuda"}):
        with pytest.raises(StartError, match=cause):
            start(model[1], **insisting)


def test_a_failed_capture_leaves_the_kernels(fake_gpu, checkpoint, caplog):
    """Graph capture needed a run-time build, and ninja was missing."""
    fake_gpu.capture_error = "No such file or directory: 'ninja'"
    assert short_errors(*checkpoint("llama"), device="cuda").max() < TOLERANCE
    [line] = lines(caplog)
    assert line.startswith("A CUDA graph cannot be captured (RuntimeError: No such file")
    with pytest.raises(StartError, match=r"ninja.*--strict"):
        start(checkpoint("llama")[1], device="cuda", strict=True)


def test_no_graph_is_replayed_after_a_capture_has_failed(fake_gpu, checkpoint):
    llm = start(checkpoint("llama")[1], device="cuda")
    fake_gpu.capture_error = "unknown error"
    generate(llm, [random_tokens(5)], SamplingParams(max_tokens=3, ignore_eos=True))
    assert [graph.replays for graph in fake_gpu.graphs] == [0, 0]


@pytest.mark.parametrize("helps", [True, False])
def test_a_capture_without_room_is_tried_again_with_the_cache_emptied(
    helps, fake_gpu, checkpoint, monkeypatch, caplog
):
    def norm(*arguments, **options):
        if fake_gpu.thread.graph and not (helps and emptied):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return fake_gpu.launch(ops.norm)(*arguments, **options)

    fake_gpu.kernels["norm"], emptied = norm, []
    llm = start(checkpoint("llama")[1], device="cuda")
    monkeypatch.setattr(hardware.torch.cuda, "empty_cache", lambda: emptied.append(True))
    generate(llm, [random_tokens(5)], SamplingParams(max_tokens=4, ignore_eos=True))
    assert sum(graph.replays for graph in fake_gpu.graphs) == 6 * helps
    assert ["out of memory" in line for line in lines(caplog)] == [True] * (not helps)


def test_a_capture_without_room_ends_the_graphs_of_a_draft_model_too(fake_gpu, checkpoint):
    folder = checkpoint("llama")[1]
    llm = start(folder, device="cuda", speculative_config={"model": str(folder)})
    first_graphs = list(fake_gpu.graphs)

    def fail_once():
        del fake_gpu.check_capture
        raise torch.OutOfMemoryError("CUDA out of memory")

    fake_gpu.check_capture = fail_once
    generate(llm, [random_tokens(5)], SamplingParams(max_tokens=9, ignore_eos=True))
    assert [graph.replays for graph in first_graphs] == [0] * 4
    assert any(graph.replays for graph in fake_gpu.graphs)


def test_a_late_failure_stops_a_strict_engine(fake_gpu, checkpoint):
    llm = start(checkpoint("llama")[1], device="cuda", strict=True)
    fake_gpu.capture_error = "too many graphs"
    with pytest.raises(EngineError, match=r"too many graphs.*--strict"):
        generate(llm, [random_tokens(5)], SamplingParams(max_tokens=3, ignore_eos=True))
    assert [graph.replays for graph in fake_gpu.graphs] == [0, 0]


def test_a_spoiled_capture_is_not_blamed_on_a_kernel(fake_gpu, checkpoint, caplog):
    fake_gpu.spoils_captures = True
    assert short_errors(*checkpoint("llama"), device="cuda").max() < TOLERANCE
    [line] = lines(caplog)
    assert line.startswith("A CUDA graph cannot be captured (RuntimeError: operation failed")
    assert fake_gpu.open_pool is None


@pytest.mark.parametrize(
    ("variant", "name", "keeps_graphs"),
    [("llama", "norm", True), ("llama", "attend", False), ("qwen3-next", "delta_rule", False)],
)
def test_a_kernel_that_fails_at_the_models_own_size_gives_way(
    variant, name, keeps_graphs, fake_gpu, checkpoint, caplog
):
    def out_of_resources(*_, **__):
        raise RuntimeError("out of resource: shared memory")

    fake_gpu.kernels[name] = out_of_resources
    assert short_errors(*checkpoint(variant), device="cuda").max() < TOLERANCE
    [line] = lines(caplog)
    assert f"kernel for {name} failed (RuntimeError: out of resource" in line
    assert bool(fake_gpu.graphs) == keeps_graphs == ("without CUDA graphs" not in line)


def test_a_turing_gpu_gets_no_kernels(fake_gpu, monkeypatch):
    turing = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(hardware.torch.cuda, "get_device_properties", lambda _: turing)
    monkeypatch.setattr(trials, "_hardware", hardware.open_hardware)
    with pytest.raises(RuntimeError, match=r"T4, compute capability 7\.5") as caught:
        trials.attempt("triton", *suite.Setup("cuda:0"))
    _, hint = environment.fallbacks.describe(["triton"], failure(caught.value))
    assert "need compute capability 8.0" in hint


def test_the_backend_says_what_runs_where(fake_gpu, monkeypatch, caplog):
    def description(gpu=0, **settings):
        return open_backend(EngineArgs("model", **settings), "bfloat16", gpu).description

    monkeypatch.setattr(machine, "has_gpu", lambda: True)
    assert description() == "Triton kernels on Fake (cuda:0), with CUDA graphs"
    assert description(1, enforce_eager=True).endswith("(cuda:1), without CUDA graphs")
    assert "on the CPU" in description(backend="torch")
    with pytest.raises(StartError, match="no cuda:2 among 2 visible GPUs"):
        description(1, device="cuda:1")
    with pytest.raises(StartError, match="contradicts"):
        description(device="cuda", backend="cpu")
    assert lines(caplog) == []

    fake_gpu.outcomes["linear"] = fake_gpu.outcomes["group"] = Outcome("fails", "no")
    assert "Triton kernels (but for group, linear) on" in description(batch_invariant=True)
    [line] = lines(caplog)
    assert "kernels for linear, group failed" in line and "no longer holds" in line
    fake_gpu.outcomes["triton"] = Outcome("fails", "fatal error: Python.h: No such file")
    assert description().startswith("plain PyTorch")
    assert "python3-dev" in caplog.text


@pytest.mark.skipif(DEVICE == "cuda", reason="this torch can use the GPU")
@pytest.mark.slow
def test_a_torch_without_cuda_is_named():
    with pytest.raises(StartError, match="Install a build of torch for CUDA"):
        open_backend(EngineArgs("model", device="cuda"), "bfloat16")


def test_the_doctor_self_tests_afresh(self_test, attempts, monkeypatch):
    self_test(sample="no"), attempts()
    monkeypatch.setenv("FAULTS", json.dumps({"norm": "crash"}))
    report, rows = Report(), {}
    environment._check_gpu(report, rows)
    assert rows == {"GPU": f"a GPU; {len(suite.CHECKS) - 1} of {len(suite.CHECKS)} checks passed"}
    [problem] = report.problems
    assert problem.startswith("The Triton kernel for norm failed (killed by SIGSEGV). Try")


def test_a_gpu_is_seen_without_torch(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert not machine.has_gpu(tmp_path)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    assert machine.has_gpu(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not machine.has_gpu(tmp_path)
