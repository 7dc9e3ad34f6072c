"""Budgets, overflows and cut calls on the three chat APIs, through the official clients."""

import json
import re

import anthropic
import openai
import pytest

from tests.server.actor import ACTOR, cue, write_family
from tests.server.harness import CHAT, COMPLETIONS, launch
from tests.server.test_tools import APIS, MESSAGES, RESPONSES, Chat, Messages, refusal, user
from tests.text.families import FAMILIES, TOOLS

PONDERING = user(f"<think>{'a' * 50}</think>Done")
TOO_LONG = [{"role": "user", "content": "x" * 9000}]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("dialects"), FAMILIES["hermes"])
    with launch(ACTOR, folder, "--enable-prompt-tokens-details") as started:
        yield started.wait_until_ready()
        assert "Traceback" not in started.log()


@pytest.fixture(scope="module")
def gpt(qwen):
    with Chat(qwen, {}).client() as client:
        yield client


@pytest.fixture(scope="module")
def claude(qwen):
    with Messages(qwen, {}).client() as client:
        yield client


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 7},
        {"thinking_budget_tokens": 7, "reasoning_budget_tokens": 7},
        {"thinking_budget": 7},
        {"max_thinking_tokens": 7},
        {"custom_params": {"thinking_budget": 7}},
        {"reasoning": {"max_tokens": 7}},
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
    ],
    ids=str,
)
def test_a_thinking_budget_in_each_spelling(gpt, fields):
    (choice,) = gpt.chat.completions.create(model="", messages=PONDERING, extra_body=fields).choices
    assert (choice.message.reasoning, choice.finish_reason) == ("a" * 7, "stop")
    reply = gpt.responses.create(model="", input=PONDERING, extra_body=fields)
    assert (reply.output[0].content[0].text, reply.status) == ("a" * 7, "completed")


def test_a_thinking_budget_on_the_other_routes(qwen, claude):
    ask = {"model": "", "messages": PONDERING, "max_tokens": 20}
    with claude.messages.stream(**ask, thinking={"type": "enabled", "budget_tokens": 7}) as events:
        reply = events.get_final_message()
    assert (reply.content[0].thinking, reply.stop_reason) == ("a" * 7, "end_turn")
    raw = qwen.json("/generate", {"text": PONDERING[0]["content"], "max_thinking_tokens": 7})
    assert raw["text"] == f"<think>{'a' * 7}</think>"
    status, body = refusal(qwen, CHAT, ask | {"thinking_budget": 1, "max_thinking_tokens": 2})
    assert (status, body["error"]["param"]) == (400, "thinking_budget")


