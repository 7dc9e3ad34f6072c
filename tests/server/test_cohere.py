"""Cohere's chat, through the official client."""

import json

import cohere
import httpx
import jsonschema
import pytest

from tests.server.actor import ACTOR, write_family
from tests.server.harness import CHAT, COMPLETIONS, launch
from tests.server.test_tools import CITY, PLAIN_HTTP, refusal, user
from tests.text.families import CALLS, FAMILIES, TEXT, THOUGHT, TOOLS

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:cohere")

FAMILY = FAMILIES["hermes"]
FUNCTIONS = [
    {"type": "function", "function": {"name": k, "parameters": v}} for k, v in TOOLS.items()
]
RENDER = "/cohere/v2/chat/render"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    with launch(ACTOR, write_family(tmp_path_factory.mktemp("cohere"), FAMILY)) as started:
        yield started.wait_until_ready()
        assert "Traceback" not in started.log()


@pytest.fixture(scope="module")
def co(qwen):
    with httpx.Client(**PLAIN_HTTP) as http:
        yield cohere.ClientV2(api_key="-", base_url=qwen.url, httpx_client=http)


def prompt_of(server, **fields):
    tokens = server.json(RENDER, fields)["token_ids"]
    return server.json("/detokenize", {"tokens": tokens})["prompt"]


def test_a_reply_with_thinking_text_and_calls_and_the_turn_after_it(qwen, co):
    ask = {"messages": user(FAMILY.reply), "tools": FUNCTIONS}
    reply = co.chat(model="", **ask)
    thought, text = reply.message.content
    assert (thought.thinking, text.text, reply.finish_reason) == (THOUGHT, TEXT, "TOOL_CALL")
    calls = [each.function for each in reply.message.tool_calls]
    assert [(each.name, json.loads(each.arguments)) for each in calls] == CALLS
    usage, tokens = qwen.json(CHAT, ask)["usage"], reply.usage.tokens
    assert tokens.input_tokens == usage["prompt_tokens"]
    assert tokens.output_tokens == usage["completion_tokens"]

    document = {"type": "document", "document": {"data": {"rain": None}}}
    result = {"role": "tool", "tool_call_id": reply.message.tool_calls[0].id, "content": [document]}
    history = [*ask["messages"], reply.message.dict(), result]
    prompt = prompt_of(qwen, messages=history, tools=FUNCTIONS)
    assert all(each in prompt for each in (THOUGHT, TEXT, '"days": 3', '{"rain": null}'))
    reply = co.chat(model="", messages=[*history, *user("Dry.")], tools=FUNCTIONS)
    assert (reply.message.content[0].text, reply.finish_reason) == ("Dry.", "COMPLETE")


def test_a_stream_adds_up_to_the_same(co):
    first, *events, last = co.chat_stream(model="", messages=user(FAMILY.reply), tools=FUNCTIONS)
    assert (first.type, first.delta.message.role) == ("message-start", "assistant")
    assert (last.type, last.delta.finish_reason) == ("message-end", "TOOL_CALL")
    edges = [(each.type, each.index) for each in events if not each.type.endswith("delta")]
    kinds, stages = ("content", "tool-call"), ("start", "end")
    assert edges == [(f"{kind}-{at}", i) for kind in kinds for i in (0, 1) for at in stages]
    texts, names, arguments = ["", ""], [], ["", ""]
    for each in events:
        if each.type == "content-delta":
            content = each.delta.message.content
            texts[each.index] += content.text if each.index else content.thinking
        elif each.type == "tool-call-start":
            names.append(each.delta.message.tool_calls.function.name)
        elif each.type == "tool-call-delta":
            arguments[each.index] += each.delta.message.tool_calls.function.arguments
    assert texts == [THOUGHT, TEXT]
    assert list(zip(names, map(json.loads, arguments), strict=True)) == CALLS


def test_the_fields_that_steer_a_reply(co):
    def ask(lines, **fields):
        return co.chat(model="", messages=user(lines), **fields)

    for fields, reason in ({"max_tokens": 2}, "MAX_TOKENS"), ({"stop_sequences": ["c"]}, "STOP"):
        reply = ask("abcd", **fields)
        assert reply.message.content[0].text == "ab" and reply.finish_reason.startswith(reason)
    reply = ask(f"<think>{'a' * 50}</think>Done", thinking={"type": "enabled", "token_budget": 7})
    assert reply.message.content[0].thinking == "a" * 7
    reply = ask('{"town": 1}', response_format={"type": "json_object", "json_schema": CITY})
    jsonschema.validate(json.loads(reply.message.content[-1].text), CITY)
    assert ask("No.", tools=FUNCTIONS[:1], tool_choice="REQUIRED").finish_reason == "TOOL_CALL"
    assert ask(FAMILY.reply, tools=FUNCTIONS, tool_choice="NONE").message.tool_calls is None


def test_documents_and_a_plan_reach_the_model(qwen):
    documents = ["Plain", {"id": "d", "data": {"title": "T"}}]
    messages = [*user("a"), {"role": "assistant", "tool_plan": "My plan", "content": "b"}]
    prompt = prompt_of(qwen, messages=messages, documents=documents)
    assert '{"text": "Plain"}\n{"id": "d", "title": "T"}' in prompt and "My plan" in prompt


def test_a_completion_goes_on_from_what_is_rendered(qwen):
    fields = {"k": 3, "p": 0.5, "response_format": {"type": "json_object"}, "stop_sequences": ["2"]}
    rendered = qwen.json(RENDER, {"messages": user('{"a":12}'), **fields})
    sampling = rendered["sampling_params"]
    assert (sampling["top_k"], sampling["top_p"]) == (3, 0.5)
    (choice,) = qwen.json(COMPLETIONS, {"prompt": rendered["token_ids"], **sampling})["choices"]
    assert choice["text"] == '{"a":1'


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"citation_options": {"mode": "ACCURATE"}}, "citation_options"),
        ({"safety_mode": "STRICT"}, "safety_mode"),
        ({"logprobs": True}, "logprobs"),
        ({"p": 2}, "p must"),
        ({"tool_choice": "REQUIRED"}, "tool_choice"),
        ({"tools": [{"function": {"name": []}}], "strict_tools": True}, "tools"),
        ({"response_format": {"type": "json_object", "schema": CITY}}, "response_format"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content[0]"),
        ({"messages": []}, "messages"),
    ],
    ids=str,
)
def test_a_refusal_names_the_field(qwen, fields, named):
    status, body = refusal(qwen, "/cohere/v2/chat", {"messages": user("a")} | fields)
    assert (status, list(body)) == (400, ["message"]) and body["message"].startswith(named)
