import json
import shutil
import socket
import sys

import pytest

from stoker.backends.torch.selftest.child import Outcome
from stoker.cli.doctor import environment, probes
from stoker.cli.doctor.environment import explain
from stoker.cli.doctor.probes import probe
from stoker.cli.main import main
from stoker.errors import warn_once
from tests.server.harness import launch, until
from tests.support.checkpoints import edit_config, random_model, save
from tests.support.internals import plan_of
from tests.support.running import start


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def doctor(capsys):
    def run(*words):
        status = main(["doctor", "--json", "--port=0", *map(str, words)])
        report = json.loads(capsys.readouterr().out)
        assert (status, report["ok"]) == ((1, False) if report["problems"] else (0, True))
        return report

    return run


def test_the_plan_is_that_of_a_real_start(folder, doctor):
    flags = (
        "--dtype float32 --kv-cache-memory-bytes 64M --max-model-len 1000 --enable-torch-compile"
    )
    report = doctor(folder, *flags.split())
    planned = plan_of(start(folder, max_model_len=1000))
    assert report["problems"] == []
    assert report["kv_cache_tokens"] == 16 * planned.cache.num_pages
    assert report["requests_at_full_context"] == round(planned.cache.num_pages / 63, 2)
    assert report["parameters"] == random_model("llama").num_parameters()
    assert report["weight_bytes_per_rank"] == planned.decoder.footprint.weight_bytes
    assert report["weight_bytes_per_rank"] >= 4 * report["parameters"]
    assert report["tensors_checked"] == 30
    assert [notice.split()[0] for notice in report["notices"]] == ["--enable-torch-compile"]


def test_prompt_embeds_change_nothing_on_a_command_line(tmp_path, doctor):
    warn_once.cache_clear()
    folder = save(random_model("deepseek_v4"), tmp_path)  # which cannot take them
    report = doctor(folder, "--enable-prompt-embeds")
    assert report["problems"] == []
    assert report["notices"][0].startswith("--enable-prompt-embeds has no effect")


def test_a_model_whose_own_template_is_broken_is_warned_of(folder, doctor):
    (folder / "chat_template.jinja").write_text("{% for %}")
    notice = doctor(folder)["notices"][-1]
    assert "not valid Jinja (line 1)" in notice
    assert notice not in doctor(folder, "--chat-template={{ messages }}")["notices"]
    with launch([sys.executable, "-m", "stoker"], folder) as server:
        server.wait_until_ready()
        until(lambda: notice in server.log())


def test_no_weight_is_read(folder, doctor, monkeypatch):
    monkeypatch.delattr("stoker.checkpoint.tensor_files.TensorFiles.read")
    assert doctor(folder)["ok"]


def test_a_config_alone_is_planned_and_said_to_be_alone(folder, tmp_path, doctor, capsys):
    whole = doctor(folder, "--kv-cache-memory-bytes=64M")
    alone = tmp_path / "alone"
    alone.mkdir()
    shutil.copy(folder / "config.json", alone)
    for model in (alone, alone / "config.json"):
        notice = f"{model} is a config alone: to be served it needs its weights and a tokenizer."
        expected = {"tensors_checked": 0, "notices": [*whole["notices"], notice]}
        assert doctor(model, "--kv-cache-memory-bytes=64M") == whole | expected
    assert doctor(alone, "--load-format=dummy")["notices"][-1].endswith("it needs a tokenizer.")
    assert main(["doctor", str(alone), "--port=0"]) == 0
    assert "No problem was found in the config" in capsys.readouterr().out


def test_a_checkpoint_that_has_lost_its_weights_is_no_config_alone(folder, doctor):
    (folder / "model.safetensors").unlink()
    [problem] = doctor(folder)["problems"]
    assert "has no model.safetensors" in problem


def test_problems_come_together_and_with_the_plan(folder, doctor):
    edit_config(folder, num_hidden_layers=4)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        report = doctor(folder, "--port", port, "--chat-template", "{% if")
    about_port, about_layer, about_template = report["problems"]
    assert f"Port {port} on 127.0.0.1 is already in use" in about_port
    assert "model.layers.3." in about_layer
    assert about_template.startswith("--chat-template")
    assert report["kv_cache_tokens"] > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("MODEL --frobnicate 3", "--frobnicate is not a flag"),
        ("--frobnicate MODEL", "--frobnicate is not a flag"),
        ("MODEL --dtype int3", "--dtype must be"),
        ("MODEL --enable-trace-replay", "is not supported"),
        ("MODEL --pooler-config.pooling_type=best", "--pooler-config"),
        ("MODEL --config /no/such.yaml", "No such file"),
        ("MODEL --api-key=", "--api-key is blank"),
    ],
)
def test_a_wrong_flag_hides_no_other_problem(folder, doctor, flags, words):
    edit_config(folder, model_type="mamba")
    about_flag, about_family = doctor(*flags.replace("MODEL", str(folder)).split())["problems"]
    assert words in about_flag
    assert "mamba" in about_family


