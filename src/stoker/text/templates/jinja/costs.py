"""Steps whose result can dwarf their arguments, and how large it would be, said beforehand.

Each function takes what its filter or method takes, and returns characters. The steps that are
not here cost at most a small multiple of their arguments, so they are weighed afterwards.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from stoker.text.templates.jinja.budget import CURRENT, OverBudget

_POINTER = 8
_COMPARISONS_PER_CHARACTER = 256
_WIDTH = re.compile(r"[%)][-#+ 0]*(\d+|\*)?(?:\.(\d+|\*))?")


def as_items(value: object, *_: object, **__: object) -> int:
    """The cost of taking a value apart: a text becomes an object for each character."""
    return _POINTER * len(value) if isinstance(value, str) else 0


def percent(pattern: object, /, *values: object, **named: object) -> int:
    """The cost of `pattern % values`."""
    pattern, budget = str(pattern), CURRENT.get()
    fields = pattern.count("%") * budget.weight((values, named))
    budget.allow(fields)
    widths = (each for found in _WIDTH.finditer(pattern) for each in found.groups() if each)
    return fields + sum(map(_width, widths))


def _width(text: str) -> int:
    if text == "*":
        raise OverBudget("formats with a width of *, which is not supported")
    return int(text)


def _padded(text: object, width: int = 0, fill: str = "") -> int:
    return width


def _replaced(text: object, old: object, new: object, count: int | None = None) -> int:
    text, old = str(text), str(old)
    CURRENT.get().allow(_searched(text, old))
    return text.count(old) * len(str(new))


def _searched(text: object, chars: object = None, *_: object) -> int:
    """At worst, each character of one text is compared with each of the other."""
    if not isinstance(chars, str):
        return 0
    return len(str(text)) * len(chars) // _COMPARISONS_PER_CHARACTER


def _split(text: str, sep: str | None = None, maxsplit: int = -1) -> int:
    CURRENT.get().allow(_searched(text, sep))
    return _POINTER * (text.count(sep) if sep else len(text) // 2)


def _joined(items: Any, d: object = "", attribute: object = None) -> int:
    return len(items) * (len(str(d)) + _POINTER)


def _indented(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> int:
    CURRENT.get().allow(_split(text))
    return (len(text.splitlines()) + 1) * (len(width) if isinstance(width, str) else width)


def _batched(items: object, linecount: int, fill_with: object = None) -> int:
    return max(as_items(items), _POINTER * linecount)


def _sorted(
    items: object, reverse: bool = False, case_sensitive: bool = False, attribute: object = None
) -> int:
    """Each attribute of each item is copied in lower case."""
    return as_items(items) + str(attribute).count(",") * CURRENT.get().weight(items)


def _grouped(
    items: Any, attribute: object, default: object = None, case_sensitive: bool = False
) -> int:
    return len(items) * CURRENT.get().weight(default)


def _summed(items: Any, attribute: object = None, start: object = 0) -> int:
    """Lists are added by copying all that came before."""
    if isinstance(start, int | float):
        return 0
    return len(items) * CURRENT.get().weight((items, start)) // _COMPARISONS_PER_CHARACTER


def _rounded(value: object, precision: int = 0, method: str = "") -> int:
    return precision**2  # the work of raising ten to it


def _free(*_: object, **__: object) -> int:
    return 0


Cost = Callable[..., int]

FILTERS: dict[str, Cost] = {
    **dict.fromkeys(("list", "slice", "title", "urlencode", "wordcount"), as_items),
    "batch": _batched,
    "center": _padded,
    "format": percent,
    "groupby": _grouped,
    "indent": _indented,
    "join": _joined,
    "replace": _replaced,
    "round": _rounded,
    "sort": _sorted,
    "sum": _summed,
    "trim": _searched,
}
# All the methods of a text that a template may call.
TEXT_METHODS: dict[str, Cost] = {
    **{name: _free for name in dir(str) if name.startswith("is")},
    **dict.fromkeys(("capitalize", "casefold", "lower", "swapcase", "title", "upper"), _free),
    **dict.fromkeys(("endswith", "removeprefix", "removesuffix", "startswith"), _free),
    **dict.fromkeys(("count", "find", "index", "partition", "rfind", "rindex"), _searched),
    **dict.fromkeys(("lstrip", "rpartition", "rstrip", "strip"), _searched),
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded),
    "join": lambda text, items: _joined(items, text),
    "replace": _replaced,
    "rsplit": _split,
    "split": _split,
    "splitlines": lambda text, keepends=False: _split(text),
}
