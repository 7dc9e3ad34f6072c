"""/render and /derender, held against the direct answer of the same server."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from stoker.server.api.scale_out.replay import KeptReplays
from tests.server.actor import ACTOR, cue, write_family
from tests.server.harness import CHAT, COMPLETIONS, MODEL, STOKER, launch
from tests.text.families import FAMILIES, TOOLS

GENERATE, FINGERPRINT = "/inference/v1/generate", "/inference/v1/render_fingerprint"
HERMES = FAMILIES["hermes"]
FUNCTIONS = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in TOOLS.items()
]
NAMED = {"type": "function", "function": {"name": "get"}}
SHORT_CALL = '<think>é</think>Hm <tool_call>\n{"name": "get", "arguments": {}}\n</tool_call>'
CUSTOM_CALL = '<tool_call>\n{"name": "sh", "arguments": {"input": "ls"}}\n</tool_call>'


def user(lines):
    return [{"role": "user", "content": cue(lines)}]


def continued(begun, lines):
    messages = [*user(lines), {"role": "assistant", "content": begun}]
    return {"messages": messages, "continue_final_message": True}


CHATS = {
    "reasoning and calls": {"messages": user(HERMES.reply), "tools": FUNCTIONS},
    "a call cut short": {"messages": user(SHORT_CALL), "tools": FUNCTIONS, "max_tokens": 30},
    "a named call": {"messages": user("No."), "tools": FUNCTIONS, "tool_choice": NAMED},
    "no call allowed": {"messages": user(SHORT_CALL), "tools": FUNCTIONS, "tool_choice": "none"},
    "the older functions": {"messages": user(SHORT_CALL), "functions": [{"name": "get"}]},
    "a custom tool": {
        "messages": user(CUSTOM_CALL),
        "tools": [{"type": "custom", "custom": {"name": "sh"}}],
    },
    "a stop string": {"messages": user("<think>a</think>b EN ENDc"), "stop": ["END"]},
    "a stop token": {"messages": user("ab!c"), "stop_token_ids": [ord("!")]},
    "a grammar": {"messages": user("<think>a</think>no"), "guided_regex": "n[a-c]{2}"},
    "a budget": {"messages": user("<think>abcdef</think>g"), "thinking_token_budget": 2},
    "no thinking": {"messages": user("<think>a</think>b"), "thinking": False},
    "hidden reasoning": {"messages": user("<think>a</think>b"), "include_reasoning": False},
    "two choices": {"messages": user("abc"), "n": 2, "return_token_ids": True},
    "open reasoning": continued("<think>a", "b</think>c") | {"guided_choice": ["yes"]},
    "an echoed answer": continued("So", "<think>a") | {"echo": True, "guided_regex": "[a-z]"},
}
LONG = ("reasoning and calls", "no call allowed", "the older functions", "a custom tool")
TEXTS = {
    "logprobs": {"prompt": "aé€b", "logprobs": 2, "max_tokens": 9},
    "an echo": {"prompt": "aé", "echo": True, "logprobs": 0, "max_tokens": 3},
    "a kept stop": {"prompt": "abcd", "stop": "bc", "include_stop_str_in_output": True},
    "prompt logprobs": {"prompt": "abc", "prompt_logprobs": 0, "return_token_ids": True},
    "truncation": {"prompt": "abcdef", "truncate_prompt_tokens": 3},
}


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("hermes"), HERMES)
    with launch(ACTOR, folder) as started:
        yield started.wait_until_ready()
        assert "Traceback" not in started.log()


def plain(value):
    """Without what is random or null, or tells where the work was done."""
    if isinstance(value, list):
        return [plain(each) for each in value]
    if not isinstance(value, dict):
        return value
    kept = (name for name in value if value[name] is not None and name not in ("id", "created"))
    return {name: plain(value[name]) for name in kept}


def folded(parts):
    """Chunks as a client adds them up: texts and lists grow, and entries go by their index."""
    whole = {}
    for name, value in (pair for part in parts for pair in plain(part).items()):
        whole.setdefault(name, []).append(value)
    for name, values in whole.items():
        if isinstance(values[0], dict):
            whole[name] = folded(values)
        elif name in ("choices", "tool_calls"):
            entries = [each for value in values for each in value]
            indexes = sorted({each["index"] for each in entries})
            whole[name] = [folded([x for x in entries if x["index"] == at]) for at in indexes]
        elif isinstance(values[0], list):
            whole[name] = [each for value in values for each in value]
        elif name in ("object", "model", "system_fingerprint", "weight_version", "index"):
            (whole[name],) = set(values)
        else:
            whole[name] = "".join(map(str, values))
    return {name: value for name, value in whole.items() if value != ""}


def derender_chunks(server, path, chunks, fields, *, forgets=False):
    """If it `forgets`, each chunk comes as to a server that has seen none of the others."""
    states, written = {}, []
    for number, chunk in enumerate(chunks):
        index = chunk["choices"][0]["index"] if chunk["choices"] else 0
        chunk = chunk | {"request_id": str(number)} if forgets else chunk
        body = {"stream": True, "generate_chunk": chunk, "stream_state": states.get(index)}
        reply = server.json(f"{path}/derender", body | fields)
        states[index] = reply["stream_state"]
        written.append(reply["chunk"])
    return written


def check_streams(server, path, request, name):
    request = request | {"stream": True}
    if "n" not in request:
        request["stream_options"] = {"include_usage": True}
    direct, rendered = server.stream(path, request), server.json(f"{path}/render", request)
    rendered = rendered[0] if path == COMPLETIONS else rendered
    chunks = server.stream(GENERATE, rendered)
    fields = {name: request, "prompt_token_ids": rendered["token_ids"]}
    for forgets in (False, True) if len(chunks) < 100 else (False,):
        written = derender_chunks(server, path, chunks, fields, forgets=forgets)
        assert folded(written) == folded(direct)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow if x in LONG else ()) for x in CHATS]
)
def test_a_chat_comes_back_as_its_direct_answer(actor, name):
    request = CHATS[name]
    direct, rendered = actor.json(CHAT, request), actor.json(f"{CHAT}/render", request)
    body = {"generate_response": actor.json(GENERATE, rendered), "chat_request": request}
    for prompt in (None, rendered["token_ids"]):
        reply = actor.json(f"{CHAT}/derender", body | {"prompt_token_ids": prompt})
        assert plain(reply) == plain(direct)
    check_streams(actor, CHAT, request, "chat_request")


@pytest.mark.parametrize("name", TEXTS)
def test_a_completion_comes_back_as_its_direct_answer(parrot, name):
    request = TEXTS[name] | {"prompt": [TEXTS[name]["prompt"], "xyz"], "n": 2}
    rendered = parrot.json(f"{COMPLETIONS}/render", request)
    generated = [parrot.json(GENERATE, each) for each in rendered]
    body = {"generate_responses": generated, "completion_request": request}
    reply = parrot.json(f"{COMPLETIONS}/derender", body)
    assert plain(reply) == plain(parrot.json(COMPLETIONS, request))
    check_streams(parrot, COMPLETIONS, TEXTS[name], "completion_request")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            "/v1/messages",
            {"tools": [{"name": "get", "input_schema": {}}], "tool_choice": {"type": "any"}},
        ),
        (
            "/v1/responses",
            {"tools": [{"type": "function", "name": "get"}], "tool_choice": "required"},
        ),
    ],
)
def test_the_other_dialects_carry_a_required_call(actor, path, fields):
    key = "input" if path == "/v1/responses" else "messages"
    request = {key: user("No."), "max_tokens": 99, **fields}
    rendered, usage = actor.json(f"{path}/render", request), actor.json(path, request)["usage"]
    (choice,) = actor.json(GENERATE, rendered | {"output_mode": "derender"})["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "get"
    counts = len(rendered["token_ids"]), len(choice["token_ids"])
    assert counts == (usage["input_tokens"], usage["output_tokens"])


@pytest.mark.slow
def test_a_stream_is_read_once_while_one_server_gets_its_chunks(parrot_folder):
    tokens = [{"token_ids": [each]} for each in "aéb".encode()]
    chunks = [{"choices": [{"index": 0, **each}]} for each in tokens]
    with launch(ACTOR, parrot_folder) as started:
        server = started.wait_until_ready()
        for forgets in (False, True):
            written = derender_chunks(server, COMPLETIONS, chunks, {}, forgets=forgets)
            assert [each["choices"][0]["text"] for each in written] == ["a", "", "é", "b"]
            assert ("read again" in server.log()) == forgets


def test_the_key_that_keeps_the_most_parsers_loses_its_oldest():
    kept, sizes = KeptReplays(max_bytes=10), {"b1": 3, "a1": 3, "a2": 3, "a3": 3, "b2": 11}
    for name, size in sizes.items():
        kept.put(name[0], name[1], SimpleNamespace(token_ids=[], num_bytes=size))
    assert kept.take("b", "2", []) is None  # too large, and another key's is not its own
    assert [name for name in sizes if kept.take(*name, [])] == ["b1", "a2", "a3"]
    for name in ("a1", "a2"):  # what has been taken leaves room
        kept.put(*name, SimpleNamespace(token_ids=[7], num_bytes=5))
    assert kept.take("a", "1", [7, 8]) and not kept.take("a", "2", [8])


def test_the_markers_are_not_counted_as_reasoning(actor):
    usage = actor.json(CHAT, {"messages": user("<think>abc</think>d")})["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 3}


def test_thinking_is_turned_off_without_a_budget(actor):
    request = {"messages": user("a"), "chat_template_kwargs": {"thinking": False}}
    rendered = actor.json(f"{CHAT}/render", request)
    assert "thinking_token_budget" not in rendered["sampling_params"]
    assert rendered["parse_context"]["chat_template_kwargs"]["enable_thinking"] is False


def test_offsets_lie_in_the_prompt(parrot):
    body = {"prompt": "aé", "return_token_offsets": True}
    (rendered,) = parrot.json(f"{COMPLETIONS}/render", body)
    assert rendered["token_offsets"] == [[0, 0], [0, 1], [1, 2], [1, 2]]


@pytest.mark.parametrize("length", [9, 10**5])  # the longer is not tokenised whole
def test_offsets_of_a_truncated_prompt_lie_in_all_of_its_text(parrot, length):
    body = {"prompt": "a" * length, "return_token_offsets": True, "truncate_prompt_tokens": 3}
    for side, at in (("left", length - 2), ("right", 0)):
        (rendered,) = parrot.json(f"{COMPLETIONS}/render", body | {"truncation_side": side})
        assert rendered["token_offsets"] == [[0, 0], [at, at + 1], [at + 1, at + 2]]


def generated(token_ids=(97,), **fields):
    return {"choices": [{"token_ids": token_ids, **fields}]}


def scored(token_id, num_best):
    best = [{"token_id": each, "logprob": -1} for each in range(num_best)]
    return {"content": [{"token_id": token_id, "logprob": -1, "top_logprobs": best}]}


def whole(response=None, **fields):
    return {"generate_responses": [response or generated()], **fields}


def chunk(content=None, **fields):
    return {"stream": True, "generate_chunk": content or generated(), **fields}


RENDER, DERENDER = f"{COMPLETIONS}/render", f"{COMPLETIONS}/derender"
MANY_STOPS = [{"index": at, "token_ids": [97], "stop_reason": str(at)} for at in range(33)]
ECHO = {"prompt": "ab", "echo": True, "logprobs": 0}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (RENDER, {"prompt": "a", "use_beam_search": True}, "use_beam_search"),
        (RENDER, {"prompt": "a", "echo": True, "max_tokens": 0}, "max_tokens"),
        (RENDER, ECHO | {"logprobs": 1, "stream": True}, "logprobs"),
        (RENDER, {"prompt": [1], "return_token_offsets": True}, "return_token_offsets"),
        (RENDER, {"prompt": "a", "guided_regex": "("}, "guided_regex"),
        ("/v1/responses/render", {"input": "a", "background": True}, "background"),
        ("/v1/responses/render", {"previous_response_id": "a"}, "previous_response_id"),
        ("/v1/responses/render", {"input": "a" * 9000, "stream": True}, "input"),
        (f"{CHAT}/derender", {"generate_response": generated()}, "chat_request"),
        (f"{CHAT}/derender", chunk(chat_request={"messages": user("a")}), "prompt_token_ids"),
        (DERENDER, {"stream": True}, "generate_chunk"),
        (DERENDER, whole(generated([])), "token_ids"),
        (DERENDER, whole(generated([10**6])), "token_ids"),
        (DERENDER, whole(generated([97] * 8193)), "token_ids"),
        (DERENDER, whole(generated(logprobs=scored(98, 0))), "logprobs"),
        (DERENDER, whole(generated(logprobs=scored(97, 22))), "logprobs"),
        (DERENDER, whole(completion_request={"model": 1}), "model"),
        (DERENDER, whole({"choices": generated()["choices"] * 2}), "choices"),
        (
            DERENDER,
            whole(generated() | {"output_mode": "text"}),
            "generate_responses[0].output_mode",
        ),
        (DERENDER, whole({"choices": MANY_STOPS}), "stop_reason"),
        (DERENDER, whole(prompt_tokens=[1, 2]), "prompt_tokens"),
        (DERENDER, whole(prompt_token_ids=[1]), "prompt_token_ids"),
        (DERENDER, whole(completion_request={"echo": True}), "prompt_token_ids"),
        (DERENDER, whole(completion_request=ECHO), "prompt_logprobs"),
        (DERENDER, whole(completion_request={"best_of": 3}), "best_of"),
        (DERENDER, chunk(prompt_tokens=[1]), "prompt_tokens"),
        (DERENDER, chunk(stream_state={"prev_token_ids": [1]}), "stream_state"),
        (DERENDER, chunk(stream_state={"output_token_ids": [-1]}), "stream_state.output_token_ids"),
        (DERENDER, chunk({"choices": [{"index": 0}, {"index": 1}]}), "generate_chunk"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(actor, path, body, param):
    status, data = actor.request(path, body)
    assert (status, json.loads(data)["error"]["param"]) == (400, param)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_experts_and_metrics_are_passed_on(parrot, path):
    given = generated(routed_experts="AAAA", finish_reason="stop")
    given["metrics"] = {"queue_time_ms": 1.5}
    body = {"generate_response": given} if path == CHAT else whole(given)
    reply = parrot.json(f"{path}/derender", body)
    piece = parrot.json(f"{path}/derender", chunk(given))["chunk"]
    assert [each["choices"][0]["routed_experts"] for each in (reply, piece)] == ["AAAA"] * 2
    assert plain(reply["metrics"]) == piece["metrics"] == given["metrics"]
    assert len(reply["metrics"]) == 6 and reply["metrics"]["mean_itl_ms"] is None


@pytest.mark.slow
def test_a_server_with_no_weights_renders_for_one_that_has_them(server, parrot, tmp_path):
    from huggingface_hub import snapshot_download

    cached = snapshot_download(MODEL, allow_patterns="*.json", local_files_only=True)
    for file in Path(cached).glob("*.json"):
        (tmp_path / file.name).symlink_to(file)
    flags = ["--served-model-name", "smol", "--max-model-len", "2048"]
    with launch(STOKER, tmp_path, *flags, command="launch render") as started:
        front = started.wait_until_ready()
        request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "seed": 1}
        response = server.json(GENERATE, front.json(f"{CHAT}/render", request))
        reply = front.json(f"{CHAT}/derender", {"generate_response": response})
        assert reply["choices"] == server.json(CHAT, request)["choices"]
        assert front.json(FINGERPRINT) == server.json(FINGERPRINT) != parrot.json(FINGERPRINT)
        assert front.request(CHAT, request)[0] == 404
        assert front.request("/health")[0] == 200
        assert front.metrics()["num_replicas_working"] == 0
        paths = front.json("/openapi.json")["paths"]
        assert {"/tokenize", "/v1/models", "/v1/messages/render"} < paths.keys()
