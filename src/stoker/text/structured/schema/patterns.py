"""Reading a schema's `pattern`: JavaScript's syntax, and what pydantic's users add from Python's.

Characters are code points, as under JavaScript's flag `u`, but with the lax syntax of its absence.
"""

from __future__ import annotations

import math
import re
from array import array
from bisect import bisect
from functools import lru_cache

import regex

from stoker.text.structured.schema.limits import Budget, Unenforceable
from stoker.text.structured.schema.regular import (
    ANY_CHARACTER,
    END,
    START,
    Ranges,
    Regular,
    chain,
    chars,
    either,
    inverted,
    look,
    repeat,
    united,
)

_CLASSES = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": united(
        [(9, 13), (0x2000, 0x200A)]
        + [(ord(x), ord(x)) for x in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"]
    ),
}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0}
_LINE_ENDS = ((10, 10), (13, 13), (0x2028, 0x2029))
_WORD = chars(_CLASSES["w"])
_MAX_COUNT = 2**30
_STEPS_FOR_AN_ATOM = 5
_STEPS_FOR_A_SEARCH = 10_000  # of all code points

_QUANTIFIER = re.compile(r"(?:([*+?])|\{(?=,?[0-9])([0-9]{0,20})(,?)([0-9]{0,20})\})\??")
_GROUP = re.compile(r"\((?:\?(?:(<?)([=!])|P?<[^>()]{1,200}>|([imsux]*)(?:-([imsux]+))?([:)])))?")
_CODE = re.compile(
    r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})"
    r"|[xu]\{([0-9a-fA-F]{1,6})\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})"
)
_LAYOUT = re.compile(r"(?:\s|#.*)*", re.ASCII)
_CONTROL_LETTER = re.compile("c([a-zA-Z])")
_PROPERTY = re.compile(r"([pP])(\{[\w =:&-]{1,60}\}|[A-Z])")
_POSIX_CLASS = re.compile(r"\[:\^?[a-z]{4,6}:\]")
# In JavaScript `[]` and `[^]` are whole classes. Elsewhere that bracket is the first member.
_BRACKET_AS_MEMBER = re.compile(r"\](?=(?:\\.|[^\[\]\\])*\])")


def parse(pattern: str, budget: Budget) -> Regular:
    """With its assertions still in it. Raises `Unenforceable`."""
    return _Parser(pattern, budget).whole()


