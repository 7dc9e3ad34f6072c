"""Ranges of numbers as terminals of Lark, exact at any size.

A numeral with a point or an exponent will be read as a double, so its bounds are doubles too.
"""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from functools import partial

from stoker.text.structured.schema.limits import Unenforceable
from stoker.text.structured.schema.shapes import INTEGER, Number

_FRACTION = r"(\.[0-9]+)?"
_WHOLE = "(0|[1-9][0-9]*)"
_ANY = rf"/-?{_WHOLE}{_FRACTION}([eE][+-]?(0?[12]?[0-9]{{1,2}}|30[0-7]))?/"
_MAX_EXPONENT = 307
_MAX_DIGITS = 80  # of a bound, beyond which it is rounded inwards; 256 bits take 78
_MAX_EXACT = 2**53 - 1
# llguidance has a state for each remainder, and takes gigabytes where there are millions.
_MAX_STEP, _MAX_BOUNDED_STEP, _MIN_STEP = 10**5, 10**4, 1e-8
_INFINITY = Decimal("inf")


def has_terminal(shape: Number) -> bool:
    """A multiple of a power of ten shows in the last digits. Others need `multiples_grammar`."""
    step = shape.step or 1
    return 1 in step.as_integer_ratio() and str(max(step.as_integer_ratio())).rstrip("0") == "1"


def without_step(shape: Number) -> Number:
    is_whole = shape.step is not None and shape.step.denominator == 1
    return replace(shape, step=INTEGER.step if is_whole else None)


def number_terminal(shape: Number) -> str:
    """Empty if no numeral is in the range."""
    if shape == Number():
        return _ANY
    step = shape.step or 1
    zeros, places = (len(str(each)) - 1 for each in step.as_integer_ratio())
    whole = f"(0|[1-9][0-9]*0{{{zeros}}})" if zeros else _WHOLE
    least, most = Number(shape.low, shape.high, INTEGER.step).multiples()
    low = Context(_MAX_DIGITS, ROUND_CEILING).create_decimal(least)
    high = Context(_MAX_DIGITS, ROUND_FLOOR).create_decimal(most)
    options = (
        [] if shape.is_fractional else _signed(partial(_between, whole), low, high, Decimal(1))
    )
    if shape.step is None or places:
        low, high = _double(*shape.low), _double(-shape.high[0], -shape.high[1]).copy_negate()
        form = rf"{_WHOLE}\.[0-9]{{1,{places}}}" if places else ""
        if shape.is_fractional:  # with so few digits that a double keeps the last
            form = rf"(0|[1-9][0-9]{{0,8}})\.[0-9]{{0,{min(places or 6, 6) - 1}}}[1-9]"
        options += _signed(partial(_between, form) if form else _decimals, low, high, Decimal(0))
    return f"({' | '.join(options)})" if options else ""


def checked_digits(step: Fraction, *, is_bounded: bool) -> Fraction:
    """A step without its point. Raises `Unenforceable` if llguidance must not be given it."""
    digits = step
    while digits.denominator > 1:
        digits *= 10
    if digits > (_MAX_BOUNDED_STEP if is_bounded else _MAX_STEP) or step < _MIN_STEP:
        raise Unenforceable("it has too many digits")
    return digits


def multiples_grammar(shape: Number) -> str:
    """By llguidance's own reader, within what a double holds exactly. Raises `Unenforceable`."""
    assert shape.step is not None
    step, (least, most) = shape.step, shape.multiples()
    if shape.is_fractional:
        raise Unenforceable("it is beside a ban on integers")
    digits = checked_digits(step, is_bounded=least > -math.inf or most < math.inf)
    most_steps = (_MAX_EXACT if step == digits else 10**15) // digits
    if least > most_steps or most < -most_steps:
        raise Unenforceable("its bounds are too large")
    schema = {
        "type": "integer" if step == digits else "number",
        "multipleOf": float(step),
        "x-guidance": {"whitespace_flexible": False},
    }
    if least > -math.inf:
        schema["minimum"] = float(max(least, -most_steps) * step)
    if most < math.inf:
        schema["maximum"] = float(min(most, most_steps) * step)
    return f"%json {json.dumps(schema)}"


