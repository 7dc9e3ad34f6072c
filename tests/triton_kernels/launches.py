"""Calls of every launcher at a model's real sizes, on tensors that have no memory."""

import math
from functools import partial
from itertools import product

import torch

from stoker.backends.torch.interface import (
    Cache,
    Choosing,
    Groups,
    PagedRows,
    SamplerInputs,
    Sequences,
    StateSlots,
)
from stoker.backends.torch.triton import (
    activate,
    attention,
    choosing,
    chosen,
    convolution,
    entries,
    gathers_keys,
    matmul,
    norm,
    rotary,
    routing,
    sampling,
    scan,
    streams,
)
from stoker.backends.torch.triton.launching import gpu_properties
from stoker.backends.torch.weights import empty_packed
from stoker.checkpoint.config import Config
from stoker.contracts.cache import PAGE_TOKENS
from stoker.graph import ops
from stoker.graph.fuse import FusedLinear, fuse_linears
from stoker.graph.ops import Attention
from stoker.models import build_graph
from tests.triton_kernels.formats import FORMATS

ROWS = {"decode": 1, "batch": 64, "prefill": 8192}
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CACHES = {"plain": None, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape):
    return empty(*shape, dtype=torch.int32)


def vector(weight):
    return weight and empty(*weight.shape)


def launches(config):
    """Pairs of a label and a call. bfloat16 has every format and mode, and other types a few."""
    graph = build_graph(Config(config))
    # Layers repeat, so the first ones and the end have all that there is.
    steps, nodes = fuse_linears(graph), graph.nodes
    steps = [step for step in steps if isinstance(step, FusedLinear)]
    layers = {(x.head_size, x.window, x.choice_group): x for x in graph.of_type(Attention)}
    products = {(s.x.width, *(x.width for x in s.linears)): s for s in steps}
    others = {(type(x), x.width): x for x in nodes if not isinstance(x, ops.Attention)}
    recurrences = [x for x in others.values() if isinstance(x, ops.Recurrence)]
    for (name, dtype), (size, rows) in product(TYPES.items(), ROWS.items()):
        calls = [
            *(call for x in layers.values() for call in attention_calls(x, rows, dtype)),
            *(call for x in products.values() for call in product_calls(x, rows, dtype)),
            *(call for x in others.values() for call in small_calls(x, rows, dtype)),
            *(call for x in recurrences for call in recurrence_calls(x, rows, dtype)),
            *(call for x in graph.nodes for call in indexing_calls(x, rows, dtype)),
            ("sample", partial(sample, min(rows, 256), graph.vocab_size, dtype)),
        ]
        yield from ((f"{name} {size} {label}", call) for label, call in calls)


def step_of(rows):
    count = min(rows, 64)
    return Sequences(
        *map(integers, (count + 1, rows, rows, 1 << 16, count)), rows // count, 1 << 17
    )


def paged(node, rows, dtype):
    return PagedRows(
        empty(1 << 20, node.per_page, node.width, dtype=dtype), node.group, step_of(rows)
    )


def indexing_calls(node, rows, dtype):
    x = node.inputs and empty(rows, node.inputs[0].width, dtype=dtype)
    match node:
        case ops.Rotate():
            options = empty(rows, node.rope.width), node.head_size, node.start
            yield "rotate", partial(entries.rotate, x, *options, adjacent=node.adjacent)
        case ops.Entries():
            yield (
                "cache_rows",
                partial(entries.cache_rows, x, paged(node, rows, dtype), integers(rows)),
            )
        case ops.Compress():
            raw = empty(1 << 20, PAGE_TOKENS, sum(each.width for each in node.inputs), dtype=dtype)
            options = PagedRows(raw, 1, step_of(rows)), node.group, x.shape[1], vector(node.bias)
            call = partial(
                entries.compress, *options, gated=bool(node.gates), overlaps=node.overlaps
            )
            yield "compress", call
        case ops.Indexer():
            by_head, weights = isinstance(node, ops.MaxIndexer), None
            if node.inputs[2:]:
                weights = empty(rows, node.num_heads, dtype=dtype)
            rule = Choosing(node.count, node.group, by_head, int(by_head))
            yield (
                "choose",
                partial(choosing.choose, x, paged(node.keys, rows, dtype), rule, weights),
            )


