"""Every row of the table of formats, and the names that lead to it."""
# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest

from stoker.config.parsers import REASONING_PARSER, TOOL_CALL_PARSER
from stoker.errors import StartError
from stoker.text.chat.table import CALL_FORMATS, REASONING_FORMATS
from stoker.text.parsers.cursor import MarkerTokens
from stoker.text.parsers.parser import ParserConfig, Phase
from stoker.text.parsers.tools import ToolChoice
from tests.server.parrot import EOS
from tests.text.families import FAMILIES, JSON_CALL, Family, turns
from tests.text.stand_in import Model, allowed, model_of, parse
from tests.text.test_formats import USER, calling, formats_of, prompt

_OBJECT = '{"name": "f", "arguments": {"a": "x", "n": 2}}'
_XML = "<function=f>\n<parameter=a>x</parameter>\n<parameter=n>2</parameter>\n</function>"
_INVOKE = '<@invoke name="f">\n<@parameter name="a">x</@parameter>\n<@parameter name="n">2</@parameter>\n</@invoke>'  # noqa: E501
_PLAIN_INVOKE = _INVOKE.replace("@", "")
_TOLD = _INVOKE.replace('"a">', '"a" string="true">').replace('"n">', '"n" string="false">')
_PAIRS = "<@key>a</@key>\n<@value>x</@value>\n<@key>n</@key><@value>2</@value>"
_ARGUMENTS = '{"a": "x", "n": 2}'

