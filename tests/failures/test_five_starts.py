"""Five jobs that died while starting in vLLM or SGLang, as their users typed them.

Each runs on a tiny checkpoint of that model and format. PATH is empty, so that no compiler or
build tool can be found, and servers are moved to a free port on loopback.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.formats.models import reference
from tests.server.harness import COMPLETIONS, PATIENCE_SECONDS, Server
from tests.support.checkpoints import (
    as_published,
    edit_config,
    random_model,
    random_tokens,
    reference_logprobs,
    save,
)
from tests.support.quantized import EXPERTS, PACKABLE, quantize

PROMPT = random_tokens(50)  # longer than the models' windows
COMMIT = "0123456789" * 4


@pytest.fixture
def environment(tmp_path):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return kept | {"PATH": "", "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}


@contextmanager
def serving(line, folder, environment):
    """Waits as a supervisor does, by asking /health from the moment of the launch."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [str(folder) if word == "MODEL" else word for word in line.split()[1:]]
    command = [sys.executable, *words, "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            server = Server(process, log)
            server.url = f"http://127.0.0.1:{port}"
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not is_healthy(server):
                assert process.poll() is None, server.log()
                assert time.monotonic() < deadline
                time.sleep(0.02)
            yield server
        finally:
            process.kill()


def is_healthy(server):
    try:
        return server.request("/health")[0] == 200
    except ConnectionError:
        return False


def run(script, environment, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def scored_by(server):
    body = {"prompt": PROMPT, "max_tokens": 3, "ignore_eos": True, "echo": True, "logprobs": 0}
    reply = server.json(COMPLETIONS, body)
    assert reply["usage"]["completion_tokens"] == 3
    return reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(PROMPT)]


def assert_like_transformers(logprobs, folder, tolerance):
    """The logprobs of the prompt's tokens vary by about 1, and a wrong model is off by as much."""
    expected = reference_logprobs(reference(folder), PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert (torch.tensor(logprobs) - expected).abs().mean() < tolerance < expected.std() / 4


def without_effect(log):
    return [line.split(" has no effect")[0] for line in log.splitlines() if "no effect" in line]


def in_hub_cache(folder, name, environment):
    """As the hub's client leaves it: a snapshot of links into a folder of blobs."""
    root = folder.with_name("home") / "hub" / f"models--{name.replace('/', '--')}"
    assert root.is_relative_to(environment["HF_HOME"])
    snapshot = root / "snapshots" / COMMIT
    for each in (snapshot, root / "blobs", root / "refs"):
        each.mkdir(parents=True)
    (root / "refs/main").write_text(COMMIT)
    for number, path in enumerate(folder.iterdir()):
        shutil.copy(path, root / "blobs" / str(number))
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    listing = {"format_version": 1, "files": {path.name: {} for path in folder.iterdir()}}
    (root / "trees").mkdir()
    (root / "trees" / f"{COMMIT}.json").write_text(json.dumps(listing))
    return snapshot


def in_shards(folder, count):
    tensors = load_file(folder / "model.safetensors")
    files = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    weight_map = {name: files[number % count] for number, name in enumerate(tensors)}
    for file in files:
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_an_fp8_cache_needs_no_cuda_toolkit(tmp_path, environment):
    """A float32 Qwen3 fine-tune, whose run-time nvcc build lacked cuda_fp8.h."""
    model = random_model("qwen3", head_dim=32, tie_word_embeddings=True)
    folder = as_published(save(model, tmp_path / "model"))
    line = (
        "python3 -m stoker.entrypoints.openai.api_server --model MODEL --host 0.0.0.0 --port 9093 "
        "--max-model-len 1024 --gpu-memory-utilization 0.95 --dtype bfloat16 --kv-cache-dtype fp8 "
        "--enable-prefix-caching --max-num-seqs 1024"
    )
    with serving(line, folder, environment) as server:
        assert_like_transformers(scored_by(server), folder, 0.15)
        assert server.json("/v1/models")["data"][0]["max_model_len"] == 1024
        assert "float8_e4m3fn KV cache" in server.log()
        assert without_effect(server.log()) == []


ROLLOUT = """
import json, sys
from stoker import LLM, SamplingParams

params = SamplingParams(n=4, max_tokens=5, ignore_eos=True, prompt_logprobs=0)
[result] = LLM(sys.argv[1]).generate({"prompt_token_ids": json.loads(sys.argv[2])}, params)
assert [len(output.token_ids) for output in result.outputs] == [5] * 4
scored = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:])
print(json.dumps([entry[token].logprob for entry, token in scored]))
"""


def test_rollouts_run_beside_a_torch_that_cannot_load(tmp_path, environment):
    """RL rollouts, where the engine's wheel and torch wanted different CUDA libraries."""
    folder = save(random_model("qwen2"), tmp_path / "model")
    (tmp_path / "torch.py").write_text(
        "raise ImportError('libcusparseLt.so.0: cannot open shared object file')"
    )
    environment["PYTHONPATH"] = str(tmp_path)
    logprobs, _ = run(ROLLOUT, environment, folder, PROMPT)
    assert_like_transformers(logprobs, folder, 0.05)

    doctor = "from stoker.cli.main import main; main(['doctor', '--json'])"
    report, _ = run(doctor, environment)
    assert report["probes"]["kernels"]["status"] == "works"
    [about_torch] = [problem for problem in report["problems"] if problem.startswith("torch")]
    assert "needs libcusparseLt.so.0 from the wheel nvidia-cusparselt" in about_torch


GEMMA_JOB = """
import json, sys
from stoker import LLM, SamplingParams
from stoker.sampling_params import StructuredOutputsParams

llm = LLM(model=sys.argv[1], quantization="bitsandbytes", dtype="bfloat16", max_model_len=16384,
          gpu_memory_utilization=0.88, max_num_seqs=128, trust_remote_code=True,
          enforce_eager=False)
schema = {"type": "object", "properties": {"verdict": {"enum": ["yes", "no"]}},
          "required": ["verdict"], "additionalProperties": False}
params = SamplingParams(max_tokens=200, prompt_logprobs=0,
                        structured_outputs=StructuredOutputsParams(json=schema))
[result] = llm.generate({"prompt_token_ids": json.loads(sys.argv[2])}, params)
scored = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:])
print(json.dumps([result.outputs[0].text, [entry[token].logprob for entry, token in scored]]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"), [("gemma4", "google/gemma-4-31B"), ("gemma3", "google/gemma-3-27b-it")]
)
def test_gemma_is_quantised_on_loading(family, name, tmp_path, environment):
    """Gemma 4, whose layers without a v_proj broke the split of a fused, quantised matrix."""
    model = random_model(family, **PACKABLE | {"head_dim": 16, "max_position_embeddings": 131_072})
    folder = as_published(save(model, tmp_path / "model"))
    in_hub_cache(folder, name, environment)
    (text, logprobs), log = run(GEMMA_JOB, environment, name, PROMPT)
    assert json.loads(text) in ({"verdict": "yes"}, {"verdict": "no"})
    assert_like_transformers(logprobs, quantize(folder, "nf4"), 0.05)
    assert without_effect(log) == ["trust_remote_code"]


def test_gpt_oss_runs_with_fp8_experts(tmp_path, environment):
    """gpt-oss in FP8-dynamic, where the kernel for the format lacked the model's activation."""
    folder = as_published(save(random_model("gpt_oss", **PACKABLE), tmp_path / "model"))
    edit_config(folder, drop=["torch_dtype"])
    ignore = ["lm_head", "re:.*self_attn", "re:.*router"]
    decoded = quantize(folder, "fp8-dynamic", EXPERTS, ignore=ignore)
    snapshot = in_hub_cache(in_shards(folder, 24), "RedHatAI/gpt-oss-120b-FP8-dynamic", environment)
    line = (
        "python -m stoker.entrypoints.openai.api_server --model MODEL --port 48749 --host 0.0.0.0 "
        "--trust-remote-code --no-enable-prefix-caching --tensor-parallel-size 2"
    )
    with serving(line, snapshot, environment) as server:
        assert_like_transformers(scored_by(server), decoded, 0.1)
        assert server.json("/v1/models")["data"][0]["max_model_len"] == 131_072
        assert without_effect(server.log()) == ["--trust-remote-code"]
        assert "for each of 2 tensor ranks" in server.log()


@pytest.mark.parametrize(
    ("flags", "notices"),
    [
        ("--enable-torch-compile", ["--enable-torch-compile"]),
        ("--disable-cuda-graph --mem-fraction-static 0.7", []),
    ],
)
def test_sglangs_line_needs_no_ninja(flags, notices, tmp_path, environment):
    """A Llama with 64-wide heads, whose graph capture needed a run-time build; then the advice."""
    model = random_model("llama", head_dim=64).bfloat16()
    folder = as_published(save(model, tmp_path / "model"))
    line = f"python -m stoker.launch_server --model-path MODEL {flags}"
    with serving(line, folder, environment) as server:
        assert_like_transformers(scored_by(server), folder, 0.05)
        assert without_effect(server.log()) == notices
