"""Holds a stored adapter against the model, and makes of it what the slots take."""

from __future__ import annotations

import fnmatch
import hashlib
import logging
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stoker.errors import StartError
from stoker.graph.lora import ALL, adaptable, target_of
from stoker.graph.ops import Weight
from stoker.loader.lora.base import BaseWeights
from stoker.loader.lora.factors import FactorReader, Floats, Pairs, Parts, check_header
from stoker.loader.lora.peft import CONFIG, MERGE, WRAPPED, StoredAdapter, StoredModule, contents
from stoker.loader.model import CheckedModel
from stoker.lora.request import LoRARequest
from stoker.models.multimodal import MODULES, VISION_MODULES
from stoker.weights import stored

MAX_SPARE_VALUES = 2**26  # of a tensor that is read only to see that it is zero

_EXPERT = re.compile(r"(?<=\.)\d{1,9}(?=\.[^.]+$)")


@dataclass(frozen=True, eq=False)
class LoraAdapter:
    """An adapter in the host's memory, checked against the model: the engine's `Adapter`."""

    request: LoRARequest
    key: bytes  # a digest of its values
    pairs: Pairs  # in the model's dtype
    scalings: Mapping[Weight, tuple[Floats, Floats]] = field(default_factory=dict)  # DoRA's


class Room(NamedTuple):
    """What a slot holds."""

    matrices: Collection[Weight]
    rank: int | None  # None for any
    has_dora: bool


class BoundAdapter(NamedTuple):
    """An adapter that lacks only what the checkpoint's weights must tell, which may not be here."""

    adapter: LoraAdapter
    rank: int
    files: StoredAdapter
    magnitudes: dict[Weight, Floats]
    copies: dict[str, Weight]  # the names of whole layers, which must equal these of the model's