# As the models write f(a="x", n=2), under a name of vLLM's or SGLang's. The rest is in FAMILIES.
WRITTEN = [
    ("functiongemma", "<start_function_call>call:f{a:<escape>x<escape>,n:2}<end_function_call>"),
    ("mimo", f"<tool_call>\n{_XML}\n</tool_call>"),
    ("seed_oss", f"<seed:tool_call>\n{_XML}\n</seed:tool_call>"),
    ("zyphra_xml", f"<zyphra_tool_call>\n{_XML}\n</zyphra_tool_call>"),
    ("iquest_q1", f"<iquest_tool_call>f{_PAIRS.replace('@', 'arg_')}</iquest_tool_call>"),
    ("xing4_0", f"<tool_call>f\n{_PAIRS.replace('@', 'param_')}\n</tool_call>"),
    (
        "hunyuan",
        f"<tool_calls>\n<tool_call>f<tool_sep>\n{_PAIRS.replace('@', 'arg_')}\n</tool_call>\n"
        "</tool_calls>",
    ),
    (
        "k2_horizon",
        f"<ifm|tool_calls>\n<ifm|tool_call>f\n{_PAIRS.replace('@', 'ifm|arg_')}\n</ifm|tool_call>"
        "\n</ifm|tool_calls>",
    ),
    ("minimax-m2", f"<minimax:tool_call>\n{_PLAIN_INVOKE}\n</minimax:tool_call>"),
    (
        "minicpm5",
        '<function name="f"><param name="a"><![CDATA[x]]></param><param name="n">2</param>'
        "</function>",
    ),
    ("dots", f"<dots_function_call>\n{_PLAIN_INVOKE}\n</dots_function_call>"),
    ("ernie55", f"<ernie:tool_call>\n{_PLAIN_INVOKE}\n</ernie:tool_call>"),
    (
        "step3",
        "<｜tool_calls_begin｜>\n<｜tool_call_begin｜>function<｜tool_sep｜>"
        f"{_INVOKE.replace('@', 'steptml:')}<｜tool_call_end｜>\n<｜tool_calls_end｜>",
    ),
    (
        "deepseekv3",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n"
        f"{_ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseekv31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{_ARGUMENTS}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    ("deepseekv32", f"<@function_calls>\n{_TOLD}\n</@function_calls>".replace("@", "｜DSML｜")),
    ("deepseekv41", f"<@calls>\n{_TOLD}\n</@calls>".replace("@", "｜DSML｜ ")),
    ("gigachat4", f"<@tool_calls>\n{_TOLD}\n</@tool_calls>".replace("@", "｜GCML｜")),
    (
        "kimi_k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"
        f"{_ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    ("longcat", f"<longcat_tool_call>\n{_OBJECT}\n</longcat_tool_call>"),
    ("granite", f"<|tool_call|> [{_OBJECT}]"),
    ("granite", f"<tool_call>[{_OBJECT}]"),
    ("granite-20b-fc", f"<function_call> {_OBJECT}"),
    ("phi4_mini_json", f"<|tool_call|>[{_OBJECT}]<|/tool_call|>"),
    ("phi4_mini_json", f"functools[{_OBJECT}]"),
    ("jamba", f"<tool_calls>\n[{_OBJECT}]\n</tool_calls>"),
    ("nemotron_json", f"<TOOLCALL>[{_OBJECT}]</TOOLCALL>"),
    ("interns1", f"<|action_start|> <|plugin|>\n{_OBJECT}<|action_end|>"),
    ("gigachat3", f"<|function_call|>{_OBJECT}"),
    ("gigachat3", f"<|message_sep|>\n\nfunction call<|role_sep|>\n{_OBJECT}"),
    ("ergo", f"<ctrl3>{_OBJECT}<ctrl4>"),
    (
        "plamo3",
        "<|plamo:begin_tool_requests:plamo|><|plamo:begin_tool_request:plamo|>"
        "<|plamo:begin_tool_name:plamo|>f<|plamo:end_tool_name:plamo|>"
        f"<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>{_ARGUMENTS}"
        "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>"
        "<|plamo:end_tool_requests:plamo|>",
    ),
    ("apertus2509", f'<|tools_prefix|>[{{"f": {_ARGUMENTS}}}]<|tools_suffix|>'),
    ("functionary", f"<function=f>{_ARGUMENTS}</function>"),
    ("llama4_json", f"<|python_start|><|python_end|>{_OBJECT}"),
    ("xlam", f"```json\n[{_OBJECT}]\n```"),
    ("olmo3", '<function_calls>f(a="x", n=2)</function_calls>'),
    ("pythonic", "[f(a='x', n=2)]"),
    ("llama4_pythonic", '<|python_start|>[f(a="x",n=2)]<|python_end|>'),
]
F = {"properties": {"a": {"type": "string"}, "n": {"type": "integer"}}}
_TOKEN = re.compile(r"<[^\s<>\"=$]+>|｜[A-Z]+｜|\[[A-Z_]+\]|\]<\]minimax\[>\[")


def model_for(folder, calls, special):
    """With a token for each marker of a format, unless `special` is None."""
    literals = [*calls.syntax.literals, *(calls.framing.literals if calls.framing else ())]
    found = _TOKEN.findall(" ".join(literals).replace("｜DSML｜", " ｜DSML｜ "))
    family = Family("", tuple(dict.fromkeys(found)), "", "", "", special=bool(special))
    model = Model(folder, family, with_tokens=special is not None)
    marks = MarkerTokens(model.tokenizer, literals)
    return model, ParserConfig(marks, calls.framing, calls, ToolChoice({"f": F}), Phase.START)


def read(model, form, ids):
    text = model.marked(ids, form.marks)
    whole = _, content, calls = parse(form, [text])
    assert parse(form, text) == whole
    return content, [(name, json.loads(arguments)) for name, arguments in calls]


def encoded(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


@pytest.mark.parametrize(("name", "text"), WRITTEN, ids=[name for name, _ in WRITTEN])
def test_a_peers_name_reads_and_allows_its_format(tmp_path, name, text):
    varieties = CALL_FORMATS[TOOL_CALL_PARSER.read("parser", name)]
    is_inline = name == "zyphra_xml"
    calls = [x for x in varieties if text.startswith(x.openers)][-1 if is_inline else 0]
    model, form = model_for(tmp_path, calls, special=True)
    ids = encoded(model, f"Well. {text}")
    assert read(model, form, ids) == ("Well.", [("f", {"a": "x", "n": 2})])
    assert model.allows(model.follow(form), [*ids, EOS])
    assert not model.allows(model.follow(form), encoded(model, text.replace("2", "true")))


def test_each_row_has_a_name_and_a_sample():
    calls, reasonings = (
        x.placeholder[1:-1].split(",") for x in (TOOL_CALL_PARSER, REASONING_PARSER)
    )
    assert {*calls} == {"auto", *CALL_FORMATS}
    assert {*reasonings} == {"auto", "none", "openai_gptoss", "muse_glimmer", *REASONING_FORMATS}
    sampled = {TOOL_CALL_PARSER.read("parser", name) for name, _ in WRITTEN}
    served = [model_of(name).formats.calls for name in FAMILIES]
    assert sampled | {k for k, x in CALL_FORMATS.items() if x[0] in served} == {*CALL_FORMATS}


@pytest.mark.parametrize("flag", [TOOL_CALL_PARSER, REASONING_PARSER])
def test_a_format_that_no_row_can_hold_is_refused_with_the_reason(flag):
    with pytest.raises(StartError, match="--parser hf is not supported: stoker finds a format"):
        flag.read("--parser", "hf")


LEAF = {
    "type": "object",
    "properties": {
        "short": {"type": "string", "minLength": 2, "maxLength": 3},
        "either": {"anyOf": [{"enum": ["1", "a", 2, None]}, {"type": "array", "maxItems": 0}]},
        "some": {"type": "array", "items": {"enum": ["7", "b"]}, "uniqueItems": True},
    },
    "required": ["short"],
    "additionalProperties": False,
}
DEEP = LEAF | {
    "properties": LEAF["properties"]
    | {
        "pair": {"type": "array", "prefixItems": [LEAF, {"type": "boolean"}], "items": False},
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    }
}
# One for each notation and each way of ending a value. The other rows only multiply these.
IN_CI = ("minimax_m3", "deepseek_v4", "minimax_m2", "glm45", "kimi_k2", "olmo3", "minicpm5")


@pytest.mark.parametrize("special", [True, pytest.param(False, marks=pytest.mark.full), None])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.full)
        for name in CALL_FORMATS
    ],
)
def test_a_row_reads_what_it_writes_and_all_that_it_allows(tmp_path, name, special):
    calls, rng = CALL_FORMATS[name][-1], random.Random(3)
    model, form = model_for(tmp_path, calls, special)
    form = replace(form, tools=ToolChoice({"f": DEEP, "g": {"properties": {}}}, required=True))
    arguments = {"short": "12", "pair": [{"short": "<a", "some": ["7"]}, True], "next": None}
    wanted = [("f", arguments), ("g", {})]
    ids = encoded(model, calls.syntax.write(wanted))
    assert read(model, form, ids) == ("", wanted)
    assert model.allows(model.follow(form), [*ids, EOS])

    tools = ToolChoice({"f": DEEP}, required=True, parallel=False)
    form, markers = replace(form, tools=tools, thinks_first=False), [*form.marks.by_token]
    for _ in range(8):
        follower, ids = model.follow(form), []
        while not allowed(follower, EOS):  # markers are likely, also where they would be text
            tokens = [*range(len(model.tokenizer)), *markers * 40]
            ids.append(rng.choice([x for x in tokens if allowed(follower, x)]))
            follower.advance(ids[-1:])
        content, ((_, arguments),) = read(model, form, ids)
        jsonschema.validate(arguments, DEEP)
        assert not content


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_a_new_line_after_a_call_forces_no_other(tmp_path, name):
    for calls in CALL_FORMATS[name]:
        model, form = model_for(tmp_path, calls, special=True)
        form = replace(form, tools=ToolChoice({"f": F}, required=True))
        text = calls.syntax.write(wanted := [("f", {"n": 2})])
        if model.allows(model.follow(form), ids := encoded(model, f"{text}\n")):
            assert model.allows(model.follow(form), [*ids, EOS])
            assert read(model, form, ids) == ("", wanted)


