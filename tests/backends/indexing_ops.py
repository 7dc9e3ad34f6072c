"""The ops of indexed attention, one at a time: against plain numpy, and against themselves.

It needs only numpy, so that it can run under emulation: `python indexing_ops.py ISA`.
"""

import sys
from array import array
from itertools import pairwise

import numpy as np

from stoker.backends.cpu.executable import CpuExecutable
from stoker.backends.cpu.library import Kernels
from stoker.contracts.batch import POOLED, Sampling, Span
from stoker.contracts.cache import NO_PAGE, PAGE_TOKENS, pages_for
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.select import select_outputs, select_queries
from stoker.graph.spec import ModelSpec
from tests.backends.hybrid_ops import RandomWeights, random_values, values_of, vector

COLUMNS, SEQUENCES = 800, 3
ROWS = ops.Input("rows", COLUMNS)
ROPE = ops.RopeTable((0.5, 0.125, 0.03125))  # whose angles are exact
# Whole numbers, whose scores are exact in any order and any type, and are often equal.
WHOLE = ops.Input("whole", COLUMNS)


def columns(*widths, of=ROWS):
    return [ops.Slice(of, *run) for run in pairwise(np.cumsum([1, *widths]).tolist())]


def compress(width, group, gated=True, overlaps=False):
    x, gates = columns(*[width * (1 + overlaps)] * 2)
    learnt = [gates, vector("places", group * x.width), overlaps] if gated else []
    return ops.Compress(x, group, *learnt, carried=ROPE if width % 2 else None)


def sum_indexer(heads, size, count, group=1, weighted=True):
    queries, keys, weights = columns(heads * size, size, heads, of=WHOLE)
    return ops.SumIndexer(queries, ops.Entries(keys, group), count, weights if weighted else None)


def max_indexer(heads, size, count, group, local):
    queries, keys = columns(heads * size, size, of=WHOLE)
    return ops.MaxIndexer(queries, ops.Entries(keys), count, group, local)


def attention(heads, kv_heads, size):
    inputs = columns(heads * size, *[kv_heads * size] * 2)
    norms = {name: vector(name, size) for name in ("query_norm", "key_norm")}
    return ops.Attention(*inputs, ROPE, size, 0.1, eps=0.1, **norms)


def latent(heads, size, rotary=True):
    queries, keys, *turned = columns(heads * size, size, *[heads * ROPE.width, ROPE.width] * rotary)
    parts = dict(zip(("rotary_queries", "rotary_keys"), turned, strict=False))
    rope, norm = ROPE if rotary else None, vector("norm", size)
    return ops.Attention(queries, keys, None, rope, size, 0.2, key_norm=norm, eps=0.1, **parts)


def windowed(heads, size, group=None):
    queries, keys, pooled = columns(heads * size, size, size)
    entries = ops.Entries(pooled, group) if group else None
    sinks = vector("sinks", heads)
    return ops.Attention(queries, keys, None, None, size, 0.2, 19, sinks=sinks, entries=entries)


# With the tokens of a sequence. The long ones have several segments, or a scan in parts.
CASES = {
    "rotation": (ops.Rotate(*columns(33), ROPE, 11), 40),
    "rotation of last pairs, back": (ops.Rotate(*columns(33), ROPE, 11, 5, True, True), 40),
    "mean": (compress(21, 4, gated=False), 40),
    "learnt pooling": (compress(32, 16), 70),
    "learnt pooling over pages": (compress(5, 37), 120),
    "overlapping pooling": (compress(21, 3, overlaps=True), 70),
    "sums": (sum_indexer(70, 8, 9), 70),
    "sums of groups": (sum_indexer(3, 19, 5, group=3, weighted=False), 90),
    "sums of groups over pages": (sum_indexer(16, 32, 2, group=20), 150),
    "sums, long": (sum_indexer(5, 7, 30), 1200),
    "maxima": (max_indexer(3, 19, 4, group=5, local=2), 90),
    "maxima, long": (max_indexer(2, 16, 6, group=24, local=0), 1200),
    "chosen tokens, latent": (latent(53, 8).choosing(sum_indexer(4, 8, 21)), 70),
    "chosen groups": (attention(6, 2, 40).choosing(sum_indexer(4, 8, 70, group=4)), 400),
    "chosen groups, no RoPE": (latent(7, 70, False).choosing(sum_indexer(4, 8, 2, group=16)), 90),
    "chosen by head": (attention(3, 3, 21).choosing(max_indexer(3, 8, 3, group=7, local=1)), 90),
    "latent, no RoPE": (latent(2, 16, rotary=False), 300),
    "window": (windowed(5, 21), 70),
    "window and entries": (windowed(5, 21, group=24), 120),
    "window and chosen entries": (windowed(5, 32, 4).choosing(sum_indexer(4, 8, 6, group=4)), 90),
}


