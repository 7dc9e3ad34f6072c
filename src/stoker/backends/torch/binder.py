"""Binds each instruction to its op, its weights and its cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.base import Link
from stoker.backends.torch import adapters
from stoker.backends.torch import ops as plain
from stoker.backends.torch.extras import integers, key_ranges, last_seen, pool
from stoker.backends.torch.inputs import Inputs
from stoker.backends.torch.interface import Cache, Choosing, Groups, PagedRows
from stoker.backends.torch.kernel_set import KernelSet
from stoker.backends.torch.program import (
    Call,
    Function,
    Instruction,
    NormOfSum,
    reads,
    selected_nodes,
    split_head,
    writes,
)
from stoker.backends.torch.quantization import table_rows
from stoker.backends.torch.triton import gathers_keys
from stoker.backends.torch.weights import DeviceWeights
from stoker.contracts.cache import PAGE_TOKENS
from stoker.graph import ops as op
from stoker.graph.cache_layout import PageLayout
from stoker.graph.fuse import FusedLinear
from stoker.graph.spec import ModelSpec


class Routed(NamedTuple):
    """The value of a `Route`: the rows of each expert, and the weight of each choice."""

    groups: Groups
    weights: Tensor
    experts: Tensor


class Binder:
    """Turns instructions into calls.

    Embeddings, and so the residual stream, are float32. Other activations have the dtype.
    """

    def __init__(
        self,
        spec: ModelSpec,
        ops: KernelSet,
        weights: DeviceWeights,
        pages: PageLayout,
        *,
        link: Link | None,
        pool: Tensor,  # the bytes of each page
        states: Tensor,  # and of each slot
    ) -> None:
        self._spec, self._ops, self._weights, self._pages = spec, ops, weights, pages
        self._invariant, self._link, self._pool, self._states = ops.invariant, link, pool, states
        self._dtype: torch.dtype = getattr(torch, spec.dtype)
        self._caches: dict[op.Attention, Cache] = {}
        self._selected = selected_nodes(spec.graph)

    def bind(self, instructions: list[Instruction]) -> tuple[list[Call], list[Call]]:
        """The calls before the head, and those from it on, which need no `Inputs`."""
        graph = self._spec.graph
        body, head = split_head(graph, instructions)
        last_uses = {x: each for each in body + head for x in (*writes(each), *reads(each))}
        for output in filter(None, [graph.logits, *graph.returned.values()]):
            last_uses.pop(output, None)  # the runner reads it
        calls = [
            Call(
                self._function(each),
                reads(each),
                writes(each),
                [x for x in {*reads(each), *writes(each)} if last_uses.get(x) is each],
            )
            for each in body + head
        ]
        return calls[: len(body)], calls[len(body) :]

    def _function(self, node: Instruction) -> Function:
        ops, device = self._ops, self._pool.device
        match node:
            case op.AdapterEmbed() | op.AdapterHeadLinear() | op.AdapterRoute() | op.AdapterScale():
                return self._of_adapters(node)
            case op.Embed():
                return self._embed(node)
            case op.Input(name=name):
                return lambda step, x=0.0: step.extras.inputs[name].or_else(x)
            case op.AdapterSlot():
                slots = torch.arange(node.width, device=device)
                return lambda step: (step.extras.adapter_slots[:, None] == slots).float()
            case op.Norm():
                norm = self._norm(node)
                return lambda _, x: norm(x)[0]
            case op.GroupNorm(group_size=size, eps=eps):
                weight = self._weights.vector(node.weight)
                return lambda _, x: ops.group_norm(x, size, weight, eps)
            case NormOfSum():
                norm = self._norm(node.norm)
                return lambda _, left, right: norm(right, residual=left)
            case FusedLinear():
                return self._linear(node)
            case op.HeadLinear():
                return self._head_linear(node)
            case op.ReadStreams():
                blend = node.count, *map(self._weights.vector, (node.scale, node.bias)), node.eps
                return lambda _, *rows: ops.read_streams(*rows, *blend)
            case op.WriteStreams():
                mixing = *map(self._weights.vector, (node.scales, node.bias)), node.rounds, node.eps
                return lambda _, *rows: ops.write_streams(*rows, *mixing)
            case op.Route():
                return self._route(node)
            case op.Chosen():
                return lambda _, routed: routed.experts.float()
            case op.Combine():
                return lambda _, x, routed: ops.combine(x, routed.weights)
            case op.Activate(activation=activation) | op.Glu(activation=activation):
                return lambda _, x, up=None: ops.activate(x, activation, up)
            case op.Add():
                return lambda _, left, right: left + right
            case op.Multiply():
                return lambda _, x, factors: plain.multiply(x, factors)
            case op.Scale():
                return self._scale(node)
            case op.Clamp():
                low, high = self._weights.vector(node.low), self._weights.vector(node.high)
                return lambda _, x: x.clamp(low, high).to(x.dtype)
            case op.SoftCap(cap=cap):
                return lambda _, x: plain.soft_cap(x.float(), cap)
            case op.Slice(start=start, stop=stop):
                return lambda _, x: x[:, start:stop]
            case op.Concat():
                return lambda _, left, right: torch.cat([left, right], dim=1)
            case op.RopeTable(magnitude=magnitude, positions=source):
                frequencies = torch.tensor(node.frequencies, dtype=torch.float32, device=device)
                return lambda step: ops.rope_table(integers(source, step), frequencies, magnitude)
            case op.Attention():
                return self._attention(node)
            case op.Rotate(head_size=size, start=start):
                way = {"adjacent": node.adjacent, "backwards": node.backwards}
                return lambda _, x, rope: ops.rotate(x, rope, size, start, **way)
            case op.Entries():
                return self._cached_rows(node, node.width, node.group)
            case op.Compress():
                return self._compress(node)
            case op.SumIndexer() | op.MaxIndexer():
                return self._indexer(node)
            case op.Convolution():
                return self._convolution(node)
            case op.DeltaRule() | op.SelectiveScan():
                return self._scan(node)
            case op.Select():
                return lambda step, x: x.index_select(0, step.output_rows)
            case op.Pool():
                return lambda step, x: pool(node, x, step.extras.share_starts)
            case op.Exchange() if self._link:
                return self._exchange(node, self._link)
        raise TypeError(f"{type(node).__name__} is not an op")

    def _embed(self, node: op.Embed) -> Function:
        rows = partial(table_rows, self._weights.matrix(node.table), self._dtype)
        return lambda step: plain.embed(rows, integers(node.ids, step), node.held)

    def _of_adapters(self, node: op.Node) -> Function:
        ops, weights, dtype = self._ops, self._weights, self._dtype

        def groups(experts: Tensor, slots: Tensor, count: int) -> Any:
            return ops.group(adapters.paired(experts, slots), count)

        if isinstance(node, op.AdapterRoute):
            return lambda _, x, slots: x._replace(groups=groups(x.experts, slots, node.width))
        if isinstance(node, op.AdapterScale):
            gains, shifts = weights.vector(node.gain), weights.vector(node.shift)
            assert gains is not None
            return lambda _, x, slots: adapters.scale(x, slots, gains, shifts)
        matrices: Any = weights.matrix(*node.weights)
        if isinstance(node, op.AdapterEmbed):
            return lambda step: plain.embed(
                lambda ids: matrices[step.extras.adapter_slots - 1, ids],
                integers(node.ids, step),
                node.held,
            )
        assert isinstance(node, op.AdapterHeadLinear)
        heads = torch.arange(node.num_heads, device=self._pool.device)

        def call(_: Inputs, x: Tensor, slots: Tensor) -> Any:
            pairs = x.to(dtype).reshape(len(x) * len(heads), -1)
            chosen = groups(heads, slots, len(matrices))
            products = ops.routed_linear(pairs, matrices, chosen, invariant=self._invariant)
            return products.view(len(x), -1)

        return call

    def _scale(self, node: op.Scale) -> Function:
        weight, bias = self._weights.vector(node.weight), self._weights.vector(node.bias)

        def call(_: Inputs, x: Tensor) -> Tensor:
            x = x if node.factor == 1 else x * node.factor
            x = x if weight is None else x * weight
            return x if bias is None else x + bias

        return call

    def _norm(self, node: op.Norm) -> Callable[..., tuple[Tensor, Tensor]]:
        return partial(
            self._ops.norm,
            weight=self._weights.vector(node.weight),
            eps=node.eps,
            bias=self._weights.vector(node.bias),
            centered=node.centered,
            dtype=self._dtype,
        )

    def _linear(self, fused: FusedLinear) -> Function:
        ops, dtype, activation, gated = self._ops, self._dtype, fused.activation, fused.gated
        widths, is_routed = [each.width for each in fused.linears], fused.linears[0].route
        matrix = self._weights.matrix(*(each.weight for each in fused.linears))
        dense = None if is_routed or self._invariant or not torch.is_tensor(matrix) else matrix
        biases = [each.bias for each in fused.linears]
        bias = self._weights.vectors(
            biases, widths, "float32" if dense is None else self._spec.dtype
        )
        options: dict[str, Any] = {"activation": activation, "gated": gated}
        options["invariant"] = self._invariant

        def product(x: Tensor, routed: Routed | None) -> Any:
            if routed:
                return ops.routed_linear(x, matrix, routed.groups, bias, **options)
            if dense is None:
                return ops.linear(x, matrix, bias, **options)
            x = functional.linear(x, dense, bias)
            if activation is None:
                return x
            gate, up = x.chunk(2, dim=1) if gated else (x, None)
            return ops.activate(gate, activation, up)

        def call(_: object, x: Tensor, routed: Routed | None = None) -> object:
            x = product(x if x.dtype == dtype else x.to(dtype), routed)
            return x.split_with_sizes(widths, dim=1) if fused.results[1:] else x

        return call

    def _head_linear(self, node: op.HeadLinear) -> Function:
        ops, dtype, invariant = self._ops, self._dtype, self._invariant
        matrices, num_heads = self._weights.matrix(node.weight), node.weight.experts
        if isinstance(matrices, Tensor) and not invariant:
            return lambda _, x: plain.head_linear(x.to(dtype), matrices)

        def call(step: Inputs, x: Tensor) -> Any:
            """Each head of a row goes to an expert of its own."""
            make = partial(plain.head_groups, len(x), num_heads, x.device)
            groups = step.sequences[0].planned(make.args, make)
            pairs = x.to(dtype).reshape(len(groups.pairs), -1)
            return ops.routed_linear(pairs, matrices, groups, invariant=invariant).view(len(x), -1)

        return call

    def _route(self, node: op.Route) -> Function:
        ops, vector = self._ops, self._weights.vector
        settings = node.k, node.renormalise, vector(node.expert_scale)
        choose = partial(ops.route, scale=node.scale)
        if node.scoring != "softmax":
            choose = partial(
                ops.scored_route,
                scale=node.scale,
                eps=node.eps,
                choice_bias=vector(node.choice_bias),
                num_groups=node.num_groups,
                top_groups=node.top_groups,
                scoring=node.scoring,
            )
        num_experts = len(node.held) if node.held else node.logits.width
        table = self._weights.taps(node.table) if node.table else None

        def call(step: Inputs, logits: Tensor) -> Routed:
            """The head's adapters have no `step`, and route its padding too."""
            if table is None:
                choice = choose(logits, *settings)
            else:
                ids = step.token_ids[step.output_rows] if node in self._selected else step.token_ids
                choice = choose(logits, *settings, given=table.index_select(0, ids))
            choice = plain.held_choices(choice, node.held) if node.held else choice
            num_rows = step and (step.num_outputs if node in self._selected else step.num_rows)
            groups = ops.group(choice.experts, num_experts, num_rows)
            return Routed(groups, choice.weights, choice.experts)

        return call

    def _attention(self, node: op.Attention) -> Function:
        cache, group = self._cache(node.owner), self._pages.locations[node.owner].group
        prepare, sources = self._preparation(node, cache), reads(node)
        if gathers_keys(node):
            return self._chosen_attention(node, cache, group, prepare)
        attend = partial(
            self._ops.attend_latents if node.is_latent else self._ops.attend,
            window=1 if node.first_key else node.window,
            chunked=node.chunked,
            sinks=self._weights.vector(node.sinks),
            soft_cap=node.cap,
            distance_bias=self._weights.vector(node.distance_bias),
            invariant=self._invariant,
        )

        def call(step: Inputs, *values: Tensor) -> Any:
            queries = prepare(step, step.slots[group], dict(zip(sources, values, strict=True)).get)
            sequences = step.sequences[group]
            if node.bidirectional:
                sequences = sequences._replace(last_visible=last_seen(node, step))
            if node.first_key and node.last_key:  # a window of one starts at the position itself
                sequences = key_ranges(node.first_key, node.last_key, step, sequences)
            return attend(queries, cache, sequences, node.scale)

        return call

    def _chosen_attention(
        self, node: op.Attention, cache: Cache, group: int, prepare: Callable[..., Any]
    ) -> Function:
        assert not node.chunked and not node.bidirectional
        sources, num_lists = reads(node), node.num_kv_heads if node.choice_by_head else 1
        attend = partial(
            self._ops.attend_chosen,
            choice_group=node.choice_group,
            window=node.window,
            sinks=self._weights.vector(node.sinks),
            soft_cap=node.cap,
            invariant=self._invariant,
        )

        def call(step: Inputs, *values: Any) -> Any:
            value: Callable[[Any], Any] = dict(zip(sources, values, strict=True)).get
            queries, entries = prepare(step, step.slots[group], value), value(node.entries)
            choice = node.choice and value(node.choice).unflatten(1, (num_lists, -1))
            sequences = step.sequences[group]
            return attend(queries, cache, sequences, node.scale, choice=choice, entries=entries)

        return call

    def _preparation(self, node: op.Attention, cache: Cache) -> Callable[..., Any]:
        """What writes a layer's cache and gives its queries, from the `value` of each input."""
        ops, in_one_part = self._ops, partial(_in_one_part, node)
        query_norm, key_norm = map(self._weights.vector, (node.query_norm, node.key_norm))
        options: dict[str, Any] = {"eps": node.eps, "position_scale": node.position_scale}

        def latent(step: Inputs, slots: Tensor, value: Callable[[op.Node | None], Any]) -> Any:
            return ops.cache_latents(
                *map(value, (node.queries, node.keys, node.rotary_queries)),
                cache,
                slots,
                *map(value, (node.rope, node.rotary_keys)),
                query_norm=query_norm,
                key_norm=key_norm,
                positions=step.positions,
                **options,
            )

        def usual(step: Inputs, slots: Tensor, value: Callable[[op.Node | None], Any]) -> Any:
            return ops.rotate_and_cache(
                in_one_part(value(node.queries)),
                in_one_part(value(node.keys)),
                value(node.values),
                cache,
                slots,
                in_one_part(value(node.rope)),
                query_norm=in_one_part(query_norm),
                key_norm=in_one_part(key_norm),
                normalise_values=node.normalise_values,
                positions=step.positions,
                **options,
            )

        return latent if node.is_latent else usual

    def _cache(self, layer: op.Attention) -> Cache:
        if layer not in self._caches:
            sides, size = 1 if layer.is_latent else 2, layer.head_size + layer.rotary_size
            shape = sides, layer.num_kv_heads, PAGE_TOKENS, size
            entries, scales = self._in_pages(layer), None
            if entries.itemsize == 1:
                weights = [layer.key_scale, layer.value_scale][:sides]
                scales = self._weights.vectors(weights, [1] * sides, missing=1.0)
            entries = torch.unflatten(entries, 1, shape).permute(0, 3, 1, 2, 4)
            self._caches[layer] = Cache(entries, scales, layer.rotary_size)
        return self._caches[layer]

    def _in_pages(self, layer: op.Node) -> Tensor:
        """The layer's part of every page."""
        offset, size = self._pages.locations[layer].offset, self._spec.page_bytes_of(layer)
        dtype: torch.dtype = getattr(torch, self._spec.cache_dtype_of(layer))
        return self._pool.narrow(1, offset, size).view(dtype)

    def _cached_rows(self, node: op.Entries | op.Compress, width: int, group: int) -> Function:
        """Writes the node's cache, and gives it."""
        rows = torch.unflatten(self._in_pages(node), 1, (-1, width))
        number = self._pages.locations[node].group

        def call(step: Inputs, x: Tensor) -> PagedRows:
            cache = PagedRows(rows, group, step.sequences[number])
            self._ops.cache_rows(x, cache, step.slots[number])
            return cache

        return call

    def _compress(self, node: op.Compress) -> Function:
        cached = self._cached_rows(node, sum(x.width for x in node.inputs), 1)
        settings = node.group, node.x.width, self._weights.vector(node.bias)
        options = {"gated": bool(node.gates), "overlaps": node.overlaps}
        return lambda step, *x: self._ops.compress(
            cached(step, torch.cat(x, 1)), *settings, **options
        )

    def _indexer(self, node: op.SumIndexer | op.MaxIndexer) -> Function:
        choose, rule = self._ops.choose, Choosing(node.count, node.group)
        if isinstance(node, op.MaxIndexer):
            choose, rule = (
                self._ops.choose_by_head,
                Choosing(node.count, node.group, True, node.local),
            )
        return lambda _, queries, keys, weights=None: choose(queries, keys, rule, weights)

    def _convolution(self, node: op.Convolution) -> Function:
        ops, states = self._ops, self._state(node, node.weight.shape[1] - 1, node.width)
        settings = self._weights.taps(node.weight), self._weights.vector(node.bias), node.activation
        return lambda step, x: ops.convolve(x, states, step.state_slots, *settings)

    def _scan(self, node: op.DeltaRule | op.SelectiveScan) -> Function:
        ops, vector = self._ops, self._weights.vector
        if isinstance(node, op.DeltaRule):
            key_size = node.key_size
            scan = ops.delta_rule_by_key if node.decays_by_key else ops.delta_rule
            scan = partial(scan, log_decay_bound=node.log_decay_bound)
        else:
            key_size = node.state_size
            scan = partial(ops.selective_scan, d=vector(node.d), dt_limits=node.dt_limits)
        a_log, dt_bias = vector(node.a_log), vector(node.dt_bias)
        scan = partial(scan, a_log=a_log, dt_bias=dt_bias, invariant=self._invariant)
        states = self._state(node, node.num_heads, node.width // node.num_heads, key_size)
        return lambda step, values, *others: scan(values, states, step.state_slots, *others)

    def _state(self, layer: op.Recurrence, *shape: int) -> Tensor:
        """The layer's part of every slot."""
        slots = self._states.flatten().view(torch.float32).view(len(self._states), -1)
        own = slots.narrow(1, self._pages.slot_offsets[layer] // 4, layer.cached_values())
        return torch.unflatten(own, 1, shape)

    def _exchange(self, node: op.Exchange, link: Link) -> Function:
        if isinstance(node, op.Receive):
            dtype = torch.int32 if node.is_choice else torch.float32
            return lambda step: link.exchange(
                node, step.positions.new_empty(len(step.positions), node.width, dtype=torch.float32)
            ).to(dtype)
        if isinstance(node, op.Send):
            return lambda _, x: link.exchange(node, x.float())
        return lambda _, x: link.exchange(node, x)


def _in_one_part(layer: op.Attention, x: Any) -> Any:
    """Reorders each head so that it turns as a whole. Scores are the same in any order."""
    if x is None or layer.rope_parts == 1:
        return x
    pairs = layer.head_size // layer.rope_parts // 2
    return x.unflatten(-1, (-1, layer.rope_parts, 2, pairs)).transpose(-3, -2).flatten(-4)
