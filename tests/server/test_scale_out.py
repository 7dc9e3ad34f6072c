"""Token ids in: /inference/v1/generate, and a chat whose prompt is rendered already."""

import asyncio
import json
from contextlib import closing

import pytest

from tests.media.conftest import tiny  # noqa: F401
from tests.media.drawing import asking, data_url, encoded, noise
from tests.server.actor import ACTOR, cue, write_family
from tests.server.harness import CHAT, COMPLETIONS, PARROT, events, launch
from tests.server.inside import application, post
from tests.text.families import FAMILIES, TOOLS

GENERATE, ABORT = "/inference/v1/generate", "/inference/v1/abort_requests"
HELLO = list(b"hello")
HERMES = FAMILIES["hermes"]
DECLARED = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in TOOLS.items()
]


def asked(token_ids=HELLO, **sampling):
    return {"token_ids": token_ids, "sampling_params": {"max_tokens": 7} | sampling}


def refusal(server, path, body, **options):
    status, data = server.request(path, body, **options)
    assert status == 400, data
    return json.loads(data)["error"]["param"]


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("actor"), HERMES)
    with launch(ACTOR, folder, "--enable-prompt-token-ids", "--response-role", "bot") as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def worker(parrot_folder):
    flags = "--tokens-only --api-key ann bob --scheduling-policy priority --max-num-seqs 1"
    flags += " --override-generation-config.temperature=0"
    with launch(PARROT, parrot_folder, *flags.split(), "--hf-overrides.step_seconds=0.02") as each:
        yield each.wait_until_ready()


def test_tokens_come_with_their_logprobs_streamed_or_not(parrot):
    body = asked(logprobs=2, n=2, stop=None) | {"request_id": "a", "return_token_ids": True}
    reply = parrot.json(GENERATE, body)
    assert (reply["request_id"], reply["prompt_token_ids"]) == ("generate-tokens-a", HELLO)
    assert (reply["output_mode"], reply["usage"]["total_tokens"]) == ("tokens", 5 + 2 * 7)
    *chunks, last = parrot.stream(GENERATE, body | {"stream_options": {"include_usage": True}})
    assert last["usage"] == reply["usage"]
    assert [each.get("prompt_token_ids") for each in chunks] == [HELLO] + [None] * 13
    for index, choice in enumerate(reply["choices"]):
        assert (bytes(choice["token_ids"]), choice["finish_reason"]) == (b"hellohe", "length")
        version = reply["weight_version"]
        assert choice["weight_versions"] == [{"version": version, "start": 0, "end": 7}]
        first = {"token_id": ord("h"), "logprob": -1 / 5, "rank": 1}
        second = {"token_id": ord("i"), "logprob": -5, "rank": 2}
        assert choice["logprobs"]["content"][0] == first | {"top_logprobs": [first, second]}
        own = [x for each in chunks for x in each["choices"] if x["index"] == index]
        assert [x for each in own for x in each["token_ids"]] == choice["token_ids"]
        assert [each["logprobs"]["content"][0] for each in own] == choice["logprobs"]["content"]


def test_text_and_scores_are_those_of_a_completion(parrot):
    sampling = {"max_tokens": 7, "stop": ["lo"], "prompt_logprobs": 1}
    (expected,) = parrot.json(COMPLETIONS, {"prompt": HELLO, **sampling})["choices"]
    reply = parrot.json(GENERATE, asked(logprobs=0, **sampling) | {"output_mode": "text"})
    (choice,) = reply["choices"]
    assert (choice["text"], choice["stop_reason"], choice["token_ids"]) == ("hel", "lo", HELLO)
    assert [each["token"] for each in choice["logprobs"]["content"]] == list("hello")
    assert reply["prompt_logprobs"] == expected["prompt_logprobs"]


@pytest.mark.parametrize("limit", [None, 10**6])
def test_a_reply_may_fill_the_context(parrot, limit):
    reply = parrot.json(GENERATE, asked([1] * 8160, max_tokens=limit))
    assert reply["usage"]["completion_tokens"] == 32


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (asked([]), "token_ids"),
        (asked([-1]), "token_ids"),
        (asked([1] * 8192), "token_ids"),
        (asked([1] * 8190, max_tokens=None, min_tokens=3), "min_tokens"),
        (asked(n=10**4), "n"),
        (asked(logprobs=21), "logprobs"),
        (asked(logprobs=True), "sampling_params.logprobs"),
        (asked(temperature="1"), "temperature"),
        (asked(extra_args={"a": 1}), "extra_args"),
        (asked(guided_decoding={"regex": "a"}), "guided_decoding"),
        (asked(use_beam_search=True), "sampling_params.use_beam_search"),
        ({"lora_path": "absent"}, "lora_path"),
        (asked(detokenize=False) | {"output_mode": "text"}, "output_mode"),
        ({"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        ({"parse_context": {"tool_choice": "required"}}, "tool_choice"),
        ({"content_parts": [{"type": "image_url", "url": "data:,"}]}, "token_ids"),
        ({"features": {"mm_hashes": {"image": ["a"]}}}, "token_ids"),
        ({"features": {"mm_hashes": {}, "kwargs_refs": {"image": [{}]}}}, "features"),
        ({"features": {"mm_hashes": {"x": ["a"]}, "kwargs_data": {"x": ["gA=="]}}}, "features"),
    ],
)
def test_a_bad_request_names_its_field(parrot, fields, param):
    assert refusal(parrot, GENERATE, asked() | fields) == param


