"""The recurrent ops of `ops.py`, in plain torch: the convolution, the delta rule and Mamba-2."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from stoker.backends.torch.interface import NO_SLOT, StateSlots
from stoker.backends.torch.rowwise import activate
from stoker.graph.ops import Activation


def convolve(
    x: Tensor,
    states: Tensor,
    slots: StateSlots,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> Tensor:
    """See `Convolution`. `states` is float32 [slots, K - 1, width], with the oldest row first."""
    result, taps = x.new_zeros(x.shape, dtype=torch.float32), weight.shape[1]
    for rows, state, writes in _spans(states, slots):
        seen = torch.cat([state, x[rows].float()])
        for tap in range(taps):
            result[rows] += weight[:, tap] * seen[tap : tap + len(writes)]
        for row, slot in enumerate(writes):
            if slot != NO_SLOT:
                states[slot] = seen[row + 1 : row + taps]
    result = result if bias is None else result + bias
    return (activate(result, activation) if activation else result).to(x.dtype)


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
    """See `DeltaRule`. `states` is float32 [slots, heads, value size, key size], so transposed."""
    key_size = states.shape[3]
    q, k = (torch.unflatten(x.float(), 1, (-1, key_size)) for x in (queries, keys))
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    logits, speeds = torch.unflatten(dt + dt_bias, 1, (len(a_log), -1)), a_log.exp()[:, None]
    if log_decay_bound:
        decays = torch.exp(log_decay_bound * torch.sigmoid(speeds * logits))
    else:
        decays = torch.exp(-speeds * functional.softplus(logits))
    rates = beta.float().sigmoid()
    result = _scan(values, states, slots, q * key_size**-0.5, k, decays, rates, delta=True)
    return result.flatten(1).to(values.dtype)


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
    """See `SelectiveScan`. `states` is as for `delta_rule`, with `b` in the place of the keys."""
    b, c = (torch.unflatten(each.float(), 1, (-1, states.shape[3])) for each in (b, c))
    steps = functional.softplus(dt + dt_bias).clamp(*dt_limits)
    result = _scan(x, states, slots, c, b, torch.exp(-a_log.exp() * steps), steps, delta=False)
    return (result + d[:, None] * x.reshape(result.shape)).flatten(1).to(x.dtype)


def _spans(states: Tensor, slots: StateSlots) -> Iterator[tuple[slice, Tensor, list[int]]]:
    """Each sequence's rows, a copy of its state before them, and the slot to write after each."""
    reads, writes = slots.reads.tolist(), slots.writes.tolist()
    for start, end in pairwise(slots.row_starts.tolist()):
        if start < end:
            is_new = reads[start] == NO_SLOT
            state = torch.zeros_like(states[0]) if is_new else states[reads[start]].clone()
            yield slice(start, end), state, writes[start:end]


def _scan(
    values: Tensor,
    states: Tensor,
    slots: StateSlots,
    queries: Tensor,  # [rows, groups of heads, key size], like the keys
    keys: Tensor,
    decays: Tensor,  # like the rates, or with one more axis for the keys
    rates: Tensor,  # [rows, heads]
    *,
    delta: bool,
) -> Tensor:
    """The recurrence of both scans. With `delta`, a state learns only what it does not recall."""
    # A token's query and key are [groups, 1, 1, key size], and all else has [groups, heads] first.
    heads = keys.shape[1], states.shape[1] // keys.shape[1]
    queries, keys = queries[:, :, None, None], keys[:, :, None, None]
    values, decays, rates = (
        x.float().reshape(len(x), *heads, -1, 1) for x in (values, decays, rates)
    )
    result = torch.zeros_like(values)
    for rows, before, writes in _spans(states, slots):
        state = torch.unflatten(before, 0, heads)
        for row, slot in enumerate(writes, rows.start):
            state *= decays[row].mT
            news = values[row] - state @ keys[row].mT if delta else values[row]
            state.addcmul_(rates[row] * news, keys[row])
            result[row] = state @ queries[row].mT
            if slot != NO_SLOT:
                states[slot] = state.flatten(0, 1)
    return result.reshape(len(result), *states.shape[1:3])