def attention_calls(layer, rows, dtype):
    size, heads = layer.head_size + layer.rotary_size, layer.num_kv_heads
    queries, keys, rotary_queries, rotary_keys = (
        x and empty(rows, x.width, dtype=dtype)
        for x in (layer.queries, layer.owner.keys, layer.rotary_queries, layer.rotary_keys)
    )
    sides, joined = 2 - layer.is_latent, empty(rows, layer.num_heads * size, dtype=dtype)
    rope, sequences = layer.rope and empty(rows, layer.rope.width), step_of(rows)
    for kind, cache_type in CACHES.items():
        if (dtype != torch.bfloat16 and kind == "e5m2") or (cache_type and layer.entries):
            continue
        pages = empty(1 << 20, sides, heads, PAGE_TOKENS, size, dtype=cache_type or dtype)
        cache = Cache(pages.permute(0, 3, 1, 2, 4), cache_type and empty(sides), layer.rotary_size)
        write = partial(
            rotary.rotate_and_cache, queries, keys, keys, cache, integers(rows), rope,
            query_norm=vector(layer.query_norm), key_norm=vector(layer.key_norm),
            normalise_values=layer.normalise_values,
        )  # fmt: skip
        if layer.is_latent:
            write = partial(
                rotary.cache_latents, queries, keys, rotary_queries, cache, integers(rows), rope,
                rotary_keys, key_norm=vector(layer.key_norm),
            )  # fmt: skip
        attend = partial(
            attention.attend, joined, cache, sequences, layer.scale,
            window=layer.window, sinks=vector(layer.sinks),
        )  # fmt: skip
        if gathers_keys(layer):
            lists = layer.num_kv_heads if layer.choice_by_head else 1
            attend = partial(
                chosen.attend_chosen, *attend.args, **attend.keywords,
                choice=layer.choice and integers(rows, lists, layer.choice.width // lists),
                choice_group=layer.choice_group,
                entries=layer.entries and paged(layer.entries, rows, dtype),
            )  # fmt: skip
        yield f"{write.func.__name__} {size} {kind}", write
        yield f"attend {size} {kind}", attend
        if dtype == torch.bfloat16 and kind != "e5m2":
            yield f"attend {size} {kind} invariant", partial(attend, invariant=True)
        if kind == "plain" and dtype == torch.bfloat16:
            yield f"attend {size} {kind} capped", partial(attend, soft_cap=50.0)


def recurrence_calls(node, rows, dtype):
    x, *others = (empty(rows, each.width, dtype=dtype) for each in node.inputs)
    slots = StateSlots(*map(integers, (min(rows, 64) + 1, rows, rows, rows)))
    if isinstance(node, ops.Convolution):
        taps = node.weight.shape[1]
        arguments = empty(1024, taps - 1, node.width), slots, empty(taps, node.width).T
        call = partial(convolution.convolve, x, *arguments, vector(node.bias), node.activation)
        yield f"convolve {node.width}", call
        return
    if isinstance(node, ops.DeltaRule):
        key_size = node.key_size
        call = partial(scan.delta_rule, log_decay_bound=node.log_decay_bound)
    else:
        key_size = node.state_size
        call = partial(scan.selective_scan, d=vector(node.d), dt_limits=node.dt_limits)
    states = empty(1024, node.num_heads, node.width // node.num_heads, key_size)
    weights = {"a_log": vector(node.a_log), "dt_bias": vector(node.dt_bias)}
    call = partial(call, x, states, slots, *others, **weights)
    yield call.func.__name__, call
    if dtype == torch.bfloat16:
        yield f"{call.func.__name__} invariant", partial(call, invariant=True)


def product_calls(step, rows, dtype):
    formats = FORMATS if dtype == torch.bfloat16 else ("dense", "awq")
    route, num_inputs = step.linears[0].route, step.x.width
    outputs = sum(linear.width for linear in step.linears)
    shape = (route.logits.width, outputs) if route else (outputs,)
    x, bias = empty(rows, num_inputs, dtype=dtype), step.linears[0].bias and empty(*shape)
    for name in formats:
        form = FORMATS[name]
        if form and form.rounds_inputs and not gpu_properties(x.device).has_fp8:
            continue
        matrix = packed(form, shape, num_inputs) if form else empty(*shape, num_inputs, dtype=dtype)
        if route:
            groups = Groups(integers(rows * route.k), integers(shape[0] + 1), route.k)
            call = partial(matmul.routed_linear, x, matrix, groups, bias)
        else:
            call = partial(matmul.linear, x, matrix, bias)
        call = partial(call, activation=step.activation, gated=step.gated)
        label = f"{call.func.__name__} {outputs}x{num_inputs} {name}"
        if form or route:  # otherwise the product is torch's
            yield label, call
        if not form or dtype == torch.bfloat16:
            yield f"{label} invariant", partial(call, invariant=True)


def packed(form, shape, num_inputs):
    stack = empty_packed(form, math.prod(shape[:-1]), shape[-1], num_inputs, torch.device("meta"))
    return stack if shape[1:] else stack[0, :]


def small_calls(node, rows, dtype):
    x = empty(rows, node.width, dtype=dtype)
    match node:
        case ops.Norm():
            call = partial(norm.norm, x, vector(node.weight), node.eps)
            yield f"norm {node.width}", call
            yield f"norm {node.width} residual", partial(call, residual=x.float())
        case ops.GroupNorm():
            call = partial(norm.group_norm, x, node.group_size, vector(node.weight), node.eps)
            yield f"group_norm {node.group_size}", call
        case ops.Activate():
            yield f"activate {node.activation.kind}", partial(activate.activate, x, node.activation)
        case ops.Glu():
            yield "activate", partial(activate.activate, x, node.activation, x)
        case ops.RopeTable():
            yield (
                "rope_table",
                partial(rotary.rope_table, integers(rows), empty(node.width // 2), 1.0),
            )
        case ops.ReadStreams():
            old, gates = empty(rows, node.streams.width), empty(rows, node.gates.width, dtype=dtype)
            options = node.count, vector(node.scale), vector(node.bias)
            yield "read_streams", partial(streams.read_streams, old, gates, *options)
        case ops.WriteStreams():
            others = (empty(rows, each.width, dtype=dtype) for each in (node.branch, node.gates))
            options = vector(node.scales), vector(node.bias), node.rounds
            yield "write_streams", partial(streams.write_streams, x.float(), *others, *options)
        case ops.Route(scoring="sigmoid" | "sqrtsoftplus"):
            call = partial(routing.scored_route, x, node.k, node.renormalise)
            call = partial(call, choice_bias=vector(node.choice_bias), scoring=node.scoring)
            yield "scored_route by a table", partial(call, given=empty(rows, node.k))
            yield "scored_route", call
            yield "scored_route grouped", partial(call, num_groups=8, top_groups=4)
        case ops.Route():
            yield "route", partial(routing.route, x, node.k, node.renormalise)
            yield "group", partial(routing.group, integers(rows, node.k), node.width)
        case ops.Combine():
            pairs = empty(rows * node.route.k, node.width, dtype=dtype)
            yield "combine", partial(routing.combine, pairs, empty(rows, node.route.k))


def sample(rows, vocabulary, dtype):
    params = SamplerInputs(
        *[empty(rows)] * 6, *[integers(rows)] * (len(SamplerInputs._fields) - 6)
    )._replace(
        noise_keys=empty(rows, dtype=torch.int64),
        masks=integers(rows, -(-vocabulary // 32)),
        bias_values=empty(rows),
    )
    sampling.sample(empty(rows, vocabulary, dtype=dtype), params)
