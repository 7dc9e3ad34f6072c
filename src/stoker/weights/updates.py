"""Weight updates: from tensors that come one by one, in any order, to a model's weights."""

from __future__ import annotations

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stoker.checkpoint.copies import fingerprint
from stoker.checkpoint.quantized import Quantized
from stoker.checkpoint.tensors import FLOAT_BYTES, Tensor, TensorInfo
from stoker.errors import RequestError
from stoker.graph.ops import Graph, Weight
from stoker.graph.roles import own_head, tied_table
from stoker.weights import stored
from stoker.weights.binding import ACTIVATION_SCALES, Binding, StoredSource
from stoker.weights.formats.scheme import Part
from stoker.weights.source import WeightValues
from stoker.weights.stored import EXPERT, StoredWeight

_NUMBER = re.compile(r"(?<=\.)(0|[1-9]\d{0,5})(?=\.)")
_Values = dict[tuple[Weight, int], Tensor | Quantized]


@dataclass(eq=False)
class _Way:
    """One way in which tensors can make a weight."""

    graph: Graph
    weight: Weight
    origin: StoredWeight

    def check(self, name: str, part: str, found: TensorInfo) -> None:
        dtype, shape = self.origin.parts[part]
        if self.origin.layout is None:
            if found.dtype not in FLOAT_BYTES and not self.weight.below:
                raise RequestError(f"{name} is {found.dtype} instead of a 16- or 32-bit float.")
            dtype, shape = stored.plain(self.origin.weight, found).parts[part]
        if shape is not None and stored.is_stacked(self.origin.weight):
            shape = (self.weight.experts, *shape)
        if found.dtype != dtype:
            raise RequestError(f"{name} is {found.dtype} instead of {dtype}{self.hint}.")
        if not Part(dtype, shape).fits(found):
            wanted = list(shape or ())
            raise RequestError(f"{name} has the shape {list(found.shape)} instead of {wanted}.")

    @property
    def hint(self) -> str:
        if self.origin.scheme is None:
            return ""
        return (
            f": this model was started in {self.origin.scheme.description}, and takes only that. "
            "To send floats, start from a 16-bit checkpoint with --quantization"
        )


class _Use(NamedTuple):
    """The part of a weight that one tensor fills."""

    way: _Way
    part: str
    expert: int | None  # None for all that the weight has


class TensorIndex:
    """The weights that each tensor's name may stand for, in a trainer's own spellings too."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        self.usual: dict[Weight, _Way] = {}
        self._ways: defaultdict[str, dict[Weight, tuple[_Way, str]]] = defaultdict(dict)
        self.tied: Weight | None = None  # a table of floats that is also the head
        patterns = list(ACTIVATION_SCALES)
        for binding in bindings:
            graph = binding.graph
            patterns += graph.harmless
            patterns += (stored.respelled(x, at) for x in graph.harmless for at in graph.prefixes)
            for weight in graph.weights:
                for origin in _origins(binding, weight):
                    way = _Way(graph, weight, origin)
                    self.usual.setdefault(weight, way)
                    for part in (*origin.parts, *(origin.layout.blanks if origin.layout else ())):
                        name = stored.part_name(origin.weight, part)
                        self._ways[name].setdefault(weight, (way, part))
            self._add_tied_head(graph)
        self._harmless = re.compile("|".join(map(fnmatch.translate, dict.fromkeys(patterns))))

    def _add_tied_head(self, graph: Graph) -> None:
        if (table := tied_table(graph)) and not self.usual[table].origin.layout:
            self.tied = table
            for head in stored.spellings(own_head(table), ""):
                way = _Way(graph, table, stored.plain(head))
                self._ways[head.name].setdefault(table, (way, "weight"))

    def is_tied(self, name: str) -> bool:
        return self.tied in self._ways.get(name, ())

    def is_plain(self, name: str) -> bool:
        """Whether it is no part of a stored format, which only the host can read."""
        return not any(use.way.origin.layout for use in self.uses(name))

    def uses(self, name: str) -> list[_Use]:
        """Empty for a tensor that a checkpoint may have in vain."""
        exact = {} if EXPERT in name else self._ways.get(name, {})
        uses = [_Use(way, part, None) for way, part in exact.values()]
        for number in _NUMBER.finditer(name):
            ways = self._ways.get(name[: number.start()] + EXPERT + name[number.end() :], {})
            expert = int(number[0])
            uses += [
                _Use(w, part, expert) for w, part in ways.values() if expert < w.weight.experts
            ]
        if not uses and not self._harmless.match(name):
            hint = next((way.hint for way in self.usual.values() if way.hint), "")
            fix = hint or ": use the checkpoint's names, with no prefix from a wrapper"
            raise RequestError(f"{name[:200]!r} is not part of the model{fix}.")
        return uses


def _origins(binding: Binding, weight: Weight) -> Iterator[StoredWeight]:
    if origin := binding.origins.get(weight):
        yield origin
    if not (origin and origin.layout):
        for prefix in binding.graph.prefixes:
            yield from map(stored.plain, stored.spellings(weight, prefix))


@dataclass
class _Held:
    """A `TensorSource` of one weight's parts."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    parts: set[str] = field(default_factory=set)

    def read(self, name: str) -> Tensor:
        return self.tensors[name]

    def release(self) -> None:
        self.tensors.clear()