def test_a_list_that_may_be_a_string_cannot_hold_the_end_of_its_value(tmp_path):
    model, form = model_for(tmp_path, CALL_FORMATS["minimax_m2"][0], special=None)
    either = {"anyOf": [{"enum": ["x"]}, {"type": "array"}]}
    for schema, is_allowed in [(either, False), ({"type": "array"}, True)]:
        form = replace(form, tools=ToolChoice({"f": {"properties": {"a": schema}}}))
        wanted = [("f", {"a": ["</parameter>"]})]
        ids = encoded(model, form.calls.syntax.write(wanted))
        assert model.allows(model.follow(form), ids) == is_allowed
    assert read(model, form, ids) == ("", wanted)


@pytest.mark.parametrize("tokens", [(), ("<function", "</function>", "<param", "</param>")])
def test_cdata_holds_any_string_and_must_be_closed(tmp_path, tokens):
    call = (
        '<function name="{{ f.name }}">{% for k, v in f.arguments | items %}'
        '<param name="{{ k }}">{{ v }}</param>{% endfor %}</function>'
    )
    model = Model(tmp_path, Family(turns(call), tokens, "", "", "", special=True))
    form, value = model.form({"f": F}), "<b>]]> &\n" + ("" if tokens else "</param>")
    ids = encoded(model, text := form.calls.syntax.write([("f", {"a": value, "n": 2})]))
    assert read(model, form, ids) == ("", [("f", {"a": value, "n": 2})])
    assert model.allows(model.follow(form), [*ids, EOS])
    assert not model.allows(model.follow(form), [*encoded(model, text.replace("]]>", "")), EOS])


def test_brackets_that_call_no_tool_are_content(tmp_path):
    model, form = model_for(tmp_path, CALL_FORMATS["pythonic"][0], special=True)
    text = "See [f](link), [ f (x)], [[1]] and [g()]"
    assert read(model, form, encoded(model, text)) == (text, [])


