"""The command for a GPU must lose no more to a hang or a crash than the part that has it."""

import json
import os
import select
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks.gpu import harness, report, stages

ROOT = Path(__file__).parents[2]
PRELUDE = "import os, subprocess, sys, time; from benchmarks.gpu.harness import note; "
# It leaves a child behind, and does not heed the first signal.
HANGS = (
    "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "note(child=subprocess.Popen(['sleep', '60']).pid); time.sleep(60)"
)
TESTS = """
import os, time
from benchmarks.gpu import plugin
plugin.TEST_SECONDS = 1
def test_hangs(): time.sleep(60)
def test_crashes(): os.abort()
def test_fails(): assert "this" == "that"
def test_passes(): pass
"""


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setattr(harness, "GRACE_SECONDS", 0.1)


def part(name, code, seconds=60):
    return harness.Part(name, [sys.executable, "-c", PRELUDE + code], seconds)


def statuses(stage):
    return {x["part"]: x["status"] for x in harness.read(stage.results) if "status" in x}


def test_a_part_that_fails_keeps_what_it_noted_and_stops_no_other(tmp_path):
    stage = harness.Stage("check", tmp_path, 60)
    crashes = "note(figure=1); print('last words'); os.kill(os.getpid(), 9)"
    stage.run([part("crashes", crashes), part("raises", "1 / 0"), part("works", "pass")])
    assert statuses(stage) == {
        "crashes": "crashed with SIGKILL",
        "raises": "failed",
        "works": "passed",
    }
    assert harness.read(stage.results)[0] == {"part": "crashes", "figure": 1}
    with zipfile.ZipFile(tmp_path / "check-logs.zip") as logs:
        assert logs.read("crashes.log") == b"last words\n"
        assert b"ZeroDivisionError" in logs.read("raises.log")
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
def test_a_hang_ends_with_its_children_and_the_stage_on_time(tmp_path):
    stage = harness.Stage("check", tmp_path, 3)
    stage.run([part("hangs", HANGS), part("late", "pass")])
    assert statuses(stage) == {"hangs": "timed out", "late": "had no time left"}
    with suppress(ProcessLookupError):
        child = os.pidfd_open(harness.read(stage.results)[0]["child"])
        assert select.select([child], [], [], 30)[0]
        os.close(child)


@pytest.mark.slow
def test_a_test_that_hangs_or_crashes_spoils_no_other(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    words = ["pytest", "-p", "benchmarks.gpu.plugin", "-n", "1", f"--rootdir={tmp_path}", tmp_path]
    stage = harness.Stage("check", tmp_path / "results", 120)
    stage.run(
        [
            harness.Part(
                "tests", ["env", "-u", "PYTEST_XDIST_WORKER", sys.executable, "-m", *words], 120
            )
        ]
    )
    tests = {x["test"].split("::")[1]: x for x in harness.read(stage.results) if "test" in x}
    assert {name: each["outcome"] for name, each in tests.items()} == {
        **dict.fromkeys(["test_hangs", "test_crashes", "test_fails"], "failed"),
        "test_passes": "passed",
    }
    assert "that" in tests["test_fails"]["cause"]


def test_the_command_starts_with_no_package_installed():
    command = [sys.executable, "-E", "-S", "-m", "benchmarks.gpu", "--help"]
    assert "--rehearse" in subprocess.check_output(command, cwd=ROOT, text=True)


def test_each_goal_has_a_verdict(tmp_path):
    def rate(part, figure, value, **more):
        return {"part": part, "figure": figure, "tokens_per_second": value, **more}

    records = [
        rate("rates-8b", "decode", 100, of_bandwidth=0.81),
        rate("rates-8b", "prefill 2k", 100, of_cublas=0.84),
        rate("rates-8b", "batch", 100),
        *(rate("rates-8b-invariant", name, 95) for name in ("decode", "prefill 2k")),
        rate("rates-8b-invariant", "batch", 80),
        {"part": "start", "figure": "start", "seconds": 9.5},
        {"part": "start", "status": "passed", "seconds": 20},
    ]
    (tmp_path / "measure.jsonl").write_text("\n".join(map(json.dumps, records)) + '\n{"part": "cu')
    assert [verdict for *_, verdict in report.verdicts(tmp_path, False)] == [
        *["not all run"] * 3,
        *("pass", "not measured", "FAIL", "pass", "FAIL", "not measured"),
    ]
    assert "20%, at most 10%" in report.text(tmp_path, False)
    assert not report.is_good(tmp_path, False, ["measure"])
    assert report.is_good(tmp_path, False, ["check"])


@pytest.mark.parametrize(
    ("stage", "only"),
    [
        pytest.param("measure", "^rates-1b", marks=pytest.mark.slow),
        *(pytest.param(stage, "", marks=pytest.mark.full) for stage in stages.STAGES),
    ],
)
def test_the_rehearsal_passes(stage, only, tmp_path):
    pytest.importorskip("triton")
    words = [stage, "--rehearse", f"--only={only}", f"--out={tmp_path}", "--seconds=1800"]
    result = subprocess.run([sys.executable, "-m", "benchmarks.gpu", *words], cwd=ROOT)
    assert result.returncode == 0
    assert any("figure" in each for each in harness.read(tmp_path / f"{stage}.jsonl"))


@pytest.mark.full
def test_the_comparison_with_transformers_notices_a_lost_page(fake_gpu, tmp_path, monkeypatch):
    from benchmarks.gpu.reference import Reference
    from benchmarks.gpu.rig import Rig
    from stoker.backends.torch import ops

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    fake_gpu.kernels["attend"] = fake_gpu.launch(
        lambda *arguments, **options: ops.attend(*arguments, **options | {"window": 16})
    )
    reference = Reference(Rig(is_rehearsal=True, is_warm_up=True), stages.SMALL)
    with pytest.raises(AssertionError, match="errors of"):
        reference.check("outputs", reference.generate(reference.start(), [3000], 64))
