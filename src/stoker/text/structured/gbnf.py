"""From llama.cpp's GBNF to Lark, by llguidance's translator, around what that gets wrong."""

from __future__ import annotations

import re

from llguidance import LLMatcher, grammar_from

_MAX_RULES = 1000  # their translation runs in Python, and takes quadratic time
_TOKEN = re.compile(
    r'(?P<text>"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?)|(?P<comment>#[^\r\n]*)|\{[\s\d,]*\}'
    r"|(?P<name>[\w-]+)(?P<defines>(?=[ \t]*::=))?|(?P<any>\.)",
    re.DOTALL,
)
# Escapes, and what a regex would take for an operator on classes, or a string could not hold.
_AWKWARD = re.compile(
    r"\\(?P<code>x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|\\?(?P<plain>(?<=\\)\W|[&~\t])"
    r"|\\."
)


def lark_from_gbnf(text: str) -> str:
    """Translates a GBNF grammar to Lark. Raises `ValueError`."""
    if text.count("::=") > _MAX_RULES:
        raise ValueError(f"a GBNF grammar may have {_MAX_RULES} rules; write it in Lark")
    lark = grammar_from("gbnf", _translatable(text))
    # Lark's terminals are greedy, so `[a-z]+ "ing"` could never end. As one terminal it can.
    whole = re.sub("(?m)^start:", "start: THE_WHOLE_TEXT\nTHE_WHOLE_TEXT:", lark, count=1)
    return lark if LLMatcher.validate_grammar(whole) else whole  # a terminal cannot recurse


def _translatable(text: str) -> str:
    """Lark has `start` for its own, and would confuse names that differ in case or in dashes."""
    defined = (each["name"] for each in _TOKEN.finditer(text) if each["defines"] is not None)
    names = {name: f"rule{number}" for number, name in enumerate(defined)} | {"root": "root"}

    def rewritten(token: re.Match[str]) -> str:
        if name := token["name"]:
            if name not in names:
                raise ValueError(f"it has no rule named {name!r:.80}")
            return names[name]
        if token["text"]:
            return _AWKWARD.sub(_character, token[0])
        return "" if token["comment"] else "[\\x00-\U0010ffff]" if token["any"] else token[0]

    return _TOKEN.sub(rewritten, text)


def _character(found: re.Match[str]) -> str:
    """In a way that both a string and a regex of Lark can read."""
    if not found.lastgroup:
        return found[0]
    code = int(found["code"][1:], 16) if found["code"] else ord(found["plain"])
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
