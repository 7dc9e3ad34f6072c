"""The reference runner, which walks the graph once for each step."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from stoker.backends.torch import ops
from stoker.backends.torch.kernels.interface import Choice
from stoker.backends.torch.residency import Releasable, trim_heap
from stoker.backends.torch.sampler import sample
from stoker.backends.torch.weights import Weights
from stoker.contracts.batch import NO_TOKEN, Batch, Sample
from stoker.contracts.cache import PAGE_TOKENS
from stoker.contracts.runner import Tag
from stoker.graph import ops as op
from stoker.graph.backend import Job, Link, WeightValues
from stoker.graph.cache_layout import PageLayout
from stoker.graph.writes import Shares


class TorchRunner:
    def __init__(
        self,
        job: Job,
        weights: Weights,
        pool: Tensor,
        pages: PageLayout,
        threads: int,
        link: Link | None,
    ) -> None:
        self._link = link
        self._job, self._weights, self._pages, self._threads = job, weights, pages, threads
        self._last_reader = {x: node for node in job.graph.nodes for x in node.inputs}
        self._pool, self._memory, self._shares = pool, Releasable([pool]), Shares(job)
        self._caches: dict[op.Attention, ops.Cache] = {}  # made by a step, as they hold scales
        self._samples: list[Sample] = []

    def _cache(self, layer: op.Attention, memory: Tensor) -> ops.Cache:
        shape = torch.Size((PAGE_TOKENS, 2, layer.num_kv_heads, layer.head_size))
        entries = memory.view(getattr(torch, self._job.cache_dtype))[:, : shape.numel()]
        scales = torch.ones(2, 1, 1)
        for index, weight in enumerate([layer.key_scale, layer.value_scale]):
            if weight and entries.itemsize == 1:
                scales[index] = self._weights.dense(weight)
        return ops.Cache(torch.unflatten(entries, 1, shape), scales)

    @torch.no_grad()
    def submit(self, batch: Batch) -> None:
        torch.set_num_threads(self._threads)  # here, since it holds for the calling thread
        self._caches = self._caches or {
            layer: self._cache(layer, self._pool[:, place.offset :])
            for layer, place in self._pages.locations.items()
        }
        step = _Step(batch, self._weights, self._caches, self._pages, self._link)
        for node in self._job.graph.nodes:
            step.run(node)
            for x in node.inputs:
                if self._last_reader[x] is node:
                    step.results.pop(x, None)
        if self._job.graph.sends:
            return
        if self._job.graph.ends_in_vectors:
            vectors = step.results[self._job.graph.logits].numpy()
            self._samples = [Sample(NO_TOKEN, None, vector) for vector in vectors]
            return
        outputs = [(span, p) for span in batch for p in range(span.first_output, span.end)]
        self._samples = [
            sample(row, span, position + 1, self._job.logprobs_mode)
            for row, (span, position) in zip(
                step.results[self._job.graph.logits], outputs, strict=True
            )
        ]

    def collect(self) -> list[Sample]:
        return self._samples

    def write(self, values: WeightValues) -> None:
        writes = self._shares.of(values)
        self._weights.write(writes.targets, writes)

    def forget_weights(self) -> None:
        self._weights.clear()
        self._caches.clear()

    def sleep(self, tags: Collection[Tag]) -> None:
        if "kv_cache" in tags:
            self._memory.release(keep=False)
        trim_heap()

    def wake(self, tags: Collection[Tag]) -> None:
        if "kv_cache" in tags:
            self._memory.restore()

    def close(self) -> None:
        self.forget_weights()
        self._memory.release(keep=False)


class _Step:
    """A result is [tokens, width], or between a route and its `Combine`, [tokens, k, width]."""

    def __init__(
        self,
        batch: Batch,
        weights: Weights,
        caches: dict[op.Attention, ops.Cache],
        pages: PageLayout,
        link: Link | None,
    ) -> None:
        self._link = link
        self.results: dict[op.Node, Tensor] = {}
        self._choices: dict[op.Route, Choice] = {}
        self._batch, self._weights, self._caches, self._pages = batch, weights, caches, pages
        self._positions = torch.cat([torch.arange(span.start, span.end) for span in batch])
        self._sizes = [span.end - span.start for span in batch]
        self._is_given = torch.zeros(len(self._positions), dtype=torch.bool)
        for span, marks in zip(batch, self._is_given.split_with_sizes(self._sizes), strict=True):
            for position, rows in span.rows:
                marks[position - span.start :][: len(rows)] = True

    def run(self, node: op.Node) -> None:
        if isinstance(node, op.Route):
            scale = self._vector(node.expert_scale)
            choice = ops.route(self.results[node.logits], node.k, node.renormalise, scale)
            self._choices[node] = ops.held_choices(choice, node.held) if node.held else choice
        else:
            self.results[node] = self._compute(node)

    def _vector(self, weight: op.Weight | None, expert: int = 0) -> Tensor | None:
        return self._weights.dense(weight, expert) if weight else None

    def _compute(self, node: op.Node) -> Tensor:
        results, batch = self.results, self._batch
        match node:
            case op.Embed():
                tokens = [token for span in batch for token in span.tokens[span.start : span.end]]
                ids = ops.table_ids(node, torch.tensor(tokens), self._positions, self._is_given)
                return ops.embed(partial(self._weights.rows, node.table), ids, node.ids)
            case op.Given():
                return self._given(node)
            case op.AdapterSlot():
                slots = [span.adapter_slot for span in batch for _ in range(span.start, span.end)]
                return torch.eye(node.width)[slots]
            case op.Norm():
                x = results[node.x]
                x = x - x.mean(-1, keepdim=True) if node.centered else x
                x = ops.norm(x, self._vector(node.weight), node.eps)
                return x + self._weights.dense(node.bias) if node.bias else x
            case op.Linear(route=op.Route() as route):
                return self._routed_linear(node, self._choices[route].experts)
            case op.Linear():
                return self._linear(node, results[node.x])
            case op.Combine():
                return (results[node.x] * self._choices[node.route].weights[..., None]).sum(1)
            case op.Activate():
                return ops.activate(results[node.x], node.activation)
            case op.Glu():
                return ops.glu(results[node.gate], results[node.up], node.activation)
            case op.Add():
                return results[node.left] + results[node.right]
            case op.Scale():
                x = results[node.x] * node.factor
                x = x * self._weights.dense(node.weight) if node.weight else x
                return x + self._weights.dense(node.bias) if node.bias else x
            case op.Clamp():
                return results[node.x].clamp(self._vector(node.low), self._vector(node.high))
            case op.SoftCap():
                return ops.soft_cap(results[node.x], node.cap)
            case op.Slice():
                return results[node.x][..., node.start : node.stop]
            case op.Rotation():
                return ops.rotation(self._positions, torch.tensor(node.frequencies), node.magnitude)
            case op.Attention():
                return self._attention(node)
            case op.Select():
                wanted = [torch.arange(s.start, s.end) >= s.first_output for s in batch]
                return results[node.x][torch.cat(wanted)]
            case op.Pool():
                pooled = [
                    ops.pool(rows, node.kind, span.end - span.first_output)
                    for span, rows in zip(batch, self._by_span(results[node.x]), strict=True)
                ]
                return torch.cat(pooled)
            case op.Exchange() if self._link:
                shape = len(self._positions), node.width
                x = results[node.inputs[0]] if node.inputs else torch.empty(shape)
                exchanged: Tensor = self._link.exchange(node, x)
                return exchanged
        raise TypeError(f"{type(node).__name__} is not an op")

    def _by_span(self, x: Tensor) -> Sequence[Tensor]:
        return x.split_with_sizes(self._sizes)

    def _given(self, node: op.Given) -> Tensor:
        x = torch.zeros(len(self._positions), node.width)
        if node.otherwise:
            x.copy_(self.results[node.otherwise])
        for span, own in zip(self._batch, self._by_span(x), strict=True):
            for position, rows in span.rows:
                own[position - span.start :][: len(rows)] = torch.tensor(rows)
        return x

    def _linear(self, node: op.Linear, x: Tensor, expert: int = 0) -> Tensor:
        matrix = self._weights.dense(node.weight, expert)
        return ops.linear(x, matrix, self._vector(node.bias, expert))

    def _routed_linear(self, node: op.Linear, experts: Tensor) -> Tensor:
        x = self.results[node.x]
        if x.ndim == 2:
            x = x[:, None].expand(*experts.shape, -1)
        result = torch.zeros(*experts.shape, node.width)
        for expert in set(experts.flatten().tolist()) - {-1}:
            result[experts == expert] = self._linear(node, x[experts == expert], expert)
        return result

    def _attention(self, node: op.Attention) -> Tensor:
        def heads(x: op.Node) -> Tensor:
            return torch.unflatten(self.results[x], 1, (-1, node.head_size))

        def prepared(x: op.Node, norm: op.Weight | None) -> Tensor:
            normed = ops.norm(heads(x), self._weights.dense(norm), node.eps) if norm else heads(x)
            if node.rotation is None:
                return normed
            return ops.rotate(normed, self.results[node.rotation], node.rotation_parts)

        cache, group = self._caches[node.owner], self._pages.locations[node.owner].group
        if node.keys and node.values:
            values = heads(node.values)
            values = ops.norm(values, None, node.eps) if node.normalise_values else values
            entries = torch.stack([prepared(node.keys, node.key_norm), values], dim=1)
            # All are written before any is read: a span may share a page that another is filling.
            for span, rows in zip(self._batch, self._by_span(entries), strict=True):
                cache.write(span.page_tables[group], span.start, rows)
        queries = self._by_span(prepared(node.queries, node.query_norm))
        sinks = self._vector(node.sinks)
        return torch.cat(
            [
                ops.attend(node, rows, sinks, cache, span.page_tables[group], span)
                for span, rows in zip(self._batch, queries, strict=True)
            ]
        )
