"""From llama.cpp's GBNF to Lark, by llguidance's translator, around what that gets wrong."""

from __future__ import annotations

import re

from llguidance import grammar_from

_MAX_GBNF_RULES = 1000  # their translation runs in Python, and takes quadratic time
_GBNF_TOKEN = re.compile(
    r'(?P<text>"(?:\\.|[^"\\])*"?|\[(?:\\.|[^\]\\])*\]?)|(?P<comment>#[^\r\n]*)|\{[\s\d,]*\}'
    r"|(?P<name>[\w-]+)(?P<defines>(?=[ \t]*::=))?|(?P<any>\.)",
    re.DOTALL,
)
# Escapes, and what a regex would take for an operator on classes, or a string could not hold.
_AWKWARD = re.compile(
    r"\\(?P<code>x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|\\?(?P<plain>(?<=\\)\W|[&~\t])"
    r"|\\."
)


def from_gbnf(text: str, prefix: str = "rule") -> tuple[str, str]:
    """The name of its root, and its definitions. The names that they define have the prefix.

    Lark's terminals are greedy, so `[a-z]+ "ing"` could never end. As one terminal it can, and
    the root is one, with its name in capitals, unless it recurses.
    """
    if text.count("::=") > _MAX_GBNF_RULES:
        raise ValueError(f"a GBNF grammar may have {_MAX_GBNF_RULES} rules; write it in Lark")
    # Lark has `start` for its own, and would confuse names that differ in case or in dashes.
    defined = (each["name"] for each in _GBNF_TOKEN.finditer(text) if each["defines"] is not None)
    names = {name: f"{prefix}{number}" for number, name in enumerate(defined)}

    def renamed(name: str) -> str:
        if name not in names:
            raise ValueError(f"it has no rule named {name!r:.80}")
        return names[name]

    def rewritten(token: re.Match[str]) -> str:
        if name := token["name"]:
            return renamed(name)
        if token["text"]:
            return _AWKWARD.sub(_character, token[0])
        return "" if token["comment"] else "[\\x00-\U0010ffff]" if token["any"] else token[0]

    lark = grammar_from("gbnf", f"root ::= {renamed('root')}\n{_GBNF_TOKEN.sub(rewritten, text)}")
    root, _, definitions = lark.partition("start: ")[2].partition("\n")
    return root, definitions


def _character(found: re.Match[str]) -> str:
    """In a way that both a string and a regex of Lark can read."""
    if not found.lastgroup:
        return found[0]
    code = int(found["code"][1:], 16) if found["code"] else ord(found["plain"])
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
