"""Ollama's API, through its official client."""

import json
import math

import ollama
import pytest
from transformers import AutoModelForSequenceClassification

from stoker.errors import RequestError
from stoker.server.api.ollama.body import OllamaBody
from tests.pooling.tiny import write, write_modules
from tests.server.actor import ACTOR, cue, write_family
from tests.server.harness import CHAT, COMPLETIONS, MODEL, STOKER, launch, until
from tests.text.families import CALLS, FAMILIES, TEXT, THOUGHT, TOOLS

ASK = [{"role": "user", "content": "Name three rivers."}]
OPTIONS = {"seed": 3, "temperature": 0.9, "num_predict": 10, "repeat_penalty": 1.3, "top_k": 30}
SAME = {"seed": 3, "temperature": 0.9, "max_tokens": 10, "repetition_penalty": 1.3, "top_k": 30}


def client_of(server):
    return ollama.Client(server.url, trust_env=False, verify=False)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    (folder / "embedder").mkdir()
    write(folder / "embedder", "bert")
    write_modules(folder / "embedder", "mean_tokens")
    (folder / "reranker").mkdir()
    write(folder / "reranker", "bert", AutoModelForSequenceClassification, num_labels=1)
    with launch(STOKER, MODEL, "--models-dir", str(folder), "--max-num-seqs", "4") as started:
        yield started.wait_until_ready()
        assert "Traceback" not in started.log()


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


def test_a_chat_is_the_chat_completion_whole_and_streamed(server, client):
    ask = {"model": MODEL, "messages": ASK, "logprobs": True, "top_logprobs": 2}
    expected = server.json(CHAT, ask | SAME)
    [choice] = expected["choices"]
    whole = client.chat(**ask, options=OPTIONS | {"num_ctx": 2048})
    assert (whole.message.content, whole.done_reason) == (choice["message"]["content"], "length")
    assert (whole.prompt_eval_count, whole.eval_count) == (expected["usage"]["prompt_tokens"], 10)
    assert whole.total_duration > whole.prompt_eval_duration + whole.eval_duration > 0
    scores = [(x["logprob"], x["top_logprobs"][1]["token"]) for x in choice["logprobs"]["content"]]
    assert [(x.logprob, x.top_logprobs[1].token) for x in whole.logprobs] == scores
    assert "'num_ctx' of a request has no effect" in server.log()

    *parts, last = client.chat(f"{MODEL}:latest", ASK, options=OPTIONS, stream=True)
    assert "".join(each.message.content for each in parts) == whole.message.content
    assert ([each.done for each in parts], last.done, last.eval_count) == ([False] * 10, True, 10)


def test_generate_goes_through_the_template_unless_it_is_raw(server, client):
    system = [{"role": "system", "content": "Be brief."}]
    chatted = client.chat(MODEL, system + ASK, options=OPTIONS).message.content
    prompt = ASK[0]["content"]
    assert client.generate(MODEL, prompt, system="Be brief.", options=OPTIONS).response == chatted
    [choice] = server.json(COMPLETIONS, {"model": MODEL, "prompt": prompt} | SAME)["choices"]
    parts = client.generate(MODEL, prompt, raw=True, options=OPTIONS, stream=True)
    assert "".join(each.response for each in parts) == choice["text"]


def test_roles_have_no_case_and_num_predict_is_only_a_ceiling(client):
    expected = client.chat(MODEL, ASK, options=OPTIONS).message.content
    assert (
        client.chat(MODEL, [ASK[0] | {"role": "User"}], options=OPTIONS).message.content == expected
    )
    options = OPTIONS | {"num_predict": 100_000, "stop": [" "]}
    assert client.chat(MODEL, ASK, options=options).done_reason == "stop"


