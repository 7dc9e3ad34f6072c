"""`--kv-cache-dir` with real kernels: a hit changes no bit, and nothing else is a hit."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from stoker import SamplingParams
from tests.server.harness import COMPLETIONS, STOKER, launch, until
from tests.support.checkpoints import random_model, random_tokens, save
from tests.support.internals import inside
from tests.support.running import BEST_KERNELS, generate, start
from tests.support.tiers import slow

PROMPT = random_tokens(290)
PARAMS = SamplingParams(seed=1, max_tokens=4, logprobs=3, ignore_eos=True)


def ask(llm):
    [result] = generate(llm, [PROMPT], PARAMS)
    return result.num_cached_tokens, result.outputs[0].logprobs


@contextmanager
def running(folder, **settings):
    llm = start(folder, **settings)
    try:
        yield llm
    finally:
        inside(llm).close()


def once(folder, **settings):
    with running(folder, **settings) as llm:
        return ask(llm)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(random_model("llama"), tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen3_next", {}),
        pytest.param("gpt_oss", {"kv_cache_dtype": "fp8"}, marks=slow),
        pytest.param("qwen3_next", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("qwen3_next", {"backend": "torch"}, marks=slow),
        pytest.param("llama", {"engine_process": True}, marks=slow),
    ],
)
def test_a_restart_finds_the_prompt_and_gives_the_bits_of_a_hit(tmp_path, family, settings):
    folder = save(random_model(family), tmp_path / "model")
    with running(folder, kv_cache_dir=tmp_path, **settings) as llm:
        cold, in_memory = ask(llm), ask(llm)
    assert (cold[0], in_memory[0]) == (0, 288)
    assert once(folder, kv_cache_dir=tmp_path, **settings) == in_memory
    assert cold[1] == in_memory[1] or settings.get("backend") == "torch"


def test_other_weights_types_and_kernels_find_nothing(tmp_path):
    folder, disk = save(random_model("llama"), tmp_path / "model"), {"kv_cache_dir": tmp_path}
    once(folder, **disk)
    others = [{"dtype": "bfloat16"}, {"hf_overrides": {"rms_norm_eps": 0.1}}]
    others += [{"isa": "portable"}] * (BEST_KERNELS != ["portable"])
    assert not any(once(folder, **disk, **each)[0] for each in others)
    assert once(folder, **disk, max_num_seqs=3)[0] == 288
    (folder / "model.safetensors").touch()
    assert once(folder, **disk)[0] == 0


def test_replaced_weights_leave_no_pages(llama, tmp_path, caplog):
    with running(llama, kv_cache_dir=tmp_path) as llm:
        llm.update_weights(str(llama))
        ask(llm)
    assert "the weights have been replaced" in caplog.text
    assert not list(tmp_path.glob("stoker-kv/*/*.0"))


def test_a_killed_server_keeps_its_pages_for_the_same_key_alone(llama, tmp_path):
    flags = ["--kv-cache-dir", str(tmp_path), "--enable-prompt-tokens-details", "--api-key"]

    def cached(server, key):
        body, headers = {"prompt": PROMPT, "max_tokens": 1}, {"x-api-key": key}
        usage = server.json(COMPLETIONS, body, headers=headers)["usage"]
        return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)

    def cache(action):
        command = [*STOKER, "cache", action, "--json", *flags[:2]]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["files"]

    with launch(STOKER, llama, *flags, "alice", "bob") as server:
        assert cached(server.wait_until_ready(), "alice") == 0
        until(lambda: len(list(tmp_path.glob("stoker-kv/*/*.0"))) == 18)
    with launch(STOKER, llama, *flags, "bob", "alice") as server:
        assert (cached(server.wait_until_ready(), "bob"), cached(server, "alice")) == (0, 288)
        assert server.metrics()["external_prefix_cache_hits_total"] == 288
    assert [each["model"] for each in cache("list")] == [str(llama)]
    assert (len(cache("clear")), cache("list")) == (1, [])
