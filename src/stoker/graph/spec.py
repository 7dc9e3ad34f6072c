"""What a backend is asked to build."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from stoker.checkpoint.quantized import Quantization
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.contracts.runner import StepLimits
from stoker.graph.ops import Attention, Graph, Node, Weight
from stoker.records import Record

CACHE_BYTES = FLOAT_BYTES | {"float8_e4m3fn": 1, "float8_e5m2": 1}


class ModelSpec(Record):
    """A graph, with the types of its weights and its cache, and the limits of a step."""

    graph: Graph
    dtype: str  # of the matrices that are not quantised
    limits: StepLimits
    logprobs_mode: str = "raw_logprobs"
    quantizations: Mapping[Weight, Quantization] = field(default_factory=dict)
    kv_cache_dtype: str | None = None  # a key of CACHE_BYTES; `dtype` by default

    @property
    def cache_dtype(self) -> str:
        return self.kv_cache_dtype or self.dtype

    def cache_dtype_of(self, node: Node) -> str:
        """Only the keys and values of attention have scales, and so may be in 8 bits."""
        is_narrow = CACHE_BYTES[self.cache_dtype] == 1
        return self.dtype if is_narrow and not isinstance(node, Attention) else self.cache_dtype

    def page_bytes_of(self, node: Node, head_multiple: int = 1) -> int:
        """A layer's part of a page."""
        return node.cached_values(head_multiple) * CACHE_BYTES[self.cache_dtype_of(node)]
