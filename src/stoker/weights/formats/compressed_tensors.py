"""`compressed-tensors`: groups of modules, each with FP8, FP4, int8 or packed integers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.patterns import Patterns
from stoker.checkpoint.quantized import INT4, UINT4, Quantization, Quantized, Window
from stoker.checkpoint.tensors import transposed
from stoker.weights.formats.fp4 import Fp4
from stoker.weights.formats.packing import codes_of, group_order, nibbles, num_words, reordered
from stoker.weights.formats.scaled import Grid, Scaled
from stoker.weights.formats.scheme import (
    Format,
    Headers,
    Module,
    Part,
    Parts,
    Scheme,
    StoredLayout,
    UnusableMatrix,
)
from stoker.weights.formats.settings import block_size, group_size, names, unsupported

# These leave nothing to choose. Each has its scheme, and its bits and group size.
BLOCK_FLOATS: dict[str, tuple[Scheme, int, int]] = {
    "nvfp4-pack-quantized": (Fp4("NVFP4", "weight_packed", "weight_global_scale", True), 4, 16),
    "mxfp4-pack-quantized": (Fp4("MXFP4", "weight_packed"), 4, 32),
    "mxfp8-quantized": (Scaled("MXFP8", "e4m3", Grid(1, 32, "e8m0")), 8, 32),
}
FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", *BLOCK_FLOATS)
FOLDED_IN = ("weight_input", "weight_output")  # transforms that are already part of the weights
MAX_GROUPS = 64  # each is tried on each matrix


def read(settings: Config, dtype: str) -> Format:
    _refuse_extras(settings)
    groups, patterns = settings.section("config_groups"), Patterns(settings.source)
    if len(groups.values) > MAX_GROUPS:
        raise settings.invalid("config_groups", f"at most {MAX_GROUPS} groups")
    targeted = [
        (_scheme(group, settings, dtype), _Entries(group, "targets", patterns))
        for group in map(groups.section, groups.values)
        if group.has("weights")
    ]
    targeted.sort(key=lambda pair: pair[1].has_classes)  # a name counts before a class
    ignored = _Entries(settings, "ignore", patterns)

    def foresee(module: Module) -> Scheme | None:
        if module.role == "router" or ignored.match(module):
            return None
        return next((scheme for scheme, targets in targeted if targets.match(module)), None)

    schemes = [scheme for scheme, _ in targeted]
    is_fp8 = all(scheme.description == "FP8" for scheme in schemes)
    return Format(("compressed-tensors", *["fp8"] * is_fp8), schemes, foresee)


def _refuse_extras(settings: Config) -> None:
    sparsity = settings.section("sparsity_config")
    if sparsity.text("format", "dense") != "dense":
        raise unsupported(sparsity, "format", "dense")
    if settings.has("moe_sparsity_config"):
        raise unsupported(settings, "moe_sparsity_config", "layers that have all their experts")
    transforms = settings.section("transform_config").section("config_groups")
    for transform in map(transforms.section, transforms.values):
        uses = transform.values.get("apply")
        if not isinstance(uses, list) or not all(
            isinstance(use, dict) and use.get("location") in FOLDED_IN for use in uses
        ):
            raise unsupported(transform, "apply", "transforms that are folded into the weights")


def _scheme(group: Config, settings: Config, dtype: str) -> Scheme:
    source = group if group.has("format") else settings
    storage = source.text("format")
    if storage not in FORMATS:
        raise unsupported(source, "format", ", ".join(FORMATS))
    weights = group.section("weights")
    kind, bits = weights.text("type", "int"), weights.count("num_bits", 8)
    symmetric, packed = weights.flag("symmetric", True), storage == "pack-quantized"
    if weights.values.get("dynamic"):
        raise unsupported(weights, "dynamic", "weights whose scales are stored")
    if storage in BLOCK_FLOATS:
        scheme, bits, size = BLOCK_FLOATS[storage]
        fixed = {"type": "float", "num_bits": bits, "group_size": size, "symmetric": True}
        for key, value in fixed.items():
            if weights.has(key) and weights.values[key] != value:
                raise unsupported(weights, key, f"{str(value).lower()} in {storage}")
        return scheme
    if kind != "int" and (kind != "float" or packed):
        raise unsupported(weights, "type", "int, and float where it is not packed")
    if bits != 8 and (bits != 4 or not packed):
        raise unsupported(weights, "num_bits", "8, and 4 in pack-quantized")
    grid = _grid(weights, dtype)
    if not symmetric and (bits != 4 or grid.outputs != 1):
        raise unsupported(weights, "symmetric", "true, except for 4 bits by channel or group")
    if kind == "float":
        inputs = group.section("input_activations").values
        asks = (inputs.get("type"), inputs.get("num_bits", 8)) == ("float", 8)
        return Scaled("FP8", "e4m3", grid, has_fp8_inputs=asks)
    description = f"W{bits}A{group.section('input_activations').count('num_bits', 16)}"
    if not packed:
        return Scaled(description, "int8", grid)
    shuffled = weights.values.get("actorder") in (True, "group", "dynamic")
    return Packed(description, bits, grid, symmetric, shuffled)


def _grid(weights: Config, dtype: str) -> Grid:
    match weights.text("strategy", "group" if weights.has("group_size") else "tensor"):
        case "tensor":
            return Grid(0, 0, dtype)
        case "channel":
            return Grid(1, 0, dtype)
        case "group":
            return Grid(1, group_size(weights), dtype)
        case "block":
            return Grid(*block_size(weights, "block_structure"), dtype)
    raise unsupported(weights, "strategy", "tensor, channel, group and block")


class _Entries:
    """A list of module names, class names and `re:` patterns."""

    def __init__(self, settings: Config, key: str, matcher: Patterns) -> None:
        self._names, self._matcher = set(names(settings, key)), matcher
        self._patterns = sorted(name[3:] for name in self._names if name.startswith("re:"))
        self.has_classes = not self._names.isdisjoint(("Linear", "Embedding"))

    def match(self, module: Module) -> bool:
        kind = "Embedding" if module.role == "embedding" else "Linear"
        return not self._names.isdisjoint((kind, *module.names)) or any(
            self._matcher.match(pattern, name)
            for pattern in self._patterns
            for name in module.names
        )


@dataclass(frozen=True)
class Packed:
    """The `Scheme` of packed integer weights.

    Consecutive inputs share a word. Codes and zeros are stored with half their range added.
    """

    description: str
    bits: int
    grid: Grid
    symmetric: bool
    shuffled: bool

    def marks(self, headers: Headers) -> bool:
        return bool(headers("weight_packed") or headers("weight_shape"))

    def layout(self, outputs: int, inputs: int, headers: Headers) -> StoredLayout:
        scale = self.grid.part(outputs, inputs, headers("weight_scale"))
        form = Quantization(
            "4bit" if self.bits == 4 else "int8",
            self.grid.inputs,
            scale.dtype,
            table=() if self.bits == 8 else INT4 if self.symmetric else UINT4,
            has_zeros=not self.symmetric,
            reordered=self.shuffled or bool(headers("weight_g_idx")),
        )
        parts = {
            "weight_packed": Part("int32", (outputs, num_words(inputs, self.bits))),
            "weight_scale": scale,
        }
        if found := headers("weight_shape"):
            parts["weight_shape"] = Part(found.dtype, (2,))
        if form.has_zeros:
            shape = (num_words(outputs, self.bits), form.num_groups(inputs))
            parts["weight_zero_point"] = Part("int32", shape)
        if form.reordered:
            parts["weight_g_idx"] = Part("int32", (inputs,))

        def decode(parts: Parts, window: Window) -> Quantized:
            words = window.of(parts["weight_packed"].array, 32 // self.bits)
            codes = codes_of(words, form, len(window.inputs))
            zeros = order = None
            if form.has_zeros:
                zeros = nibbles(transposed(parts["weight_zero_point"].array))[:, :outputs].T
            if form.reordered:
                order = _order(parts["weight_g_idx"].array, form)
                codes = reordered(codes, form, order)
            return Quantized(codes, self.grid.scales(parts["weight_scale"], outputs), zeros, order)

        return StoredLayout(form, parts, decode, blanks=("weight_zero_point",))


def _order(groups: NDArray[np.int32], form: Quantization) -> NDArray[np.int32]:
    if (groups == -1).all():  # never filled in
        return np.arange(len(groups), dtype=np.int32)
    order = group_order(groups, form)
    if order is None:
        raise UnusableMatrix("has a g_idx that does not fit group_size: correct it in config.json")
    return order
