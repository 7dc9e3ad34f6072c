"""For each format: a tiny template that shows it, its tokens, and a reply in it."""

# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

import json
from dataclasses import dataclass

TOOLS = {
    "get": {"type": "object", "properties": {}},
    "get_weather": {
        "type": "object",
        "properties": {
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
            "city": {"type": "string", "description": "Its name"},
            "units": {"enum": ["C", "F"]},
            "near": {"type": "array", "items": {"$ref": "#/$defs/place"}},
        },
        "required": ["city"],
        "$defs": {"place": {"properties": {"x": {"type": "number"}, "wet": {"type": "boolean"}}}},
    },
}
# Every format's markers are in this string, and the arguments are not in the schema's order.
CITY = 'Zü"\\{\n</tool_call> <tool_call></think> a</parameter>[TOOL_CALLS]<tool_call|>}'
ARGUMENTS = {"city": CITY, "days": 3, "near": [{"x": -1.5, "wet": True}]}
CALLS = [("get_weather", ARGUMENTS), ("get", {})]
THOUGHT, TEXT = "So 1 < 2.\n\nHm", "I will look {it} up."

_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_QWEN = ("<tool_call>", "</tool_call>", "<think>", "</think>")
_THINKS = f"<think>\n{THOUGHT}\n</think>\n\n"


def turns(call, thought=None):
    """A template that writes each call by the expression `call`, in which `f` is its function."""
    opener, closer = thought or ("", "")
    reasoning = f"{{{{ {opener!r} ~ m.reasoning_content ~ {closer!r} if m.reasoning_content }}}}"
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>"
        f"{reasoning if thought else ''}{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )


