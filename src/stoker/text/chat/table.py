"""The formats of tool calls and of reasoning that are known, by their names in the flags.

`text/parsers/syntax.py` says how to read a syntax.
"""
# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)

from __future__ import annotations

from dataclasses import replace
from functools import partial

from stoker.text.chat import quirks
from stoker.text.parsers.elements import Elements
from stoker.text.parsers.fenced import Fenced
from stoker.text.parsers.headers import CHANNEL, CONSTRAIN, END, MESSAGE, START, TO, read_messages
from stoker.text.parsers.json_calls import JsonArguments
from stoker.text.parsers.parser import CallFormat, ReasoningFormat
from stoker.text.parsers.pythonic import Keywords
from stoker.text.parsers.syntax import ID, SPACE, Each, Either, Gap, Series, Syntax, Text
from stoker.text.parsers.tagged import Python, Tagged, WithCdata
from stoker.text.parsers.tools import inlined
from stoker.text.templates.messages import with_single_calls

_THINK = ReasoningFormat("<think>", "</think>")
_HARMONY = ReasoningFormat(
    f"{CHANNEL}analysis{MESSAGE}",
    END,
    next_turn=f"{START}assistant",
    answer_header=f"{CHANNEL}final{MESSAGE}",
    read_reply=read_messages,
)
_MUSE = ReasoningFormat(
    f"{TO}self{MESSAGE}",
    "<|eom|>",
    next_turn=f"{START}assistant",
    answer_header=f"{TO}user{MESSAGE}",
    read_reply=partial(read_messages, listeners=("self", "user", "commentary")),
)
_RESPONSE = ("<response>", "</response>")

# A template's format is the first that fits it.
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought\n"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "ernie45": replace(_THINK, wrappers=(_RESPONSE,), signature="".join(_RESPONSE)),
    "qwen3": _THINK,
    "deepseek_r1": replace(_THINK, ends_at_call=False, is_implied=True),
    "minimax_m2_append_think": replace(_THINK, stays_in_content=True),
    "hunyuan_a13b": replace(_THINK, wrappers=(("<answer>", "</answer>"),)),
    "minimax_m3": ReasoningFormat("<mm:think>", "</mm:think>"),
    "cohere_command4": ReasoningFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        wrappers=(("<|START_TEXT|>", "<|END_TEXT|>"), ("<|START_RESPONSE|>", "<|END_RESPONSE|>")),
    ),
    "granite": ReasoningFormat("Here is my thought process:", "Here is my response:", label=" "),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "ernie55": ReasoningFormat("<ernie:think>", "</ernie:think>"),
    "hy_v3": ReasoningFormat("<think:opensource>", "</think:opensource>"),
    "apertus": ReasoningFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    "plamo3": ReasoningFormat("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
    "ergo": ReasoningFormat("<ctrl1>", "<ctrl2>"),
}

# Calls with their arguments in JSON.

_JSON = JsonArguments()
_NAMED = ('"name"', ": ", '"$name"', ", ")
_ITS_ID = Either("", (", ", '"id"', ": ", '"', ID, '"'))
_OBJECT = ("{", *_NAMED, Either('"arguments"', '"parameters"'), ": ", _JSON, _ITS_ID, "}")
_LIST = ("[", Each(_OBJECT, between=", "), "]")
_TYPED = Either("", ('"type"', ": ", '"function"', ", "))
_LLAMA = ("{", _TYPED, *_NAMED, Either('"parameters"', '"arguments"'), ": ", _JSON, "}")
_PYTHON_START = ("<|python_start|>", Either("", "<|python_end|>"))
_COHERE = (
    *("{", Either(('"tool_call_id"', ": ", '"', ID, '"', ", "), "")),
    *('"tool_name"', ": ", '"$name"', ", ", '"parameters"', ": ", _JSON, "}"),
)
_MISTRAL = ("$name", Either("[ARGS]", ("[CALL_ID]", ID, "[ARGS]"), ""), _JSON)
_KIMI = (Either("functions.", ""), "$name:", ID, SPACE, "<|tool_call_argument_begin|>", _JSON)
_PLAMO = (
    "<|plamo:begin_tool_name:plamo|>$name<|plamo:end_tool_name:plamo|>",
    "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>",
    *(_JSON, "<|plamo:end_tool_arguments:plamo|>"),
)
_HARMONY_CALL = (
    *(Either(f"{CHANNEL}commentary{TO}", TO), "functions.$name"),
    *(Either("", f"{CHANNEL}commentary", f"{CHANNEL}analysis"), Gap(" ")),
    *(Either((CONSTRAIN, SPACE, "json"), "json", ""), MESSAGE, _JSON),
)


