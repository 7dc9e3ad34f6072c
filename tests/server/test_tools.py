"""Tools and reasoning on the three chat APIs, through the official clients."""

import json
from contextlib import ExitStack, contextmanager
from functools import cache

import anthropic
import jsonschema
import openai
import pydantic
import pytest

from tests.server.actor import ACTOR, cue, write_family
from tests.server.harness import CHAT, launch
from tests.text.families import CALLS, FAMILIES, TEXT, THOUGHT, TOOLS

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PLAIN_HTTP = {"trust_env": False, "verify": False}  # loading certificates is slow
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
    "additionalProperties": False,
}


class Chat:
    """Each API's `ask` gives reasoning, text, calls and the finish, and extends the history."""

    called, cut = "tool_calls", "length"

    def __init__(self, server, tools):
        self.server, self.schemas = server, tools
        self.model = server.json("/v1/models")["data"][0]["id"]

    @contextmanager
    def client(self):
        http = openai.DefaultHttpxClient(**PLAIN_HTTP)
        with openai.OpenAI(base_url=f"{self.server.url}/v1", api_key="-", http_client=http) as made:
            yield made

    def ask(self, history, stream, limit=900, forced=None):
        tools = [
            {"type": "function", "function": {"name": name, "parameters": each, "strict": False}}
            for name, each in self.schemas.items()
        ]
        choice = {"type": "function", "function": {"name": forced}} if forced else "auto"
        ask = {"model": self.model, "messages": history, "tools": tools, "tool_choice": choice}
        ask |= {"max_tokens": limit, "temperature": 0}
        with self.client() as client:
            if stream:
                with client.chat.completions.stream(**ask) as events:
                    (choice,) = events.until_done().current_completion_snapshot.choices
            else:
                (choice,) = client.chat.completions.create(**ask).choices
        message = choice.message.model_dump()
        assert message.get("reasoning") == message.get("reasoning_content")
        calls = choice.message.tool_calls or []
        history.append(message)
        history += [{"role": "tool", "tool_call_id": x.id, "content": "Sunny"} for x in calls]
        calls = [(each.function.name, each.function.arguments) for each in calls]
        return message.get("reasoning") or "", message["content"] or "", calls, choice.finish_reason


class Responses(Chat):
    called, cut = "completed", "incomplete"

    def ask(self, history, stream, limit=900, forced=None):
        tools = [{"type": "function", "name": k, "parameters": v} for k, v in self.schemas.items()]
        choice = {"type": "function", "name": forced} if forced else "auto"
        ask = {"model": self.model, "input": history, "tools": tools, "tool_choice": choice}
        ask |= {"max_output_tokens": limit, "temperature": 0}
        with self.client() as client:
            if stream:
                with client.responses.stream(**ask) as events:
                    seen = list(events)
                reply = seen[-1].response
                assert [each.sequence_number for each in seen] == list(range(len(seen)))
                deltas = "".join(each.delta for each in seen if each.type.endswith(".delta"))
                assert deltas == "".join(
                    x.arguments if x.type == "function_call" else x.content[0].text
                    for x in reply.output
                )
            else:
                reply = client.responses.create(**ask)
                type(reply).model_validate(reply.model_dump())
        calls = [each for each in reply.output if each.type == "function_call"]
        history += [each.model_dump(warnings=False) for each in reply.output]
        result = {"type": "function_call_output", "output": "Sunny"}
        history += [result | {"call_id": each.call_id} for each in calls]
        thought = "".join(x.content[0].text for x in reply.output if x.type == "reasoning")
        assert bool(reply.usage.output_tokens_details.reasoning_tokens) >= bool(thought)
        return thought, reply.output_text, [(x.name, x.arguments) for x in calls], reply.status


class Messages(Chat):
    called, cut = "tool_use", "max_tokens"

    @contextmanager
    def client(self):
        http = anthropic.DefaultHttpxClient(**PLAIN_HTTP)
        with anthropic.Anthropic(base_url=self.server.url, api_key="-", http_client=http) as made:
            yield made

    def ask(self, history, stream, limit=900, forced=None):
        tools = [{"name": name, "input_schema": each} for name, each in self.schemas.items()]
        choice = {"type": "tool", "name": forced} if forced else {"type": "auto"}
        ask = {"model": self.model, "messages": history, "tools": tools, "tool_choice": choice}
        with self.client() as client:
            counted = client.messages.count_tokens(**ask).input_tokens
            ask |= {"max_tokens": limit, "extra_body": {"temperature": 0}}
            if stream:
                with client.messages.stream(**ask) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(**ask)
                type(reply).model_validate(reply.model_dump())
        cached = reply.usage.cache_read_input_tokens, reply.usage.cache_creation_input_tokens
        assert counted == reply.usage.input_tokens + sum(filter(None, cached))
        calls = [each for each in reply.content if each.type == "tool_use"]
        history.append({"role": "assistant", "content": reply.content})
        results = [{"type": "tool_result", "tool_use_id": x.id, "content": "Sunny"} for x in calls]
        history += [{"role": "user", "content": results}] if results else []
        thought, text = (
            "".join(getattr(x, key, "") for x in reply.content) for key in ("thinking", "text")
        )
        return thought, text, [(x.name, json.dumps(x.input)) for x in calls], reply.stop_reason


