"""What `--quantization` makes of a checkpoint that is not quantised."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.checkpoint.formats.scheme import Role
from stoker.checkpoint.quantized import LEVELS, NF4, Quantization


@dataclass(frozen=True)
class Policy:
    description: str
    layers: Quantization
    ends: Quantization | None = None  # the embeddings and the head

    def quantization(self, role: Role) -> Quantization | None:
        if role == "router":  # it is small, and a slight error changes its choice
            return None
        return self.ends if role in ("embedding", "head") else self.layers


INT8 = Quantization("int8", 32, "bfloat16")

POLICIES = {
    "bitsandbytes": Policy("NF4", Quantization("4bit", 64, "float32", NF4)),
    "fp8": Policy("FP8", Quantization("e4m3", 0, "float32")),
    "int8": Policy("int8", INT8, ends=INT8),
    "int4": Policy("int4", Quantization("4bit", 32, "bfloat16", LEVELS, searched=True), ends=INT8),
}
