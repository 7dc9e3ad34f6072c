"""From a fused graph to native ops, with an address for every weight and activation."""

from __future__ import annotations

import ctypes
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from stoker.backends.cpu import abi, exchanges, indexing
from stoker.backends.cpu.activations import Activations, Height
from stoker.backends.cpu.library import ELEMENTS
from stoker.backends.cpu.weights import PANEL, STRIP, PackedMatrix, PackedWeights, count_strips
from stoker.errors import StartError
from stoker.graph import ops
from stoker.graph.cache_layout import PageLayout
from stoker.graph.fuse import FusedLinear
from stoker.graph.lora import Term, is_adapter_route
from stoker.graph.spec import CACHE_BYTES, ModelSpec
from stoker.weights.writes import adapter_weights

MAX_HEAD_SIZE = 512
_NO_GROWTH = ops.PositionScale(beta=0, period=1)

FusedNode = ops.Node | FusedLinear


class Addresses(NamedTuple):
    """Where the regions of memory start. Zeros will do to measure them."""

    weights: int = 0
    activations: int = 0
    cache: int = 0
    states: int = 0


class Lowering:
    """A graph's native ops, with the places of its weights and activations."""

    def __init__(
        self,
        spec: ModelSpec,
        nodes: Sequence[FusedNode],
        pages: PageLayout,
        at: Addresses,
        compress: bool,
        fixed: Container[ops.Weight] = (),
    ) -> None:
        slots = adapter_weights(spec.graph)
        self.weights = PackedWeights(
            at.weights, spec.dtype, spec.quantizations, compress, slots, fixed
        )
        reads = [x for node in nodes for x in _rows_read_by(node)]
        reads += spec.graph.outputs.values()  # after the last op, so their buffers are never reused
        self.activations = Activations(at.activations, spec.limits, reads)
        self._spec, self._pages, self._at = spec, pages, at
        self._rows = self.activations.rows
        self._indexing = indexing.IndexingOps(spec, pages, at.cache, self.activations, self.weights)
        self._input_numbers = {name: number for number, name in enumerate(spec.graph.inputs)}
        self._routings: dict[ops.Route | None, Any] = {None: abi.Routing(k=1)}
        self._head_routings: dict[Height, Any] = {}
        self._adapter_routings: dict[tuple[Height, int], Any] = {}

        self.ops = []
        for node in nodes:
            if isinstance(node, ops.Slice):
                self.activations.house_within(node, node.x, node.start)
            elif isinstance(node, ops.HeadLinear):
                self.ops += self._head_linear(node)
            else:
                self.ops.append(self._lower(node))
            for x in _rows_read_by(node):  # only now, so that no op writes over its own input
                self.activations.finish_reading(x)

    def _lower(self, node: FusedNode) -> Any:
        new_rows, vector = self.activations.new_rows, self.weights.vector
        match node:
            case FusedLinear():
                return self._linear(node)
            case ops.Attention() if indexing.is_gathered(node):
                return self._indexing.gathered(node, self._attention(node))
            case ops.Attention():
                return self._attention(node)
            case ops.Rotate() | ops.Compress() | ops.Entries() | ops.Indexer():
                return self._indexing.lower(node)
            case ops.Convolution():
                return self._convolution(node)
            case ops.DeltaRule():
                scan = self._scan(node, node.queries, node.keys, node.values, node.key_size)
                return abi.DeltaRuleOp(scan, self._rows(node.beta), node.log_decay_bound)
            case ops.SelectiveScan():
                scan = self._scan(node, node.c, node.b, node.x, node.state_size)
                return abi.SelectiveScanOp(scan, vector(node.d), *node.dt_limits)
            case ops.Embed():
                return self._embed(node)
            case ops.Input():
                number = self._input_numbers[node.name]
                return abi.InputOp(number, self._rows(node.otherwise), new_rows(node, Height()))
            case ops.AdapterSlot():
                return abi.AdapterSlotOp(new_rows(node, Height()))
            case ops.AdapterRoute(logits=ops.Route() as chosen):
                op = self._adapter_route(node.slots, self._routings[chosen])
                self._routings[node] = op.routing
                return op
            case ops.AdapterScale():
                gains, shifts = map(self.weights.vectors_of_slots, (node.gain, node.shift))
                rows, stride = map(self._rows, node.inputs), count_strips(node.width) * STRIP
                out = new_rows(node, self.activations.height(node.x))
                return abi.AdapterScaleOp(*rows, gains, shifts, stride, out)
            case ops.Exchange():
                return self._exchange(node)
            case ops.ReadStreams():
                settings = vector(node.scale), vector(node.bias), node.eps
                out = new_rows(node, self.activations.height(node.streams))
                return abi.ReadStreamsOp(*map(self._rows, node.inputs), *settings, out)
            case ops.WriteStreams():
                mixing = vector(node.scales), vector(node.bias), node.rounds, node.eps
                out = new_rows(node, self.activations.height(node.streams))
                return abi.WriteStreamsOp(*map(self._rows, node.inputs), *mixing, out)
            case ops.Route():
                return self._route(node)
            case ops.Chosen():
                out = new_rows(node, self.activations.height(node.route.logits))
                return abi.ChosenOp(self._routings[node.route], out)
            case ops.Combine():
                out = new_rows(node, self.activations.height(node.x)._replace(repeat=1))
                return abi.CombineOp(self._rows(node.x), self._routings[node.route], out)
            case ops.RopeTable():
                frequencies = self.weights.constant(node.frequencies)
                positions, out = self._integers(node.positions), new_rows(node, Height())
                return abi.RopeTableOp(positions, frequencies, node.magnitude, out)
            case ops.Select():
                return abi.SelectOp(self._rows(node.x), new_rows(node, Height(per_output=True)))
            case ops.Concat():
                out = new_rows(node, self.activations.height(node.left))
                return abi.ConcatOp(self._rows(node.left), self._rows(node.right), out)
            case ops.Pool():
                out = new_rows(node, Height(per_output=True))
                return abi.PoolOp(self._rows(node.x), abi.POOL_KIND[node.kind], out)
            case ops.Norm():
                return self._map(node, node.x, norm=self._norm(node))
            case ops.GroupNorm():
                return self._group_norm(node)
            case ops.Activate():
                return self._map(node, node.x, activation=_activation(node.activation))
            case ops.Glu():
                activation = _activation(node.activation)
                return self._map(node, node.gate, activation=activation, up=self._rows(node.up))
            case ops.Add():
                return self._map(node, node.left, addend=self._rows(node.right))
            case ops.Multiply() if node.factors.width == node.width:
                return self._map(node, node.x, up=self._rows(node.factors))
            case ops.Multiply():
                out = new_rows(node, self.activations.height(node.x))
                return abi.MultiplyOp(self._rows(node.x), self._rows(node.factors), out)
            case ops.Scale():
                factors, bias = vector(node.weight, node.width), vector(node.bias, node.width)
                return self._map(node, node.x, factor=node.factor, factors=factors, bias=bias)
            case ops.Clamp():
                return self._map(node, node.x, low=vector(node.low), high=vector(node.high))
            case ops.SoftCap():
                return self._map(node, node.x, cap=node.cap)
        raise StartError(f"The CPU backend has no kernel for {type(node).__name__}.")

    def _map(self, node: ops.Node, x: ops.Node, factor: float = 1.0, **parts: Any) -> Any:
        out = self.activations.new_rows(node, self.activations.height(x))
        return abi.MapOp(x=self._rows(x), factor=factor, out=out, **parts)

    def _group_norm(self, node: ops.GroupNorm) -> Any:
        return abi.GroupNormOp(
            x=self._rows(node.x),
            group_size=node.group_size,
            norm=abi.Norm(abi.NORM_KIND["rms"], self.weights.vector(node.weight), 0, node.eps),
            weight_stride=node.group_size
            if node.weight and node.weight.shape[0] == node.width
            else 0,
            out=self.activations.new_rows(node, self.activations.height(node.x)),
        )

    def _integers(self, source: ops.IntInput) -> Any:
        number = self._input_numbers[source.name] if source.name else -1
        return abi.IntInput(number, abi.INT_DEFAULT[source.otherwise])

    def _embed(self, node: ops.Embed) -> Any:
        ids = node.held or range(node.table.shape[0])
        if node.ids == ops.POSITIONS and self._spec.limits.max_context > ids.stop:
            raise StartError(
                f"This model has embeddings for {ids.stop} positions: lower --max-model-len."
            )
        return abi.EmbedOp(
            table=self.weights.matrix([node.table]).matrix,
            ids=self._integers(node.ids),
            first_id=ids.start,
            num_ids=len(ids),
            per_adapter=isinstance(node, ops.AdapterEmbed),
            out=self.activations.new_rows(node, Height()),
        )

    def _exchange(self, node: ops.Exchange) -> Any:
        """Where its rows go is settled on loading: see `exchanges.py`."""
        x = next(iter(node.inputs), None)
        op = abi.ExchangeOp(exchanges.KINDS[type(node)], self._rows(x))
        if not isinstance(node, ops.Send):
            op.out = self.activations.new_rows(node, self.activations.height(x) if x else Height())
        op.node = node
        return op

    def _route(self, node: ops.Route) -> Any:
        slots = self.activations.most_rows(self.activations.height(node.logits)) * node.k
        sizes = (slots, slots, slots, node.width + 1)
        arrays = (self.activations.arena.take(4 * size) for size in sizes)
        held = node.held or range(node.width)
        routing = abi.Routing(node.width, node.k, *arrays, held.start, len(held))
        self._routings[node] = routing
        return abi.RouteOp(
            logits=self._rows(node.logits),
            scoring=abi.SCORING[node.scoring],
            renormalise=node.renormalise,
            scale=node.scale,
            eps=node.eps,
            expert_scales=self.weights.vector(node.expert_scale),
            choice_bias=self.weights.vector(node.choice_bias),
            num_groups=node.num_groups,
            top_groups=node.top_groups,
            table=self.weights.taps(node.table) if node.table else 0,
            routing=routing,
        )

    def _linear(self, node: FusedLinear) -> Any:
        packed = self.weights.matrix([linear.weight for linear in node.linears], node.gated)
        route, height = node.linears[0].route, self.activations.height(node.x)
        if isinstance(route, ops.AdapterRoute) and node.residual:
            # In place, as it passes over the rows without an adapter.
            self.activations.house_within(node.results[0], node.residual, 0)
        else:
            buffer = self.activations.buffer(
                packed.matrix.num_panels * (STRIP if node.gated else PANEL),
                height._replace(repeat=route.k) if route else height,
            )
            for result, part in zip(node.results, packed.parts, strict=False):
                self.activations.house(result, buffer, part.first_strip * STRIP)
        op = abi.LinearOp(
            x=self._rows(node.x),
            norm=self._norm(node.norm) if node.norm else abi.Norm(),
            matrix=packed.matrix,
            exact=self._spec.dtype == "float32",
            routing=self._routings[route],
            bias=self.weights.bias(packed, [linear.bias for linear in node.linears]),
            activation=_activation(node.activation),
            gated=node.gated,
            residual=self._rows(node.residual),
            out=self._rows(node.results[0]),
        )
        op.is_of_adapters = is_adapter_route(route)
        if any(node.terms):
            op.adapters = op.owned = self._adapters(node.terms, packed)
        return op

    def _head_linear(self, node: ops.HeadLinear) -> list[Any]:
        """A routed product over a row for each token and head."""
        activations, (outputs, inputs) = self.activations, node.weight.shape
        height = activations.height(node.x)
        by_head = height._replace(repeat=node.num_heads)
        routing = self._head_routing(by_head)
        split, product = activations.buffer(inputs, by_head), activations.buffer(outputs, by_head)
        lowered: list[Any] = [abi.SplitHeadsOp(self._rows(node.x), split.rows(inputs), routing)]
        if isinstance(node, ops.AdapterHeadLinear):
            lowered.append(self._adapter_route(node.slots, routing))
            routing = lowered[-1].routing
        lowered += [
            abi.LinearOp(
                x=split.rows(inputs),
                matrix=self.weights.matrix([node.weight]).matrix,
                exact=self._spec.dtype == "float32",
                routing=routing,
                out=product.rows(outputs),
            ),
            abi.JoinHeadsOp(product.rows(outputs), activations.new_rows(node, height)),
        ]
        lowered[-2].is_of_adapters = isinstance(node, ops.AdapterHeadLinear)
        activations.release(split)
        activations.release(product)
        return lowered

    def _head_routing(self, by_head: Height) -> Any:
        """Each `SplitHeadsOp` fills it anew, so layers share one."""
        if by_head not in self._head_routings:
            heads, take = by_head.repeat, self.activations.arena.take
            slots, starts = take(4 * self.activations.most_rows(by_head)), take(4 * (heads + 1))
            self._head_routings[by_head] = abi.Routing(heads, heads, 0, 0, slots, starts, 0, heads)
        return self._head_routings[by_head]

    def _adapter_route(self, slots: ops.Node, chosen: Any) -> Any:
        """Each such op fills its routing anew, so layers share one."""
        height = self.activations.height(slots)._replace(repeat=chosen.k)
        count, take = chosen.num_held * (slots.width - 1), self.activations.arena.take
        if (height, count) not in self._adapter_routings:
            experts, ordered = (take(4 * self.activations.most_rows(height)) for _ in range(2))
            arrays = experts, 0, ordered, take(4 * (count + 2))
            self._adapter_routings[height, count] = abi.Routing(
                count + 1, chosen.k, *arrays, 0, count
            )
        return abi.AdapterRouteOp(self._rows(slots), chosen, self._adapter_routings[height, count])

    def _adapters(self, terms: Sequence[Term | None], packed: PackedMatrix) -> Any:
        downs: dict[ops.Weight, range] = {}
        ups: dict[ops.Weight, range] = {}
        table = []
        for term, part in zip(terms, packed.parts, strict=True):
            if term:
                route, size = term.up.route, count_strips(term.down.width)
                lows = range(len(downs) * size, (len(downs) + 1) * size)
                lows = downs.setdefault(term.down.weight, lows)
                end = part.first_strip + count_strips(part.width) * part.strip_step
                ups[term.up.weight] = range(part.first_strip, end, part.strip_step)
                table.append(abi.AdapterTerm(part.first_strip, end, part.strip_step, lows.start))
        owned = (abi.AdapterTerm * len(table))(*table)
        slots = abi.AdapterSlots(
            down=self.weights.strips(downs, len(downs) * size),
            up=self.weights.strips(ups, 2 * packed.matrix.num_panels),
            terms=ctypes.addressof(owned),
            num_terms=len(owned),
            routing=self._routings[route],
        )
        slots.owned = owned
        return slots

    def _attention(self, node: ops.Attention) -> Any:
        if (size := max(node.head_size, node.rotary_size)) > MAX_HEAD_SIZE:
            raise StartError(
                f"The CPU kernels take heads of up to {MAX_HEAD_SIZE} values, and this model's "
                f"have {size}: use --backend torch."
            )

        def head_norm(weight: ops.Weight | None, wanted: bool = False) -> Any:
            kind = abi.NORM_KIND["rms" if weight or wanted else "none"]
            return abi.Norm(kind, self.weights.vector(weight), 0, node.eps)

        group, offset = self._pages.locations[node.owner]
        scaled = CACHE_BYTES[self._spec.cache_dtype] == 1
        return abi.AttentionOp(
            queries=self._rows(node.queries),
            keys=self._rows(node.keys),
            values=self._rows(node.values),
            rope=self._rows(node.rope),
            out=self.activations.new_rows(node, self.activations.height(node.queries)),
            query_norm=head_norm(node.query_norm),
            key_norm=head_norm(node.key_norm),
            value_norm=head_norm(None, node.normalise_values),
            num_heads=node.num_heads,
            num_kv_heads=node.num_kv_heads,
            head_size=node.head_size,
            scale=node.scale,
            window=node.window or 0,
            sinks=self.weights.vector(node.sinks),
            group=group,
            cache=self._at.cache + offset,
            page_stride=self._pages.page_bytes,
            cache_element=ELEMENTS[self._spec.cache_dtype],
            key_scale=self.weights.vector(node.owner.key_scale) if scaled else 0,
            value_scale=self.weights.vector(node.owner.value_scale) if scaled else 0,
            bidirectional=node.bidirectional,
            rope_parts=node.rope_parts,
            chunked=node.chunked,
            cap=node.cap,
            position_scale=abi.PositionScale(**vars(node.position_scale or _NO_GROWTH)),
            rotary_size=node.rotary_size,
            rotary_queries=self._rows(node.rotary_queries),
            rotary_keys=self._rows(node.rotary_keys),
            two_way_window=node.two_way_window,
            distance_bias=self.weights.vector(bias := node.distance_bias),
            num_distances=bias.shape[0] // node.num_heads if bias else 0,
            has_key_ranges=node.first_key is not None,
            first_key=self._integers(node.first_key or ops.POSITIONS),
            last_key=self._integers(node.last_key or ops.POSITIONS),
        )

    def _convolution(self, node: ops.Convolution) -> Any:
        return abi.ConvolutionOp(
            x=self._rows(node.x),
            taps=self.weights.taps(node.weight),
            num_taps=node.weight.shape[1],
            bias=self.weights.vector(node.bias),
            activation=_activation(node.activation),
            states=self._states(node),
            out=self.activations.new_rows(node, Height()),
        )

    def _scan(
        self,
        node: ops.DeltaRule | ops.SelectiveScan,
        queries: ops.Node,
        keys: ops.Node,
        values: ops.Node,
        key_size: int,
    ) -> Any:
        return abi.Scan(
            queries=self._rows(queries),
            keys=self._rows(keys),
            values=self._rows(values),
            num_heads=node.num_heads,
            key_size=key_size,
            dt=self._rows(node.dt),
            a_log=self.weights.vector(node.a_log),
            dt_bias=self.weights.vector(node.dt_bias),
            states=self._states(node),
            out=self.activations.new_rows(node, Height()),
        )

    def _states(self, node: ops.Recurrence) -> Any:
        return abi.States(self._at.states + self._pages.slot_offsets[node], self._pages.slot_bytes)

    def _norm(self, node: ops.Norm) -> Any:
        kind, vector = abi.NORM_KIND["centered" if node.centered else "rms"], self.weights.vector
        return abi.Norm(kind, vector(node.weight), vector(node.bias), node.eps)


def _rows_read_by(node: FusedNode) -> list[ops.Node]:
    """Routes, entries and borrowed caches are inputs too, but they are not rows."""
    borrowed = node.borrows if isinstance(node, ops.Attention) else None
    rows = (x for x in node.inputs if not isinstance(x, ops.Route | ops.Entries))
    return [x for x in rows if x is not borrowed]


def _activation(activation: ops.Activation | None) -> Any:
    if activation is None:
        return abi.Activation()
    return abi.Activation(abi.FUNCTION[activation.kind], activation.alpha, activation.limit)