APIS = [Chat, Responses, Messages]


@pytest.fixture(scope="module")
def actors(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def start(name):
            folder = write_family(tmp_path_factory.mktemp(name), FAMILIES[name])
            flags = ["--responses-store-bytes", "8000"]
            started = stack.enter_context(launch(ACTOR, folder, *flags)).wait_until_ready()
            stack.callback(lambda: "Traceback" in started.log() and pytest.fail(started.log()))
            return started

        yield start


@pytest.fixture
def qwen(actors):
    return actors("hermes")


def user(lines):
    return [{"role": "user", "content": cue(lines)}]


def refusal(server, path, body, **options):
    status, data = server.request(path, body, **options)
    return status, json.loads(data)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x == "hermes" else pytest.mark.slow) for x in FAMILIES]
)
def test_each_format_through_the_whole_stack(actors, name, api):
    family, api = FAMILIES[name], api(actors(name), TOOLS)
    for stream in (False, True):
        history = user(family.reply)
        thought, text, calls, finish = api.ask(history, stream)
        assert (thought, text, finish) == (THOUGHT if family.thinking else "", TEXT, api.called)
        assert [(name, json.loads(each)) for name, each in calls] == CALLS[: family.num_calls]
    history += user(family.thinking + family.answer_header + "It is sunny.")
    assert api.ask(history, True)[:3] == (thought, "It is sunny.", [])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_a_call_that_is_cut_is_no_content(qwen, api, stream):
    api, reply = api(qwen, TOOLS), FAMILIES["hermes"].reply
    for limit, num_calls in [(55, 0), (110, 1)]:
        _, text, calls, finish = api.ask(user(reply), stream, limit)
        assert (text, len(calls), finish) == (TEXT, num_calls, api.cut)


@pytest.mark.parametrize(
    "api", [Chat, *(pytest.param(x, marks=pytest.mark.slow) for x in APIS[1:])]
)
def test_a_round_trip_with_the_real_model(server, api):
    api = api(server, {"get_weather": CITY})
    history = [{"role": "user", "content": "What is the weather in Paris?"}]
    _, text, ((name, arguments),), _ = api.ask(history, True, 60, forced="get_weather")
    assert (text, name) == ("", "get_weather")
    jsonschema.validate(json.loads(arguments), CITY)
    assert any(api.ask(history, True, 12)[1:3])


def chat_reply(server, lines, **fields):
    tools = [
        {"type": "function", "function": {"name": k, "parameters": v}} for k, v in TOOLS.items()
    ]
    (choice,) = server.json(CHAT, {"messages": user(lines), "tools": tools, **fields})["choices"]
    names = [each["function"]["name"] for each in choice["message"].get("tool_calls", ())]
    return choice["message"]["content"], names, choice["finish_reason"]


def test_a_chat_counts_its_reasoning_tokens_as_responses_do(qwen):
    asked = user(FAMILIES["hermes"].thinking + "It is sunny.")
    expected = qwen.json(RESPONSES, {"input": asked})["usage"]["output_tokens_details"]
    body = {"messages": asked, "include_reasoning": False}
    usage = qwen.json(CHAT, body)["usage"]
    assert usage["completion_tokens_details"] == expected
    assert 0 < expected["reasoning_tokens"] < usage["completion_tokens"]
    last = qwen.stream(CHAT, body | {"stream_options": {"include_usage": True}})[-1]
    assert last["usage"] == usage


def test_the_older_functions_give_one_function_call(qwen):
    functions = [{"name": name, "parameters": schema} for name, schema in TOOLS.items()]
    history = user(FAMILIES["hermes"].reply)
    asked = {"model": Chat(qwen, TOOLS).model, "messages": history, "functions": functions}
    with Chat(qwen, TOOLS).client() as client:
        [choice] = client.chat.completions.create(**asked).choices
        call = choice.message.function_call
        assert (call.name, json.loads(call.arguments)) == CALLS[0]
        assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)

        chunks = client.chat.completions.create(**asked, stream=True)
        parts = [part for each in chunks if (part := each.choices[0].delta.function_call)]
        assert (parts[0].name, "".join(x.arguments for x in parts)) == (call.name, call.arguments)

        history += [choice.message, {"role": "function", "name": call.name, "content": "Sunny"}]
        history += user("No.")
        [forced] = client.chat.completions.create(**asked, function_call={"name": "get"}).choices
        assert (forced.message.function_call.name, forced.finish_reason) == ("get", "stop")


