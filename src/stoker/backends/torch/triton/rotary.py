"""All that comes between the projections and attention: norms, RoPE and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import Cache
from stoker.backends.torch.triton import fp8
from stoker.backends.torch.triton.launching import blocks, kernel, padded
from stoker.contracts import cache as contract
from stoker.graph.ops import PositionScale

PAGE_TOKENS = tl.constexpr(contract.PAGE_TOKENS)
LARGEST_VALUE = tl.constexpr(3.38e38)  # stays finite in bfloat16
HALF_TILE = 512  # entries in the first halves of one program's heads
LATENT_HALF_TILE = 2048


@kernel(varying="positions")
def _rope_table(positions, frequencies, out, magnitude, HALF: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, BLOCK)
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + dims, dims < HALF, 0.0)
    tl.store(out + row * 2 * HALF + dims, tl.cos(angles) * magnitude, dims < HALF)
    tl.store(out + row * 2 * HALF + HALF + dims, tl.sin(angles) * magnitude, dims < HALF)


def rope_table(positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    rows, half = len(positions), len(frequencies)
    out = frequencies.new_empty((rows, 2 * half))
    _rope_table[(rows,)](positions, frequencies, out, float(magnitude), half, padded(half))
    return out


@triton.jit
def _halves(dims, SIZE: tl.constexpr, TURNED: tl.constexpr):
    """The two dimensions of each pair, or `SIZE` and above for none. `TURNED` pairs come first."""
    HALF: tl.constexpr = (SIZE + 1) // 2
    if TURNED == 0 or TURNED == HALF:
        firsts, seconds = dims, dims + HALF
    else:
        firsts = tl.where(dims < TURNED, dims, dims + TURNED)
        seconds = tl.where(dims < TURNED, dims + TURNED, dims + HALF)
    return tl.where(dims < HALF, firsts, dims + HALF), seconds


@triton.jit
def _prepared(
    source, heads, dims, real, weight, angles, eps,
    NORMED: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    """The two halves of these heads."""
    firsts, seconds = _halves(dims, SIZE, TURNED)
    x = tl.load(source + heads * SIZE + firsts, real & (firsts < SIZE), 0.0).to(tl.float32)
    y = tl.load(source + heads * SIZE + seconds, real & (seconds < SIZE), 0.0).to(tl.float32)
    if NORMED:
        factor = tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / SIZE + eps)
        x, y = x * factor, y * factor
    if weight is not None:
        x *= tl.load(weight + firsts, firsts < SIZE)
        y *= tl.load(weight + seconds, seconds < SIZE)
    if angles is not None:
        cos = tl.load(angles + dims, dims < TURNED, 1.0)
        sin = tl.load(angles + TURNED + dims, dims < TURNED, 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    return x, y


@triton.jit
def _with_finite_values(keys, values):
    """As in the plain op, which gives the reason."""
    sound = tl.abs(values) <= LARGEST_VALUE
    return tl.where(sound, keys, float("nan")), tl.where(sound, values, 0.0)


@triton.jit
def _write(target, x, inside, scales, WHICH: tl.constexpr, FP8: tl.constexpr):
    if scales is not None:
        x = tl.div_rn(x, tl.load(scales + WHICH))
    if FP8 is not None:
        x = fp8.narrow(x, FP8)
    elif target.dtype.element_ty == tl.float16:
        x = tl.clamp(x, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    tl.store(target, x, inside)


@triton.jit
def _write_queries(
    target, source, heads, real, weight, angles, eps, positions, beta, period, offset,
    SIZE: tl.constexpr, TURNED: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """`target` has the start of each head. `positions` comes with a `PositionScale`."""
    dims = tl.arange(0, DIMS)[None, :]
    firsts, seconds = _halves(dims, SIZE, TURNED)
    x, y = _prepared(
        source, heads, dims, real, weight, angles, eps, weight is not None, SIZE, TURNED
    )
    if positions is not None:
        periods = (tl.load(positions + tl.program_id(0)) + offset) // period
        factor = 1 + beta * tl.log(1 + periods.to(tl.float32))
        x, y = x * factor, y * factor
    tl.store(target + firsts, x, real & (firsts < SIZE))
    tl.store(target + seconds, y, real & (seconds < SIZE))


@kernel(varying="slots positions")
def _rotate_and_cache(
    queries, keys, values, out, cache, scales, slots, angles, query_norm, key_norm,
    query_stride, key_stride, value_stride, angle_stride,
    page_stride, token_stride, side_stride, head_stride, eps, positions, beta, period, offset,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, SIZE: tl.constexpr, TURNED: tl.constexpr,
    NORMALISE_VALUES: tl.constexpr, FP8: tl.constexpr, HEADS: tl.constexpr, DIMS: tl.constexpr,
):  # fmt: skip
    """A row's first programs take `HEADS` query heads each, and the rest as many KV heads."""
    QUERY_PROGRAMS: tl.constexpr = (NUM_HEADS + HEADS - 1) // HEADS
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, DIMS)[None, :]
    firsts, seconds = _halves(dims, SIZE, TURNED)
    if angles is not None:
        angles += row * angle_stride
    if part < QUERY_PROGRAMS:
        heads = part * HEADS + tl.arange(0, HEADS)[:, None]
        _write_queries(
            out + (row * NUM_HEADS + heads) * SIZE, queries + row * query_stride, heads,
            heads < NUM_HEADS, query_norm, angles, eps, positions, beta, period, offset,
            SIZE, TURNED, DIMS,
        )  # fmt: skip
    elif keys is not None:
        heads = (part - QUERY_PROGRAMS) * HEADS + tl.arange(0, HEADS)[:, None]
        real = heads < NUM_KV_HEADS
        slot = tl.load(slots + row).to(tl.int64)
        x, y = _prepared(
            keys + row * key_stride, heads, dims, real, key_norm, angles, eps,
            key_norm is not None, SIZE, TURNED,
        )  # fmt: skip
        u, v = _prepared(
            values + row * value_stride, heads, dims, real, None, None, eps,
            NORMALISE_VALUES, SIZE, TURNED,
        )  # fmt: skip
        x, u = _with_finite_values(x, u)
        y, v = _with_finite_values(y, v)
        real &= slot >= 0
        entry = cache + slot // PAGE_TOKENS * page_stride + slot % PAGE_TOKENS * token_stride
        entry += heads * head_stride
        _write(entry + firsts, x, real & (firsts < SIZE), scales, 0, FP8)
        _write(entry + seconds, y, real & (seconds < SIZE), scales, 0, FP8)
        _write(entry + side_stride + firsts, u, real & (firsts < SIZE), scales, 1, FP8)
        _write(entry + side_stride + seconds, v, real & (seconds < SIZE), scales, 1, FP8)


