import copy
import json

import pytest
from transformers import AutoTokenizer

from stoker.errors import RequestError, StartError
from stoker.text.public_tokenizer import PublicTokenizer
from stoker.text.templates.rendering import read_template_flag
from tests.text.vocabularies import TEMPLATE, byte_level, read_tokenizer

CHAT = [
    {"role": "system", "content": "Be <b>brief</b> & né."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hi, the "},
]
PARTS = [{"role": "user", "content": [{"type": "text", "text": t} for t in ("one", "two ")]}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "é <>"}}]
PARTS_TEMPLATE = (
    "{% for m in messages %}{% for p in m['content'] %}({{ p.text }}){% endfor %}{% endfor %}"
)
TEMPLATES = [
    TEMPLATE,
    "{% for m in messages %}\n  {% if m.role == 'system' %}\n    {% continue %}\n  {% endif %}\n"
    "  {{ m.content | trim }}|\n{% endfor %}\n",
    "{{ tools | tojson }}{{ tools | tojson(indent=1, sort_keys=true) }}{{ strftime_now('%Y') }}"
    "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}.{% endfor %}",
    "{% set ns = namespace(n=0) %}{% for m in messages %}{% set ns.n = ns.n + 1 %}{% break %}"
    "{% endfor %}{{ ns.n }}{{ mood }}{{ documents }}{{ sep_token }}{{ messages[-1].content }}!",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return byte_level(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def ours(folder):
    return PublicTokenizer(read_tokenizer(folder))


@pytest.mark.parametrize(
    ("template", "messages"), [*((each, CHAT) for each in TEMPLATES), (PARTS_TEMPLATE, PARTS)]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": True},
        {"continue_final_message": True},
        {"tools": TOOLS, "mood": "calm"},
    ],
)
def test_text_and_ids_match_transformers(folder, ours, template, messages, options):
    theirs = AutoTokenizer.from_pretrained(folder)
    before = copy.deepcopy(messages)
    for given, tokenize in ((messages, False), (messages, True), ([messages] * 2, False)):
        arguments = {
            "chat_template": template,
            "tokenize": tokenize,
            "return_dict": False,
        } | options
        expected = theirs.apply_chat_template(given, **arguments)
        assert ours.apply_chat_template(given, **arguments) == expected
    assert messages == before


def test_parts_are_joined_for_a_template_that_reads_strings(ours):
    assert ours.apply_chat_template(PARTS, tokenize=False) == "<s>[user]one\ntwo </s>"


def test_past_tool_calls_and_reasoning_reach_the_template(ours):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    message = {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "hm"}
    template = (
        "{% set m = messages[0] %}"
        "{{ m.content }}{{ m.tool_calls[0].function.arguments.x }}{{ m.reasoning_content }}"
    )
    assert ours.apply_chat_template([message], chat_template=template, tokenize=False) == "1hm"


def test_where_a_model_keeps_its_template(tmp_path):
    def rendered(**options):
        tokenizer = PublicTokenizer(read_tokenizer(tmp_path))
        return tokenizer.apply_chat_template(CHAT, tokenize=False, **options)

    byte_level(tmp_path, chat_template=None)
    with pytest.raises(RequestError, match="--chat-template"):
        rendered()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'json' }}"}))
    assert rendered() == "json"
    names = ("default", "tool_use", "rag")
    byte_level(tmp_path, chat_template=[{"name": n, "template": f"{{{{ '{n}' }}}}"} for n in names])
    assert (rendered(), rendered(tools=TOOLS), rendered(chat_template="rag")) == names
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ 'a' }}\r\nfile\r\n")
    assert rendered() == "a\nfile"


@pytest.mark.parametrize(
    ("messages", "options", "complaint"),
    [
        ([], {}, "at least one message"),
        ("Hi", {}, "at least one message"),
        ([{"content": "Hi"}], {}, "string 'role'"),
        ([{"role": "user", "content": 3}], {}, "string or a list"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "does not take"),
        ([{"role": "user", "content": [{"type": "text", "text": 3}]}], {}, "string 'text'"),
        ([{"role": "user", "content": "\udc00"}], {}, "lone surrogate"),
        ([{"role": "a", "tool_calls": [{"function": {"arguments": "x"}}]}], {}, "not valid JSON"),
        (CHAT, {"chat_template": "{{ raise_exception('No system role') }}"}, "No system role"),
        (CHAT, {"chat_template": "{{ 1 // 0 }}"}, "refused"),
        (CHAT, {"chat_template": "{{ ''.__class__.__mro__ }}"}, "unsafe"),
        (CHAT, {"chat_template": "{{ messages.pop() }}"}, "only its own list"),
        (CHAT, {"chat_template": "{% if %}"}, r"not valid Jinja \(line 1\)"),
        (CHAT, {"chat_template": "chat_template.jinja"}, "text of a Jinja template"),
        (CHAT, {"chat_template": "{{ 1 }}", "continue_final_message": True}, "be continued"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "to be false"),
    ],
)
def test_bad_conversations_and_templates(ours, messages, options, complaint):
    with pytest.raises(RequestError, match=complaint):
        ours.apply_chat_template(messages, **options)


def test_the_flag_is_a_file_or_text(tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ a }}\r\nb")
    assert read_template_flag(str(tmp_path / "t.jinja")) == "{{ a }}\nb"
    assert read_template_flag(TEMPLATE * 100) == TEMPLATE * 100
    (tmp_path / "empty").touch()
    for bad in (tmp_path / "missing.jinja", tmp_path / "empty", tmp_path, "{{ a", "{{ a | nope }}"):
        with pytest.raises(StartError):
            read_template_flag(str(bad))
