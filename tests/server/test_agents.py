"""What agents put in a conversation, and the prompt that each thing makes."""

import base64

import pytest

from stoker.errors import RequestError
from tests.server.orders import CHAT, MESSAGES, RESPONSES, order_taker

HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def take(tmp_path_factory):
    with order_taker(tmp_path_factory.mktemp("agents")) as take:
        yield lambda path, **body: take(path, body | {"max_tokens": 9})


def turns(order):
    """The prompt, from its first message on."""
    (prompt,) = order.prompts
    return prompt[min(prompt.find(x) for x in ("<user>", "<system>") if x in prompt) :]


def offered(order):
    return list(order.form.tools.schemas) if order.form else []


def said(role, *blocks, **fields):
    blocks = [{"type": "text", "text": x} if isinstance(x, str) else x for x in blocks]
    return {"role": role, "content": blocks, **fields}


def function(name, **fields):
    return {"type": "function", "name": name, **fields}


def test_a_document_has_its_title_and_context(take):
    source = {"type": "text", "media_type": "text/plain", "data": "Text"}
    document = {"type": "document", "source": source}
    assert turns(take(MESSAGES, messages=[said("user", document)])) == "<user>Text"
    titled = document | {"title": "Q3", "context": "A draft"}
    order = take(MESSAGES, messages=[said("user", titled)])
    assert turns(order) == "<user>Title: Q3\nContext: A draft\nText"


def test_a_file_of_text_is_read(take):
    file = {"filename": "a.txt", "file_data": "data:text/plain;base64,w6k="}
    chat = take(CHAT, messages=[said("user", {"type": "file", "file": file})])
    responses = take(RESPONSES, input=[said("user", {"type": "input_file", **file})])
    assert turns(chat) == turns(responses) == "<user>File: a.txt\né"


def test_notes_join_the_first_message(take):
    brief = "Keep your answers brief."
    assert turns(take(CHAT, messages=[HI], verbosity="low")) == f"<user>{brief}\n\nHi"
    assert turns(take(CHAT, messages=[HI], verbosity="medium")) == "<user>Hi"
    order = take(RESPONSES, input="Hi", instructions="Obey.", tools=[{"type": "web_search"}])
    assert turns(order) == "<system>Obey.\n\nThese tools cannot be used here: web_search.<user>Hi"


def test_the_items_that_change_codexs_tools(take):
    def update(**tools):
        return {"type": "configuration_update", "tools": tools}

    nullable = {"properties": {"a": {"const": None}}}
    members = [function("get", parameters=nullable), function("late", defer_loading=True)]
    space = {"type": "namespace", "name": "mcp", "description": "Mail", "tools": members}
    items = [{"type": "additional_tools", "role": "developer", "id": None, "tools": [space]}, HI]

    def tools(*more, top=()):
        return offered(take(RESPONSES, input=[*items, *more], tools=[function("run"), *top]))

    order = take(RESPONSES, input=items)
    assert order.form.tools.schemas == {"mcp__get": nullable}
    assert turns(order) == "<user>The tools whose names begin with mcp__: Mail\n\nHi"
    assert tools(top=[{"type": "tool_search"}]) == ["run", "mcp__get", "mcp__late"]
    found = {"type": "tool_search_output", "call_id": "c", "tools": [space]}
    assert tools(found) == ["run", "mcp__get", "mcp__late"]
    whole, one = {"type": "namespace", "name": "mcp"}, function("get", namespace="mcp")
    assert tools(update(remove=[whole])) == ["run"]
    assert tools(update(remove=[whole]), update(add=[{"reference": one}])) == ["run", "mcp__get"]
    assert tools(update(replace=[{"definition": function("new")}])) == ["new"]
    assert tools(update(replace=[{"reference": whole}])) == ["mcp__get", "mcp__late"]
    assert tools(update(replace=[])) == []


