"""Values that are written with no quotes, so that their reader must tell a string by its looks."""

from __future__ import annotations

import math
from collections.abc import Sequence, Set

from stoker.text.structured.schema.forms import Form, Items, Members, Selection, Text
from stoker.text.structured.schema.numerals import has_terminal, number_terminal, without_step
from stoker.text.structured.schema.shapes import INTEGER, Number, String, Values
from stoker.text.structured.schema.strings import bare_terminal, quoted
from stoker.text.structured.schema.writer import Constants, bare_spellings

ANY_TEXT = "/(?s:.*)/"
_SPACES = r"/[ \t\r\n]*/"
_OPENERS = {"array": '"["', "object": '"{"'}
_FREE = {
    "array": Items((), (), 0, math.inf),
    "object": Members({}, frozenset(), [(String(), ())], 0, math.inf),
}


def bare_text(text: Text, end: str) -> str:
    """A terminal. `ANY_TEXT` alone may hold `end`, which a lazy match stops at."""
    if not isinstance(text, String):
        return f"({' | '.join(map(quoted, text))})"
    if text == String():
        return ANY_TEXT
    unended = f" & ~({ANY_TEXT} {quoted(end)} {ANY_TEXT})" if end else ""
    return f"({bare_terminal(text)}{unended})"


def texts_of(forms: Sequence[Form]) -> list[Text]:
    """The strings among some forms."""
    values = [value for each in forms if isinstance(each, Values) for value in each.all]
    texts: list[Text] = [each for each in forms if isinstance(each, String)]
    return [*texts, listed] if (listed := [x for x in values if isinstance(x, str)]) else texts


def nesting_type(form: Form) -> str | None:
    if isinstance(form, Items | Selection):
        return "array"
    return "object" if isinstance(form, Members) else None


def limited_types(forms: Sequence[Form], read_as: Set[str]) -> list[str]:
    """The nesting types that the reader would take, but the schema does not allow all of."""
    return [each for each in _FREE if each in read_as and _FREE[each] not in forms]


def scalars_terminal(
    forms: Sequence[Form], end: str, read_as: Set[str], reserved: Set[str], constants: Constants
) -> str:
    """Empty if there are none. No string begins as one of the `reserved` types does.

    Nor does it look like a number or a constant that the reader would take and the schema forbids.
    """
    values = [value for each in forms if isinstance(each, Values) for value in each.all]
    taken = [None] * ("null" in read_as) + [True, False] * ("boolean" in read_as)
    forbidden = (x for x in taken if not any(x is each for each in values))
    looks = [quoted(text) for each in forbidden for text in constants(each)]
    numbers = Number() if "number" in read_as else INTEGER
    if read_as & {"number", "integer"} and numbers not in forms:
        looks.append(f'({number_terminal(numbers)} | "-0")')
    looks += (f"{_OPENERS[each]} {ANY_TEXT}" for each in sorted(reserved))
    unlike = f" & ~({_SPACES} ({' | '.join(looks)}) {_SPACES})" if looks else ""

    options = [f"({bare_text(each, end)}{unlike})" for each in texts_of(forms)]
    options += (quoted(text) for each in values for text in bare_spellings(each, constants))
    options += (
        number_terminal(each if has_terminal(each) else without_step(each))
        for each in forms
        if isinstance(each, Number)
    )
    return f"({' | '.join(options)})" if options else ""