class AdapterBinder:
    """Binds stored adapters to one model's matrices. Safe on any thread. Raises `StartError`."""

    def __init__(self, model: CheckedModel, *, has_tower: bool) -> None:
        self._has_tower = has_tower
        self._model, graph = model, model.graph
        self.roles = adaptable(graph, [ALL])
        # Stacked experts are no module, but parameters of one, and are listed under those.
        self._by_module: dict[str, Parts] = {}
        self._parameters: dict[str, dict[str, None]] = {}  # of such modules, in order
        for matrix in self.roles:
            for prefix in ("", "model.", *graph.prefixes):
                for spelling in stored.spellings(matrix, prefix):
                    if stored.is_stacked(spelling):
                        name = spelling.name
                        self._parameters.setdefault(name.rpartition(".")[0], {})[name] = None
                    else:
                        name = spelling.name.removesuffix(".weight")
                    self._by_module.setdefault(name, {})[matrix] = spelling

    def bind(self, request: LoRARequest, files: StoredAdapter, room: Room) -> BoundAdapter:
        """Checks the stored adapter and reads its factors."""
        found, saved = contents(files)
        copies = {name: self._copied(module, files, name) for name, module in saved.items()}
        modules = [
            each
            for each in self._targeted(request, files, self._with_parameters(files, found))
            if self._find(each.name)[0] or not self._is_idle(each, files)
        ]
        for module in modules:
            self._check(module, room)
        rank = max((files.config.rank(each.name) for each in modules), default=0)
        if room.rank and rank > room.rank:
            raise StartError(
                f"Its rank is {rank}, and the slots hold {room.rank}: "
                f"start with --max-lora-rank {rank}."
            )
        pairs, magnitudes = self._read(FactorReader(files, self._model.dtype), modules)
        if (copies or magnitudes) and self._model.source.is_dummy:
            need = "DoRA needs" if magnitudes else "Its whole layers must be compared with"
            raise StartError(f"{need} the checkpoint's weights: drop --load-format dummy.")
        adapter = LoraAdapter(request, _digest(pairs, magnitudes), pairs)
        return BoundAdapter(adapter, rank, files, magnitudes, copies)

    def complete(self, bound: BoundAdapter) -> LoraAdapter:
        """Reads as much of the checkpoint as the adapter needs, which for most is nothing."""
        if not (bound.copies or bound.magnitudes):
            return bound.adapter
        base, pairs = BaseWeights(self._model), bound.adapter.pairs
        for name, matrix in bound.copies.items():
            base.check_copy(matrix, bound.files, name)
        scalings = {w: base.scaling(w, each, pairs) for w, each in bound.magnitudes.items()}
        return replace(bound.adapter, scalings=scalings)

    def _find(self, module: str) -> tuple[Parts, int]:
        """The matrices in a module, if the model has it, and which expert's they are."""
        if module in self._by_module or not (number := _EXPERT.search(module)):
            return self._by_module.get(module, {}), 0
        parts = self._by_module.get(_EXPERT.sub(stored.EXPERT, module), {})
        return {w: x for w, x in parts.items() if int(number[0]) < w.experts}, int(number[0])

    def _read(
        self, reader: FactorReader, modules: list[StoredModule]
    ) -> tuple[Pairs, dict[Weight, Floats]]:
        pairs: Pairs = {}
        magnitudes: dict[Weight, Floats] = {}
        stacks = [each for each in modules if self._is_stacked(each.name)]
        is_flipped = bool(stacks) and self._is_flipped(reader, stacks)
        for module in modules:
            parts, expert = self._find(module.name)
            if self._is_stacked(module.name):
                own = reader.stacked(module, parts, is_flipped=is_flipped)
            elif module.is_table:
                own = reader.table(module, parts)
            else:
                own = reader.linear(module, parts, expert)
            if not pairs.keys().isdisjoint(own):
                raise StartError(f"It adapts {module.name} under two names: save it again.")
            pairs |= own
            if module.magnitudes:
                magnitudes |= reader.magnitudes(module.magnitudes, parts, is_table=module.is_table)
        return pairs, magnitudes

    def _is_stacked(self, name: str) -> bool:
        return name in self._parameters.get(name.rpartition(".")[0], ())

    def _with_parameters(
        self, files: StoredAdapter, modules: dict[str, StoredModule]
    ) -> list[StoredModule]:
        """The modules, with those of stacked experts under the names of their parameters.

        PEFT wraps their module once for each parameter, the first innermost, and names none.
        """
        named = dict(modules)
        for holder in modules.keys() & self._parameters.keys():
            parameters = [*self._parameters[holder]]
            targeted = [*filter(files.config.targets_parameter, parameters)] or parameters
            wrappers = [holder + WRAPPED * depth for depth in reversed(range(len(targeted)))]
            if not all(each in modules for each in wrappers):
                raise StartError(
                    f"It does not say which parameters of {holder} it adapts: correct "
                    f"target_parameters in {CONFIG}."
                )
            named |= {
                key: modules[key]._replace(name=x)
                for key, x in zip(wrappers, targeted, strict=True)
            }
        return [*named.values()]

    def _is_flipped(self, reader: FactorReader, stacks: list[StoredModule]) -> bool:
        """Which way round its stacked factors are, which varies with the family and with PEFT."""
        straight, flipped = (
            all(reader.fits(each, self._by_module[each.name], is_flipped=way) for each in stacks)
            for way in (False, True)
        )
        if straight and flipped and self._model.model_type != "gpt_oss":
            raise StartError(
                f"It adapts only square experts, such as {stacks[0].name}, whose factors PEFT has "
                f"stored both ways round: train it on all of the experts' matrices, or {MERGE}."
            )
        return flipped and not straight

    def _targeted(
        self, request: LoRARequest, files: StoredAdapter, found: list[StoredModule]
    ) -> list[StoredModule]:
        """The stored modules, less those that the config leaves out."""
        targets = files.config.targets
        own = [each.name for each in found if self._find(each.name)[0]]
        others = [module for module in own if not targets(module)]
        if others == own:  # the config may spell the modules as another version of transformers
            named = {
                x for module, parts in self._by_module.items() if targets(module) for x in parts
            }
            others = [module for module in own if named.isdisjoint(self._find(module)[0])]
        keys = f"target_modules, exclude_modules and layers_to_transform in {CONFIG}"
        if len(others) == len(found):
            raise StartError(f"The {keys} leave out all that it holds: correct them.")
        if others:
            logging.getLogger("stoker").warning(
                f"The adapter {request.lora_name!r}: the {keys} leave out {len(others)} of its "
                f"modules, such as {others[0]}, so those are not applied."
            )
        left_out = set(others)
        return [each for each in found if each.name not in left_out]

    def _is_idle(self, module: StoredModule, files: StoredAdapter) -> bool:
        """Whether it is part of a tower that is not loaded, or is spare and was never trained."""
        towers = set(module.name.split(".")) & set(MODULES)
        if towers and not (self._has_tower and towers & set(VISION_MODULES)):
            return True
        spare, name = self._model.graph.harmless, f"{module.name}.weight"
        is_spare = towers or any(fnmatch.fnmatch(name, each) for each in spare)
        is_thin = math.prod(files.headers[module.up].shape) <= MAX_SPARE_VALUES
        return bool(is_spare) and is_thin and not files.read(module.up).array.any()

    def _check(self, module: StoredModule, room: Room) -> None:
        parts, _ = self._find(module.name)
        matrix = next(iter(parts), None)
        if matrix is None and set(module.name.split(".")) & set(VISION_MODULES):
            why = f"in the vision tower, which takes no adapter: {MERGE}"
        elif matrix is None or module.is_table != (self.roles[matrix] == "embedding"):
            why = (
                "which is neither a linear layer of this model nor its tokens' embeddings: check "
                f"that the adapter was made for this model, or {MERGE}"
            )
        elif any(each not in room.matrices for each in parts):
            target = target_of(matrix, self.roles[matrix])
            why = f"which has no slots: add {target} to --lora-target-modules, or give it {ALL}"
        elif module.magnitudes and self.roles[matrix] == "expert":
            why = f"a routed expert, by DoRA: {MERGE}"
        elif module.magnitudes and not room.has_dora:
            why = "by DoRA, for which the slots have no room: start with --enable-dora"
        else:
            return
        raise StartError(f"It adapts {module.name!r:.200}, {why}.")

    def _copied(self, module: str, files: StoredAdapter, name: str) -> Weight:
        """The head or the table of which PEFT has saved a whole copy."""
        matrix = next(iter(self._by_module.get(module, {})), None)
        if matrix is None or self.roles[matrix] not in ("embedding", "head"):
            raise StartError(f"It holds {name!r:.200}, and a slot has no room for that: {MERGE}.")
        check_header(files, name, matrix.shape)
        return matrix


def _digest(pairs: Pairs, magnitudes: Mapping[Weight, Floats]) -> bytes:
    digest = hashlib.sha256()
    for matrix, expert in sorted(pairs, key=lambda each: (each[0].name, each[1])):
        for tensor in pairs[matrix, expert]:
            digest.update(f"{matrix.name} {expert} {tensor.array.shape}".encode())
            digest.update(tensor.array.data)
        digest.update(magnitudes[matrix].tobytes() if matrix in magnitudes else b"")
    return digest.digest()