def test_a_key_aborts_only_its_own_requests(worker):
    ann, bob = {"x-api-key": "ann"}, {"x-api-key": "bob"}
    body, ids = asked(max_tokens=8000) | {"request_id": "a"}, {"request_ids": "generate-tokens-a"}
    with closing(worker.send(GENERATE, body | {"stream": True}, headers=ann)) as running:
        worker.wait_for_load(1, 0)
        with closing(worker.send(GENERATE, body, headers=bob)) as queued:
            worker.wait_for_load(1, 1)
            assert worker.request(ABORT, ids, headers=bob) == (200, b"")
            (choice,) = json.load(queued.getresponse())["choices"]
            assert (choice["finish_reason"], choice["token_ids"]) == ("abort", [])
        worker.wait_for_load(1, 0)
        assert worker.request("/abort_requests", ids, headers=ann) == (200, b"")
        assert events(running.getresponse().read())[-1]["choices"][0]["finish_reason"] == "abort"
    assert refusal(worker, ABORT, {"request_ids": ["cmpl-a"]}, headers=ann) == "request_ids"


def test_the_generation_config_does_not_steer_a_trainers_samples(worker):
    key = {"x-api-key": "ann"}
    assert refusal(worker, COMPLETIONS, {"prompt": HELLO, "n": 2}, headers=key) == "n"  # greedy
    assert len(worker.json(GENERATE, asked(n=2, max_tokens=1), headers=key)["choices"]) == 2


def test_a_worker_with_no_tokenizer_takes_a_chat_whose_thinking_is_off(actor, worker):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
    chat["chat_template_kwargs"] = {"enable_thinking": False}
    rendered = actor.json(f"{CHAT}/render", chat) | {"model": None, "token_ids": HELLO}
    reply = worker.json(GENERATE, rendered, headers={"x-api-key": "ann"})
    assert len(reply["choices"][0]["token_ids"]) == 2


def test_a_header_overrides_the_priority(worker):
    key = {"x-api-key": "ann"}
    with closing(worker.send(GENERATE, asked(max_tokens=8000), headers=key)):
        worker.wait_for_load(1, 0)
        first = worker.send(GENERATE, asked(max_tokens=8000), headers=key)
        worker.wait_for_load(1, 1)
        urgent = worker.send(
            GENERATE, asked() | {"priority": 1}, headers=key | {"x-vllm-priority": "-1"}
        )
        worker.wait_for(num_requests_admitted=3)
    with closing(first), closing(urgent):
        assert json.load(urgent.getresponse())["usage"]["completion_tokens"] == 7
        worker.wait_for_load(1, 0)
    bad = key | {"x-vllm-priority": "high"}
    assert refusal(worker, GENERATE, asked(), headers=bad) == "X-Vllm-Priority"


def without_ids(message):
    calls = [each["function"] for each in message.get("tool_calls", ())]
    return message | {"tool_calls": calls}


@pytest.mark.parametrize(("lines", "mode"), [(HERMES.reply, "auto"), ("No.", "required")])
def test_rendered_ids_give_the_reply_of_their_chat(actor, lines, mode):
    tools = {"tools": DECLARED, "tool_choice": mode}
    chat = {"messages": [{"role": "user", "content": cue(lines)}], "return_token_ids": True}
    direct = actor.json(CHAT, chat | tools)
    (expected,), ids = direct["choices"], direct["prompt_token_ids"]
    assert (expected["finish_reason"], expected["message"]["role"]) == ("tool_calls", "bot")

    body = {"token_ids": ids, "sampling_params": {}, "parse_context": tools}
    given = {"messages": [], "kv_transfer_params": {"prompt_token_ids": ids}, **tools}
    for path, fields in ((CHAT, chat | given), (GENERATE, body | {"output_mode": "derender"})):
        reply = actor.json(path, fields)
        (choice,) = reply["choices"]
        assert without_ids(choice["message"]) == without_ids(expected["message"])
        assert (choice["finish_reason"], reply["usage"]) == ("tool_calls", direct["usage"])

    (raw,) = actor.json(GENERATE, body | {"output_mode": "text"})["choices"]
    assert (raw["token_ids"], raw["finish_reason"]) == (expected["token_ids"], "stop")
    assert raw["text"] == actor.json("/detokenize", {"tokens": raw["token_ids"][:-1]})["prompt"]


