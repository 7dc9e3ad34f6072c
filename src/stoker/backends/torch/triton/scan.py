"""The gated delta rule and Mamba-2's scan: one recurrence, taken token by token in float32.

    S = decay * S + outer(rate * (value - S @ key), key)    # Mamba-2 has no `S @ key`
    result = S @ query

The decay is one number for a head, or in Kimi's form one for each of its keys.

No value column of a head needs another, so a program is one warp that keeps a *strip* of a few in
its registers for a whole span. One prompt of 32 heads of 128 is then 512 programs. The strip is the
same for any step, and so are a token's sums, wherever its span begins.

The loop over tokens is bound by latency. A first kernel therefore does all that needs no state, for
all rows side by side, and leaves it in float32: Triton fetches only items of 32 bits ahead.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch.interface import StateSlots
from stoker.backends.torch.triton.activate import sigmoid, softplus
from stoker.backends.torch.triton.launching import blocks, kernel, padded

STRIP = 1024  # values of state in a program: 32 registers of each thread
RUNS = 8  # that a column's keys are cut into
STAGES = tl.constexpr(4)  # tokens under way from memory


@kernel()
def _prepare(
    values, queries, keys, dt, beta, a_log, dt_bias, wide_values, vectors, gates, key_decays,
    value_stride, query_stride, key_stride, dt_stride, beta_stride, query_scale, low, high, bound,
    KEY_SIZE: tl.constexpr, GROUP: tl.constexpr, GROUP_WIDTH: tl.constexpr,
    KEYS: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program takes one row's `GROUP` of heads that share a query and a key."""
    row, group = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place = row * tl.num_programs(1) + group
    dims, heads, columns = tl.arange(0, KEYS), tl.arange(0, HEADS), tl.arange(0, COLUMNS)
    in_key, in_group, in_values = dims < KEY_SIZE, heads < GROUP, columns < GROUP_WIDTH
    own_dims, own_heads = group * KEY_SIZE + dims, group * GROUP + heads

    value = tl.load(values + row * value_stride + group * GROUP_WIDTH + columns, in_values)
    query = tl.load(queries + row * query_stride + own_dims, in_key, 0.0).to(tl.float32)
    key = tl.load(keys + row * key_stride + own_dims, in_key, 0.0).to(tl.float32)
    speed, steps, in_steps = tl.exp(tl.load(a_log + own_heads, in_group)), own_heads, in_group
    if key_decays is not None:
        speed, steps = speed[:, None], own_heads[:, None] * KEY_SIZE + dims[None, :]
        in_steps = in_group[:, None] & in_key[None, :]
    logit = tl.load(dt + row * dt_stride + steps, in_steps, 0.0).to(tl.float32)
    logit += tl.load(dt_bias + steps, in_steps, 0.0)
    step = softplus(logit)
    if beta is None:
        step = tl.clamp(step, low, high, propagate_nan=tl.PropagateNan.ALL)
        rate = step
    else:
        rate = sigmoid(tl.load(beta + row * beta_stride + own_heads, in_group).to(tl.float32))
        query *= tl.rsqrt(tl.sum(query * query) + 1e-6) * query_scale
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
    decay = tl.exp(-speed * step if bound is None else bound * sigmoid(speed * logit))

    tl.store(wide_values + place * GROUP_WIDTH + columns, value.to(tl.float32), in_values)
    tl.store(vectors + place * 2 * KEYS + dims, query)
    tl.store(vectors + place * 2 * KEYS + KEYS + dims, key)
    if key_decays is None:
        tl.store(gates + 2 * (place * GROUP + heads), decay, in_group)
    else:
        key_decays += (place * GROUP + heads[:, None]) * KEYS + dims[None, :]
        tl.store(key_decays, decay, in_group[:, None])
    tl.store(gates + 2 * (place * GROUP + heads) + 1, rate, in_group)


@triton.jit
def _recall(state, vector):
    return tl.sum(tl.sum(state * vector[:, None, :], 0), 1)