def xml_call(value):
    return (
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
        f"<parameter={{{{ key }}}}>\n{{{{ value if value is string else {value} }}}}"
        "\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    )


JSON_CALL = "{{ {'name': f.name, 'arguments': f.arguments} | tojson }}"
HERMES_CALL = f"<tool_call>\n{JSON_CALL}\n</tool_call>"
GEMMA_VALUE = (
    "{% macro v(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
    "{% for k in x %}{{ k }}:{{ v(x[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif x is sequence %}[{% for y in x %}{{ v(y) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ x if x is none else x | tojson }}{% endif %}{% endmacro %}"
)
GEMMA_CALL = "<|tool_call>call:{{ f.name }}{{ v(f.arguments) }}<tool_call|>"


def lfm2_calls(string):
    """`string` is the expression that writes `v` if it is a string."""
    return (
        "{{ '<|tool_call_start|>[' if loop.first }}{{ f.name }}("
        "{% for k, v in f.arguments | items %}"
        f"{{{{ k }}}}={{{{ {string} if v is string else v | tojson if v is mapping else v }}}}"
        "{{ ', ' if not loop.last }}{% endfor %}){{ ']<|tool_call_end|>' if loop.last else ', ' }}"
    )


HARMONY = (
    "{{ tools | tojson if tools }}"
    "{% for m in messages %}{% for c in m.tool_calls %}<|start|>assistant to=functions."
    "{{ c.function.name }}<|channel|>commentary <|constrain|> json<|message|>"
    "{{ c.function.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}"
    "<|end|>{% endfor %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
_LLAMA = turns("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}") + "{# ipython #}"
_THINK = ("<think>", "</think>")
_BARE = "{{ v if v is string else v | tojson }}"
_NEAR = json.dumps(ARGUMENTS["near"])
_M3 = "]<]minimax[>["
_M3_VALUE = (
    "{% macro v(x) %}{% if x is mapping %}{% for k in x %}@<{{ k }}>{{ v(x[k]) }}@</{{ k }}>"
    "{% endfor %}{% elif x is string %}{{ x }}{% elif x is sequence %}{% for y in x %}@<item>"
    "{{ v(y) }}@</item>{% endfor %}{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)


def _pairs(pair):
    return f"{{% for k, v in f.arguments | items %}}{pair}{{% endfor %}}"


def _listed(before, call, after):
    return f"{{{{ {before!r} if loop.first }}}}{call}{{{{ {after!r} if loop.last }}}}"


def _dsml(text):
    return text.replace("<~", "<｜DSML｜").replace("</~", "</｜DSML｜")


_ATEM = '<atem:function_calls>\n<atem:invoke name="{}">\n{}</atem:invoke>\n</atem:function_calls>'
_MUSE = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% for c in m.tool_calls %}"
    "{% set f = c.function %}<|start|>assistant to={{ f.name }}<|message|>"
    + _ATEM.format(
        "{{ f.name }}", _pairs(f'<atem:parameter name="{{{{ k }}}}">{_BARE}</atem:parameter>')
    )
    + "<|eom|>{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|eot|>{% endfor %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)


@dataclass(frozen=True)
class Family:
    template: str
    tokens: tuple[str, ...]
    thinking: str  # THOUGHT, or nothing
    text: str  # TEXT, as it stands before calls
    calls: str  # CALLS
    special: bool = True
    num_calls: int = 2
    answer_header: str = ""

    @property
    def reply(self):
        return self.thinking + self.text + self.calls


FAMILIES = {
    "hermes": Family(
        turns(HERMES_CALL, _THINK) + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
        _QWEN,
        _THINKS,
        f"{TEXT}\n\n",
        f'<tool_call>\n{{"name": "get_weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "get", "arguments": {}}',
        special=False,
    ),
    "qwen_xml": Family(
        turns(xml_call("value | tojson"), _THINK) + "<think>\n",
        _QWEN,
        _THINKS.removeprefix("<think>\n"),
        f"{TEXT}\n\n",
        f"<tool_call>\n<function=get_weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n"
        '<parameter=near>\n[{"x": -1.5, "wet": true}]\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=get>\n</function>\n</tool_call>",
        special=False,
    ),
    "llama": Family(
        _LLAMA,
        ("<|python_tag|>",),
        "",
        TEXT,
        f'<|python_tag|>{{"name": "get_weather", "parameters": {_JSON}}}; '
        '{"type": "function", "name": "get", "parameters": {}}',
    ),
    "llama_bare": Family(
        _LLAMA,
        ("<|python_tag|>",),
        "",
        f"{TEXT}\n",
        f'{{"name": "get_weather", "parameters": {_JSON}}}',
        num_calls=1,
    ),
    "mistral_old": Family(
        turns(f"[TOOL_CALLS][{JSON_CALL}]"),
        ("[TOOL_CALLS]",),
        "",
        TEXT,
        f'[TOOL_CALLS] [{{"name": "get_weather", "arguments": {_JSON}}}, '
        '{"name": "get", "arguments": {}}]',
    ),
    "mistral": Family(
        turns("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", ("[THINK]", "[/THINK]")),
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        f"[THINK]{THOUGHT}[/THINK]",
        TEXT,
        f"[TOOL_CALLS]get_weather[ARGS]{_JSON}[TOOL_CALLS]get{{}}",
    ),
    "gemma": Family(
        GEMMA_VALUE + turns(GEMMA_CALL, ("<|channel>thought\n", "<channel|>")),
        ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
        f"<|channel>thought\n{THOUGHT}\n<channel|>",
        TEXT,
        f'<|tool_call>call:get_weather{{city:<|"|>{CITY}<|"|>,days:3,near:[{{wet:true,x:-1.5}}]}}'
        "<tool_call|><|tool_call>call:get{}<tool_call|>",
    ),
    "lfm2": Family(
        turns(lfm2_calls("v | tojson"), _THINK),
        ("<|tool_call_start|>", "<|tool_call_end|>", "<think>", "</think>"),
        f"<think>{THOUGHT}</think>",
        TEXT,
        f"<|tool_call_start|>[get_weather(city={CITY!r}, days=3, near={ARGUMENTS['near']}), get()]"
        "<|tool_call_end|>",
    ),
    "harmony": Family(
        HARMONY,
        ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"),
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
        f"<|channel|>commentary<|message|>{TEXT}<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{_JSON}",
        num_calls=1,
        answer_header="<|channel|>final<|message|>",
    ),
    "glm": Family(
        turns(
            "<tool_call>{{ f.name }}"
            + _pairs(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_BARE}</arg_value>")
            + "</tool_call>",
            _THINK,
        ),
        (*_QWEN, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        f"<think>{THOUGHT}</think>\n",
        f"{TEXT}\n",
        f"<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
        "<arg_key>days</arg_key><arg_value>3</arg_value>"
        f"<arg_key>near</arg_key><arg_value>{_NEAR}</arg_value>\n</tool_call>\n"
        "<tool_call>get</tool_call>",
        special=False,
    ),
    "dsml": Family(
        _dsml(
            turns(
                _listed(
                    "<~tool_calls>",
                    '<~invoke name="{{ f.name }}">'
                    + _pairs(
                        '<~parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
                        f"{_BARE}</~parameter>"
                    )
                    + "</~invoke>",
                    "</~tool_calls>",
                ),
                _THINK,
            )
        ),
        ("｜DSML｜", *_THINK),
        f"<think>{THOUGHT}</think>",
        f"{TEXT}\n\n",
        _dsml(
            '<~tool_calls>\n<~invoke name="get_weather">\n'
            f'<~parameter name="city" string="true">{CITY}</~parameter>\n'
            '<~parameter name="days" string="false">3</~parameter>\n'
            f'<~parameter name="near" string="false">{_NEAR}</~parameter>\n</~invoke>\n'
            '<~invoke name="get">\n\n</~invoke>\n</~tool_calls>'
        ),
    ),
    "minimax_m3": Family(
        (
            _M3_VALUE
            + turns(
                _listed(
                    "@<tool_call>",
                    '@<invoke name="{{ f.name }}">{{ v(f.arguments) }}@</invoke>',
                    "@</tool_call>",
                ),
                ("<mm:think>", "</mm:think>"),
            )
        ).replace("@", _M3),
        (_M3, "<tool_call>", "</tool_call>", "<mm:think>", "</mm:think>"),
        f"<mm:think>{THOUGHT}</mm:think>",
        TEXT,
        (
            f'@<tool_call>\n@<invoke name="get_weather">@<city>{CITY}@</city>@<days>3@</days>'
            "@<near>@<item>@<x>-1.5@</x>@<wet>true@</wet>@</item>@</near>@</invoke>\n"
            '@<invoke name="get">@</invoke>\n@</tool_call>'
        ).replace("@", _M3),
    ),
    "cohere": Family(
        turns(
            _listed(
                "<|START_ACTION|>[",
                "{{ {'tool_name': f.name, 'parameters': f.arguments} | tojson }}"
                "{{ ',' if not loop.last }}",
                "]<|END_ACTION|>",
            ),
            ("<|START_THINKING|>", "<|END_THINKING|>"),
        ),
        tuple(f"<|{x}_{y}|>" for y in ("ACTION", "THINKING", "TEXT") for x in ("START", "END")),
        f"<|START_THINKING|>{THOUGHT}<|END_THINKING|>",
        f"<|START_TEXT|>{TEXT}<|END_TEXT|>",
        '<|START_ACTION|>[\n    {"tool_call_id": "0", "tool_name": "get_weather", "parameters": '
        f'{_JSON}}},\n    {{"tool_call_id": "1", "tool_name": "get", "parameters": {{}}}}\n'
        "]<|END_ACTION|>",
        special=False,
        answer_header="<|START_TEXT|>",
    ),
    "muse": Family(
        _MUSE,
        ("<|start|>", "<|message|>", "<|eom|>", "<|eot|>"),
        f" to=self<|message|>{THOUGHT}<|eom|><|start|>assistant",
        f" to=user<|message|>{TEXT}<|eom|><|start|>assistant",
        " to=get_weather<|message|>"
        + _ATEM.format(
            "get_weather",
            "".join(
                f'<atem:parameter name="{key}">{value}</atem:parameter>\n'
                for key, value in (ARGUMENTS | {"near": _NEAR}).items()
            ),
        )
        + "<|eom|><|start|>assistant to=get<|message|>"
        + _ATEM.format("get", ""),
        answer_header=" to=user<|message|>",
    ),
}