def test_tool_choice(qwen):
    reply, only_get = FAMILIES["hermes"].reply, [{"type": "function", "function": {"name": "get"}}]
    assert chat_reply(qwen, "No.") == ("No.", [], "stop")
    assert chat_reply(qwen, "No.", tool_choice=only_get[0]) == (None, ["get"], "stop")
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": only_get}}
    assert chat_reply(qwen, "No.", tool_choice=allowed) == (None, ["get"], "tool_calls")
    one = (TEXT, ["get_weather"], "tool_calls")
    assert chat_reply(qwen, reply, parallel_tool_calls=False) == one
    assert chat_reply(qwen, reply, tool_choice="none")[1:] == ([], "stop")
    assert chat_reply(qwen, "<tool_call>Oops")[1:] == (["get"], "tool_calls")


def test_reasoning_fields(qwen):
    ask = {"messages": user("<think>a</think>b")}

    def message(**fields):
        (choice,) = qwen.json(CHAT, ask | fields)["choices"]
        return choice["message"]["reasoning_content"], choice["message"]["content"]

    assert message() == ("a", "b")
    assert message(include_reasoning=False) == (None, "b")
    assert message(stop="</think>") == ("a", None)
    assert message(reasoning_effort="none") == (None, "<think>a</think>b")
    chunks = qwen.stream(CHAT, ask | {"n": 2})
    assert len(chunks) == 2 * (1 + 5)  # the role, and each token
    begun = [*user("a</think>b"), {"role": "assistant", "content": "<think>So "}]
    assert message(messages=begun, continue_final_message=True) == ("a", "b")


def test_structured_text_follows_the_reasoning(qwen):
    class Answer(pydantic.BaseModel):
        ok: bool

    ask = user('<think>Hm</think>{"ok": true, "more": 1}')
    with Responses(qwen, {}).client() as client:
        reply = client.responses.parse(model="", input=ask, text_format=Answer)
    assert (reply.output[0].content[0].text, reply.output_parsed) == ("Hm", Answer(ok=True))
    with Messages(qwen, {}).client() as client:
        reply = client.messages.parse(model="", messages=ask, max_tokens=99, output_format=Answer)
    assert (reply.content[0].thinking, reply.parsed_output) == ("Hm", Answer(ok=True))


def test_stored_responses(qwen):
    first = qwen.json(RESPONSES, {"input": cue("One"), "instructions": "Be brief."})
    path = f"{RESPONSES}/{first['id']}"
    assert qwen.json(path) == first
    (item,) = first["output"]
    counts = {
        qwen.json(RESPONSES, ask | {"store": False})["usage"]["input_tokens"]
        for ask in (
            {"input": user("Two"), "previous_response_id": first["id"]},
            {"input": [*user("One"), item, *user("Two")]},
            {"input": [*user("One"), {"type": "item_reference", "id": item["id"]}, *user("Two")]},
        )
    }
    assert len(counts) == 1
    assert qwen.json(path, method="DELETE")["deleted"]
    assert refusal(qwen, path, None)[0] == 404
    status, body = refusal(qwen, RESPONSES, {"input": "a", "previous_response_id": first["id"]})
    assert (status, body["error"]["param"]) == (404, "previous_response_id")


def test_a_reference_needs_no_type(qwen):
    (item,) = qwen.json(RESPONSES, {"input": cue("One")})["output"]
    replies = [
        qwen.json(RESPONSES, {"input": [x, *user("Two")]}) for x in (item, {"id": item["id"]})
    ]
    assert replies[0]["usage"]["input_tokens"] == replies[1]["usage"]["input_tokens"]


def test_the_store_is_bounded(qwen):
    ids = [qwen.json(RESPONSES, {"input": "x" * 2000 + cue("a")})["id"] for _ in range(3)]
    assert [qwen.request(f"{RESPONSES}/{each}")[0] for each in ids] == [404, 200, 200]
    assert not qwen.json(RESPONSES, {"input": "x" * 7500 + cue("a")})["store"]
    assert qwen.request(f"{RESPONSES}/{ids[1]}")[0] == 200


