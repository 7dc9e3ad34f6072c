"""Adapters by name, on every API."""

import json
import re
import subprocess
import time
from contextlib import closing

import pytest

from tests.lora.adapters import PROMPT
from tests.server.harness import CHAT, COMPLETIONS, PATIENCE_SECONDS, STOKER, launch
from tests.support.checkpoints import reference_logprobs

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def flags(adapters):
    described = {"name": "other", "path": str(adapters[1].folder), "base_model_name": "parent"}
    return [
        *("--dtype", "float32", "--threads", "1", "--served-model-name", "base"),
        *("--chat-template", "{{ messages[0].content }}"),
        *("--lora-modules", f"plain={adapters[0].folder}", json.dumps(described)),
    ]


@pytest.fixture(scope="module")
def server(folder, flags):
    with launch(STOKER, folder, *flags, "--allow-runtime-lora-updating") as started:
        yield started.wait_until_ready()
        assert "Traceback" not in started.log()


def best(model):
    return pytest.approx(reference_logprobs(model, PROMPT)[-1].max().item(), abs=1e-4)


def completion(**fields):
    return {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0, **fields}


def logprob(reply):
    return reply["choices"][0]["logprobs"]["token_logprobs"][0]


def refusal(server, path, body):
    status, data = server.request(path, body)
    return status, json.loads(data)["error"]["message"]


def test_the_cards(server, adapters):
    cards = [(x["id"], x["parent"], x["root"]) for x in server.json("/v1/models")["data"][1:]]
    roots = [str(each.folder) for each in adapters]
    assert cards == [("plain", "base", roots[0]), ("other", "parent", roots[1])]
    assert server.banner["lora"] == "2 at once, of rank 16 at most: 'plain', 'other'"


@pytest.mark.parametrize("field", ["model", "lora_path"])
def test_an_adapter_goes_with_a_request_by_tokens(server, field):
    request = completion(**{field: "plain"})
    direct, (rendered,) = (server.json(COMPLETIONS + x, request) for x in ("", "/render"))
    generated = server.json("/inference/v1/generate", rendered | {"model": None, field: "plain"})
    body = {"generate_responses": [generated], "completion_request": request}
    reply = server.json(f"{COMPLETIONS}/derender", body)
    assert rendered["model"] == reply["model"] == "plain"
    assert logprob(reply) == pytest.approx(logprob(direct), abs=1e-5)


def test_the_ways_to_name_an_adapter(server, llama, adapters):
    for fields in ({"model": "other"}, {"model": "base:other"}, {"lora_path": "other"}):
        reply = server.json(COMPLETIONS, completion(**fields))
        assert (reply["model"], logprob(reply)) == ("other", best(adapters[1].model))
    assert logprob(server.json(COMPLETIONS, completion(model="base"))) == best(llama)

    unknown = "The model 'x' does not exist; use 'base', 'plain', 'other'."
    assert refusal(server, COMPLETIONS, completion(model="x")) == (404, unknown)
    assert refusal(server, COMPLETIONS, completion(model="plain", lora_path="other"))[0] == 400
    assert refusal(server, COMPLETIONS, completion(lora_path=str(adapters[0].folder)))[0] == 400


def test_generate_takes_one_for_each_prompt(server, llama, adapters):
    body = {"input_ids": [PROMPT] * 3, "lora_path": ["other", None, "plain"]}
    body |= {"sampling_params": {"max_new_tokens": 1, "temperature": 0}, "return_logprob": True}
    found = [x["meta_info"]["output_token_logprobs"][0][0] for x in server.json("/generate", body)]
    assert found == [best(adapters[1].model), best(llama), best(adapters[0].model)]


def test_the_chat_apis_agree(server):
    def texts(model):
        usual = {"model": model, "temperature": 0}
        chat = server.json(CHAT, {**usual, "messages": HELLO, "max_tokens": 16})
        message = server.json("/v1/messages", {**usual, "messages": HELLO, "max_tokens": 16})
        response = server.json("/v1/responses", {**usual, "input": HELLO, "max_output_tokens": 16})
        assert chat["model"] == message["model"] == response["model"] == model
        return {
            chat["choices"][0]["message"]["content"],
            message["content"][0]["text"],
            response["output"][0]["content"][0]["text"],
        }

    [adapted], [base] = texts("plain"), texts("base")
    assert adapted != base