def test_structured_outputs_as_vllms_render_writes_them(actor):
    structure = {"json": {"const": None}, "regex": None, "_backend_was_auto": False}
    body = asked(list(cue("No.").encode()), structured_outputs=structure, skip_clone=True)
    assert bytes(actor.json(GENERATE, body)["choices"][0]["token_ids"][:-1]) == b"null"


def test_the_phase_and_hidden_reasoning(actor):
    def streamed(lines, **fields):
        body = asked(list(cue(lines).encode()), max_tokens=99) | {"output_mode": "derender"}
        choices = [each["choices"][0] for each in actor.stream(GENERATE, body | fields)]
        assert choices[0]["delta"]["role"] == "bot"
        said = (
            "".join(x["delta"].get(key, "") for x in choices) for key in ("reasoning", "content")
        )
        return *said, choices[0]["token_ids"] is not None

    lines = "<think>a</think>b"
    assert streamed(lines) == ("a", "b", True)
    assert streamed(lines, parse_context={"include_reasoning": False}) == ("", "b", False)
    assert streamed(lines, reasoning_ended=True) == ("", lines, True)
    assert streamed("a</think>b", parse_context={"reasoning_open": True}) == ("a", "b", True)


def test_a_chat_takes_ids_only_with_the_flag_and_transfers_nothing(parrot, actor):
    def chat(**params):
        return {"messages": [{"role": "user", "content": "a"}], "kv_transfer_params": params}

    name = "kv_transfer_params.prompt_token_ids"
    assert refusal(parrot, CHAT, chat(prompt_token_ids=HELLO)) == name
    for ids in ([], [10**6], "a", [1] * 8192):
        assert refusal(actor, CHAT, chat(prompt_token_ids=ids)) == name
    remote = chat(prompt_token_ids=HELLO, do_remote_prefill=True)
    assert refusal(actor, CHAT, remote) == "kv_transfer_params"
    shown = chat(prompt_token_ids=list(b"@21@"), do_remote_decode=False)
    assert actor.json(CHAT, shown | {"return_prompt_text": True})["prompt_text"] == "@21@"


def test_pictures_go_beside_the_ids(tiny):  # noqa: F811
    app = application(tiny("gemma4").folder, threads=1, kv_cache_memory_bytes=2**24)
    model = app.state.service.served.model

    def ask(path, body, status=200):
        got, data = asyncio.run(post(app, path, json.dumps(body).encode()))
        assert got == status, data
        return json.loads(data)

    def scores(reply):
        return [each["logprob"] for each in reply["choices"][0]["logprobs"]["content"]]

    urls = [data_url(encoded(noise(*size))) for size in ((48, 32), (32, 64))]
    parts = [{"type": "image_url", "url": url} for url in urls]
    greedy, shown = {"max_tokens": 2, "temperature": 0}, {"return_token_ids": True}
    with closing(model):
        chat = ask(CHAT, {"messages": asking("What?", *urls), "logprobs": True, **greedy, **shown})
        ids = chat["prompt_token_ids"]
        body = asked(ids, logprobs=0, **greedy) | shown
        raw = ask(GENERATE, body | {"content_parts": parts})
        assert scores(raw) == scores(chat)
        hashes, places = raw["mm_hashes"]["image"], raw["mm_placeholders"]["image"]
        covered = [at for x in places for at in range(x["offset"], x["offset"] + x["length"])]
        assert covered == [at for at, token in enumerate(ids) if token == ids[covered[0]]]
        assert len(set(hashes)) == 2

        def only(at):
            own = {"mm_hashes": hashes, "mm_placeholders": places, "kwargs_data": urls}
            features = {name: {"image": [each[at]]} for name, each in own.items()}
            return body | {"features": features, "content_parts": [parts[1 - at]]}

        # The second picture is a placeholder again, without the tokens that bracket it.
        start, end = places[1]["offset"], places[1]["offset"] + places[1]["length"]
        mixed = ask(
            GENERATE, only(0) | {"token_ids": [*ids[: start - 1], ids[start], *ids[end + 1 :]]}
        )
        assert (mixed["prompt_token_ids"], scores(mixed)) == (ids, scores(chat))
        twice = only(1) | {"token_ids": [*ids[start - 1 :], ids[start]]}
        assert ask(GENERATE, twice, 400)["error"]["param"] == "features"