def rotated(x, rope, start=0, adjacent=False, backwards=False):
    """`x` is [token, head, column]."""
    x, (cos, sin) = x.copy(), np.split(rope[:, None], 2, axis=2)
    part = x[..., start : start + rope.shape[1]]
    a, b = (part[..., 0::2], part[..., 1::2]) if adjacent else np.split(part, 2, axis=2)
    turned = (a + 1j * b) * (cos + (-1j if backwards else 1j) * sin)
    a[...], b[...] = turned.real, turned.imag
    return x


def heads_of(x, size):
    return x.reshape(len(x), -1, size)


def expected_rotate(node, given):
    options = node.start, node.adjacent, node.backwards
    turned = rotated(heads_of(given[node.x], node.head_size), given[node.rope], *options)
    return turned.reshape(len(turned), -1)


def expected_compress(node, given):
    x, size, width = given[node.x], node.group, node.pooled_width
    gates = np.zeros_like(x)
    if node.gates:
        gates = given[node.gates] + np.resize(values_of(node.bias), x.shape)
    result = np.zeros((len(x), node.width))
    for end in range(size, len(x) + 1, size):
        parts = [np.s_[end - size : end, -width:]]
        if node.overlaps and end > size:
            parts.append(np.s_[end - 2 * size : end - size, :width])
        values, weights = (np.vstack([each[part] for part in parts]) for each in (x, np.exp(gates)))
        result[end - 1, :width] = (values * weights).sum(0) / weights.sum(0)
        result[end - 1, width:] = given[node.carried][end - size] if node.carried else 0
    return result