def test_a_format_binds_the_answer(client):
    schema = {"type": "object", "properties": {"a": {"enum": [None]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    reply = client.chat(MODEL, ASK, format=schema, options={"temperature": 0, "num_predict": -1})
    assert json.loads(reply.message.content) == {"a": None}
    assert client.chat(MODEL, ASK, format="json", options=OPTIONS).message.content[0] == "{"


def test_embeddings_are_those_of_the_other_route(server, client):
    texts = ["One text.", "Another, which is longer."]
    data = server.json("/v1/embeddings", {"model": "embedder", "input": texts})["data"]
    assert client.embeddings("embedder", texts[0]).embedding == data[0]["embedding"]
    for found, each in zip(client.embed("embedder", texts).embeddings, data, strict=True):
        length = math.hypot(*each["embedding"])
        assert found == pytest.approx([x / length for x in each["embedding"]], abs=1e-6)
    assert client.embed("embedder", "word " * 999).prompt_eval_count == 300
    with pytest.raises(ollama.ResponseError, match=r"300 tokens.*; shorten it\."):
        client.embed("embedder", "word " * 999, truncate=False)
    assert client.embed("embedder", []).embeddings == []


def test_models_are_listed_shown_loaded_and_unloaded(server, client):
    chat, embedder, _ = client.list().models
    assert (chat.model, embedder.model, chat.details.parameter_size) == (MODEL, "embedder", "135M")
    assert chat.size == 2 * 134_515_008
    shown = client.show(MODEL)
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (
        ["completion", "tools"],
        8192,
    )
    assert client.show("embedder").capabilities == ["embedding"]
    assert client.show("reranker").capabilities == []
    assert client.pull(MODEL).status == "success"
    assert server.json("/api/version")["version"].replace(".", "").isdigit()

    def running():
        return {each.model: each for each in client.ps().models}

    assert client.generate(MODEL, keep_alive="1h").done_reason == "load"
    assert 3500 < running()[MODEL].expires_at.timestamp() - chat.modified_at.timestamp() < 7200
    assert client.chat(MODEL, keep_alive=0).done_reason == "unload"
    until(lambda: MODEL not in running())


def test_errors_are_in_its_shape(server, client):
    for call, status, words in [
        (lambda: client.pull("someone/else"), 404, "does not exist"),
        (lambda: client.chat(MODEL, ASK, options={"mirostat": 2}), 400, "mirostat"),
        (lambda: client.chat(MODEL, ASK, options={"top_k": "many"}), 400, "top_k"),
        (lambda: client.chat(MODEL, ASK, options={"repeat_penalty": -1}), 400, "repeat_penalty"),
        (lambda: client.generate(MODEL, "a", suffix="b"), 400, "suffix"),
        (lambda: client.generate(MODEL, "a", images=[b"png"]), 400, "does not take"),
        (lambda: client.chat("embedder", ASK), 400, "generate"),
    ]:
        with pytest.raises(ollama.ResponseError) as caught:
            call()
        assert (caught.value.status_code, words in caught.value.error) == (status, True), caught


def test_the_type_that_curl_sends_is_taken_but_not_from_a_page(server):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.request("/api/show", {"name": MODEL}, headers=form)[0] == 200
    assert server.request("/api/show", {}, headers=form | {"Origin": server.url})[0] == 400
    assert server.request(CHAT, {"model": MODEL, "messages": ASK}, headers=form)[0] == 400


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(5, 5), ("1h30m", 5400), ("250ms", 0.25), ("0", 0), (-1, math.inf), ("-1m", math.inf)],
)
def test_keep_alive_is_seconds_or_a_duration(given, seconds):
    assert OllamaBody(keep_alive=given).keep_seconds == seconds
    with pytest.raises(RequestError, match="keep_alive"):
        _ = OllamaBody(keep_alive=f"{given} days").keep_seconds


def test_a_model_that_cannot_think_says_so_in_ollamas_words(client):
    for think in (True, "high"):
        with pytest.raises(ollama.ResponseError) as refused:
            client.chat(MODEL, ASK, think=think)
        assert refused.value.status_code == 400
        assert refused.value.error == f'"{MODEL}" does not support thinking'
    assert client.generate(MODEL, "Hi", think=False, options={"num_predict": 1}).eval_count == 1


def test_calls_and_thoughts_are_read_and_go_back_as_they_came(tmp_path):
    family = FAMILIES["hermes"]
    tools = [ollama.Tool(function={"name": k, "parameters": v}) for k, v in TOOLS.items()]
    tools = [each.model_dump(exclude_none=True, by_alias=True) for each in tools]
    history = [{"role": "user", "content": cue(family.reply)}]
    with launch(ACTOR, write_family(tmp_path, family)) as server:
        client, ask = client_of(server.wait_until_ready()), {"model": str(tmp_path), "tools": tools}
        message = client.chat(**ask, messages=history).message
        calls = [(each.function.name, each.function.arguments) for each in message.tool_calls]
        assert (message.thinking, message.content, calls) == (THOUGHT, TEXT, CALLS)
        assert "thinking" in client.show(str(tmp_path)).capabilities
        lines = client.chat(**ask, messages=history, stream=True, think=True)
        parts = [each.message for each in lines]
        assert [x for each in parts for x in each.tool_calls or ()] == message.tool_calls
        assert "".join(each.thinking or "" for each in parts) == THOUGHT
        cut = client.chat(**ask, messages=history, options={"num_predict": 110})
        assert (cut.message.content, cut.message.tool_calls, cut.done_reason) == (
            TEXT,
            None,
            "length",
        )

        results = [{"role": "tool", "tool_name": name, "content": "Sunny"} for name, _ in CALLS]
        again = client.chat(
            **ask, messages=[*history, message, *results], options={"num_predict": 1}
        )
        first = server.json(CHAT, {"messages": history, "tools": tools})["choices"][0]["message"]
        for call, result in zip(first["tool_calls"], results, strict=True):
            result["tool_call_id"] = call["id"]
        same = server.json("/tokenize", {"messages": [*history, first, *results], "tools": tools})
        assert again.prompt_eval_count == same["count"]
