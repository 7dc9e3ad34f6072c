"""Lowers the ops of indexed and compressed attention, whose caches keep whole rows."""

from __future__ import annotations

from typing import Any

from stoker.backends.cpu import abi
from stoker.backends.cpu.activations import Activations, Height
from stoker.backends.cpu.library import ELEMENTS
from stoker.backends.cpu.weights import STRIP, PackedWeights
from stoker.contracts.cache import PAGE_TOKENS
from stoker.errors import StartError
from stoker.graph import ops
from stoker.graph.cache_layout import PageLayout
from stoker.graph.spec import ModelSpec

_TILED_OPTIONS = "borrows", "bidirectional", "chunked", "cap", "position_scale", "distance_bias"


def is_gathered(layer: ops.Attention) -> bool:
    """Whether it runs on `gathered_attention.h`.

    So does a latent layer with no rotary part, where the other kernel would mark a broken token.
    """
    owner = layer.owner
    return bool(owner.choice or owner.entries or (owner.is_latent and not owner.rotary_size))


class IndexingOps:
    """The part of a `Lowering` for these ops."""

    def __init__(
        self,
        spec: ModelSpec,
        pages: PageLayout,
        cache_address: int,
        activations: Activations,
        weights: PackedWeights,
    ) -> None:
        self._spec, self._pages, self._cache_address = spec, pages, cache_address
        self._activations, self._weights, self._rows = activations, weights, activations.rows

    def lower(self, node: ops.Rotate | ops.Indexing) -> Any:
        rows = self._rows
        match node:
            case ops.Rotate():
                options = node.head_size, node.start, node.adjacent, node.backwards
                return abi.RotateOp(rows(node.x), rows(node.rope), *options, self._out(node))
            case ops.Compress():
                return abi.PoolGroupsOp(
                    x=rows(node.x),
                    gates=rows(node.gates),
                    carried=rows(node.carried),
                    bias=self._weights.vector(node.bias),
                    group=node.group,
                    overlaps=node.overlaps,
                    cache=self._cache(node, PAGE_TOKENS),
                    out=self._activations.new_rows(node, Height()),
                )
            case ops.Entries():
                return abi.EntriesOp(rows(node.x), self._entries(node))
            case ops.SumIndexer():
                return self._indexer(node, group=node.group, weights=rows(node.head_weights))
            case ops.MaxIndexer():
                return self._indexer(node, group=node.group, by_largest=True, local=node.local)

    def gathered(self, node: ops.Attention, attention: Any) -> Any:
        if option := next((name for name in _TILED_OPTIONS if getattr(node, name)), None):
            raise StartError(f"The CPU backend has no kernel for indexed attention with {option}.")
        return abi.GatheredAttentionOp(
            attention=attention,
            cache=self._cache(node, PAGE_TOKENS * node.num_kv_heads),
            entries=self._entries(node.entries) if node.entries else abi.RowCache(),
            choice=self._rows(node.choice),
            choice_group=node.choice_group,
            choice_by_head=node.choice_by_head,
        )

    def _indexer(self, node: ops.Indexer, **options: Any) -> Any:
        return abi.IndexerOp(
            queries=self._rows(node.queries),
            keys=self._entries(node.keys),
            num_heads=node.num_heads,
            count=node.count,
            out=self._out(node),
            **options,
        )

    def _out(self, node: ops.Node) -> Any:
        return self._activations.new_rows(node, self._activations.height(node.inputs[0]))

    def _entries(self, node: ops.Entries) -> Any:
        return self._cache(node, node.per_page, node.group)

    def _cache(self, node: ops.Node, rows_per_page: int, tokens_per_row: int = 1) -> Any:
        group, offset = self._pages.locations[node]
        return abi.RowCache(
            data=self._cache_address + offset,
            group=group,
            page_stride=self._pages.page_bytes,
            row_bytes=self._spec.page_bytes_of(node, STRIP) // rows_per_page,
            tokens_per_row=tokens_per_row,
            element=ELEMENTS[self._spec.cache_dtype_of(node)],
        )
