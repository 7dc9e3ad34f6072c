"""Sets of strings as terminals of Lark, and asking llguidance what is in them."""

from __future__ import annotations

import json
import math
from functools import cache, lru_cache
from itertools import groupby
from operator import itemgetter

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stoker.text.structured.schema import patterns
from stoker.text.structured.schema.assertions import texts_holding
from stoker.text.structured.schema.document import Node
from stoker.text.structured.schema.limits import Budget, Unenforceable
from stoker.text.structured.schema.regular import (
    ANY_CHARACTER,
    ANY_TEXT,
    Ranges,
    Regular,
    both,
    inverted,
    repeat,
)
from stoker.text.structured.schema.shapes import Object, String, conjoined
from stoker.text.structured.schema.string_formats import FORMATS

# What JSON must escape, and DEL, which llguidance's short cut for strings takes to be escaped.
_ESCAPED = ((0, 31), (34, 34), (92, 92), (127, 127))
_ANY_IN_JSON = (
    r'(?:[^"\\\x00-\x1f\x7f]|\\["\\\/bfnrt]|\\u(?:[0-9a-ce-fA-CE-F][0-9a-fA-F]{3}'
    r"|[dD](?:[0-7]|[89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F])[0-9a-fA-F]{2}))"
)
_OPERATORS = {"chain": " ", "either": " | ", "both": " & "}
_LIMITS = LLParserLimits(verbose_errors=False)
_STEPS_FOR_A_MATCHER = 200


