"""The kernels that take each row by itself."""

from typing import get_args, get_type_hints

import pytest
import torch

from stoker.backends.torch import ops
from stoker.backends.torch.interface import NO_SLOT, Cache
from stoker.backends.torch.triton import activate, norm, rotary, routing, streams
from stoker.graph.ops import Activation, PositionScale
from tests.triton_kernels.comparing import FLOATS, assert_close, integers, rows_apart

pytestmark = pytest.mark.slow

ACTIVATIONS = [
    Activation(kind, 1.702, 7.0) for kind in get_args(get_type_hints(Activation)["kind"])
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 200])
def test_norm(dtype, width):
    x, weight, bias = rows_apart(3, width, dtype), torch.randn(width), torch.randn(width)
    for own_weight, options in [
        (None, {}),
        (weight, {"residual": rows_apart(3, width, dtype)}),
        (weight, {"residual": rows_apart(3, width), "bias": bias, "centered": True}),
        (weight, {"dtype": torch.float32}),
    ]:
        normed, summed = norm.norm(x, own_weight, 1e-2, **options)
        expected = ops.norm(x, own_weight, 1e-2, **options)
        assert_close(normed, expected[0])
        assert torch.equal(summed, expected[1])


@pytest.mark.parametrize(
    ("dtype", "groups", "size", "shared"),
    [(torch.bfloat16, 9, 128, True), (torch.float32, 3, 20, False), (torch.float16, 1, 1100, True)],
)
def test_group_norm(dtype, groups, size, shared):
    x, weight = rows_apart(2, groups * size, dtype), torch.randn(size if shared else groups * size)
    for own in weight, None:
        assert_close(*(each.group_norm(x, size, own, 1e-2) for each in (norm, ops)))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda activation: activation.kind)
@pytest.mark.parametrize("dtype", FLOATS)
def test_activate(activation, dtype):
    x, up = rows_apart(2, 1100, dtype).mul_(4), rows_apart(2, 1100, dtype).mul_(4)
    x[0, 0] = -1000  # whose exponential overflows
    assert_close(activate.activate(x, activation, up), ops.activate(x, activation, up))
    if not activation.kind.startswith("clamped"):
        assert_close(activate.activate(x, activation), ops.activate(x, activation))


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize(
    ("experts", "k", "renormalise"), [(5, 3, True), (130, 8, False), (2, 2, True)]
)
def test_route(experts, k, renormalise):
    logits = rows_apart(5, experts, torch.bfloat16).round_()  # with many ties
    logits[3, 1:], logits[4] = -torch.inf, torch.nan
    scale = None if renormalise else torch.rand(experts)
    assert_same_choice(
        *(each.route(logits, k, renormalise, scale, scale=1.5) for each in (routing, ops))
    )


@pytest.mark.parametrize(
    ("experts", "k", "biased", "options"),
    [
        (5, 3, False, {}),
        (130, 22, True, {"scale": 2.5, "eps": 0.3}),
        (15, 4, True, {"num_groups": 5, "top_groups": 2}),
        (9, 3, True, {"scoring": "sqrtsoftplus", "eps": 1e-20}),
        (16, 4, False, {"num_groups": 8, "top_groups": 3, "eps": 1e-20}),
    ],
)
def test_scored_route(experts, k, biased, options):
    logits = rows_apart(5, experts, torch.bfloat16).round_()
    logits[3, 1:], logits[4] = -torch.inf, torch.nan
    # Where the bias is far below zero, an expert of a group that is left out must still lose.
    bias, scale = (torch.randn(experts) / 4 - 2, torch.rand(experts)) if biased else (None, None)
    arguments, options = (logits, k, "eps" in options, scale), options | {"choice_bias": bias}
    assert_same_choice(*(each.scored_route(*arguments, **options) for each in (routing, ops)))


def test_a_route_by_a_table_takes_only_experts_that_exist():
    logits, given = rows_apart(2, 9, torch.bfloat16), torch.tensor([[8.0, 0, 8], [-5, 1e6, 3]])
    options = {"scoring": "sqrtsoftplus", "given": given}
    actual, expected = (each.scored_route(logits, 3, True, **options) for each in (routing, ops))
    assert actual.experts.tolist() == expected.experts.tolist() == [[8, 0, 8], [0, 8, 3]]
    assert_close(actual.weights, expected.weights)


@pytest.mark.parametrize(("count", "width", "rounds"), [(4, 1030, 20), (3, 21, 2), (3, 21, 0)])
def test_streams(count, width, rounds):
    old, branch = rows_apart(2, count * width), rows_apart(2, width, torch.bfloat16)
    read = rows_apart(2, count if rounds else count * width, torch.bfloat16)
    write = rows_apart(2, count + count**2 if rounds else count, torch.bfloat16)
    reading = (torch.randn(1), torch.randn(count), 0.1) if rounds else ()
    writing = (torch.randn(2), torch.randn(write.shape[1]), rounds, 0.1) if rounds else ()
    assert_close(*(each.read_streams(old, read, count, *reading) for each in (streams, ops)))
    assert_close(*(each.write_streams(old, branch, write, *writing) for each in (streams, ops)))


def assert_same_choice(actual, expected):
    """The last row is NaN."""
    assert torch.equal(actual.experts[:-1], expected.experts[:-1])
    assert_close(actual.weights[:-1], expected.weights[:-1])
    assert actual.experts[-1].tolist() == list(range(actual.experts.shape[1]))
    assert actual.weights[-1].isnan().all()