def rotate_and_cache(
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    cache: Cache,
    slots: Tensor,
    rope: Tensor | None,
    *,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    normalise_values: bool = False,
    eps: float = 0.0,
    position_scale: PositionScale | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    entries, kind = fp8.as_codes(cache.entries)
    num_kv_heads, head_size = entries.shape[3:]
    rows, num_heads = queries.shape[0], queries.shape[1] // head_size
    dims = padded(blocks(head_size, 2))
    heads = min(max(HALF_TILE // dims, 1), padded(num_heads))
    parts = blocks(num_heads, heads) + (0 if keys is None else blocks(num_kv_heads, heads))
    turned = 0 if rope is None else rope.shape[1] // 2
    out = queries.new_empty(queries.shape)
    _rotate_and_cache[(rows, parts)](
        queries, keys, values, out, entries, cache.scales, slots, rope, query_norm, key_norm,
        *(0 if x is None else x.stride(0) for x in (queries, keys, values, rope)),
        *entries.stride()[:4], float(eps), *_scaling(position_scale, positions),
        num_heads, num_kv_heads, head_size, turned, normalise_values, kind, heads, dims,
        num_warps=2,
    )  # fmt: skip
    return out


def _scaling(scale: PositionScale | None, positions: Tensor | None) -> tuple[object, ...]:
    return (positions, float(scale.beta), scale.period, scale.offset) if scale else (None,) * 4


@kernel(varying="slots positions")
def _cache_latents(
    queries, keys, rotary_queries, rotary_keys, out, cache, scales, slots, angles,
    query_norm, key_norm, query_stride, key_stride, rotary_query_stride, rotary_key_stride,
    angle_stride, page_stride, token_stride, eps, positions, beta, period, offset,
    NUM_HEADS: tl.constexpr, SIZE: tl.constexpr, ROTARY_SIZE: tl.constexpr, TURNED: tl.constexpr,
    FP8: tl.constexpr, HEADS: tl.constexpr, DIMS: tl.constexpr, ROTARY_DIMS: tl.constexpr,
):  # fmt: skip
    """A row's first programs take `HEADS` query heads each, and one more writes the cache."""
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if angles is not None:
        angles += row * angle_stride
    if part * HEADS < NUM_HEADS:
        heads = part * HEADS + tl.arange(0, HEADS)[:, None]
        target, real = out + (row * NUM_HEADS + heads) * (SIZE + ROTARY_SIZE), heads < NUM_HEADS
        _write_queries(
            target, queries + row * query_stride, heads, real, query_norm, None, eps,
            positions, beta, period, offset, SIZE, 0, DIMS,
        )  # fmt: skip
        if ROTARY_SIZE:
            _write_queries(
                target + SIZE, rotary_queries + row * rotary_query_stride, heads, real, None,
                angles, eps, positions, beta, period, offset, ROTARY_SIZE, TURNED, ROTARY_DIMS,
            )  # fmt: skip
    elif keys is not None:
        slot, dims = tl.load(slots + row).to(tl.int64), tl.arange(0, DIMS)[None, :]
        entry = cache + slot // PAGE_TOKENS * page_stride + slot % PAGE_TOKENS * token_stride
        firsts, seconds = _halves(dims, SIZE, 0)
        x, y = _prepared(
            keys + row * key_stride, 0, dims, slot >= 0, key_norm, None, eps,
            key_norm is not None, SIZE, 0,
        )  # fmt: skip
        x_fault, x = _with_finite_values(0.0, tl.where(firsts < SIZE, x, 0.0))
        y_fault, y = _with_finite_values(0.0, tl.where(seconds < SIZE, y, 0.0))
        if not ROTARY_SIZE:
            x, y = x + x_fault, y + y_fault
        _write(entry + firsts, x, (slot >= 0) & (firsts < SIZE), scales, 0, FP8)
        _write(entry + seconds, y, (slot >= 0) & (seconds < SIZE), scales, 0, FP8)
        if ROTARY_SIZE:
            fault, pairs = tl.sum(x_fault + y_fault), tl.arange(0, ROTARY_DIMS)[None, :]
            lefts, rights = _halves(pairs, ROTARY_SIZE, TURNED)
            u, v = _prepared(
                rotary_keys + row * rotary_key_stride, 0, pairs, slot >= 0, None, angles, eps,
                False, ROTARY_SIZE, TURNED,
            )  # fmt: skip
            entry += SIZE
            _write(entry + lefts, u + fault, (slot >= 0) & (lefts < ROTARY_SIZE), scales, 0, FP8)
            _write(entry + rights, v + fault, (slot >= 0) & (rights < ROTARY_SIZE), scales, 0, FP8)


def cache_latents(
    queries: Tensor,
    keys: Tensor | None,
    rotary_queries: Tensor | None,
    cache: Cache,
    slots: Tensor,
    rope: Tensor | None,
    rotary_keys: Tensor | None,
    *,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 0.0,
    position_scale: PositionScale | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    entries, kind = fp8.as_codes(cache.entries)
    rows, num_heads = queries.shape[0], queries.shape[1] // cache.head_size
    sizes, turned = (cache.head_size, cache.rotary_size), 0 if rope is None else rope.shape[1] // 2
    dims, rotary_dims = (padded(blocks(size, 2)) for size in sizes)
    heads = min(max(LATENT_HALF_TILE // dims, 1), padded(num_heads))
    out = queries.new_empty((rows, num_heads * sum(sizes)))
    inputs = queries, keys, rotary_queries, rotary_keys
    _cache_latents[(rows, blocks(num_heads, heads) + (keys is not None))](
        *inputs, out, entries, cache.scales, slots, rope, query_norm, key_norm,
        *(0 if x is None else x.stride(0) for x in (*inputs, rope)),
        *entries.stride()[:2], float(eps), *_scaling(position_scale, positions),
        num_heads, *sizes, turned, kind, heads, dims, rotary_dims,
    )  # fmt: skip
    return out
