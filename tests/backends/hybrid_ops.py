"""The ops of hybrid models, one at a time: against plain numpy in float64, and against themselves.

It needs only numpy, so that it can run under emulation: `python hybrid_ops.py ISA`.
"""

import sys
import zlib
from array import array
from itertools import count, pairwise

import numpy as np

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.checkpoint.tensors import Tensor
from stoker.contracts.batch import POOLED, Sampling, Span
from stoker.contracts.cache import NO_SLOT
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.select import select_outputs
from stoker.graph.spec import ModelSpec

COLUMNS, TOKENS = 600, 37
LIMITS = StepLimits(max_tokens=128, max_sequences=4, max_outputs=128, max_context=64)
SLOTS, PAGES = 32, 3  # in all; for each sequence
SILU, RELU2, SIGMOID = (ops.Activation(kind) for kind in ("silu", "relu2", "sigmoid"))
CLAMPED_SILU = ops.Activation("clamped_silu", limit=0.8)
ROWS = ops.Input("rows", COLUMNS)


def random_values(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def values_of(weight, expert=0):
    values = random_values(f"{weight.name} {expert}", *weight.shape)
    if weight.name == "a_log":
        return values - 2  # so that a state outlasts several tokens
    if weight.below:
        return np.floor(np.abs(values) * 1000) % weight.below
    return values * weight.shape[1] ** -0.5 if values.ndim == 2 else values


class RandomWeights:
    def read(self, weight, expert=0):
        return Tensor("float32", values_of(weight, expert))

    def release(self):
        pass


def columns(*widths):
    """Side by side, so that an op which reads beyond one meets the next one's values."""
    return [ops.Slice(ROWS, *run) for run in pairwise(np.cumsum([1, *widths]).tolist())]


def vector(name, width):
    return ops.Weight(name, (width,))


def convolution(width, taps, plain=False):
    [x], weight = columns(width), ops.Weight("taps", (width, taps))
    return ops.Convolution(x, weight, *([] if plain else [vector("bias", width), SILU]))


def delta_rule(heads, size, groups, key_size, by_key=False, **options):
    decays = heads * key_size if by_key else heads
    v, q, k, dt, beta = columns(heads * size, *[groups * key_size] * 2, decays, heads)
    weights = vector("a_log", heads), vector("dt_bias", decays)
    return ops.DeltaRule(v, q, k, key_size, dt, beta, *weights, **options)


def selective_scan(heads, size, groups, state_size, **options):
    x, b, c, dt = columns(heads * size, *[groups * state_size] * 2, heads)
    weights = (vector(name, heads) for name in ("a_log", "dt_bias", "d"))
    return ops.SelectiveScan(x, b, c, state_size, dt, *weights, **options)


def group_norm(width, size, weight_size):
    return ops.GroupNorm(*columns(width), size, vector("norm", weight_size), 0.1)


def linear(x, name, width, route=None):
    weight = ops.Weight(name, (width, x.width), route.width if route else 0)
    return ops.Linear(x, weight, route=route)


def experts(num_experts, k, renormalise, **options):
    x, logits = columns(20, num_experts)
    route = ops.Route(logits, k, renormalise, **options)
    hidden = ops.Activate(linear(x, "up", 24, route), RELU2)
    return ops.Combine(linear(hidden, "down", 20, route), route)


def shared_expert():
    """The router, a GLU's two matrices and a gate all read one input."""
    [x] = columns(20)
    route = ops.Route(linear(x, "router", 5), 2, True)
    routed = ops.Glu(linear(x, "gates", 24, route), linear(x, "ups", 24, route), SILU)
    shared = ops.Glu(linear(x, "gate", 20), linear(x, "up", 20), SILU)
    gated = ops.Multiply(shared, ops.Activate(linear(x, "shared gate", 1), SIGMOID))
    return ops.Add(ops.Combine(linear(routed, "downs", 20, route), route), gated)


def gated_attention(size, turned):
    gate, *heads = columns(*[size] * 4)
    rope = ops.RopeTable(tuple(0.7**i for i in range(turned // 2)))
    return ops.Glu(gate, ops.Attention(*heads, rope, size, size**-0.5), SIGMOID)


def attention(heads, size, **options):
    rope = ops.RopeTable(tuple(0.7**i for i in range(size // 2)))
    return ops.Attention(*columns(heads * size, size, size), rope, size, size**-0.5, **options)


def latent_attention(heads, size, rotary_size, turns=True, **options):
    queries, keys, *rotary = columns(heads * size, size, heads * rotary_size, rotary_size)
    rope = ops.RopeTable(tuple(0.7**i for i in range(rotary_size // 2))) if turns else None
    options |= {"rotary_queries": rotary[0], "rotary_keys": rotary[1], "eps": 0.1}
    return ops.Attention(
        queries, keys, None, rope, size, 0.2, key_norm=vector("norm", size), **options
    )


def head_linear(heads, outputs, inputs):
    weight = ops.Weight("heads", (outputs, inputs), heads, per_head=True)
    return ops.HeadLinear(*columns(heads * inputs), weight)


def read_streams(number, width, by_column=False):
    if by_column:
        return ops.ReadStreams(*columns(number * width, number * width), number)
    weights = vector("scale", 1), vector("bias", number)
    return ops.ReadStreams(*columns(number * width, number), number, *weights, 0.1)


def write_streams(number, width, rounds=0):
    gates = number + number**2 if rounds else number
    mixing = (vector("scales", 2), vector("bias", gates), rounds, 0.01) if rounds else ()
    return ops.WriteStreams(*columns(number * width, width, gates), *mixing)


TABLE = ops.Weight("table", (TOKENS, 3), below=21)
GROWING = ops.PositionScale(beta=0.3, period=7, offset=1)
BIASED = {"scoring": "sigmoid", "choice_bias": vector("choice", 21), "scale": 2.5, "eps": 0.3}
RECURRENCES = {
    "convolution": convolution(21, 4),
    "convolution, wide and plain": convolution(550, 7, plain=True),
    "convolution of one tap": convolution(16, 1),
    "delta rule": delta_rule(2, 128, 1, 128),
    "delta rule, odd heads": delta_rule(6, 19, 2, 5),
    "delta rule by key": delta_rule(1, 128, 1, 96, by_key=True),
    "delta rule by key, odd heads": delta_rule(6, 19, 2, 5, by_key=True),
    "bounded decay": delta_rule(6, 19, 2, 5, log_decay_bound=-2.0),
    "bounded decay by key": delta_rule(6, 19, 2, 5, by_key=True, log_decay_bound=-2.0),
    "selective scan": selective_scan(4, 64, 1, 128),
    "selective scan, odd heads": selective_scan(6, 3, 3, 9, dt_limits=(0.4, 1.1)),
}
CASES = RECURRENCES | {
    "norm of heads": group_norm(32, 8, 8),
    "norm of groups": group_norm(57, 19, 57),
    "product": ops.Multiply(*columns(21, 21)),
    "product by heads": ops.Multiply(*columns(57, 3)),
    "side by side": ops.Concat(*columns(21, 5)),
    "relu2": ops.Activate(*columns(21), RELU2),
    "sigmoid": ops.Activate(*columns(21), SIGMOID),
    "sigmoid router": experts(5, 2, False, scoring="sigmoid"),
    "biased router": experts(21, 4, True, **BIASED),
    "grouped router": experts(21, 4, True, **BIASED, num_groups=7, top_groups=2),
    "scaled softmax router": experts(5, 2, False, scale=2.5),
    "router by a root": experts(21, 4, True, **BIASED | {"scoring": "sqrtsoftplus"}),
    "router by token": experts(21, 3, True, scoring="sqrtsoftplus", table=TABLE),
    "chosen experts": ops.Chosen(ops.Route(*columns(21), 5, True)),
    "clamped GLU": ops.Glu(*columns(21, 21), CLAMPED_SILU),
    "read streams": read_streams(4, 64),
    "read odd streams by column": read_streams(3, 21, by_column=True),
    "write odd streams": write_streams(3, 21),
    "mix streams": write_streams(4, 64, rounds=20),
    "mix the most streams": write_streams(ops.MAX_STREAMS, 5, rounds=2),
    "shared expert": shared_expert(),
    "partial RoPE": gated_attention(128, 32),
    "partial RoPE, odd heads": gated_attention(21, 6),
    "capped scores": attention(3, 20, cap=1.5),
    "attention in chunks": attention(3, 20, window=11, chunked=True),
    "queries that grow": attention(3, 20, position_scale=GROWING),
    "latent attention": latent_attention(2, 128, 32),
    "latent attention, odd heads": latent_attention(13, 21, 6, position_scale=GROWING),
    "latent attention, no RoPE": latent_attention(7, 40, 18, turns=False, cap=1.5),
    "a matrix for each head": head_linear(3, 70, 64),
    "a matrix for each odd head": head_linear(11, 5, 19),
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def activated(x, activation):
    results = {SILU: x * sigmoid(x), RELU2: np.maximum(x, 0) ** 2, SIGMOID: sigmoid(x), None: x}
    return results[activation]


def expected_glu(node, gate, up):
    if limit := node.activation.limit:
        return activated(gate.clip(max=limit), SILU) * up.clip(-limit, limit)
    return activated(gate, node.activation) * up


def heads_of(x, size, num_heads=None):
    heads = x.reshape(len(x), -1, size)
    return heads.repeat(num_heads // heads.shape[1], 1) if num_heads else heads


def expected_convolution(node, x):
    taps = values_of(node.weight)
    y = np.stack([np.convolve(x[:, i], taps[i, ::-1])[: len(x)] for i in range(node.width)], 1)
    return activated(y + (values_of(node.bias) if node.bias else 0), node.activation)


def expected_delta_rule(node, v, q, k, dt, beta):
    q, k = (heads_of(x, node.key_size, node.num_heads) for x in (q, k))
    q, k = (x / np.sqrt((x**2).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    v = heads_of(v, node.width // node.num_heads)
    logits = (dt + values_of(node.dt_bias)).reshape(len(v), node.num_heads, -1)
    speed = np.exp(values_of(node.a_log))[:, None]
    decay = np.exp(node.log_decay_bound * sigmoid(speed * logits))
    decay = decay if node.log_decay_bound else np.exp(-speed * np.logaddexp(0, logits))
    state, results = np.zeros((node.num_heads, node.key_size, v.shape[2])), []
    for t in range(len(v)):
        state *= decay[t, :, :, None]
        error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state += np.einsum("h,hk,hv->hkv", sigmoid(beta[t]), k[t], error)
        results.append(np.einsum("hk,hkv->hv", q[t], state).ravel())
    return np.array(results) / np.sqrt(node.key_size)


def expected_selective_scan(node, x, b, c, dt):
    """In its dual form, as attention with a decaying mask, which has no state at all."""
    b, c = (heads_of(each, node.state_size, node.num_heads) for each in (b, c))
    x = heads_of(x, node.width // node.num_heads)
    step = np.logaddexp(0, dt + values_of(node.dt_bias)).clip(*node.dt_limits)
    decayed = (np.exp(values_of(node.a_log)) * step).cumsum(0).T
    mask = np.tril(np.exp(decayed[:, None, :] - decayed[:, :, None]))
    scores = np.einsum("thn,shn->hts", c, b) * mask * step.T[:, None, :]
    y = np.einsum("hts,shv->thv", scores, x) + values_of(node.d)[:, None] * x
    return y.reshape(len(y), -1)


def expected_route(node, logits):
    scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    scores = sigmoid(logits) if node.scoring == "sigmoid" else scores
    scores = np.logaddexp(0, logits) ** 0.5 if node.scoring == "sqrtsoftplus" else scores
    biased = scores + (values_of(node.choice_bias) if node.choice_bias else 0)
    groups = heads_of(biased, node.width // node.num_groups)
    ranks = (-np.sort(groups)[..., -2:].sum(-1)).argsort().argsort()
    biased = np.where(ranks[..., None] < node.top_groups, groups, -np.inf).reshape(scores.shape)
    chosen = values_of(node.table).astype(int) if node.table else (-biased).argsort()[:, : node.k]
    weights = np.take_along_axis(scores, chosen, 1)
    total = weights.sum(1, keepdims=True) + node.eps if node.renormalise else 1
    return chosen, weights / total * node.scale


def expected_linear(node, x, route=None):
    if route is None:
        return x @ values_of(node.weight).T
    matrices = np.array([values_of(node.weight, n) for n in range(node.weight.experts)])
    return (matrices[route[0]] @ x.reshape(len(x), -1, node.x.width, 1))[..., 0]


def expected_head_linear(node, x):
    matrices = np.array([values_of(node.weight, n) for n in range(node.weight.experts)])
    return np.einsum("hoi,thi->tho", matrices, heads_of(x, matrices.shape[2])).reshape(len(x), -1)


def expected_attention(node, *inputs):
    """With one KV head."""
    given = dict(zip(node.inputs, inputs, strict=True))

    def turned(x):
        turns = given[node.rope][:, None] if node.rope else np.ones((1, 1, 0))
        first, second, rest = np.split(x, [turns.shape[2], 2 * turns.shape[2]], 2)
        pairs = (first + 1j * second) * turns
        return np.dstack([pairs.real, pairs.imag, rest])

    q, k = (heads_of(given[x], node.head_size) for x in (node.queries, node.keys))
    if node.is_latent:
        v = k / np.sqrt((k**2).mean(-1, keepdims=True) + node.eps) * values_of(node.key_norm)
        q = np.dstack([q, turned(heads_of(given[node.rotary_queries], node.rotary_size))])
        k = np.dstack([v, turned(given[node.rotary_keys][:, None])])
    else:
        q, k, v = turned(q), turned(k), given[node.values][:, None]
    scores = np.einsum("thd,sd->hts", q, k[:, 0]) * node.scale
    now, then = np.indices(scores.shape[1:])
    if growth := node.position_scale:
        scores *= 1 + growth.beta * np.log(1 + np.floor((now + growth.offset) / growth.period))
    scores = node.cap * np.tanh(scores / node.cap) if node.cap else scores
    weights = np.exp(scores) * (then <= now)
    if node.chunked:
        weights *= now // node.window == then // node.window
    weights /= weights.sum(2, keepdims=True)
    return np.einsum("hts,sd->thd", weights, v[:, 0]).reshape(len(q), -1)


def expected_group_norm(node, x):
    groups = heads_of(x, node.group_size)
    normed = groups / np.sqrt((groups**2).mean(-1, keepdims=True) + node.eps)
    return normed.reshape(x.shape) * np.resize(values_of(node.weight), node.width)


def expected_read_streams(node, streams, gates):
    gates = gates * values_of(node.scale) + values_of(node.bias) if node.scale else gates
    shares = (sigmoid(gates) + node.eps).repeat(streams.shape[1] // gates.shape[1], 1)
    return heads_of(shares * streams, node.width).sum(1)


def expected_write_streams(node, streams, branch, gates):
    old, n = heads_of(streams, branch.shape[1]), node.count
    if node.rounds:
        gates = gates * values_of(node.scales).repeat([n, n * n]) + values_of(node.bias)
        mix = np.exp(heads_of(gates[:, n:], n))
        for done in range(node.rounds):
            sums = mix.sum(2, keepdims=True)
            mix = mix / (sums + node.eps) if done else mix / sums + node.eps
            mix /= mix.sum(1, keepdims=True) + node.eps
        old = np.einsum("tij,tid->tjd", mix, old)
    return (old + np.einsum("tj,td->tjd", 2 * sigmoid(gates[:, :n]), branch)).reshape(streams.shape)


def expected(output, rows):
    """The result for one whole sequence."""
    positions = np.arange(len(rows))
    rules = {
        ops.Input: lambda node: rows.astype(np.float64),
        ops.Slice: lambda node, x: x[:, node.start : node.stop],
        ops.RopeTable: lambda node: np.exp(1j * np.outer(positions, node.frequencies)),
        ops.Activate: lambda node, x: activated(x, node.activation),
        ops.Glu: expected_glu,
        ops.Add: lambda node, left, right: left + right,
        ops.Concat: lambda node, left, right: np.hstack([left, right]),
        ops.Multiply: lambda node, x, by: x * by.repeat(node.width // node.factors.width, 1),
        ops.Combine: lambda node, x, route: np.einsum("tkv,tk->tv", x, route[1]),
        ops.Chosen: lambda node, route: route[0],
        ops.Convolution: expected_convolution,
        ops.DeltaRule: expected_delta_rule,
        ops.SelectiveScan: expected_selective_scan,
        ops.GroupNorm: expected_group_norm,
        ops.ReadStreams: expected_read_streams,
        ops.WriteStreams: expected_write_streams,
        ops.Route: expected_route,
        ops.Linear: expected_linear,
        ops.HeadLinear: expected_head_linear,
        ops.Attention: expected_attention,
    }
    found = {}
    for node in ops.ancestry([output]):
        found[node] = rules[type(node)](node, *(found[x] for x in node.inputs))
    return found[output]


class Model:
    """One case, loaded. Each state that it writes gets a new slot, and can be resumed from."""

    def __init__(self, name, isa, threads=1):
        spec = ModelSpec(select_outputs(ops.Graph({POOLED: CASES[name]}, 64)), "float32", LIMITS)
        named = isinstance(isa, str)  # or else it is a backend
        executable = CpuExecutable(spec, Kernels(isa), threads) if named else isa.compile(spec)
        self.runner = executable.load(RandomWeights(), 3 * PAGES, lambda n: None, num_slots=SLOTS)
        self.rows = [random_values(str(sequence), TOKENS, COLUMNS) for sequence in range(3)]
        self.slots, self.free_slots = {}, count()
        self.num_groups = len(executable.pages.groups)

    def span(self, sequence, start, end, *snapshots):
        writes = [(position, next(self.free_slots)) for position in (*snapshots, end)]
        self.slots |= {(sequence, position): slot for position, slot in writes}
        pages = array("i", range(sequence * PAGES, (sequence + 1) * PAGES))
        tokens = array("i", range(end))
        return Span(
            *(tokens, end, start, end, start, [pages] * self.num_groups, Sampling()),
            inputs={"rows": [(start, self.rows[sequence][start:end])]},
            state_slot=self.slots[sequence, start] if start else NO_SLOT,
            state_writes=writes,
        )

    def step(self, *spans):
        """Takes (sequence, start, end, *snapshots) for each span, and gives each one's rows."""
        self.runner.submit([self.span(*each) for each in spans])
        rows = np.array([sample.outputs[POOLED] for sample in self.runner.collect()])
        return np.split(rows, np.cumsum([end - start for _, start, end, *_ in spans[:-1]]))


def check(name, isa):
    alone = Model(name, isa)
    wholes = [alone.step((sequence, 0, TOKENS))[0] for sequence in range(3)]
    for rows, whole in zip(alone.rows, wholes, strict=True):
        wanted = expected(CASES[name], rows)
        assert wanted.std() > 0.001
        np.testing.assert_allclose(whole, wanted, rtol=0, atol=3e-6 * np.abs(wanted).max())

    mixed = Model(name, isa, threads=3)
    for spans in (
        [(0, 0, 1), (1, 0, 20, 1, 2, 16)],
        [(1, 20, 21), (0, 1, 3), (2, 0, TOKENS, 17, 36)],
        [(2, 17, 19), (0, 3, TOKENS), (1, 2, 9, 3)],  # two from snapshots
        [(1, 3, 4), (2, 36, TOKENS)],
        [(1, 16, TOKENS), (2, 17, 30)],  # from a slot that has been read before
    ):
        for (sequence, start, end, *_), rows in zip(spans, mixed.step(*spans), strict=True):
            assert rows.tobytes() == wholes[sequence][start:end].tobytes(), (sequence, start)


if __name__ == "__main__":
    [isa] = sys.argv[1:]
    for name in CASES:
        check(name, isa)
    print(f"{isa}: the {len(CASES)} cases of hybrid ops agree with numpy")