def test_a_message_between_codexs_agents(take):
    parts = [
        {"type": "input_text", "text": "Payload:"},
        {"type": "encrypted_content", "encrypted_content": "Count."},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    assert (
        turns(take(RESPONSES, input=[item])) == "<user>From: /root\nTo: /root/a\nPayload:\nCount."
    )


def test_what_a_hosted_tool_did_is_a_call_and_its_result(take):
    run = {"type": "file_search_call", "id": "a", "queries": ["q"], "results": [{"text": "R"}]}
    use = {"type": "server_tool_use", "id": "a", "name": "file_search", "input": {"queries": ["q"]}}
    result = {"type": "web_search_tool_result", "tool_use_id": "a"}
    result["content"] = {"results": [{"text": "R", "encrypted_content": "x"}]}
    answer = said("assistant", "So.")
    assert (
        turns(take(RESPONSES, input=[HI, run, answer, HI]))
        == turns(take(MESSAGES, messages=[HI, said("assistant", use, result, "So."), HI]))
        == '<user>Hi<assistant><tool_call>{"name": "file_search", "arguments": {"queries": ["q"]}}'
        '</tool_call><tool>{"results": [{"text": "R"}]}<assistant>So.<user>Hi'
    )


def test_the_blocks_that_change_claude_codes_tools(take):
    def change(kind, **tool):
        return said("system", {"type": f"tool_{kind}", "tool": tool})

    def order(*more, top=(), **fields):
        tools = [{"name": "run"}, {"name": "late", "defer_loading": True}, *top]
        return take(MESSAGES, messages=[HI, *more], tools=tools, **fields)

    assert offered(order()) == ["run"]
    added = order(change("addition", type="tool_reference", name="late"))
    assert (offered(added), turns(added)) == (["run", "late"], "<user>Hi")
    reference = {"type": "tool_reference", "tool_name": "late"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [reference]}
    assert offered(order(said("user", result))) == ["run", "late"]
    assert offered(order(top=[{"type": "tool_search_tool_bm25"}])) == ["run", "late"]
    assert offered(order(tool_choice={"type": "tool", "name": "late"})) == ["late"]
    assert offered(order(change("removal", type="tool_reference", name="run"))) == []
    schema = {"properties": {"a": {"const": None}}}
    anew = change("addition", definition={"name": "run", "input_schema": schema})
    assert order(anew).form.tools.schemas == {"run": schema}


def test_a_reminder_can_be_cleared_and_a_summary_replaces_its_past(take):
    reminder = said("system", "Mind.", clear_at="next_user_message")
    history = [HI, reminder, said("assistant", "Yes"), HI]
    assert turns(take(MESSAGES, messages=history[:2])) == "<user>Hi\nMind."
    assert turns(take(MESSAGES, messages=history)) == "<user>Hi<assistant>Yes<user>Hi"
    summary = said("assistant", {"type": "compaction", "content": "We met."})
    order = take(MESSAGES, system="Obey.", messages=[*history, summary, HI])
    assert turns(order) == "<system>Obey.<user>A summary of the conversation so far:\nWe met.\nHi"


def test_old_thinking_is_cleared_on_request(take):
    thoughts = [said("assistant", {"type": "thinking", "thinking": x}, "So") for x in "XY"]
    messages = [HI, thoughts[0], HI, thoughts[1], HI]

    def kept(**fields):
        edits = [{"type": "clear_thinking_20251015", **fields}]
        order = take(MESSAGES, messages=messages, context_management={"edits": edits})
        return [each for each in "XY" if each in turns(order)]

    assert kept() == ["Y"]
    assert kept(keep="all") == kept(keep={"type": "thinking_turns", "value": 2}) == ["X", "Y"]
    items = [{"type": "reasoning", "summary": [{"text": x}]} for x in "XY"]
    order = take(
        RESPONSES, input=[HI, items[0], HI, items[1]], reasoning={"context": "current_turn"}
    )
    assert [each for each in "XY" if each in turns(order)] == ["Y"]


def test_old_results_are_cleared_on_request(take):
    messages = [HI]
    for name in "ABC":
        use = {"type": "tool_use", "id": name, "name": name, "input": {"a": f"in{name}"}}
        result = {"type": "tool_result", "tool_use_id": name, "content": f"out{name}" * 50}
        messages += [said("assistant", use), said("user", result)]

    def lost(size=100, unit="input_tokens", **fields):
        edit = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}}
        edits = [edit | {"trigger": {"type": unit, "value": size}, **fields}]
        prompt = turns(take(MESSAGES, messages=messages, context_management={"edits": edits}))
        return [x + name for name in "ABC" for x in ("in", "out") if x + name not in prompt]

    assert lost() == lost(2, "tool_uses") == ["outA", "outB"]
    assert lost(5000) == lost(3, "tool_uses") == []
    assert lost(clear_at_least={"type": "input_tokens", "value": 500}) == []
    assert lost(exclude_tools=["A"], clear_tool_inputs=True) == ["inB", "outB"]
    assert lost(clear_tool_inputs=["A"]) == ["inA", "outA", "outB"]


def test_strict_is_passed_on(take):
    tools = [function("a", strict=True), function("b", strict=False), function("c")]
    orders = [
        take(CHAT, messages=[HI], tools=[{"function": each} for each in tools]),
        take(RESPONSES, input="Hi", tools=tools),
        take(MESSAGES, messages=[HI], tools=[each | {"type": "custom"} for each in tools]),
    ]
    assert [each.form.tools.strict for each in orders] == [{"a"}] * 3
    with pytest.raises(RequestError, match="strict must be true or false"):
        take(RESPONSES, input="Hi", tools=[function("a", strict="yes")])


PDF = base64.b64encode(b"%PDF-1.7").decode()
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": ["a", {"type": "song"}]}
SEALED = {"type": "encrypted_content", "encrypted_content": "gAAAAABo"}
CALL = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "[1]"}


@pytest.mark.parametrize(
    ("path", "fault", "words"),
    [
        (MESSAGES, said("user", "a", {"type": "song"}), "messages[2].content[1] is an incomplete"),
        (MESSAGES, said("user", "a", RESULT), "messages[2].content[1].content[1] is"),
        (MESSAGES, said("system", {"type": "tool_addition"}), "messages[2].content[0] is"),
        (RESPONSES, {"type": "song"}, "input[2] is an incomplete or unsupported 'song'"),
        (RESPONSES, CALL, "input[2] has arguments"),
        (RESPONSES, {"type": "agent_message", "content": [SEALED]}, "input[2].content[0] is encr"),
        (RESPONSES, said("user", {"type": "input_file", "file_data": PDF}), "input[2].content[0]"),
        (RESPONSES, said("user", {"type": "input_file", "file_id": "a"}), "input[2].content[0]"),
        (RESPONSES, said("user", {"type": "input_image", "file_id": "a"}), "input[2].content[0]"),
        (CHAT, said("user", {"type": "file", "file": {"file_id": "a"}}), "messages[2].content[0]"),
    ],
)
def test_an_error_names_its_place_in_the_body(take, path, fault, words):
    field = "input" if path == RESPONSES else "messages"
    with pytest.raises(RequestError) as caught:
        take(path, **{field: [HI, HI, fault]})
    assert (str(caught.value)[: len(words)], caught.value.param) == (words, field)