def test_json_keeps_its_keys_where_there_is_no_plan(folder, doctor):
    report = doctor(folder, "--hf-overrides.model_type=mamba")
    assert len(report["problems"]) == 1
    assert report.keys() == doctor(folder).keys()
    assert report["weight_bytes_per_rank"] is report["kv_cache_tokens"] is None


def test_a_draft_model_is_planned_too(folder, tmp_path, doctor):
    draft = save(random_model("llama", num_hidden_layers=1), tmp_path / "draft")
    report = doctor(folder, "-sc.model", draft, "--kv-cache-memory-bytes=64M")
    assert report["draft"]["kv_cache_tokens"] == report["kv_cache_tokens"]
    caches = report["kv_cache_bytes_per_rank"] + report["draft"]["kv_cache_bytes_per_rank"]
    assert 63 << 20 < caches <= 64 << 20


def test_the_text_has_the_plan_and_then_the_problems(folder, capsys):
    edit_config(folder, num_hidden_layers=2)
    hostile = folder.rename(folder.with_name("a\x1b[2J\nb"))
    assert main(["doctor", str(hostile), "--port=0"]) == 1
    plan, verdict = capsys.readouterr().out.split("\n\n")
    labels = [line.split("  ")[0] for line in plan.splitlines()]
    expected = "model,tensors,kernels,weights,workspace,KV cache,context,machine,access"
    assert ",".join(labels) == expected
    assert "a\\x1b[2J b" in plan
    assert verdict.startswith("1 problem:\n- ")


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Puts a module in front of the real one, for the probes' processes."""
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


def test_a_crash_is_a_finding_and_secrets_stay_out(installed, monkeypatch, capsys):
    installed("torch", "import os, signal; os.kill(os.getpid(), signal.SIGKILL)")
    installed("triton", "print('{noise', end=''); raise OSError('undefined symbol: cuFoo')")
    monkeypatch.delitem(probes.PROBES, "CUDA driver")  # this machine's own is not under test
    monkeypatch.setenv("HF_TOKEN", "s3cret")
    monkeypatch.setenv("VLLM_API_KEY", "s3cret")
    monkeypatch.setenv("HF_ENDPOINT", "http://me:s3cret@127.0.0.1/?key=s3cret")
    assert main(["doctor"]) == 1
    text = capsys.readouterr().out
    about_torch, about_triton = text.split("2 problems:\n")[1].splitlines()
    assert "(killed by SIGKILL). The system ended it" in about_torch
    assert "(OSError: undefined symbol: cuFoo). It has met a library of another" in about_triton
    assert "HF_TOKEN=(hidden)" in text
    assert "s3cret" not in text


def test_a_probe_that_hangs_is_ended(installed, monkeypatch):
    installed("torch", "import time; time.sleep(1000)")
    monkeypatch.setattr(probes, "TIMEOUT_SECONDS", 0.2)
    assert probe("torch").status == "hangs"


def test_what_is_not_installed_is_no_problem(monkeypatch):
    monkeypatch.setattr(environment, "probe", lambda name: Outcome("absent", "not installed"))
    report = environment.check_environment()
    assert report.problems == []
    assert "numpy" in report.facts["packages"]


@pytest.mark.parametrize(
    ("detail", "cause"),
    [
        ("ImportError: libcudart.so.13: cannot open shared object file", "built for CUDA 13"),
        ("OSError: libcusparse.so.12: cannot open shared object file", "wheel nvidia-cusparse,"),
        ("ValueError: libcublas.so.*[0-9] not found in the system path", "wheel nvidia-cublas,"),
        (
            "ImportError: libgomp.so.1: cannot open shared object file",
            "needs libgomp.so.1: install",
        ),
        ("OSError: libcuda.so.1: cannot open shared object file", "the NVIDIA driver's library"),
        ("ImportError: libstdc++.so.6: version `GLIBCXX_3.4.30' not found", "with GLIBCXX_3.4.30"),
        ("RuntimeError: The NVIDIA driver on your system is too old", "a newer CUDA than the"),
        ("ModuleNotFoundError: No module named 'sympy'", "needs the module sympy"),
        ("killed by SIGILL", "instructions that this processor lacks"),
        ("killed by SIGSEGV", "pip install --force-reinstall torch==2.11.0+cu126"),
    ],
)
def test_a_failure_has_its_cause(detail, cause):
    assert cause in explain("torch", Outcome("fails", detail), "2.11.0+cu126")
