"""Walks the type of a request in an official SDK, and finds out what each part of it does."""

import types
import typing
from fnmatch import fnmatchcase
from functools import cache
from typing import get_args, get_origin

import pydantic
from typing_extensions import (
    Required,
    TypeAliasType,
    get_type_hints,
    is_typeddict,
)

PLAIN_SAMPLES = {
    str: ["a", "b"],
    int: [1, 2],
    float: [0.25, 0.5],
    bool: [False, True],
    **{kind: [{"title": "a"}, {"title": "b"}] for kind in (dict, object)},
}


def alternatives(kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(kind, TypeAliasType):
        return alternatives(kind.__value__)
    if origin in (Required, typing.Annotated):
        return alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [each for argument in arguments for each in alternatives(argument)]
    if origin is typing.Literal:
        return list(arguments)
    # The SDKs turn files into strings, and a null counts as absent.
    is_converted = (origin or kind) in (typing.IO, types.NoneType) or "PathLike" in str(kind)
    return [] if is_converted else [dict if origin is dict else kind]


def is_record(kind):
    return is_typeddict(kind) or (isinstance(kind, type) and issubclass(kind, pydantic.BaseModel))


@cache
def fields(record):
    """By name: the alternatives, and whether it is required."""
    if not is_typeddict(record):
        found = record.model_fields.items()
        return {x.alias or name: (alternatives(x.annotation), x.is_required()) for name, x in found}
    hints = get_type_hints(record, include_extras=True).items()
    return {
        name: (alternatives(x), get_origin(x) is Required or name == "type") for name, x in hints
    }


def tag(record):
    for name in ("type", "role"):
        values = fields(record).get(name, ([],))[0]
        if values and isinstance(values[0], str):
            return values[0]
    return ""


class Walk:
    """`outcome(body)` is what the model would be given, or None for a refusal.

    A place is named like `input<function_call>.status`, with the tag of each record on the way,
    and `=value` after a choice. Each place that does not change the outcome ends up in `idle` or in
    `refused`. The walk does not enter those that match one of the patterns in the text `closed`.
    """

    def __init__(self, outcome, samples, closed):
        self._outcome, self._samples, self._closed = outcome, samples, closed
        self._seen = set()
        self.idle, self.refused = set(), set()

    def record(self, kind, given, put, path="", surround=None):
        """`put` makes a body of a record like `given`. `surround` pads the lists that it names."""
        for name, (kinds, is_required) in fields(kind).items():
            place = f"{path}.{name}".removeprefix(".")
            if name in ("type", "role") and len(kinds) == 1 and isinstance(kinds[0], str):
                continue
            if matches(place, self._closed):
                self.idle.add(place)
                continue

            def with_value(value, name=name):
                if surround and name in surround and isinstance(value, list):
                    value = surround[name](value)
                return put({**given, name: value})

            without = self._outcome(put({k: v for k, v in given.items() if k != name}))
            outcomes = self._values(kinds, name, place, with_value, without)
            if not is_required and outcomes:
                outcomes.add(without)
            is_leaf = not any(map(is_record, members(kinds)))
            if len(outcomes) == 1 and is_leaf and (not is_required or has_choice(kinds)):
                self.idle.add(place)

    def _values(self, kinds, name, place, put, without):
        """The outcomes of those that are accepted."""
        outcomes = set()
        for kind in kinds:
            if get_origin(kind):
                inner = alternatives(get_args(kind)[0])
                empty = self._outcome(put([]))
                outcomes |= self._values(inner, name, place, lambda value: put([value]), empty)
                continue
            label = place
            if is_record(kind):
                label += tag(kind) and f"<{tag(kind)}>"
            elif not isinstance(kind, type):
                label += f"={kind}"
            for value in self._examples(kind, name):
                if (outcome := self._outcome(put(value))) is None:
                    self.refused.add(label)
                    continue
                outcomes.add(outcome)
                if is_record(kind) and fields(kind).keys() == {"type"} and outcome == without:
                    self.idle.add(label)
                if is_record(kind) and (key := (kind, name)) not in self._seen:
                    self._seen.add(key)
                    self.record(kind, value, put, label)
        return outcomes

    def _examples(self, kind, name):
        if get_origin(kind):
            return [self._examples(alternatives(get_args(kind)[0])[0], name)[:1]]
        if is_record(kind):
            needed = {key: kinds for key, (kinds, must) in fields(kind).items() if must}
            least = {key: self._examples(kinds[0], key)[0] for key, kinds in needed.items()}
            return [least | self._samples.get(f"<{tag(kind)}>" if tag(kind) else name, {})]
        if not isinstance(kind, type):
            return [kind]
        return self._samples.get((name, kind)) or PLAIN_SAMPLES[kind]


def members(kinds):
    for kind in kinds:
        yield from members(alternatives(get_args(kind)[0])) if get_origin(kind) else [kind]


def has_choice(kinds):
    found = list(members(kinds))
    return len(found) > 1 or isinstance(found[0], type)


def matches(place, patterns):
    return any(fnmatchcase(place, each) for each in patterns.split())