def test_loading_and_unloading(server, adapters):
    new = {"lora_name": "new", "lora_path": str(adapters[2].folder)}
    assert server.request(LOAD, new)[1].startswith(b"Success:")
    assert refusal(server, LOAD, new)[0] == 400
    assert refusal(server, LOAD, new | {"lora_name": "base"})[0] == 400
    status, message = refusal(server, LOAD, new | {"lora_path": "/", "load_inplace": True})
    assert (status, "has no adapter_config.json" in message) == (400, True)
    assert logprob(server.json(COMPLETIONS, completion(model="new"))) == best(adapters[2].model)

    new |= {"lora_path": str(adapters[0].folder), "load_inplace": True}
    assert [*server.json("/load_lora_adapter", new)["loaded_adapters"]] == ["plain", "other", "new"]
    assert logprob(server.json(COMPLETIONS, completion(model="new"))) == best(adapters[0].model)
    assert server.request(UNLOAD, new)[1].startswith(b"Success:")
    assert refusal(server, UNLOAD, new)[0] == 404
    assert refusal(server, COMPLETIONS, completion(model="new"))[0] == 404


def test_sagemaker_loads_names_and_unloads_one(server, adapters):
    assert refusal(server, "/adapters", {"name": "new", "src": "/no/such/folder"})[0] == 404
    server.json("/adapters", {"name": "new", "src": str(adapters[2].folder), "preload": True})
    named = {"X-Amzn-SageMaker-Adapter-Identifier": "new"}
    reply = server.json("/invocations", completion(model="base"), headers=named)
    assert logprob(reply) == best(adapters[2].model)
    assert "new" not in server.json("/adapters/new", method="DELETE")["loaded_adapters"]


def test_the_metric_names_those_in_use(server):
    def wait_for(running):
        deadline = time.monotonic() + PATIENCE_SECONDS
        wanted = f'max_lora="2".*running_lora_adapters="{running}",waiting_lora_adapters=""'
        while not re.search(wanted, server.request("/metrics")[1].decode()):
            assert time.monotonic() < deadline

    long = {"prompt": [5], "max_tokens": 4000, "n": 16, "ignore_eos": True, "model": "plain"}
    with closing(server.send(COMPLETIONS, long)):
        wait_for("plain")
    wait_for("")


@pytest.mark.slow
def test_loading_needs_its_flag(folder, flags):
    with launch(STOKER, folder, *flags) as server:
        status, message = refusal(server.wait_until_ready(), UNLOAD, {"lora_name": "plain"})
    assert (status, "--allow-runtime-lora-updating" in message) == (404, True)


@pytest.mark.slow
def test_run_batch(folder, flags, llama, adapters, tmp_path):
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = (
        {"custom_id": name, "method": "POST", "url": COMPLETIONS, "body": completion(model=name)}
        for name in ("plain", "base")
    )
    source.write_text("\n".join(map(json.dumps, lines)))
    command = [*STOKER, "run-batch", "--model", folder, "-i", source, "-o", results, *flags]
    subprocess.run(command, check=True, capture_output=True)
    replies = map(json.loads, results.read_text().splitlines())
    found = {each["custom_id"]: logprob(each["response"]["body"]) for each in replies}
    assert found == {"plain": best(adapters[0].model), "base": best(llama)}


def test_beams_are_those_of_their_adapter(server, llama, adapters):
    for name, model in (("base", llama), ("other", adapters[1].model)):
        asked = completion(model=name, n=2, max_tokens=5, ignore_eos=True, return_token_ids=True)
        for beam in server.json(COMPLETIONS, asked | {"use_beam_search": True})["choices"]:
            tokens = beam["token_ids"]
            expected = reference_logprobs(model, [*PROMPT, *tokens[:-1]])[range(-5, 0), tokens]
            assert beam["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
