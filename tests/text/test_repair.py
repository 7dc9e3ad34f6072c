"""Whatever a template leaves out reaches the model in another way, or is refused."""

import pytest

from stoker.errors import RequestError
from stoker.text.templates.messages import normalise_messages
from tests.text.test_control_tokens import Model, said
from tests.text.vocabularies import byte_level

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
ASKED, CALLED = said("Ask"), said(None, "assistant", tool_calls=[CALL])
SYSTEM, RESULT = said("Rule", "system"), said("Got", "tool", tool_call_id="1")


def showing(*roles, content="{{ m.content }}", before=""):
    """A template that knows only these roles."""
    return (
        f"{before}{{% for m in messages if m.role in {roles} %}}[{{{{ m.role }}}}]"
        "{% for c in m.tool_calls %}{{ c.function.name }}()"
        f"{{% else %}}{content}{{% endfor %}}{{% endfor %}}"
    )


ALL = ("system", "user", "assistant", "tool")
OWN_ROLES, NO_SYSTEM = showing(*ALL), showing(*ALL[1:])
FIRST_SYSTEM = showing(*ALL[1:], before="{{ messages[0].content if messages[0].role == 'system' }}")
# As Mistral Nemo's: the system prompt opens the last message, if that is the user's.
LAST_TURN = showing(
    *ALL[1:],
    content="{{ messages[0].content ~ '+' if m is sameas messages[-1] and m.role == 'user' "
    "and messages[0].role == 'system' }}{{ m.content }}",
)
ALTERNATING = showing(
    *ALL,
    before="{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('No') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}",
)
ANY_ROLE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
ELSE = ANY_ROLE.replace("m.role", "'user' if m.role == 'user' else 'bot'")
PARTS = showing(*ALL, content="{% for part in m.content %}{{ part.text }}{% endfor %}")
FIRST_PART = showing(
    *ALL, content="{% for x in m.content if x is sameas m.content[0] %}{{ x.text }}{% endfor %}"
)
BESIDE = [ASKED, CALLED | {"content": "Wait"}, RESULT, said("Done", "assistant")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(byte_level(tmp_path_factory.mktemp("losses")))


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (OWN_ROLES, [said("Rule", "System"), said("Ask", "human")], "[system]Rule[user]Ask"),
        (OWN_ROLES, [ASKED, said("Got", "function", name="f")], "[user]Ask[tool]Got"),
        (ELSE, [said("Ask", "human")], "[user]Ask"),
        (ANY_ROLE, [said("Ask", "human"), said("No", "critic")], "[human]Ask[critic]No"),
        (NO_SYSTEM, [SYSTEM, ASKED, CALLED, ASKED], "[user]Rule\n\nAsk[assistant]f()[user]Ask"),
        (NO_SYSTEM, [SYSTEM], "[user]Rule"),
        (FIRST_SYSTEM, [SYSTEM, said("More", "system"), ASKED], "Rule\n\nMore[user]Ask"),
        (FIRST_SYSTEM, [ASKED, SYSTEM, said("Go")], "[user]Ask\n\nRule\n\nGo"),
        (LAST_TURN, [SYSTEM, ASKED], "[user]Rule+Ask"),
        (
            LAST_TURN,
            [SYSTEM, said("Hi"), said("Yes?", "assistant"), ASKED, CALLED, RESULT],
            "[user]Hi[assistant]Yes?[user]Rule\n\nAsk[assistant]f()[tool]Got",
        ),
        (OWN_ROLES, BESIDE, "[user]Ask[assistant]Wait[assistant]f()[tool]Got[assistant]Done"),
        (
            ALTERNATING,
            BESIDE,
            "[user]Ask[assistant]f()[tool](With this call, you said: Wait)\n\nGot[assistant]Done",
        ),
        (
            showing("user", "assistant"),
            [CALLED, RESULT],
            '[assistant]<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
            "[user]<tool_response>\nGot\n</tool_response>",
        ),
        (PARTS, [ASKED], "[user]Ask"),
        (FIRST_PART, [said(["a", "b"])], "[user]a\nb"),
        (
            OWN_ROLES,
            [said("a", name="Al"), said("b", "assistant", name="Bot")],
            "[user]Al: a[assistant]b",
        ),
        (
            OWN_ROLES,
            [said("a", "assistant", name=x) for x in "XY"],
            "[assistant]X: a[assistant]Y: a",
        ),
        (FIRST_SYSTEM, [said("a", name="Al"), SYSTEM], "[user]Al: a\n\nRule"),
        (OWN_ROLES, [said(None, "assistant", refusal="No.")], "[assistant]No."),
        (OWN_ROLES, [said([{"type": "refusal", "refusal": "No."}], "assistant")], "[assistant]No."),
        (
            OWN_ROLES,
            [said(None, "assistant", function_call=CALL["function"]), said("Got", "function")],
            "[assistant]f()[tool]Got",
        ),
    ],
)
def test_nothing_is_dropped(model, template, messages, expected):
    assert model.prompt(messages, template) == expected