def spellings(number: float) -> list[str]:
    """Of one number, the usual ones."""
    if isinstance(number, int):
        return [str(number)]
    written = json.dumps(number)
    plain = [str(int(number))] if number.is_integer() else [f"{Decimal(written):f}"]
    return list(dict.fromkeys([written, re.sub(r"e\+?(-?)0*", r"e\1", written), *plain]))


def _double(bound: float, nudge: int) -> Decimal:
    """The least double that a lower bound allows."""
    if bound == -math.inf:
        return -_INFINITY
    near = float(max(-sys.float_info.max, min(bound, sys.float_info.max)))
    return Decimal(repr(near if (near, 0) >= (bound, nudge) else math.nextafter(near, math.inf)))


def _signed(
    unsigned: Callable[[Decimal, Decimal], list[str]], low: Decimal, high: Decimal, unit: Decimal
) -> list[str]:
    options = unsigned(max(Decimal(0), low), high)
    if low < 0:
        negative = unsigned(max(unit, high.copy_negate()), low.copy_negate())
        options += [f'"-" {each}' for each in negative]
    return options


def _decimals(low: Decimal, high: Decimal) -> list[str]:
    """With an exponent, the digits before it stay within `high`.

    Otherwise a model that wants 85 where 1 is the most would be led on to 85e-2, or to 8e-99.
    """
    options = _between(rf"{_WHOLE}\.[0-9]+", low, high)
    if not options or high < 1:
        return options
    first = low.adjusted() if low else -math.inf
    last = high.adjusted() if high.is_finite() else math.inf
    for start, end in dict.fromkeys([(first, first), (first + 1, last - 1), (last, last)]):
        least, most = (
            Decimal(each) for each in (max(start, -_MAX_EXPONENT), min(end, _MAX_EXPONENT))
        )
        if least <= most:
            floor = low.scaleb(-least) if start == first else Decimal(0)
            ceiling = min(high, high.scaleb(-most)) if end == last else high
            powers = [rf"/\+?0?/ {x}" for x in _between(_WHOLE, max(Decimal(0), least), most)]
            powers += [f"/-0?/ {x}" for x in _between(_WHOLE, max(Decimal(1), -most), -least)]
            digits = _between(f"[1-9]{_FRACTION}", max(Decimal(1), floor), ceiling)
            options += [f"{each} /[eE]/ ({' | '.join(powers)})" for each in digits]
    return options


def _between(form: str, low: Decimal, high: Decimal) -> list[str]:
    """The numerals of a form, with no sign or exponent, in one terminal or none."""
    if low > high or low.is_infinite():
        return []
    parts = [f"/{form}/"]
    if low:
        parts.append(f"~/{'|'.join(_below(low))}/")
    if high.is_finite():
        whole, fraction = _digits(high)
        equal = rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"
        parts.append(f"/{'|'.join([*_below(high), equal])}/")
    return [re.sub("0{9,}", lambda run: f"(0{{{len(run[0])}}})", f"({' & '.join(parts)})")]


def _below(bound: Decimal) -> list[str]:
    """A lesser numeral is shorter, or first differs where the bound has no zero."""
    whole, fraction = _digits(bound)
    options = [f"[0-9]{{1,{len(whole) - 1}}}{_FRACTION}"] if len(whole) > 1 else []
    for index, digit in enumerate(whole):
        if digit != "0":
            rest = f"[0-9]{{{len(whole) - index - 1}}}{_FRACTION}"
            options.append(f"{whole[:index]}[0-{int(digit) - 1}]{rest}")
    for index, digit in enumerate(fraction):
        if digit != "0":
            options.append(rf"{whole}\.{fraction[:index]}[0-{int(digit) - 1}][0-9]*")
            options.append(rf"{whole}(\.{fraction[:index].rstrip('0')}0*)?")
    return options


def _digits(number: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    return whole, fraction.rstrip("0")
