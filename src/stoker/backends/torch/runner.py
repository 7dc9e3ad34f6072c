"""Walks the graph once for each step."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch import ops
from stoker.backends.torch.sampler import sample
from stoker.graph.backend import Job
from stoker.graph.ops import (
    Add,
    Attention,
    Embed,
    Glu,
    Linear,
    Node,
    Norm,
    Rotation,
    Select,
    Weight,
)
from stoker.graph.pages import PageLayout
from stoker.graph.runner import PAGE_TOKENS, Batch, Sample


class TorchRunner:
    def __init__(
        self, job: Job, weights: dict[Weight, Tensor], pool: Tensor, pages: PageLayout, threads: int
    ) -> None:
        self._job, self._weights, self._pages, self._threads = job, weights, pages, threads
        self._last_reader = {x: node for node in job.graph.nodes for x in node.inputs}
        self._caches = {}
        for layer, place in pages.places.items():
            shape = torch.Size((PAGE_TOKENS, 2, layer.num_kv_heads, layer.head_size))
            values = pool[:, place.offset :].view(getattr(torch, job.dtype))
            self._caches[layer] = torch.unflatten(values[:, : shape.numel()], 1, shape)
        self._samples: list[Sample] = []

    @torch.no_grad()
    def submit(self, batch: Batch) -> None:
        torch.set_num_threads(self._threads)  # here, since it holds for the calling thread
        results: dict[Node, Tensor] = {}
        for node in self._job.graph.nodes:
            results[node] = self._compute(node, results, batch)
            for x in node.inputs:
                if self._last_reader[x] is node:
                    results.pop(x, None)
        outputs = [(span, p) for span in batch for p in range(span.first_output, span.end)]
        logits = results[self._job.graph.logits].float()
        self._samples = [
            sample(row, span, position + 1, self._job.logprobs_mode)
            for row, (span, position) in zip(logits, outputs, strict=True)
        ]

    def collect(self) -> list[Sample]:
        return self._samples

    def close(self) -> None:
        self._weights.clear()
        self._caches.clear()

    def _compute(self, node: Node, results: dict[Node, Tensor], batch: Batch) -> Tensor:
        weights = self._weights
        match node:
            case Embed():
                ids = [token for span in batch for token in span.tokens[span.start : span.end]]
                return weights[node.table][torch.tensor(ids)]
            case Norm():
                return ops.norm(results[node.x], weights[node.weight], node.eps)
            case Linear():
                bias = weights[node.bias] if node.bias else None
                return functional.linear(results[node.x], weights[node.weight], bias)
            case Glu():
                return ops.ACTIVATIONS[node.activation.kind](results[node.gate]) * results[node.up]
            case Add():
                return results[node.left] + results[node.right]
            case Rotation():
                return ops.rotation(node, torch.cat([torch.arange(s.start, s.end) for s in batch]))
            case Attention():
                return self._attention(node, results, batch)
            case Select():
                wanted = [torch.arange(s.start, s.end) >= s.first_output for s in batch]
                return results[node.x][torch.cat(wanted)]
        raise TypeError(f"{type(node).__name__} is not an op")

    def _attention(self, node: Attention, results: dict[Node, Tensor], batch: Batch) -> Tensor:
        def heads(x: Node) -> Tensor:
            return torch.unflatten(results[x], 1, (-1, node.head_size))

        def prepared(x: Node, norm: Weight | None) -> Tensor:
            normed = ops.norm(heads(x), self._weights[norm], node.eps) if norm else heads(x)
            return ops.rotate(normed, results[node.rotation])

        cache, group = self._caches[node], self._pages.places[node].group
        sizes = [span.end - span.start for span in batch]
        queries = prepared(node.queries, node.query_norm).split_with_sizes(sizes)
        entries = torch.stack([prepared(node.keys, node.key_norm), heads(node.values)], dim=1)
        # All are written before any is read: a span may share a page that another is filling.
        for span, entry in zip(batch, entries.split_with_sizes(sizes), strict=True):
            cache[ops.slots(span.page_tables[group], span.start, span.end)] = entry
        return torch.cat(
            [
                ops.attend(node, rows, cache, span.page_tables[group], span.start)
                for span, rows in zip(batch, queries, strict=True)
            ]
        )