def test_what_codex_sends(qwen):
    def said(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    lines = (
        '<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}</tool_call>'
        '<tool_call>{"name": "mcp__get", "arguments": {}}'
    )
    ask = {
        "instructions": "You are an agent.",
        "input": [said("developer", "Rules"), said("user", "Files"), said("user", cue(lines))],
        "tools": [
            {"type": "custom", "name": "patch", "format": {"definition": "start: /.*/"}},
            {"type": "namespace", "name": "mcp", "tools": [{"type": "function", "name": "get"}]},
            {"type": "web_search"},
        ],
        "reasoning": {"effort": None, "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "k",
        "text": {"verbosity": "low"},
        "max_output_tokens": 10**5,
        "store": False,
    }
    patch, get = qwen.json(RESPONSES, ask)["output"]
    assert (patch["type"], patch["input"]) == ("custom_tool_call", "a\nb")
    assert (get["namespace"], get["name"]) == ("mcp", "get")
    result = {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": cue("Done")}
    ask["input"] += [{"type": "reasoning", "summary": [], "content": None}, patch, get, result]
    assert qwen.json(RESPONSES, ask)["output"][0]["content"][0]["text"] == "Done"
    assert qwen.log().count("'web_search' are left out") == 1


def test_what_claude_code_sends(qwen):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    use = {"type": "tool_use", "id": "t", "name": "get", "input": {"a": None}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": [text("No")], "is_error": True}
    ask = {
        "system": [text("x-anthropic-billing-header: cch=1"), text("You are an agent.")],
        "messages": [
            {"role": "user", "content": [text("Hi")]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
            {"role": "user", "content": [result, text(cue("Yes. No."))]},
            {"role": "system", "content": "A reminder"},
        ],
        "tools": [
            {"name": "get", "input_schema": {}},
            {"type": "web_search_20250305", "name": "w"},
        ],
        "thinking": {"type": "enabled", "budget_tokens": 31999},
        "metadata": {"user_id": "u"},
        "context_management": {"edits": []},
        "stop_sequences": [" No"],
        "max_tokens": 32000,
    }
    reply = qwen.json(f"{MESSAGES}?beta=true", ask)
    assert reply["content"] == [{"type": "text", "text": "Yes."}]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", " No")
    counted = qwen.json(f"{MESSAGES}/count_tokens", ask | {"system": "You are an agent."})
    assert counted["input_tokens"] == reply["usage"]["input_tokens"]
    in_one = {"system": "x-anthropic-billing-header: cch=2\nYou are an agent."}
    assert qwen.json(f"{MESSAGES}/count_tokens", ask | in_one) == counted


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"max_tokens": None}, 400, "max_tokens is required"),
        ({"messages": []}, 400, "messages"),
        ({"model": "other"}, 404, "does not exist"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, 400, "tool_choice"),
        ({"tools": [{"input_schema": {}}]}, 400, "tools"),
        ({"messages": [{"role": "user", "content": "x" * 9000}]}, 400, "prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, 400, "incomplete"),
        ({"messages": [{"role": "user", "content": [{"type": "song"}]}]}, 400, "'song'"),
    ],
)
def test_errors_in_anthropics_shape(qwen, fields, status, words):
    found, body = refusal(qwen, MESSAGES, {"messages": user("a"), "max_tokens": 9} | fields)
    kind = "not_found_error" if status == 404 else "invalid_request_error"
    assert (found, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"input": []},
        {"input": [{"type": "computer_call"}]},
        {"input": [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "["}]},
        {"input": [{"role": "user", "content": 1}, {"role": "user", "content": [2]}]},
        {"tools": [{"type": "function"}]},
        {"tool_choice": {"type": "web_search"}},
        {"text": {"format": {"type": "json_schema", "schema": {"type": "integre"}}}},
        {"max_output_tokens": 0},
        {"top_logprobs": 21},
        {"n": 2},
    ],
    ids=str,
)
def test_a_bad_response_request_names_its_field(qwen, fields):
    status, body = refusal(qwen, RESPONSES, {"input": "a"} | fields)
    assert (status, [body["error"]["param"]]) == (400, list(fields))


@pytest.mark.parametrize(("path", "last"), [(RESPONSES, "response.failed"), (MESSAGES, "error")])
def test_a_failure_in_mid_stream_is_the_last_event(parrot, path, last):
    """The parrot heeds no mask."""
    ask = {"input": "a", "messages": user("a"), "max_tokens": 9, "regex": "xy", "stream": True}
    name, data = parrot.request(path, ask)[1].decode().split("\n\n")[-2].split("\n")
    assert name == f"event: {last}" and "cannot follow its grammar" in data