def _each_in(tag: str, *call: Syntax) -> Each:
    """Calls that each have a pair of tags."""
    return Each(f"<{tag}>", call, f"</{tag}>", SPACE, between="\n")


def _hermes(tag: str) -> Each:
    """Models may leave out the closing tag."""
    return Each(f"<{tag}>\n", _OBJECT, "\n", Either(f"</{tag}>", ""), SPACE, between="\n")


def _all_in(tag: str, *call: Syntax) -> Series:
    """Calls within one pair of tags."""
    return Series(f"<{tag}>\n", Each(call, between="\n"), f"\n</{tag}>")


def _deepseek(*call: Syntax, between: Syntax) -> Series:
    calls = Each("<｜tool▁call▁begin｜>", call, "<｜tool▁call▁end｜>", between=between)
    return Series("<｜tool▁calls▁begin｜>", calls, SPACE, "<｜tool▁calls▁end｜>")


# Calls with their arguments between tags.


def _functions(tag: str, value: str, python: Python = "") -> CallFormat:
    """Qwen3-Coder's, whose models sometimes forget the outer tags."""
    arguments = Tagged("<parameter=$key>", value, python=python)
    call = ("<function=$name>\n", arguments, "</function>\n", Either(f"</{tag}>", ""), SPACE)
    signature = "<parameter=" if tag == "tool_call" else f"<{tag}>"
    return CallFormat(Each(Either(f"<{tag}>\n", ""), call, between="\n"), signature)


def _varieties(tag: str, *values: str) -> tuple[CallFormat, ...]:
    return tuple(_functions(tag, x, python) for x in values for python in ("", "None", "all"))


_LINES, _INLINE = "\n$value\n</parameter>", "$value</parameter>"


def _invoke(prefix: str = "") -> Syntax:
    arguments = Tagged(f'<{prefix}parameter name="$key">', f"$value</{prefix}parameter>")
    return (f'<{prefix}invoke name="$name">\n', arguments, f"</{prefix}invoke>")


def _dsml(token: str, tag: str) -> CallFormat:
    key, value = f'<{token}parameter name="$key" string=', f'"true">$value</{token}parameter>'
    call = (f'<{token}invoke name="$name">\n', Tagged(key, value, json_tag='"false">'))
    syntax = _all_in(token + tag, call, f"</{token}invoke>")
    return CallFormat(syntax, adapt_messages=quirks.with_results_in_order)


def _pairs(key: str, value: str) -> Tagged:
    return Tagged(f"<{key}>$key</{key}>", f"<{value}>$value</{value}>")


def _hunyuan(suffix: str) -> CallFormat:
    name = f"<tool_call{suffix}>$name<tool_sep{suffix}>\n"
    arguments = _pairs(f"arg_key{suffix}", f"arg_value{suffix}")
    return CallFormat(_all_in(f"tool_calls{suffix}", name, arguments, f"</tool_call{suffix}>"))


_GLM = ("$name\n", _pairs("arg_key", "arg_value"))
_M3 = "]<]minimax[>["
_M3_CALL = (f'{_M3}<invoke name="$name">', Elements(_M3), "</invoke>\n")
_GIGA_END = "<|message_sep|>\n\n"  # the new lines are part of its tokens
_GIGA_CALL = f"{_GIGA_END}function call<|role_sep|>\n"
_MINICPM = WithCdata('<param name="$key">', "$value</param>", python="all")
_PYTHON_LIST = ("[", Each("$name", Keywords(), between=", "), "]")