def quoted(text: str) -> str:
    """As a string of both Lark and JSON."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_terminal(shape: String) -> str:
    """With its quotes. Where it matters which a character is, that has only one spelling."""
    if not (shape.patterns or shape.formats or shape.excluded):
        return rf'("\"" /{_ANY_IN_JSON}{_counts(shape.least, shape.most)}/ "\"")'
    terminal = rf'"\"" {_written(_language(shape), in_json=True)} "\""'
    excluded = " | ".join(quoted(quoted(each)) for each in sorted(shape.excluded))
    return f"({terminal} & ~({excluded}))" if excluded else f"({terminal})"


def bare_terminal(shape: String) -> str:
    """With no quotes or escapes."""
    terminal = _written(_language(shape), in_json=False)
    excluded = " | ".join(map(quoted, sorted(shape.excluded)))
    return f"({terminal} & ~({excluded}))" if excluded else terminal


class Strings:
    """The patterns of one schema. llguidance matches them, so none can take exponential time."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._patterns: dict[str, Regular] = {}
        self._matchers: dict[String, LLMatcher | None] = {}

    def pattern(self, source: str) -> Regular:
        """Raises `Unenforceable`."""
        if source not in self._patterns:
            try:
                found = texts_holding(patterns.parse(source, self._budget), self._budget)
            except RecursionError:
                raise Unenforceable("it is nested too deeply") from None
            self._matcher(String(patterns=(found,)))
            self._patterns[source] = found
        return self._patterns[source]

    def exist(self, shape: String) -> bool:
        """Whether any string has the shape. Raises `Unenforceable`."""
        is_plain = not (shape.patterns or shape.formats or shape.excluded)
        return is_plain or self._matcher(shape) is not None

    def matches(self, shape: String, text: str) -> bool:
        is_possible = shape.least <= len(text) <= shape.most and text not in shape.excluded
        return is_possible and all(self._has(each, text) for each in shape.patterns)

    def value_of(self, shape: Object, name: str) -> Node:
        """All that holds the property of that name."""
        self._budget.spend(1 + len(shape.rules))
        node = conjoined(shape.named.get(name, ()), shape.implied.get(name, ()))
        for rule in shape.rules:
            if (
                name not in rule.but_names
                and (rule.pattern is None or self._has(rule.pattern, name))
                and not any(self._has(each, name) for each in rule.but_patterns)
            ):
                node = conjoined(node, rule.value)
        return node

    def _has(self, pattern: Regular, text: str) -> bool:
        self._budget.spend(5 + len(text))
        matcher, spelt = self._matcher(String(patterns=(pattern,))), list(quoted(text).encode())
        return matcher is not None and matcher.validate_tokens(spelt) == len(spelt)

    def _matcher(self, shape: String) -> LLMatcher | None:
        if shape not in self._matchers:
            size = _language(shape).size * (1 + len(shape.patterns) // 4) + len(shape.excluded)
            self._budget.spend(_STEPS_FOR_A_MATCHER + size)
            source = f"start: TEXT\nTEXT: {json_terminal(shape)}"
            matcher = LLMatcher(_bytes(), source, log_level=0, limits=_LIMITS)
            matcher.compute_bitmask()
            if matcher.is_error() and not matcher.get_error().startswith("NoExtensionBias"):
                raise Unenforceable("it is too complex")
            self._matchers[shape] = None if matcher.is_error() else matcher
        return self._matchers[shape]


def first_bytes(source: str) -> list[int]:
    """Those with which a text of the grammar can begin. Raises `ValueError`."""
    matcher = LLMatcher(_bytes(), source, log_level=0, limits=_LIMITS)
    mask = matcher.compute_bitmask()
    if matcher.is_error() and not matcher.get_error().startswith("NoExtensionBias"):
        raise ValueError(f"{matcher.get_error().removesuffix('<non-verbose/>').strip():.400}")
    return [byte for byte in range(256) if mask[byte // 8] >> byte % 8 & 1]


def format_named(name: str) -> Regular | None:
    return _format(name) if name in FORMATS else None


@cache
def _format(name: str) -> Regular:
    return patterns.parse(FORMATS[name], Budget())


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def _language(shape: String) -> Regular:
    is_sized = shape.least or shape.most < math.inf
    sized = repeat(ANY_CHARACTER, shape.least, shape.most) if is_sized else ANY_TEXT
    return both(*shape.patterns, *shape.formats, sized)


def _written(part: Regular, *, in_json: bool) -> str:
    if part.is_classic:
        return f"/{_regex(part, in_json)}/" if part.longest or part.shortest else '""'
    parts = [_written(each, in_json=in_json) for each in part.parts]
    match part.kind:
        case "not":
            return f"({_written(ANY_TEXT, in_json=in_json)} & ~{parts[0]})"
        case "repeat":
            return f"({parts[0]}{_counts(*part.counts)})"
    return f"({_OPERATORS[part.kind].join(parts)})"


def _regex(part: Regular, in_json: bool) -> str:
    if part.kind == "chars":
        return _json_class(part.ranges) if in_json else _class(part.ranges)
    parts = [_regex(each, in_json) for each in part.parts]
    if part.kind == "repeat":
        is_whole = part.parts[0].kind in ("chars", "either")
        return (parts[0] if is_whole else f"(?:{parts[0]})") + _counts(*part.counts)
    return "".join(parts) if part.kind == "chain" else f"(?:{'|'.join(parts)})"


def _counts(least: int, most: float) -> str:
    return f"{{{least},{'' if most == math.inf else most}}}"


@lru_cache(maxsize=512)
def _json_class(ranges: Ranges) -> str:
    codes = (code for a, b in _ESCAPED for code in range(a, b + 1))
    held = [code for code in codes if any(a <= code <= b for a, b in ranges[:128])]
    if not held:
        return _class(ranges)
    options = [_class(plain)] if (plain := inverted([*inverted(ranges), *_ESCAPED])) else []
    escapes = sorted((text[2:-2], text[-2]) for text in map(quoted, map(chr, held)))
    for start, group in groupby(escapes, itemgetter(0)):
        options.append(rf"\\{start}[{''.join(_character(ord(last)) for _, last in group)}]")
    return f"(?:{'|'.join(options)})"


def _class(ranges: Ranges) -> str:
    if not ranges:
        return r"[^\s\S]"
    listed = "".join(_character(a) + (f"-{_character(b)}" if a < b else "") for a, b in ranges)
    return listed if len(ranges) == 1 and ranges[0][0] == ranges[0][1] else f"[{listed}]"


def _character(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"