class _Parser:
    def __init__(self, text: str, budget: Budget) -> None:
        self._text, self._at = text, 0
        self._budget = budget
        self._flags: set[str] = set()
        self._searched: set[str] = set()

    def whole(self) -> Regular:
        found = self._alternatives()
        if self._at < len(self._text):
            raise Unenforceable("it closes a group that it has not opened")
        return found

    def _alternatives(self) -> Regular:
        options: list[list[Regular]] = [[]]
        while self._peek() not in ("", ")"):
            self._budget.spend(_STEPS_FOR_AN_ATOM)
            if self._take("|"):
                options.append([])
            else:
                options[-1].append(self._quantified(self._atom()))
        return either(*(chain(*each) for each in options))

    def _quantified(self, atom: Regular) -> Regular:
        if not self._peek() or not (found := self._match(_QUANTIFIER)):
            return atom
        sign, first, comma, last = found.groups()
        least = int(sign == "+") if sign else int(first or 0)
        most: float = 1 if sign == "?" else math.inf
        if not sign and (last or not comma):
            most = int(last or first)
        if least > min(most, _MAX_COUNT):
            raise Unenforceable(f"the counts in {found[0]} are out of order or too large")
        return repeat(atom, least, most if most < _MAX_COUNT else math.inf)

    def _atom(self) -> Regular:
        if found := self._match(_GROUP):
            return self._group(found)
        if found := self._match(_QUANTIFIER):
            raise Unenforceable(f"{found[0]} repeats nothing, or begins an unknown kind of group")
        match character := self._next():
            case "[":
                return self._class()
            case ".":
                return ANY_CHARACTER if "s" in self._flags else chars(inverted(_LINE_ENDS))
            case "^" | "$":
                edge = START if character == "^" else END
                side = look("behind" if edge is START else "ahead", _LINE_END, is_negative=False)
                return either(edge, side) if "m" in self._flags else edge
            case "\\":
                if assertion := _ASSERTIONS.get(self._text[self._at : self._at + 1]):
                    self._at += 1
                    return assertion
                return chars(self._in_any_case(self._escape()))
        return chars(self._in_any_case(_only(ord(character))))

    def _group(self, opener: re.Match[str]) -> Regular:
        behind, sign, added, removed, end = opener.groups()
        outer = self._flags
        self._flags = (outer | set(added or "")) - set(removed or "")
        if end == ")":  # the flags hold for the rest of the enclosing group
            return chain()
        inner = self._alternatives()
        self._flags = outer
        if not self._take(")"):
            raise Unenforceable("it has an unclosed group")
        if sign:
            return look("behind" if behind else "ahead", inner, is_negative=sign == "!")
        return inner

    def _class(self) -> Regular:
        is_negative = self._take("^")
        members = [_only(ord("]"))] if self._match(_BRACKET_AS_MEMBER) else []
        while not self._take("]"):
            if self._text.startswith(("&&[", "--["), self._at):
                raise Unenforceable("it combines classes of characters")
            first = self._member()
            if _is_one(first) and not self._text.startswith("-]", self._at) and self._take("-"):
                last = self._member()
                if not _is_one(last):
                    members += [_only(ord("-")), last]
                elif first > last:
                    raise Unenforceable("it has a range of characters that is out of order")
                else:
                    first = ((first[0][0], last[0][0]),)
            members.append(first)
        ranges = self._in_any_case(united(each for member in members for each in member))
        return chars(inverted(ranges) if is_negative else ranges)

    def _member(self) -> Ranges:
        self._budget.spend()
        if found := self._match(_POSIX_CLASS):
            return self._search(f"(?a)[{found[0]}]")
        if (character := self._next()) != "\\":
            return _only(ord(character))
        return _only(8) if self._take("b") else self._escape()

    def _escape(self) -> Ranges:
        if found := self._match(_CODE):
            first, *second = (int(each, 16) for each in found.groups() if each)
            code = 0x10000 + (first - 0xD800 << 10) + second[0] - 0xDC00 if second else first
            if code > 0x10FFFF:
                raise Unenforceable(f"\\{found[0]} is no character")
            return _only(code)
        if found := self._match(_CONTROL_LETTER):
            return _only(ord(found[1]) % 32)
        if found := self._match(_PROPERTY):
            return self._search(f"\\{found[0]}")
        character = self._next()
        if character in "123456789" or (character == "k" and self._take("<")):
            raise Unenforceable("it refers back to a group")
        if character in "dwsDWS":
            ranges = _CLASSES[character.lower()]
            return inverted(ranges) if character.isupper() else ranges
        return _only(_CONTROLS.get(character, ord(character)))

    def _search(self, one_character: str) -> Ranges:
        self._budget.spend(0 if one_character in self._searched else _STEPS_FOR_A_SEARCH)
        self._searched.add(one_character)
        ranges = _matching(one_character)
        self._budget.spend(len(ranges))
        return ranges

    def _in_any_case(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        pairs = _case_pairs()
        spans = (pairs[bisect(pairs, (a,)) : bisect(pairs, (b + 1,))] for a, b in ranges)
        others = [(other, other) for span in spans for _, other in span]
        self._budget.spend(len(others))
        return united([*ranges, *others])

    def _peek(self) -> str:
        """The next character outside a class, after the layout that the flag `x` allows."""
        if "x" in self._flags:
            self._match(_LAYOUT)
        return self._text[self._at : self._at + 1]

    def _next(self) -> str:
        if self._at == len(self._text):
            raise Unenforceable("it ends within a class or an escape")
        self._at += 1
        return self._text[self._at - 1]

    def _take(self, text: str) -> bool:
        is_next = self._text.startswith(text, self._at)
        self._at += is_next * len(text)
        return is_next

    def _match(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        if found := syntax.match(self._text, self._at):
            self._at = found.end()
        return found


def _only(code: int) -> Ranges:
    return ((code, code),)


def _is_one(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


@lru_cache(maxsize=64)
def _matching(one_character: str) -> Ranges:
    every = array("I", range(0x110000)).tobytes().decode("utf-32", "surrogatepass")
    try:
        return tuple((x.start(), x.end() - 1) for x in regex.finditer(f"{one_character}+", every))
    except regex.error:
        raise Unenforceable(f"{one_character} is no class of characters") from None


@lru_cache(maxsize=1)
def _case_pairs() -> list[tuple[int, ...]]:
    """Each letter that has one other case, with that."""
    cased = (chr(x) for a, b in _matching(r"\p{Cased}") for x in range(a, b + 1))
    return [(ord(x), ord(y)) for x in cased if len(y := x.swapcase()) == 1 and y.swapcase() == x]


def _between(before: bool, after: bool) -> Regular:
    """Whether a word's character is on each side."""
    behind = look("behind", _WORD, is_negative=not before)
    return chain(behind, look("ahead", _WORD, is_negative=not after))


_LINE_END = chars(_LINE_ENDS)
_ASSERTIONS = {
    "b": either(_between(False, True), _between(True, False)),
    "B": either(_between(True, True), _between(False, False)),
    "A": START,
    "z": END,
    "Z": END,
}