@pytest.mark.parametrize(("rows", "k"), [(1, 1), (700, 3)])
def test_group(rows, k):
    experts = torch.randint(-1, 5, (rows, k), dtype=torch.int32)
    experts[experts == 2] = 3
    for num_rows in None, integers([rows // 2]):
        actual, expected = (each.group(experts, 6, num_rows) for each in (routing, ops))
        assert torch.equal(actual.pairs, expected.pairs)
        assert torch.equal(actual.starts, expected.starts)
        assert actual.k == k
    assert actual.starts[-1] == (experts[: rows // 2] >= 0).sum()


@pytest.mark.parametrize("dtype", FLOATS)
def test_combine(dtype):
    x, weights = rows_apart(6, 1030, dtype), torch.rand(2, 3)
    assert_close(routing.combine(x, weights), ops.combine(x, weights))


def test_rope_table():
    arguments = integers([0, 1, 131071]), torch.logspace(0, -5, 12), 1.3
    assert_close(rotary.rope_table(*arguments), ops.rope_table(*arguments))


def scaling():
    return {"position_scale": PositionScale(0.3, 8, 1), "positions": integers([6, 0, 7, 900])}


@pytest.mark.parametrize(
    ("dtype", "size", "heads", "kv_heads", "normed", "turned"),
    [
        (torch.float32, 24, 6, 3, True, 24),
        (torch.float32, 21, 6, 3, True, 6),
        (torch.float32, 9, 2, 1, True, 0),
        (torch.bfloat16, 256, 4, 1, True, 64),
        (torch.bfloat16, 512, 3, 3, True, 0),
        (torch.float16, 64, 20, 1, False, 64),
    ],
)
def test_rotate_and_cache(dtype, size, heads, kv_heads, normed, turned):
    q, k, v = (rows_apart(4, count * size, dtype) for count in (heads, kv_heads, kv_heads))
    slots, rope = integers([47, NO_SLOT, 0, 16]), rows_apart(4, turned) if turned else None
    norms = {"query_norm": torch.randn(size), "key_norm": torch.randn(size)} if normed else {}
    options = {**norms, "normalise_values": normed, "eps": 1e-2, **(scaling() if size < 99 else {})}

    def run(kernels, k, v):
        entries = torch.zeros(3, 2, kv_heads, 16, size, dtype=dtype).permute(0, 3, 1, 2, 4)
        return kernels.rotate_and_cache(q, k, v, Cache(entries), slots, rope, **options), entries

    for k_and_v in (k, v), (None, None):
        for actual, expected in zip(run(rotary, *k_and_v), run(ops, *k_and_v), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "size", "rotary_size", "heads", "turns"),
    [
        (torch.bfloat16, 512, 64, 20, True),
        (torch.float32, 21, 6, 3, True),
        (torch.float32, 8, 4, 1, False),
        (torch.float16, 32, 0, 2, False),
    ],
)
def test_cache_latents(dtype, size, rotary_size, heads, turns):
    q, k = rows_apart(4, heads * size, dtype), rows_apart(4, size, dtype)
    parts = (rows_apart(4, n * rotary_size, dtype) if rotary_size else None for n in (heads, 1))
    (rotary_q, rotary_k), slots = parts, integers([47, NO_SLOT, 0, 16])
    rope = rows_apart(4, rotary_size) if turns else None
    options = {"key_norm": torch.randn(size), "eps": 1e-2, **(scaling() if turns else {})}
    k[2, -1] = torch.inf

    def run(kernels):
        cache = Cache(torch.zeros(3, 16, 1, 1, size + rotary_size, dtype=dtype), None, rotary_size)
        queries = kernels.cache_latents(q, k, rotary_q, cache, slots, rope, rotary_k, **options)
        latent, rotary_key = cache.entries[0, 0, 0, 0].split([size, rotary_size])
        assert latent.isfinite().all() == bool(rotary_size)  # with no such part, it bears the mark
        assert rotary_key.isnan().all()
        return queries, cache.entries[1:]

    for actual, expected in zip(run(rotary), run(ops), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("kernels", [rotary, ops], ids=["triton", "plain"])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_value_that_is_not_finite_spoils_its_key_instead(kernels, dtype):
    ones, values = torch.ones(1, 8), torch.ones(1, 8)
    values[0, ::3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    cache = Cache(torch.zeros(1, 16, 2, 1, 8).to(dtype))
    kernels.rotate_and_cache(ones, ones, values, cache, integers([0]), None)
    stored_keys, stored_values = cache.entries[0, 0].float()
    assert torch.equal(stored_values, values.nan_to_num(0, 0, 0))
    assert dtype.itemsize == 1 or torch.equal(stored_keys.isnan(), ~values.isfinite())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16])
def test_a_narrow_cache_rounds_and_saturates_as_torch_does(dtype):
    kind = torch.float8_e5m2 if dtype == torch.float16 else dtype
    codes = torch.arange(128, dtype=torch.uint8).view(kind).float().nan_to_num(1e6, 1e6)
    ties = (codes + codes.roll(1)) / 2
    sizes = torch.cat([codes, ties, ties.nextafter(codes), ties.nextafter(codes.roll(1))])
    x, scales = torch.cat([sizes, -sizes])[None], torch.tensor([1.0, 0.3])
    caches = [Cache(torch.zeros(1, 16, 2, 4, 256).to(dtype), scales) for _ in range(2)]
    for each, cache in zip((rotary, ops), caches, strict=True):
        each.rotate_and_cache(x, x, x, cache, integers([3]), None)
    assert torch.equal(*(cache.entries.view(torch.uint8) for cache in caches))