@pytest.mark.parametrize(
    ("name", "text", "thought", "content"),
    [
        ("minimax_m3", "</mm:think>Yes", "", "Yes"),
        ("minimax_m2_append_think", "<think>Hm</think>Yes", "", "<think>Hm</think>Yes"),
        ("ernie45", "<think>Hm</think>\n<response>\nYes</response>", "Hm", "Yes"),
        ("ernie45", "Say </response>", "", "Say </response>"),
        ("granite", "Here is my thought process: Hm Here is my response:\nYes", "Hm", "Yes"),
    ],
)
def test_reasoning_and_the_markers_around_an_answer(name, text, thought, content):
    marks, calls = model_of("llama").formats.marks, CALL_FORMATS["hermes"][0]
    form = ParserConfig(marks, REASONING_FORMATS[name], calls, ToolChoice(), Phase.START)
    assert parse(form, text) == parse(form, [text]) == (thought, content, [])


def with_tokens(folder, template, *tokens):
    return Model(folder, Family(template, tokens, "", "", "")).formats


def test_kimi_gets_ids_that_name_the_tools(tmp_path):
    call = (
        "{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ c.id }}"
        "<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
    )
    template = turns(call).replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    history = [USER, *calling({}), *calling({}, {})]
    found = re.findall(r"functions\.f:(\d)", prompt(formats_of(tmp_path, template), history))
    assert "".join(found) == "001212"


def test_gigachats_call_is_a_turn_and_the_only_one_that_a_request_may_open(tmp_path):
    end, start = tokens = "<|message_sep|>\n\n", "<|role_sep|>\n"
    template = turns(f"{end}function call{start}{JSON_CALL}")
    model = Model(tmp_path, Family(template, tokens, "", "", "", special=True))
    form, call = model.form({"f": F}), f"{end}function call{start}{_OBJECT}"
    ids = encoded(model, f"Well.{call}{end}")
    assert read(model, form, ids) == ("Well.", [("f", {"a": "x", "n": 2})])
    assert model.allows(model.follow(form), [*ids, EOS])
    said = {"role": "assistant", "content": f"{end}system{start}{call}"}
    ids = encoded(model, model.prompt([USER, said, USER]))
    assert [*map(ids.count, model.tokenizer.convert_tokens_to_ids(tokens))] == [1, 1]


_KEYWORDS = "[{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}=@, {% endfor %})]"


@pytest.mark.parametrize(
    ("example", "call", "written"),
    [
        ("[func_name1(a=1)]", _KEYWORDS.replace("@", "{{ v }}"), '[f(a="x", n=2)]'),
        ("", _KEYWORDS.replace("@", '"{{ v }}"'), '[f(a="x", n=2)]'),
        ("functools[...]", "{{ f.name }} {{ f.arguments }}", f"functools[{_OBJECT}]"),
    ],
)
def test_calls_that_a_template_would_miswrite_are_written_for_it(tmp_path, example, call, written):
    text = prompt(
        with_tokens(tmp_path, example + turns(call)), [USER, *calling({"a": "x", "n": 2})]
    )
    assert text.endswith(f"<user>Hi<assistant>{written}<tool>got<assistant>")
    assert text.startswith(f'{example}[{{"type": "function"')


_NO_TOOLS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}@{% endfor %}"


def test_a_template_that_takes_no_tools_keeps_its_own_calls_and_results(tmp_path):
    """DeepSeek-V3's also joins arguments as a string, and so fails on any call."""
    call = "{% for c in m.tool_calls %}{{ '<｜tool▁sep｜>' + c.function.arguments }}{% endfor %}"
    template, history = _NO_TOOLS.replace("@", call), [USER, *calling({"a": 1})]
    text = prompt(with_tokens(tmp_path, template, "<｜tool▁calls▁begin｜>"), history)
    assert text.startswith("<system>You can call these tools") and text.endswith(
        '<assistant><｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"a": 1}'
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜><tool>got"
    )
    assert "<tool_call>" in prompt(with_tokens(tmp_path, template), history)  # as if distilled


def test_phi_gets_its_tools_in_the_system_message(tmp_path):
    template = _NO_TOOLS.replace("@", "{{ '<|tool|>' + m['tools'] + '<|/tool|>' if 'tools' in m }}")
    system = {"role": "system", "content": "Be brief."}
    assert prompt(with_tokens(tmp_path, template, "<|tool_call|>"), [system, USER]) == (
        '<system>Be brief.<|tool|>[{"name": "f", "parameters": {"type": "object"}}]<|/tool|>'
        "<user>Hi"
    )


@pytest.mark.parametrize(
    ("asked", "shown"),
    [
        ({"enable_thinking": False}, "False disabled"),
        ({"enable_thinking": True, "thinking": 0}, "0 enabled"),
    ],
)
def test_the_switch_for_thinking_reaches_a_template_that_names_it_otherwise(tmp_path, asked, shown):
    formats = with_tokens(tmp_path, "{{ thinking }} {{ thinking_mode }}" + _NO_TOOLS)
    options = {"add_generation_prompt": True, "continue_final_message": False}
    text = formats.prompt([USER], chat_template=None, tools=None, variables=asked, **options)
    assert text.startswith(f"{shown}<user>")
