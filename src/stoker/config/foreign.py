"""Reads `foreign_flags.txt`, whose head explains its notation."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from stoker.config.flags import Foreign, keyword_of
from stoker.config.types import ANY, ANY_LIST, SWITCH


def foreign_flags(group: type) -> dict[str, Foreign]:
    """Those of a class of settings and of its bases, by each of their keywords."""
    return _read(*(f"[{each.__name__}]" for each in group.__mro__))


@cache
def _read(*sections: str) -> dict[str, Foreign]:
    flags, is_wanted, verdict, reason = [], False, "", ""
    for line in Path(__file__).with_name("foreign_flags.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            is_wanted = line in sections
        elif line[:1].isalpha():
            verdict, _, reason = line.partition(": ")
        elif is_wanted and line.startswith(" "):
            flags += [_flag(word, reason, verdict == "refused") for word in line.split()]
    return {keyword_of(name): flag for flag in flags for name in flag.names}


def _flag(word: str, reason: str, is_refused: bool) -> Foreign:
    names, takes_value, values = word.replace("|", " ").partition("=")
    flag_type = ANY if takes_value else SWITCH
    if values == "...":
        flag_type, values = ANY_LIST, ""
    elif "[no-]" in names:
        names, values = names.replace("[no-]", ""), "true,false"
    elif names.startswith("--no-"):
        names, values = names.replace("--no-", "--"), "true"
    neutral, _, harmless = values.replace(",", " ").partition("/")
    return Foreign(names, flag_type, reason, is_refused, neutral.split(), harmless.split())
