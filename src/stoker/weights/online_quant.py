"""Online quantisation: what `--quantization` makes of a checkpoint that is not quantised."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from stoker.checkpoint.quantized import LEVELS, NF4, Quantization
from stoker.graph.ops import Attention, Graph, Linear, Norm, Weight
from stoker.graph.roles import Role, gate_matrices


@dataclass(frozen=True)
class Policy:
    """The formats that one value of `--quantization` gives to a model's matrices."""

    description: str
    layers: Quantization
    ends: Quantization | None = None  # the embeddings and the head
    # Value matrices that several heads share. Per byte, they cause five times as much of a 4-bit
    # model's error as the rest.
    shared_values: Quantization | None = None

    def quantizations(
        self, graph: Graph, roles: Mapping[Weight, Role]
    ) -> dict[Weight, Quantization]:
        # GPT-2's last LayerNorm leaves a few huge values, which magnify any rounding in the head.
        *_, last_norm = (node for node in graph.nodes if isinstance(node, Norm))
        ends = None if last_norm.centered else self.ends
        # A router is small, and a slight error changes its choice.
        special = {"router": None, "embedding": ends, "head": ends}
        forms = {weight: special.get(role, self.layers) for weight, role in roles.items()}
        # So is a gate, and an error in a state's decay compounds with every token.
        forms |= dict.fromkeys(gate_matrices(graph))
        for layer in graph.of_type(Attention):
            if isinstance(layer.values, Linear) and layer.num_kv_heads < layer.num_heads:
                forms[layer.values.weight] = self.shared_values or self.layers
        return {weight: form for weight, form in forms.items() if form}


INT8 = Quantization("int8", 32, "bfloat16")

POLICIES = {
    "bitsandbytes": Policy("NF4", Quantization("4bit", 64, "float32", NF4)),
    "fp8": Policy("FP8", Quantization("e4m3", 0, "float32")),
    "int8": Policy("int8", INT8, ends=INT8),
    "int4": Policy("int4", Quantization("4bit", 32, "bfloat16", LEVELS, searched=True), INT8, INT8),
}