def test_system_messages_that_a_template_refuses_are_moved(model):
    refusal = (
        "{{ raise_exception('Too late') if 'system' in messages[1:] | map(attribute='role') }}"
    )
    messages = [SYSTEM, said("More", "developer"), ASKED, said("Late", "system")]
    assert model.prompt(messages, refusal + ANY_ROLE) == "[system]Rule\n\nMore[user]Ask\n\nLate"
    with pytest.raises(RequestError, match="Too late"):
        model.prompt(messages, refusal + "{{ raise_exception('Never') }}")


def test_documents_reach_the_model_once(model):
    documents = [{"title": "T", "text": "Long"}]
    told = model.prompt([ASKED], OWN_ROLES, documents=documents)
    assert told == '[user]Documents:\n{"title": "T", "text": "Long"}\n\nAsk'
    template = "{{ documents | map(attribute='text') | join }}" + OWN_ROLES
    assert model.prompt([ASKED], template, documents=documents) == "Long[user]Ask"


def test_tools_that_a_template_shows_only_at_times_are_described(tmp_path):
    template = "{{ tools if messages[0].role == 'system' }}" + ANY_ROLE
    model = Model(byte_level(tmp_path, chat_template=template), "hermes")
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert '{"name": "look"}' in model.prompt([ASKED], tools=tools)


@pytest.mark.parametrize(
    ("template", "role"), [(OWN_ROLES, "critic"), ("{{ messages[-1].content }}", "assistant")]
)
def test_what_cannot_be_shown_is_refused(model, template, role):
    with pytest.raises(RequestError, match=f"leaves out the text .* role '{role}'"):
        model.prompt([said("a", role), said("a")], template)


def test_gpt_oss_takes_no_stranger_for_the_developer(tmp_path):
    model = Model(byte_level(tmp_path, chat_template=None), "openai")
    assert model.prompt([said("Ask", "human")]).endswith("<|start|>user<|message|>Ask<|end|>")
    with pytest.raises(RequestError, match="role 'critic'"):
        model.prompt([ASKED, said("No", "critic")])


def normalised(message):
    return normalise_messages([message], keep_parts=False)[0]


@pytest.mark.parametrize("thinking", ["Hm", [{"type": "text", "text": "Hm"}]])
def test_thinking_parts_are_reasoning(thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "redacted_thinking"}, "Yes"]
    message = normalised(said(parts, "assistant"))
    assert (message["reasoning_content"], message["content"]) == ("Hm", "Yes")
    assert normalised(said(parts, "system")) == said("Hm\nYes", "system")


@pytest.mark.parametrize("text", ['{"city": "Os', "{", '{"a": "\\ud83d"}'])
def test_a_cut_call_is_shown_as_it_was(text):
    call = {"function": {"name": "f", "arguments": text}}
    [shown] = normalised(said(None, "assistant", tool_calls=[call]))["tool_calls"]
    assert shown["function"]["arguments"] == {"incomplete_json": text}


@pytest.mark.parametrize(
    "field",
    [
        {"refusal": 1},
        {"function_call": "f"},
        {"audio": {"id": "1"}},
        {"content": [{"type": "thinking"}]},
    ],
)
def test_a_field_that_cannot_be_read_is_named(field):
    with pytest.raises(RequestError, match=rf"messages\[0\]\.{next(iter(field))}"):
        normalised({"role": "assistant", **field})