def expected_indexer(node, given):
    queries, keys = heads_of(given[node.queries], node.keys.width), given[node.keys]
    is_sum = isinstance(node, ops.SumIndexer)
    result = np.full((len(queries), 1 if is_sum else node.num_heads, node.width), -1)
    for position, heads in enumerate(queries):
        products = heads @ keys[: (position + 1) // node.keys.group].T
        if is_sum:
            weights = (
                given[node.head_weights][position] if node.head_weights else np.ones(len(heads))
            )
            lists = [weights @ products.clip(0)]
        else:
            lists = np.maximum.reduceat(products, range(0, position + 1, node.group), axis=1)
            lists[:, max(0, lists.shape[1] - node.local) :] = np.inf
        for row, scores in zip(result[position], lists, strict=True):
            chosen = sorted(np.argsort(-scores, kind="stable")[: node.count])
            chosen += [position // node.group] * (is_sum and (position + 1) % node.group > 0)
            row[: len(chosen)] = chosen
    return result[..., : node.width // result.shape[1]].reshape(len(result), -1)


def expected_attention(node, given):
    def normed(x, weight):
        x = heads_of(given[x], node.head_size)
        scale = ((x**2).mean(-1, keepdims=True) + node.eps) ** -0.5
        return x * scale * values_of(weight) if weight else x

    q, k = normed(node.queries, node.query_norm), normed(node.keys, node.key_norm)
    v = normed(node.values, None) if node.values else k
    if node.rotary_size:
        turned = (node.rotary_queries, node.rotary_keys)
        more = [rotated(heads_of(given[x], node.rotary_size), given[node.rope]) for x in turned]
        q, k = np.dstack([q, more[0]]), np.dstack([k, more[1]])
    elif node.rope:
        q, k = rotated(q, given[node.rope]), rotated(k, given[node.rope])

    def is_chosen(groups):
        """As [list, query, key]."""
        if not node.choice:
            return True
        lists = given[node.choice].reshape(len(q), k.shape[1] if node.choice_by_head else 1, -1)
        return np.array([[np.isin(groups, each) for each in row] for row in lists]).swapaxes(0, 1)

    now, then = np.arange(len(q))[:, None], np.arange(len(q))
    seen = ((then <= now) & (now - then < (node.window or len(q))))[None]
    if node.entries:
        entries = np.arange(len(given[node.entries]))
        more = (entries < (now + 1) // node.entries.group)[None] & is_chosen(entries)
        seen = np.dstack([seen, more])
        k = v = np.vstack([k, given[node.entries][:, None]])
    else:
        seen = seen & is_chosen(then // node.choice_group)
    k, v = k.swapaxes(0, 1), v.swapaxes(0, 1)
    k, v, seen = (x.repeat(node.num_heads // len(x), 0) for x in (k, v, seen))
    weights = np.exp(q.swapaxes(0, 1) @ k.swapaxes(1, 2) * node.scale) * seen
    sinks = np.exp(values_of(node.sinks))[:, None, None] if node.sinks else 0
    result = weights @ v / (weights.sum(2, keepdims=True) + sinks)
    return result.swapaxes(0, 1).reshape(len(q), -1)


def expected_rope(node, given):
    angles = np.outer(range(len(given["rows"])), node.frequencies)
    return np.hstack([np.cos(angles), np.sin(angles)])


RULES = {
    ops.Input: lambda node, given: given[node.name].astype(np.float64),
    ops.Slice: lambda node, given: given[node.x][:, node.start : node.stop],
    ops.Entries: lambda node, given: given[node.x][node.group - 1 :: node.group],
    ops.RopeTable: expected_rope,
    ops.Rotate: expected_rotate,
    ops.Compress: expected_compress,
    ops.SumIndexer: expected_indexer,
    ops.MaxIndexer: expected_indexer,
    ops.Attention: expected_attention,
}


def expected(output, inputs):
    """The result for one whole sequence."""
    given = dict(inputs)
    for node in ops.ancestry([output]):
        given[node] = RULES[type(node)](node, given)
    return given[output]


class Model:
    """One case, loaded. `isa` may be a backend. Pages are scattered, and leave their windows."""

    def __init__(self, name, isa, threads=1, dtype="float32", cache=None, selects=False):
        self.output, self.tokens = CASES[name]
        most = SEQUENCES * self.tokens
        graph = select_outputs(ops.Graph({POOLED: self.output}, self.tokens))
        graph = select_queries(graph) if selects else graph
        limits = StepLimits(most, SEQUENCES, most, self.tokens)
        spec = ModelSpec(graph, dtype, limits, kv_cache_dtype=cache)
        named = isinstance(isa, str)
        executable = CpuExecutable(spec, Kernels(isa), threads) if named else isa.compile(spec)
        self.groups, self.names = executable.pages.groups, list(graph.inputs)
        shape = SEQUENCES, len(self.groups), pages_for(self.tokens)
        self.pages = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
        self.runner = executable.load(RandomWeights(), max(1, self.pages.size), lambda n: None)
        rows = [random_values(str(n), self.tokens, COLUMNS) for n in range(SEQUENCES)]
        self.inputs = [{"rows": each, "whole": each.round()} for each in rows]

    def span(self, sequence, start, end, first_output=None):
        tables = [array("i", pages[: pages_for(end)]) for pages in self.pages[sequence]]
        for table, spec in zip(tables, self.groups, strict=True):
            for gone in range((start - spec.window + 1) // PAGE_TOKENS if spec.window else 0):
                table[gone] = NO_PAGE
        inputs = {name: [(start, self.inputs[sequence][name][start:end])] for name in self.names}
        tokens, first = array("i", [0] * end), first_output or start
        return Span(tokens, end, start, end, first, tables, Sampling(), inputs=inputs)

    def step(self, *spans):
        """Takes (sequence, start, end, [first output]) for each span, and gives each one's rows."""
        spans = [self.span(*each) for each in spans]
        self.runner.submit(spans)
        rows = np.array([sample.outputs[POOLED] for sample in self.runner.collect()])
        return np.split(rows, np.cumsum([span.end - span.first_output for span in spans[:-1]]))


def check(name, isa, tolerance=3e-6, **types):
    alone = Model(name, isa, **types)
    end = alone.tokens
    wholes = [alone.step((sequence, 0, end))[0] for sequence in range(2)]
    wanted = expected(alone.output, alone.inputs[0])
    assert wanted.std() > 0.001
    error = 0 if isinstance(alone.output, ops.Indexer) else tolerance * np.abs(wanted).max()
    np.testing.assert_allclose(wholes[0], wanted, rtol=0, atol=error)

    mixed = Model(name, isa, threads=3, selects=True, **types)
    mixed.inputs[2] = mixed.inputs[0]
    mixed.pages[2, :, :2] = mixed.pages[0, :, :2]  # which it reads in the step that fills them
    kept, mixed.inputs[1] = mixed.inputs[1], mixed.inputs[0]
    mixed.step((1, 0, end))  # as rejected drafts, which leave other rows in its pages
    mixed.inputs[1] = kept
    for spans in (
        [(0, 0, 1), (1, 0, 21, 18)],
        [(1, 21, 22), (0, 1, 35), (2, 32, end - 3)],
        [(0, 35, end - 1, end - 2), (1, 22, end - 2, 30)],
        [(0, end - 1, end)],
        [(1, end - 2, end), (2, end - 3, end - 2)],
    ):
        for (sequence, _, stop, *_), rows in zip(spans, mixed.step(*spans), strict=True):
            wanted = wholes[sequence % 2][stop - len(rows) : stop]
            assert rows.tobytes() == wanted.tobytes(), (sequence, stop)


if __name__ == "__main__":
    [isa] = sys.argv[1:]
    for name in CASES:
        check(name, isa)
    print(f"{isa}: the {len(CASES)} cases of indexing agree with numpy")