@kernel(varying="row_starts reads writes")
def _scan(
    values, vectors, gates, key_decays, d, states, out, row_starts, reads, writes, slot_stride,
    NUM_HEADS: tl.constexpr, GROUP: tl.constexpr, VALUE_SIZE: tl.constexpr, KEY_SIZE: tl.constexpr,
    DELTA: tl.constexpr, RUNS: tl.constexpr, COLUMNS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The strip is [runs, columns, keys of a run].

    A thread has part of every run of one column, so a sum over keys takes two shuffles. For that,
    the last two axes are loaded and stored as one: given three, Triton 3.6 deals out the runs.
    """
    STRIPS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    KEYS: tl.constexpr = RUNS * RUN
    head, strip, sequence = tl.program_id(0) // STRIPS, tl.program_id(0) % STRIPS, tl.program_id(1)
    start, end = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if start == end:
        return

    dims = tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)
    in_head = columns < VALUE_SIZE
    joined = tl.arange(0, COLUMNS * RUN)[None, :]
    stored_columns = strip * COLUMNS + joined // RUN
    stored_dims = tl.arange(0, RUNS)[:, None] * RUN + joined % RUN
    inside = (stored_columns < VALUE_SIZE) & (stored_dims < KEY_SIZE)
    states += (head * VALUE_SIZE + stored_columns) * KEY_SIZE + stored_dims
    read = tl.load(reads + start).to(tl.int64)
    state = tl.load(states + read * slot_stride, inside & (read >= 0), 0.0)
    state = tl.reshape(state, [RUNS, COLUMNS, RUN])
    if d is not None:
        skip = tl.load(d + head)
    alone = tl.zeros([1], tl.int32)  # makes a scalar a block, which is fetched ahead too
    for token in tl.range(start, end, num_stages=STAGES):
        row = tl.cast(token, tl.int64)
        places = (row * NUM_HEADS + head) * VALUE_SIZE + columns
        vector = vectors + (row * (NUM_HEADS // GROUP) + head // GROUP) * (2 * KEYS) + dims
        gate = gates + 2 * (row * NUM_HEADS + head) + alone
        query, key = tl.load(vector), tl.load(vector + KEYS)
        if key_decays is None:
            decay = tl.load(gate)
        else:
            decay = tl.load(key_decays + (row * NUM_HEADS + head) * KEYS + dims)[:, None, :]
        rate = tl.load(gate + 1)
        value, write = tl.load(values + places, in_head, 0.0), tl.load(writes + row + alone)

        state *= decay
        news = value - _recall(state, key) if DELTA else value
        state = tl.fma((rate * news)[None, :, None], key[:, None, :], state)
        result = _recall(state, query)
        if d is not None:
            result = tl.fma(skip, value, result)
        tl.store(out + places, result, in_head)
        stored = tl.reshape(state, [RUNS, COLUMNS * RUN])
        tl.store(states + write.to(tl.int64) * slot_stride, stored, inside & (write >= 0))


def _launch(
    values: Tensor,
    states: Tensor,
    slots: StateSlots,
    queries: Tensor,
    keys: Tensor,
    dt: Tensor,
    *,
    a_log: Tensor,
    dt_bias: Tensor,
    invariant: bool,
    beta: Tensor | None = None,  # only the delta rule has these two, and only Mamba-2 the rest
    log_decay_bound: float = 0.0,
    d: Tensor | None = None,
    dt_limits: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    rows, (num_heads, value_size, key_size) = len(values), states.shape[1:]
    num_groups, padded_keys = keys.shape[1] // key_size, padded(key_size)
    group, group_width = num_heads // num_groups, values.shape[1] // num_groups
    wide_values, vectors, gates = (
        values.new_empty((rows, width), dtype=torch.float32)
        for width in (values.shape[1], 2 * num_groups * padded_keys, 2 * num_heads)
    )
    key_decays = (
        gates.new_empty((rows, num_heads, padded_keys)) if dt.shape[1] > num_heads else None
    )
    _prepare[(rows, num_groups)](
        values, queries, keys, dt, beta, a_log, dt_bias, wide_values, vectors, gates, key_decays,
        *(0 if x is None else x.stride(0) for x in (values, queries, keys, dt, beta)),
        key_size**-0.5, *map(float, dt_limits), float(log_decay_bound) or None,
        key_size, group, group_width, padded_keys, padded(group), padded(group_width),
        num_warps=min(max(padded(group_width) // 512, 1), 16),
    )  # fmt: skip

    columns, runs = min(max(STRIP // padded_keys, 1), padded(value_size)), min(RUNS, padded_keys)
    out = values.new_empty(values.shape)
    # A compiler may copy the loop's last turns, and need not fuse the same products in each copy.
    _scan[(num_heads * blocks(value_size, columns), len(slots.row_starts) - 1)](
        wide_values, vectors, gates, key_decays, d, states, out,
        slots.row_starts, slots.reads, slots.writes,
        states.stride(0), num_heads, group, value_size, key_size, beta is not None,
        runs, columns, padded_keys // runs, num_warps=1, enable_fp_fusion=not invariant,
    )  # fmt: skip
    return out


def delta_rule(
    values: Tensor,
    states: Tensor,
    slots: StateSlots,
    queries: Tensor,
    keys: Tensor,
    dt: Tensor,
    beta: Tensor,
    *,
    a_log: Tensor,
    dt_bias: Tensor,
    log_decay_bound: float = 0.0,
    invariant: bool = False,
) -> Tensor:
    return _launch(
        values, states, slots, queries, keys, dt,
        a_log=a_log, dt_bias=dt_bias, invariant=invariant, beta=beta,
        log_decay_bound=log_decay_bound,
    )  # fmt: skip


def selective_scan(
    x: Tensor,
    states: Tensor,
    slots: StateSlots,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    *,
    a_log: Tensor,
    dt_bias: Tensor,
    d: Tensor,
    dt_limits: tuple[float, float],
    invariant: bool = False,
) -> Tensor:
    return _launch(
        x, states, slots, c, b, dt,
        a_log=a_log, dt_bias=dt_bias, invariant=invariant, d=d, dt_limits=dt_limits,
    )  # fmt: skip


delta_rule_by_key = delta_rule
