"""The rules of one grammar in Lark, and those for lists whose entries may be left out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

NUM_BITS = 64  # of a rule's parameter, which remembers the entries that have been written
_MAX_CHARACTERS = 2**22
_MAX_RULES = 30_000  # llguidance numbers its symbols in 16 bits


@dataclass(frozen=True)
class Listing:
    """Entries that may each come once, and one that may come any number of times."""

    entries: Sequence[tuple[str, bool]]  # and whether each is required
    other: str | None
    least: int
    most: float

    @property
    def num_required(self) -> int:
        return sum(is_required for _, is_required in self.entries)

    @property
    def may_be_empty(self) -> bool:
        return not self.least and not self.num_required

    def optional_counts(self) -> tuple[int, float]:
        """How many may come beside the required ones. A limit that cannot bind is infinite."""
        required = self.num_required
        can_bind = self.other is not None or self.most < len(self.entries)
        return max(self.least - required, 0), self.most - required if can_bind else math.inf


class Rules:
    """The Lark rules of one grammar.

    Each method returns an expression. Raises `ValueError` if the grammar grows too large.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0
        self._names: dict[tuple[str, str], str] = {}
        self._num_names = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            name = self._names[body, options] = self.new_name()
            self.define(name + options, body)
        return self._names[body, options]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]

    def new_name(self) -> str:
        self._num_names += 1
        return f"r{self._num_names}"

    def define(self, head: str, body: str) -> None:
        self._lines.append(f"{head}: {body}")
        self._size += len(self._lines[-1])
        if self._size > _MAX_CHARACTERS or len(self._lines) > _MAX_RULES:
            raise ValueError("its grammar is too large; simplify it")

    def mark(self) -> tuple[int, int, int]:
        return len(self._lines), len(self._names), self._size

    def forget_since(self, mark: tuple[int, int, int]) -> None:
        num_lines, num_names, self._size = mark
        del self._lines[num_lines:]
        while len(self._names) > num_names:
            self._names.popitem()

    def run(self, item: str, comma: str, least: int, most: float) -> str:
        """At least one of the item."""
        counts = f"{{{max(least - 1, 0)},{'' if most == math.inf else most - 1}}}"
        return item if most == 1 else self.rule(f"{item} ({comma} {item}){counts}")

    def in_order(self, listing: Listing, comma: str) -> str | None:
        """At least one entry, or None if there can be none. Its size is linear in theirs."""
        least, most = listing.optional_counts()
        entries = [each for each in listing.entries if each[1] or most]
        if (least or most < math.inf) and not all(is_required for _, is_required in entries):
            return self._counted(listing, comma)
        rest = self.run(listing.other, comma, least, most) if listing.other and most else None
        may_end = not least
        for entry, is_required in reversed(entries):
            body = entry if rest is None else f"{entry} ({comma} {rest}){'?' * may_end}"
            rest = self.rule(body if is_required or rest is None else f"{body} | {rest}")
            may_end &= not is_required
        return rest

    def _counted(self, listing: Listing, comma: str) -> str:
        """The parameter counts the optional entries that have been written."""
        least, most = listing.optional_counts()
        has_room = f" %if lt(_, {most})" if most < math.inf else ""
        rest, after = None, self.new_name()
        options, num_left, may_end = [f'"" %if ge(_, {least})'], 0.0, True
        if listing.other:
            rest, num_left = self.new_name(), math.inf
            self._define_options(rest, [f"{listing.other} {after}::incr(_)"])
        for entry, is_required in reversed(listing.entries):
            going_on = [f"{comma} {rest}::_{has_room * may_end}"] if rest else []
            self._define_options(after, options * may_end + going_on)
            ways = [f"{entry} {after}::" + ("_" if is_required else f"incr(_){has_room}")]
            if rest and not is_required:
                ways.append(f"{rest}::_ %if ge(_, {int(max(least - num_left, 0))})")
            rest, after = self.new_name(), self.new_name()
            self._define_options(rest, ways)
            num_left += not is_required
            may_end &= not is_required
        return self.rule(f"{rest}::0x0")

    def in_any_order(self, listing: Listing, comma: str) -> str | None:
        """The same, where the parameter can keep track. Past its bits an entry may repeat."""
        least, most = listing.optional_counts()
        required, size = listing.num_required, len(listing.entries)
        is_counted, can_run_out = least or most < math.inf, not listing.other and size <= NUM_BITS
        if not size or not most or required > NUM_BITS or (is_counted and not can_run_out):
            if most or not 0 < required <= NUM_BITS:
                return self.in_order(listing, comma)
            only = [each for each in listing.entries if each[1]]
            return self.in_any_order(Listing(only, None, 0, math.inf), comma)
        some, more, optional = self.new_name(), self.new_name(), f"[{required}:{size}]"
        options = [f"{listing.other} {more}::_"] if listing.other else []
        for bit, (entry, is_required) in enumerate(sorted(listing.entries, key=lambda x: not x[1])):
            may_come = f"bit_clear({bit})"
            if most < math.inf and not is_required:
                may_come = f"and({may_come}, bit_count_lt({optional}, {most}))"
            step = f"set_bit({bit}) %if {may_come}" if bit < NUM_BITS else "_"
            options.append(f"{entry} {more}::{step}")
        has_required = f"is_ones([0:{required}])" if required else "true"
        may_end = (
            f"and({has_required}, bit_count_ge({optional}, {least}))" if least else has_required
        )
        is_full = f"is_ones([0:{size}])"
        if most < math.inf:
            is_full = f"and({has_required}, bit_count_ge({optional}, {most}))"
        going_on = f"{comma} {some}::_" + (f" %if not({is_full})" if can_run_out else "")
        self._define_options(some, options)
        self._define_options(more, [f'"" %if {may_end}', going_on])
        return self.rule(f"{some}::0x0")

    def _define_options(self, name: str, options: list[str]) -> None:
        if len(options) == 1 and " %if " not in options[0].rpartition("::")[2]:
            options = [f"{options[0]} %if ge(_, 0)"]  # or llguidance would inline it, and panic
        self.define(f"{name}::_ ", "\n  | ".join(options))
