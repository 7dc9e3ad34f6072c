"""Several models on one port, through the command."""

import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stoker import LLM, SamplingParams
from stoker.cli.commands import flag_table
from stoker.cli.parsing import parse
from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from tests.pooling.tiny import write, write_modules
from tests.server.harness import COMPLETIONS, STOKER, launch, until
from tests.support.checkpoints import random_model, save

PROMPT = list(range(5, 45))
SAMPLING = {"seed": 7, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shelf")
    save(random_model("llama"), folder / "dense")
    save(random_model("qwen3_next"), folder / "hybrid")
    (folder / "embedder").mkdir()
    write(folder / "embedder", "bert")
    write_modules(folder / "embedder", "mean_tokens", "Normalize")
    (folder / "notes").mkdir()
    (folder / "odd").mkdir()
    (folder / "odd/config.json").write_text('{"model_type": "odd"}')
    return folder


def doctor(*words):
    command = [*STOKER, "doctor", "--json", "--port", "0", *map(str, words)]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def states(server):
    return {each["id"]: each["status"]["value"] for each in server.json("/v1/models")["data"]}


def complete(server, model):
    body = {"model": model, "prompt": PROMPT, "return_token_ids": True, **SAMPLING}
    return server.json(COMPLETIONS, body)["choices"][0]["token_ids"]


def alone(folder):
    [output] = LLM(folder).generate({"prompt_token_ids": PROMPT}, SamplingParams(**SAMPLING))
    return list(output.outputs[0].token_ids)


def test_models_take_turns_and_answer_as_they_do_alone(shelf):
    expected = {name: alone(shelf / name) for name in ("dense", "hybrid")}
    flags = ["--models-dir", str(shelf), "--kv-cache-memory-bytes", "200M", "--threads", "2"]
    sizes = {x["names"][0]: x["memory_bytes"] for x in doctor(*flags)["models"]}
    budget = sizes["dense"] + sizes["hybrid"] - 1
    with launch(
        STOKER, f"--models-dir={shelf}", *flags[2:], "--max-memory-bytes", str(budget)
    ) as server:
        assert "take turns" in server.wait_until_ready().banner["memory"]
        assert states(server) == dict.fromkeys(("dense", "embedder", "hybrid"), "unloaded")
        assert "Left out odd: Models of type 'odd'" in server.log()

        for name, other in (("dense", "hybrid"), ("hybrid", "dense")):
            assert complete(server, name) == expected[name]
            assert (states(server)[name], states(server)[other]) == ("loaded", "unloaded")
        names = [*expected] * 6
        with ThreadPoolExecutor(4) as pool:
            answers = list(pool.map(lambda name: complete(server, name), names))
        assert answers == [expected[name] for name in names]
        reply = server.json("/v1/embeddings", {"model": "embedder", "input": "Hello"})
        assert sum(x * x for x in reply["data"][0]["embedding"]) == pytest.approx(1)

        families = text_string_to_metric_families(server.request("/metrics")[1].decode())
        [written] = [each for each in families if each.name == "vllm:generation_tokens"]
        counts = {each.labels["model_name"]: each.value for each in written.samples}
        assert counts == {"dense": 7 * 12, "hybrid": 7 * 12, "embedder": 0}

        for model, status in ((None, 400), (str(shelf / "dense"), 404), ("odd", 404)):
            code, text = server.request(COMPLETIONS, {"model": model, "prompt": "Hi"})
            assert (code, b"'dense', 'embedder', 'hybrid'" in text) == (status, True)
        assert server.json("/model_info?model=embedder")["is_generation"] is False
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


def test_a_model_that_has_lost_its_files_fails_alone_and_an_idle_one_goes(shelf, tmp_path):
    lost, dense = str(shutil.copytree(shelf / "dense", tmp_path / "lost")), str(shelf / "dense")
    with launch(STOKER, dense, lost, "--model-idle-timeout", "0.01") as server:
        server.wait_until_ready()
        shutil.rmtree(lost)
        status, text = server.request(COMPLETIONS, {"model": lost, "prompt": "Hi"})
        assert (status, f"Cannot load {lost}" in text.decode()) == (503, True)
        assert lost in server.json("/v1/models")["data"][1]["status"]["error"]
        assert len(complete(server, dense)) == 12
        until(lambda: states(server)[dense] == "unloaded")
        assert server.request("/health")[0] == 200


def test_all_models_are_checked_at_the_start(shelf, tmp_path):
    (config := tmp_path / "models.yaml").write_text(
        f"models:\n- {shelf}/odd\n- model: {shelf}/dense\n  served-model-name: a\n"
        f"- model: {shelf}/hybrid\n  served-model-name: a\n"
        f"- model: {shelf}/embedder\n  max-model-len: 1m\n"
    )
    first, *_, second, third = doctor("--config", config)["problems"]
    assert first.startswith(f"{shelf}/odd: Models of type 'odd'")
    assert second.startswith(f"{shelf}/embedder: ")
    assert third.startswith("The name 'a' is taken by both")
    problems = doctor("a", "b", "--served-model-name", "c", "--enable-control-routes")["problems"]
    assert [each.split()[0] for each in problems] == [
        "--served-model-name",
        "--enable-control-routes",
    ]


def models_of(tmp_path, text, *words, command="serve"):
    (config := tmp_path / "models.yaml").write_text(text)
    keywords = parse(flag_table(command), [*words, "--config", str(config)])
    return [EngineArgs(**each[EngineArgs]) for each in keywords.models]


def test_a_models_own_flags_win_over_the_common_ones(tmp_path):
    text = "seed: 1\nthreads: 3\nmodels:\n- b\n- model: c\n  seed: 5\n  revision: 1.10\n"
    found = models_of(tmp_path, text, "a", "c", "--seed", "2")
    assert [(x.model, x.seed, x.threads, x.revision) for x in found] == [
        ("a", 2, 3, None),
        ("b", 2, 3, None),
        ("c", 5, 3, "1.10"),
    ]
    assert [each.model for each in models_of(tmp_path, "model: saved", "typed")] == ["typed"]


@pytest.mark.parametrize(
    ("text", "command", "message"),
    [
        ("models: a", "serve", "line 1: models must be a list"),
        ("models:\n- seed: 1", "serve", "line 2: this item has no `model`"),
        ("models:\n- model: a\n  port: 1", "serve", "line 3: port is for the whole server"),
        ("models:\n- model: a\n  seed: x", "serve", "line 3: seed must be"),
        ("model:\n- a\n- b", "serve", "line 1: model takes one name: list several under `models`"),
        ("models:\n- a", "chat", "takes one model"),
    ],
)
def test_a_wrong_list_is_refused_with_its_line(tmp_path, text, command, message):
    with pytest.raises(StartError, match=message):
        models_of(tmp_path, text, command=command)
