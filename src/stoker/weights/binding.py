"""Holds a graph against a checkpoint's headers, before any weight is read."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Mapping
from dataclasses import field, replace
from typing import TYPE_CHECKING

import numpy as np

from stoker.checkpoint.config import GGUF, Config
from stoker.checkpoint.quantized import Quantization, Quantized
from stoker.checkpoint.tensors import Tensor, TensorInfo, TensorSource
from stoker.errors import StartError
from stoker.graph.ops import Attention, Graph, Weight
from stoker.graph.roles import Role, matrix_roles
from stoker.records import Record
from stoker.weights import stored
from stoker.weights.formats import stored_format
from stoker.weights.formats.scheme import Format, Module, Part, UnusableMatrix
from stoker.weights.formats.summary import summary
from stoker.weights.mismatches import mismatches
from stoker.weights.online_quant import POLICIES
from stoker.weights.source import WeightSource
from stoker.weights.stored import EXPERT, StoredWeight

if TYPE_CHECKING:
    from stoker.weights.gguf import GgufLayout

# The scales of activations. Kernels keep activations more precisely than these would.
ACTIVATION_SCALES = (
    *(f"*.{side}_{kind}" for side in ("input", "output") for kind in ("scale", "zero_point")),
    *(f"*.{name}_zero_point" for name in "qkv"),
    *("*[._]activation_scale", "*.q_scale", "*.prob_scale", "*.kv_scale"),
    "*.input_global_scale",
)


class Binding(Record):
    """Which tensors make each weight, and in which format."""

    graph: Graph
    quantizations: Mapping[Weight, Quantization] = field(default_factory=dict)
    tensors: Mapping[str, TensorInfo] = field(default_factory=dict)  # all that will be read
    problems: list[str] = field(default_factory=list)  # sentences, each with its cause and fix
    notices: list[str] = field(default_factory=list)
    description: str = ""  # of the format, such as "MXFP4"; empty if nothing is quantised
    origins: Mapping[Weight, StoredWeight] = field(default_factory=dict)
    blanks: tuple[str, ...] = ()  # tensors that the model can do without only if they are zero

    def source(self, tensors: TensorSource) -> WeightSource:
        """Raises `StartError`, as its `read` may, for a fault that the headers could not show."""
        for name in self.blanks:
            if tensors.read(name).float32().any():
                raise StartError(
                    f"{name} is not zero, but the model has no place for it: "
                    "check that config.json belongs to these weights."
                )
        for layer in self.graph.of_type(Attention):
            for scale in (layer.key_scale, layer.value_scale):
                if scale and scale in self.origins:
                    _check_cache_scale(self.origins[scale].weight.name, tensors)
        return StoredSource(self.origins, tensors)

    def dummy_source(self, seed: int) -> WeightSource:
        from stoker.weights.dummy import DummySource

        return DummySource(self.graph, self.quantizations, seed)


def bind(
    graph: Graph, config: Config, tensors: Mapping[str, TensorInfo] | None, wanted: str | None
) -> Binding:
    """Finds the tensors and the format of each weight, and lists all that does not fit.

    Without `tensors`, go by the config alone. `wanted` is the user's `--quantization`.
    """
    roles = matrix_roles(graph)
    try:
        declared = stored_format(config)
        prefix = _prefix(graph, tensors or {})
        if gguf := _gguf_layout(graph, config, tensors):
            schemes = declared.schemes if declared else ()
            found = (gguf.origin(w, schemes if w in roles else ()) for w in graph.weights)
        else:
            found = (
                _origin(w, roles.get(w), graph, prefix, declared, tensors) for w in graph.weights
            )
        origins = {w: origin for w, origin in zip(graph.weights, found, strict=True) if origin}
    except StartError as error:
        return Binding(graph, problems=[str(error)])
    description, notices = summary(
        (w, o.scheme, o.layout) for w, o in origins.items() if o.scheme and o.layout
    )
    binding = Binding(
        graph,
        quantizations={w: o.quantization for w, o in origins.items() if o.quantization},
        notices=notices,
        description=description,
        origins=origins,
    )
    if tensors is not None:
        binding = _checked(binding, prefix, tensors, gguf)
    if declared and declared.schemes and not (binding.quantizations or config.has(GGUF)):
        notice = f"config.json names {declared.names[0]}, but none of the weights is quantised."
        binding = replace(binding, notices=[notice])
    if wanted is None or (declared and binding.quantizations and wanted in declared.names):
        return binding
    return _quantized_on_load(binding, roles, declared, wanted)


def _gguf_layout(
    graph: Graph, config: Config, tensors: Mapping[str, TensorInfo] | None
) -> GgufLayout | None:
    if tensors is None or not config.has(GGUF):
        return None
    from stoker.weights.gguf import GgufLayout

    return GgufLayout(graph, config, tensors)


def _prefix(graph: Graph, tensors: Mapping[str, TensorInfo]) -> str:
    def found(prefix: str) -> int:
        return sum(stored.respelled(weight.name, prefix) in tensors for weight in graph.weights)

    return max(graph.prefixes, key=found)


def _origin(
    weight: Weight,
    role: Role | None,
    graph: Graph,
    prefix: str,
    declared: Format | None,
    tensors: Mapping[str, TensorInfo] | None,
) -> StoredWeight | None:
    """Where the headers have no trace of a weight, this is what the config leads one to expect."""
    try:
        schemes = declared.schemes if declared and role else ()
        if tensors and (found := stored.find(weight, prefix, schemes, tensors)):
            return found
        if weight.default is not None:
            return None
        spelling = next(stored.spellings(weight, prefix))
        if stored.stored_shape(spelling)[0] == 1:  # quantisers skip these, often without saying so
            return stored.plain(spelling)
        scheme = declared and role and declared.foresee(_module(weight, role, graph))
        return stored.quantized(spelling, scheme) if scheme else stored.plain(spelling)
    except UnusableMatrix as error:
        name = stored.respelled(weight.name, prefix).replace(EXPERT, "0")
        raise StartError(f"{name} {error}.") from error


def _module(weight: Weight, role: Role, graph: Graph) -> Module:
    names = (each.name for prefix in graph.prefixes for each in stored.spellings(weight, prefix))
    return Module(tuple(name.removesuffix(".weight").replace(EXPERT, "0") for name in names), role)


def _checked(
    binding: Binding, prefix: str, tensors: Mapping[str, TensorInfo], gguf: GgufLayout | None
) -> Binding:
    expected: dict[str, Part] = {}
    for origin in binding.origins.values():
        expected |= origin.expected()
    blanks = dict.fromkeys(
        name
        for origin in binding.origins.values()
        for part in (origin.layout.blanks if origin.layout else ())
        for name in origin.names(part)
        if name in tensors and name not in expected
        if math.prod(tensors[name].shape) <= 2 * math.prod(origin.weight.shape)
    )
    patterns = [*binding.graph.harmless, *ACTIVATION_SCALES]
    patterns += [stored.respelled(pattern, prefix) for pattern in binding.graph.harmless]
    used = {name: tensors[name] for name in (*expected, *blanks) if name in tensors}
    unused = [name for name in tensors if name not in used]
    if unused:
        harmless = re.compile("|".join(map(fnmatch.translate, dict.fromkeys(patterns))))
        unused = [
            x for x in unused if not (gguf.is_idle(x, harmless) if gguf else harmless.match(x))
        ]
    problems = mismatches(expected, tensors, unused, is_gguf=gguf is not None)
    return replace(binding, tensors=used, problems=problems, blanks=tuple(blanks))


def _quantized_on_load(
    binding: Binding, roles: Mapping[Weight, Role], declared: Format | None, wanted: str
) -> Binding:
    if declared and binding.quantizations:
        problem = (
            f"--quantization {wanted} does not fit this checkpoint, which is already quantised "
            f"with {declared.names[0]}: drop the flag, or use the 16-bit checkpoint."
        )
    elif wanted not in POLICIES:
        problem = (
            f"--quantization {wanted} needs a checkpoint in that format, and this one is not "
            f"quantised: drop the flag, or quantise on loading with one of {', '.join(POLICIES)}."
        )
    else:
        policy = POLICIES[wanted]
        forms = policy.quantizations(binding.graph, roles)
        return replace(binding, quantizations=forms, description=policy.description)
    return replace(binding, problems=[*binding.problems, problem])


def _check_cache_scale(name: str, tensors: TensorSource) -> None:
    scale = tensors.read(name).float32().item()
    if not 0 < scale < math.inf:
        raise StartError(
            f"{name} is {scale}, but a scale of the KV cache must be a positive number: "
            "calibrate the checkpoint again, or remove the tensor."
        )


class StoredSource(Record):
    """The `WeightSource` of a checkpoint's tensors."""

    origins: Mapping[Weight, StoredWeight]
    tensors: TensorSource

    def read(self, weight: Weight, expert: int = 0) -> Tensor | Quantized:
        whole, expert, window = stored.locate(weight, expert)
        origin = self.origins.get(whole)
        if origin is None:
            return Tensor("float32", np.full(weight.shape, whole.default, np.float32))
        found = origin.read(self.tensors, expert, window)
        spelling = origin.weight
        if not isinstance(found, Tensor):
            return found
        if spelling.below and not 0 <= found.array.min() <= found.array.max() < spelling.below:
            raise StartError(
                f"{spelling.name} must have numbers from 0 to {spelling.below - 1}: "
                "check that config.json belongs to these weights."
            )
        if spelling.offset or spelling.factor != 1 or spelling.below:
            values = found.float32() + np.float32(spelling.offset)
            return Tensor("float32", values * np.float32(spelling.factor))
        return found

    def release(self) -> None:
        self.tensors.release()