class WeightUpdate:
    """One update of all the weights, which turns tensors into `WeightValues` as they come.

    It holds only the parts of a quantised matrix that wait for the others.
    """

    def __init__(self, index: TensorIndex) -> None:
        self._index = index
        self._names: set[str] = set()
        self._waiting: defaultdict[tuple[_Way, int | None], _Held] = defaultdict(_Held)
        self._done: defaultdict[Weight, set[int]] = defaultdict(set)
        self._tied_ends: dict[str, bytes | None] = {}  # their fingerprints

    def take(self, name: str, given: Tensor | TensorInfo) -> WeightValues:
        """What this tensor completes. Given no values, it only checks."""
        tensor = given if isinstance(given, Tensor) else None
        info = TensorInfo(given.dtype, given.array.shape) if isinstance(given, Tensor) else given
        uses = self._index.uses(name)
        if name in self._names:
            raise RequestError(f"{name} came twice in one update.")
        self._names.add(name)
        values: _Values = {}
        needed = [use for use in uses if use.part in use.way.origin.parts]  # the rest are blanks
        if uses and not needed and tensor and tensor.float32().any():
            raise RequestError(f"{name} is not zero, but the model has no place for it.")
        if tensor and any(self._will_wait(use) for use in needed):
            tensor = Tensor(tensor.dtype, tensor.array.copy())  # its giver may use the memory again
        for way, part, expert in needed:
            weight, origin = way.weight, way.origin
            way.check(name, part, info)
            if weight == self._index.tied and self._is_second_end(name, tensor):
                continue
            held = self._waiting[way, expert]
            held.parts.add(part)
            if tensor:
                held.tensors[name] = tensor
            if len(held.parts) < len(origin.parts):
                continue
            del self._waiting[way, expert]
            experts = range(weight.experts or 1) if expert is None else [expert]
            if not self._done[weight].isdisjoint(experts):
                raise RequestError(f"{name} came twice in one update, under two names.")
            self._done[weight].update(experts)
            if tensor:
                if weight.default is not None:  # the scales of a KV cache get a start's checks
                    Binding(way.graph, origins={weight: origin}).source(held)
                source = StoredSource({weight: origin}, held)
                values |= {(weight, each): source.read(weight, each) for each in experts}
        return values

    def _will_wait(self, use: _Use) -> bool:
        """Whether the weight lacks another part besides this one."""
        held = self._waiting.get((use.way, use.expert), _Held())
        return len(held.parts) + 1 < len(use.way.origin.parts)

    def _is_second_end(self, name: str, tensor: Tensor | None) -> bool:
        """The table or the head may make a tied matrix, and the other must then be the same."""
        ends = self._tied_ends
        ends[name] = fingerprint(tensor) if tensor else None
        if len(set(ends.values()) - {None}) > 1:
            raise RequestError(
                f"{' and '.join(ends)} differ, but this model was started with them tied: start "
                """it with --hf-overrides '{"tie_word_embeddings": false}'."""
            )
        return len(ends) > 1

    def finish(self) -> WeightValues:
        """Those that have a default and did not come. Raises if any other is missing."""
        values: _Values = {}
        missing = []
        for weight, way in self._index.usual.items():
            done = self._done[weight]
            lacking = [expert for expert in range(weight.experts or 1) if expert not in done]
            if weight.default is None:
                names = (stored.part_name(way.origin.weight, part) for part in way.origin.parts)
                missing += [n.replace(EXPERT, str(expert)) for n in names for expert in lacking]
            elif lacking:
                filled = Tensor("float32", np.full(weight.shape, weight.default, np.float32))
                values |= {(weight, expert): filled for expert in lacking}
        if missing:
            first, *others = dict.fromkeys(name for name in missing if name not in self._names)
            more = f" (and {len(others):,} more)" if others else ""
            raise RequestError(f"{first}{more} is missing: an update must have every tensor.")
        return values