# Each in the varieties that templates write. Of two that read a call equally well the earlier is
# taken, so the stricter comes first.
CALL_FORMATS: dict[str, tuple[CallFormat, ...]] = {
    "openai": tuple(
        CallFormat(syntax, CHANNEL, ("<|return|>", "<|call|>"), _HARMONY, adapt_messages=adapt)
        for syntax, adapt in [
            (Series(_HARMONY_CALL), quirks.as_gpt_oss_history),  # gpt-oss ends with its one call
            (Each(_HARMONY_CALL, between=END + _HARMONY.next_turn), quirks.with_thinking_by_calls),
        ]
    ),
    "muse_glimmer": (
        CallFormat(
            Each(
                *(f"{TO}$name{MESSAGE}<atem:function_calls>\n", _invoke("atem:")),
                "\n</atem:function_calls>",
                between=_MUSE.closer + _MUSE.next_turn,
            ),
            signature="<atem:invoke",
            end_tokens=("<|eot|>",),
            framing=_MUSE,
        ),
    ),
    "gemma4": (
        CallFormat(
            Each("<|tool_call>", "call:$name", Fenced('<|"|>'), "<tool_call|>", SPACE),
            signature="<|tool_call>",
            end_tokens=("<|tool_response>",),
            adapt_messages=quirks.with_text_before_calls,
            adapt_schema=inlined,  # the templates show nothing of a `$ref` or an `anyOf`
            fix_prompt=quirks.with_whole_gemma_turns,
        ),
    ),
    "functiongemma": (
        CallFormat(
            Each("<start_function_call>", "call:$name", Fenced("<escape>"), "<end_function_call>"),
            signature="<start_function_call>",
            end_tokens=("<start_function_response>",),
        ),
    ),
    "mistral": (
        CallFormat(
            Series("[TOOL_CALLS]", Either(Each(_MISTRAL, between="[TOOL_CALLS]"), (SPACE, _LIST))),
            signature="[TOOL_CALLS]",
            new_id=quirks.new_mistral_id,
            adapt_messages=quirks.with_mistral_ids,
        ),
    ),
    "qwen3_xml": _varieties("tool_call", _LINES),
    "mimo": _varieties("tool_call", _INLINE),
    "seed_oss": _varieties("seed:tool_call", _INLINE),
    "zaya": _varieties("zyphra_tool_call", _LINES, _INLINE),
    "glm45": (CallFormat(_each_in("tool_call", _GLM), "<arg_key>", ("<|observation|>",)),),
    "iquest_q1": (CallFormat(_each_in("iquest_tool_call", _GLM)),),
    "xing4_0": (CallFormat(_each_in("tool_call", "$name\n", _pairs("param_key", "param_value"))),),
    "hy_v3": (_hunyuan(":opensource"), _hunyuan("")),
    "k2_horizon": (
        CallFormat(
            _all_in(
                "ifm|tool_calls",
                *("<ifm|tool_call>$name\n", _pairs("ifm|arg_key", "ifm|arg_value")),
                "</ifm|tool_call>",
            )
        ),
    ),
    "minimax_m2": (CallFormat(_all_in("minimax:tool_call", _invoke())),),
    "minimax_m3": (
        CallFormat(Series(f"{_M3}<tool_call>\n", Each(_M3_CALL), f"{_M3}</tool_call>")),
    ),
    "minicpm5": (
        CallFormat(
            Each('<function name="$name">', SPACE, _MINICPM, "</function>", SPACE, between="\n")
        ),
    ),
    "dots": (CallFormat(_all_in("dots_function_call", _invoke())),),
    "ernie55": (CallFormat(_all_in("ernie:tool_call", _invoke())),),
    "step3": (
        CallFormat(
            Series(
                "<｜tool_calls_begin｜>\n",
                Each(
                    *("<｜tool_call_begin｜>function<｜tool_sep｜>", _invoke("steptml:")),
                    "<｜tool_call_end｜>\n",
                ),
                "<｜tool_calls_end｜>",
            )
        ),
    ),
    "deepseek_v3": (
        CallFormat(
            _deepseek("function<｜tool▁sep｜>$name\n```json\n", _JSON, "\n```", between="\n"),
            signature="```json",
            has_tool_role=True,
        ),
    ),
    "deepseek_v31": (
        CallFormat(
            _deepseek("$name<｜tool▁sep｜>", _JSON, between=SPACE),
            signature="<｜tool▁sep｜>",
            has_tool_role=True,
        ),
    ),
    "deepseek_v32": (_dsml("｜DSML｜", "function_calls"),),
    "deepseek_v4": (_dsml("｜DSML｜", "tool_calls"),),
    "deepseek_v41": (_dsml("｜DSML｜ ", "calls"),),
    "gigachat35": (_dsml("｜GCML｜", "tool_calls"),),
    "kimi_k2": (
        CallFormat(
            Series(
                *("<|tool_calls_section_begin|>", SPACE),
                Each("<|tool_call_begin|>", _KIMI, SPACE, "<|tool_call_end|>", SPACE),
                "<|tool_calls_section_end|>",
            ),
            signature="<|tool_calls_section_begin|>",
            adapt_messages=quirks.with_kimi_ids,
        ),
    ),
    "hermes": (CallFormat(_hermes("tool_call"), "<tool_call>"),),
    "longcat": (CallFormat(_hermes("longcat_tool_call")),),
    "granite": tuple(
        CallFormat(Series(opener, SPACE, _LIST), opener, has_tool_role=True)
        for opener in ("<|tool_call|>", "<tool_call>")
    ),
    "granite-20b-fc": (
        CallFormat(Each("<function_call>", Gap(" "), _OBJECT, SPACE, between="\n")),
    ),
    "phi4_mini_json": (
        CallFormat(
            Series("<|tool_call|>", _LIST, Either("<|/tool_call|>", "")),
            signature="<|/tool|>",
            has_tool_role=True,
            tools_key="tools",
        ),
        CallFormat(
            Series("functools", _LIST), "functools[", example="functools[", has_tool_role=True
        ),
    ),
    "cohere_command4": (
        CallFormat(
            Series("<|START_ACTION|>", "[", Each(_COHERE, between=", "), "]", "<|END_ACTION|>")
        ),
    ),
    "hunyuan_a13b": (CallFormat(Series("<tool_calls>", SPACE, _LIST, SPACE, "</tool_calls>")),),
    "nemotron_json": (CallFormat(Series("<TOOLCALL>", _LIST, "</TOOLCALL>")),),
    "internlm": (
        CallFormat(Each("<|action_start|>", SPACE, "<|plugin|>\n", _OBJECT, "<|action_end|>")),
    ),
    "gigachat3": (
        CallFormat(Each("<|function_call|>", _OBJECT), adapt_messages=with_single_calls),
        CallFormat(
            Series(Each(Text(_GIGA_CALL), _OBJECT), Either("", Text(_GIGA_END))),
            next_turn=_GIGA_CALL,
            adapt_messages=with_single_calls,
        ),
    ),
    "ergo": (CallFormat(Each("<ctrl3>", _OBJECT, "<ctrl4>")),),
    "plamo3": (
        CallFormat(
            Series(
                "<|plamo:begin_tool_requests:plamo|>",
                Each(
                    "<|plamo:begin_tool_request:plamo|>", _PLAMO, "<|plamo:end_tool_request:plamo|>"
                ),
                "<|plamo:end_tool_requests:plamo|>",
            )
        ),
    ),
    "apertus": (
        CallFormat(
            Series(
                *("<|tools_prefix|>", "["),
                *(Each("{", '"$name"', ": ", _JSON, "}", between=", "), "]"),
                Either("<|tools_suffix|>", ""),
            )
        ),
    ),
    "functionary": (CallFormat(Each("<function=$name>", _JSON, "</function>")),),
    "llama3_json": (
        CallFormat(
            Series(
                Either("", ("<|python_tag|>", SPACE), _PYTHON_START),
                Each(_LLAMA, between=(Either("", ";", ","), "\n")),
                SPACE,  # or a new line would force another call
            ),
            signature="ipython",
            end_tokens=("<|eom_id|>",),
            adapt_messages=with_single_calls,
        ),
    ),
    "xlam": (CallFormat(Series(Either("", "```json\n"), _LIST, SPACE, Either("", "```"))),),
    "lfm2": (
        CallFormat(
            Series("<|tool_call_start|>", _PYTHON_LIST, "<|tool_call_end|>"),
            signature="List of tools: ",
            has_tool_role=True,
            adapt_messages=quirks.with_thinking,
        ),
    ),
    "olmo3": (
        CallFormat(
            Series(
                *("<function_calls>", SPACE, Each("$name", Keywords(), between="\n")),
                *(SPACE, "</function_calls>"),
            ),
            signature="<function_calls>",
            tools_key="functions",
        ),
    ),
    "pythonic": (
        CallFormat(
            Series(Either("", _PYTHON_START), _PYTHON_LIST, Either("", "<|python_end|>")),
            end_tokens=("<|eom|>", "<|eom_id|>"),
            example="[func_name1(",
        ),
    ),
}
