"""Online quantisation: what `--quantization` makes of a checkpoint that is not quantised."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from stoker.checkpoint.quantized import INT5, INT6, NF4, Quantization
from stoker.graph.ops import (
    Add,
    Attention,
    Graph,
    HeadLinear,
    Linear,
    Node,
    Norm,
    ReadStreams,
    Weight,
)
from stoker.graph.roles import Role, gate_matrices


@dataclass(frozen=True)
class Policy:
    """The formats that one value of `--quantization` gives to a model's matrices."""

    description: str
    layers: Quantization
    ends: Quantization | None = None  # the embeddings and the head
    # Rounded alike, a weight of attention adds up to four times as much to a model's error as one
    # of a typical MLP. One of its values or of the last MLP adds six to fifteen times as much.
    mixers: Quantization | None = None
    sensitive: Quantization | None = None

    def quantizations(
        self, graph: Graph, roles: Mapping[Weight, Role]
    ) -> dict[Weight, Quantization]:
        mixers = _mixer_matrices(graph)
        sensitive = _value_matrices(graph) | (_final_matrices(graph) - mixers)
        sensitive |= _stream_matrices(graph)
        layers = dict.fromkeys(mixers, self.mixers) | dict.fromkeys(sensitive, self.sensitive)
        # GPT-2's last LayerNorm leaves a few huge values, which magnify any rounding in the head.
        ends = None if any(norm.centered for norm in graph.of_type(Norm)[-1:]) else self.ends
        # A router is small, and a slight error changes its choice.
        special = {"router": None, "embedding": ends, "head": ends}
        forms = {w: special.get(role, layers.get(w) or self.layers) for w, role in roles.items()}
        # So is a gate, and an error in a state's decay compounds with every token.
        forms |= dict.fromkeys(gate_matrices(graph))
        return {weight: form for weight, form in forms.items() if form}


def _mixer_matrices(graph: Graph) -> set[Weight]:
    """The projections into and out of attention, a recurrence or a convolution."""
    inside = set(graph.mixers)
    between = [node for node in graph.nodes if not isinstance(node, Linear | Add)]
    for node in between:  # the norms and gates that follow a mixer
        if not inside.isdisjoint(node.inputs):
            inside.add(node)
    outward = {node.weight for node in graph.of_type(Linear) if node.x in inside}
    for node in reversed(between):
        if node in inside:
            inside.update(node.inputs)
    inward = [node for node in inside if isinstance(node, Linear | HeadLinear)]
    return outward | {node.weight for node in inward} | _first_factors(inward)


def _first_factors(nodes: Iterable[Linear | HeadLinear]) -> set[Weight]:
    """The matrices that narrow the inputs of these, where a projection is of a low rank."""
    sources = (node.x.x if isinstance(node.x, Norm) else node.x for node in nodes)
    return {node.weight for node in sources if isinstance(node, Linear)}


def _value_matrices(graph: Graph) -> set[Weight]:
    """A latent's are those that make it, with its rotary part, and those that expand it."""
    values: list[Node | None] = [x for x in graph.of_type(HeadLinear) if isinstance(x.x, Attention)]
    for layer in graph.of_type(Attention):
        values += [layer.keys, layer.rotary_keys] if layer.is_latent else [layer.values]
    return {node.weight for node in values if isinstance(node, Linear | HeadLinear)}


def _stream_matrices(graph: Graph) -> set[Weight]:
    """Those that gate each column of the residual streams, and so all that a block reads."""
    gates = [node.gates for node in graph.of_type(ReadStreams)]
    ups = [node for node in gates if isinstance(node, Linear)]
    downs = (x for up in ups for x in up.x.inputs if isinstance(x, Linear))
    return {node.weight for node in (*ups, *downs)}


def _final_matrices(graph: Graph) -> set[Weight]:
    """Those after the last mixer."""
    last = max((node.serial for node in graph.mixers), default=0)
    return {node.weight for node in graph.of_type(Linear) if node.serial > last}


# Closest near zero, where the weights of a model's largest inputs lie. Whole numbers up to 16 are
# what AVX2 multiplies fastest.
UNEVEN = (-16, -13, -10, -8, -6, -4, -2, -1, 0, 1, 3, 5, 7, 9, 12, 16)

INT8 = Quantization("int8", 32, "bfloat16")
# Super-scales in float16 would be subnormal. The CPU's quantiser takes up to eight groups in one.
UNEVEN4 = Quantization(
    "4bit", 32, "int8", UNEVEN, super_dtype="bfloat16", superblock_size=256, searched=True
)
LINEAR5 = replace(UNEVEN4, codes="5bit", table=INT5)
LINEAR6 = replace(UNEVEN4, codes="6bit", table=INT6)

POLICIES = {
    "bitsandbytes": Policy("NF4", Quantization("4bit", 64, "float32", NF4)),
    "fp8": Policy("FP8", Quantization("e4m3", 0, "float32")),
    "int8": Policy("int8", INT8, ends=INT8),
    "int6": Policy("int6", LINEAR6, ends=LINEAR6, sensitive=INT8),
    "int4": Policy("int4", UNEVEN4, ends=LINEAR6, mixers=LINEAR5, sensitive=LINEAR6),
}