def test_a_message_stream_tells_of_the_cache_from_its_start(claude):
    ask = {"model": "", "messages": user("Something new, and longer than a page."), "max_tokens": 5}
    size = claude.messages.count_tokens(model="", messages=ask["messages"], system="!").input_tokens

    def split():
        first, *_, last, _ = claude.messages.create(**ask, system="!", stream=True)
        names = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
        counts = [getattr(first.message.usage, name) for name in names]
        assert counts == [getattr(last.usage, name) for name in names]
        assert (first.message.usage.output_tokens, sum(counts)) == (0, size)
        return counts

    assert split() == [size % 16, 0, size // 16 * 16]
    assert split()[1] == (size - 1) // 16 * 16


def test_thinking_is_off_even_where_the_template_has_no_switch(tmp_path):
    ask = {"messages": user("aaa</think>Done"), "max_tokens": 20}
    with launch(ACTOR, write_family(tmp_path, FAMILIES["qwen_xml"])) as started:
        server = started.wait_until_ready()
        assert server.json(MESSAGES, ask)["content"][0]["type"] == "thinking"
        for kind in ("disabled", "between_tools"):
            reply = server.json(MESSAGES, ask | {"thinking": {"type": kind}})
            assert [each["type"] for each in reply["content"]] == ["text"]

        def reasoning(**fields):
            return server.json(CHAT, ask | fields)["choices"][0]["message"]["reasoning"]

        assert reasoning(reasoning_effort="none") is None
        for name in ("enable_thinking", "thinking"):
            assert reasoning(chat_template_kwargs={name: False}) is None
        assert {reasoning(reasoning=x) for x in (False, "none")} == {None}
        assert {reasoning(reasoning=x) for x in (True, "high")} == {"aaa"}
        assert [reasoning(thinking=x) for x in ("auto", "disabled")] == ["aaa", None]


def test_an_overflow_is_told_as_each_client_expects(qwen, gpt, claude):
    for ask in (
        lambda: gpt.chat.completions.create(model="", messages=TOO_LONG),
        lambda: gpt.chat.completions.create(model="", messages=TOO_LONG, stream=True),
        lambda: gpt.responses.create(model="", input=TOO_LONG),
        lambda: list(gpt.responses.create(model="", input=TOO_LONG, stream=True)),
    ):
        with pytest.raises(openai.APIError) as caught:
            ask()
        assert caught.value.code == "context_length_exceeded"
    _, data = qwen.request(RESPONSES, {"input": TOO_LONG, "stream": True})
    last = json.loads(data.rpartition(b"data: ")[2])
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    size = claude.messages.count_tokens(model="", messages=TOO_LONG).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"too long: {size} tokens > 8191 maximum"):
        claude.messages.create(model="", messages=TOO_LONG, max_tokens=9)
    assert "truncate" not in refusal(qwen, "/generate", {"text": "x" * 9000})[1]["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_a_cut_call_may_come_back(qwen, api, stream):
    api, history = api(qwen, TOOLS), user(FAMILIES["hermes"].reply)
    _, _, calls, finish = api.ask(history, stream, 110)
    assert (len(calls), finish) == (1, api.cut)
    history += user("Again.")
    assert api.ask(history, stream)[1] == "Again."


def test_a_thread_is_refused_so_that_claude_code_sends_it_whole(claude):
    ask = {"model": "", "messages": user("Yes"), "max_tokens": 9}
    first = claude.beta.messages.create(**ask, extra_body={"thread": {"type": "create"}})
    thread = {"type": "continue", "previous_message_id": first.id}
    with pytest.raises(anthropic.BadRequestError) as caught:
        claude.beta.messages.create(**ask, extra_body={"thread": thread})
    assert caught.value.body["error"]["details"] == {"error_code": "thread_unsupported_request"}


def test_an_image_for_a_model_of_text_names_its_message(qwen):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    ask = {"system": "Obey.", "messages": [{"role": "user", "content": [image]}], "max_tokens": 9}
    assert refusal(qwen, MESSAGES, ask)[1]["error"]["message"].startswith("messages[0].content[0]")


def test_the_clients_own_tool_search(gpt):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    items = user('<tool_call>{"name": "tool_search", "arguments": {"query": "mail"}}')
    with gpt.responses.stream(model="", input=items, tools=[search]) as events:
        (call,) = events.get_final_response().output
    assert (call.type, call.execution, call.arguments) == (
        "tool_search_call",
        "client",
        {"query": "mail"},
    )
    found = [{"type": "function", "name": "mail", "defer_loading": True}]
    items += [call, {"type": "tool_search_output", "call_id": call.call_id, "tools": found}]
    items += user('<tool_call>{"name": "mail", "arguments": {}}')
    assert gpt.responses.create(model="", input=items, tools=[search]).output[0].name == "mail"


def test_a_custom_tool_in_a_chat(qwen, gpt):
    tools = [{"type": "custom", "custom": {"name": "patch"}}, {"function": {"name": "get"}}]
    messages = user(
        '<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}</tool_call>'
        '<tool_call>{"name": "get", "arguments": {}}'
    )
    (choice,) = gpt.chat.completions.create(model="", messages=messages, tools=tools).choices
    patch, get = choice.message.tool_calls
    assert (patch.custom.input, get.function.arguments) == ("a\nb", "{}")
    chunks = qwen.stream(CHAT, {"messages": messages, "tools": tools})
    first, *rest = (x for each in chunks for x in each["choices"][0]["delta"].get("tool_calls", ()))
    assert (first["index"], first["custom"]) == (0, {"name": "patch", "input": "a\nb"})
    assert {each["index"] for each in rest} == {1}


@pytest.mark.parametrize("path", [CHAT, "/generate"])
def test_extra_key_divides_the_prefix_cache(qwen, path):
    text = path * 20 + cue("a")

    def hits(**keys):
        body = {"text": text} if path != CHAT else {"messages": [{"role": "user", "content": text}]}
        return bool(re.search(rb'"cached_tokens":[1-9]', qwen.request(path, body | keys)[1]))

    circles = [{}, {"extra_key": "a"}, {"cache_salt": "a"}, {"extra_key": "a", "cache_salt": "a"}]
    assert [hits(**each) for each in circles * 2] == [False] * 4 + [True] * 4


def test_an_unknown_field_is_named_in_the_log_once(qwen):
    for _ in range(2):
        qwen.json(CHAT, {"messages": user("a"), "typical_p": 0.5, "service_tier": "auto"})
    assert (qwen.log().count("typical_p"), qwen.log().count("service_tier")) == (1, 0)


def test_the_top_logprobs_are_the_likeliest_whatever_is_drawn(server):
    wild = {"temperature": 2, "seed": 0, "max_tokens": 12, "return_tokens_as_token_ids": True}
    ask = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 1}
    reply = server.json(CHAT, ask | wild | {"return_token_ids": True})
    drawn = reply["choices"][0]["logprobs"]["content"]
    ids = reply["prompt_token_ids"] + reply["choices"][0]["token_ids"]
    scored = server.json(COMPLETIONS, {"prompt": ids, "max_tokens": 1, "prompt_logprobs": 1})
    likeliest = [
        f"token_id:{max(each, key=lambda key: each[key]['logprob'])}"
        for each in scored["choices"][0]["prompt_logprobs"][-len(drawn) :]
    ]
    assert likeliest != [each["token"] for each in drawn]
    assert [[x["token"] for x in each["top_logprobs"]] for each in drawn] == [
        [x] for x in likeliest
    ]
    ask = {"prompt": reply["prompt_token_ids"], "logprobs": 1}
    tops = server.json(COMPLETIONS, ask | wild)["choices"][0]["logprobs"]["top_logprobs"]
    assert [max(each, key=each.get) for each in tops] == likeliest
    ask = {"input_ids": reply["prompt_token_ids"], "return_logprob": True, "top_logprobs_num": 1}
    ask["sampling_params"] = {"temperature": 2, "sampling_seed": 0, "max_new_tokens": 12}
    tops = server.json("/generate", ask)["meta_info"]["output_top_logprobs"]
    assert [f"token_id:{key}" for ((_, key, _),) in tops] == likeliest
