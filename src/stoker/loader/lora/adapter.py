"""Holds a stored adapter against the model, and makes of it what the slots take."""

from __future__ import annotations

import fnmatch
import hashlib
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.quantized import Window
from stoker.checkpoint.tensors import FLOAT_BYTES, Tensor
from stoker.errors import StartError
from stoker.graph.lora import adaptable
from stoker.graph.ops import Weight
from stoker.loader.lora.peft import CONFIG, MERGE, StoredAdapter, factor_names
from stoker.loader.model import CheckedModel
from stoker.lora.request import LoRARequest
from stoker.models.multimodal import MODULES, VISION_MODULES
from stoker.weights import stored

MAX_SPARE_VALUES = 2**26  # of a tensor that is read only to see that it is zero


@dataclass(frozen=True, eq=False)
class LoraAdapter:
    """An adapter in the host's memory, checked against the model: the engine's `Adapter`."""

    request: LoRARequest
    key: bytes  # a digest of the pairs
    # By the model's matrix: A, and B times its scale, both in the model's dtype.
    pairs: Mapping[Weight, tuple[Tensor, Tensor]]

    @property
    def rank(self) -> int:
        return max((len(down.array) for down, _ in self.pairs.values()), default=0)


class AdapterBinder:
    """Binds stored adapters to one model's matrices. Safe on any thread."""

    def __init__(self, model: CheckedModel, targets: Sequence[str], *, has_tower: bool) -> None:
        self._has_tower = has_tower
        self._model, graph = model, model.graph
        self.matrices = dict.fromkeys(adaptable(graph, targets))
        self._absorbed = {each.name.split(".")[-2] for each in graph.weights if each.per_head}
        # The matrices in each module, several if it is fused, and how it holds each.
        self._by_module: dict[str, dict[Weight, Weight]] = {}
        for matrix in adaptable(graph):
            for prefix in ("", "model.", *graph.prefixes):
                for spelling in stored.spellings(matrix, prefix):
                    module = spelling.name.removesuffix(".weight")
                    self._by_module.setdefault(module, {})[matrix] = spelling

    def bind(self, request: LoRARequest, files: StoredAdapter, max_rank: int | None) -> LoraAdapter:
        """Check the stored adapter and read its tensors. Raises `StartError`."""
        modules = {
            module: names
            for module, names in self._targeted(request, files).items()
            if module in self._by_module or not self._is_idle(module, files, names[1])
        }
        matrices = {module: self._matrices(module) for module in modules}
        rank = max(map(files.config.rank, modules), default=0)
        if max_rank and rank > max_rank:
            raise StartError(
                f"Its rank is {rank}, and the slots hold {max_rank}: "
                f"start with --max-lora-rank {rank}."
            )
        pairs: dict[Weight, tuple[Tensor, Tensor]] = {}
        digest, dtype = hashlib.sha256(), self._model.dtype
        for module, (down_name, up_name) in modules.items():
            parts, rank = matrices[module], files.config.rank(module)
            if not pairs.keys().isdisjoint(parts):
                raise StartError(f"It adapts {module} under two names: save it again.")
            outputs, inputs = stored.stored_shape(next(iter(parts.values())))
            down = _factor(files, down_name, (rank, inputs), 1, dtype)
            up = _factor(files, up_name, (outputs, rank), files.config.scale(module), dtype)
            pairs |= {matrix: (down, _own_rows(up, part)) for matrix, part in parts.items()}
        for matrix in sorted(pairs, key=lambda matrix: matrix.name):
            for tensor in pairs[matrix]:
                digest.update(f"{matrix.name} {tensor.array.shape}".encode())
                digest.update(tensor.array.data)
        return LoraAdapter(request, digest.digest(), pairs)

    def _targeted(self, request: LoRARequest, files: StoredAdapter) -> dict[str, tuple[str, str]]:
        """The stored modules, less those that the config leaves out."""
        found, targets = factor_names(files.headers), files.config.targets
        own = [module for module in found if module in self._by_module]
        others = [module for module in own if not targets(module)]
        if others == own:  # the config may spell the modules as another version of transformers
            named = {
                x for module, parts in self._by_module.items() if targets(module) for x in parts
            }
            others = [module for module in own if named.isdisjoint(self._by_module[module])]
        keys = f"target_modules, exclude_modules and layers_to_transform in {CONFIG}"
        if len(others) == len(found):
            raise StartError(f"The {keys} leave out all that it holds: correct them.")
        if others:
            logging.getLogger("stoker").warning(
                f"The adapter {request.lora_name!r}: the {keys} leave out {len(others)} of its "
                f"modules, such as {others[0]}, so those are not applied."
            )
        for module in others:
            del found[module]
        return found

    def _is_idle(self, module: str, files: StoredAdapter, up: str) -> bool:
        """Whether it is part of a tower that is not loaded, or is spare and was never trained."""
        towers = set(module.split(".")) & set(MODULES)
        if towers and not (self._has_tower and towers & set(VISION_MODULES)):
            return True
        spare = self._model.graph.harmless
        is_spare = towers or any(fnmatch.fnmatch(f"{module}.weight", each) for each in spare)
        is_thin = math.prod(files.headers[up].shape) <= MAX_SPARE_VALUES
        return bool(is_spare) and is_thin and not files.read(up).array.any()

    def _matrices(self, module: str) -> dict[Weight, Weight]:
        parts = self._by_module.get(module)
        if parts and parts.keys() <= self.matrices.keys():
            return parts
        if parts:
            why = "which --lora-target-modules leaves out: add it there"
        elif module.rpartition(".")[2] in self._absorbed:
            why = f"which latent attention absorbs: train without it, or {MERGE}"
        elif set(module.split(".")) & set(VISION_MODULES):
            why = f"in the vision tower, which takes no adapter: {MERGE}"
        else:
            why = (
                "which is not a linear layer of this model, or is its head, a router or an "
                f"expert: check that the adapter was made for this model, or {MERGE}"
            )
        raise StartError(f"It adapts {module!r:.200}, {why}.")


def _factor(
    files: StoredAdapter, name: str, shape: tuple[int, int], scale: float, dtype: str
) -> Tensor:
    found = files.headers[name]
    if found.shape != shape:
        raise StartError(
            f"{name!r:.200} is {list(found.shape)}, where this model and the rank in {CONFIG} "
            f"make it {list(shape)}: check that the adapter was made for this model."
        )
    if found.dtype not in FLOAT_BYTES:
        raise StartError(f"{name!r:.200} is {found.dtype}: save it in 16-bit or 32-bit floats.")
    with np.errstate(all="ignore"):
        values = np.ascontiguousarray(files.read(name).float32() * np.float32(scale))
        tensor = _rounded(values, dtype)
    if not (np.isfinite(values).all() and np.isfinite(tensor.float32()).all()):
        raise StartError(f"{name!r:.200} holds NaN, or values too large for {dtype}.")
    return tensor


def _own_rows(up: Tensor, part: Weight) -> Tensor:
    """Of a module's B, the rows for one of the matrices that the module holds."""
    window = Window(stored.stored_outputs(part, range(part.shape[0])), range(up.array.shape[1]))
    return Tensor(up.dtype, np.ascontiguousarray(window.of(up.array)))


def _rounded(values: NDArray[np.float32], dtype: str) -> Tensor:
    if dtype != "bfloat16":
        return Tensor(dtype, values.astype(dtype, copy=False))
    bits = values.view(np.uint32)
    return Tensor(dtype, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16))
