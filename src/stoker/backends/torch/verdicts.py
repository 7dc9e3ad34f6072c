"""How many of the last step's drafts were right, found and acted on without leaving the device."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import BatchRows, InputBuffer, Shape
from stoker.contracts.batch import Batch

_NO_DRAFT = -2  # which equals no token


class Verdicts(NamedTuple):
    """Where each span of a batch truly starts."""

    rejected: Tensor  # of its unsure tokens: the first wrong one, and all after it
    samples: Tensor  # which of the last step's gave its token, if it is pending
    state_slots: Tensor


def judge(hardware: Hardware, batch: Batch, sampled: Tensor) -> Verdicts:
    """`sampled` has the last step's tokens, and may be read a little beyond them."""
    most, table = max(span.num_unsure for span in batch), []
    for span in batch:
        count, slots = span.num_unsure, [*span.unsure_slots] or [span.state_slot]
        table += [count, (span.pending or 0) - count, *span.tokens[span.start - count : span.start]]
        table += [_NO_DRAFT] * (most - count)
        table += [*slots, *slots[-1:] * (most + 1 - len(slots))]
    columns = hardware.upload_ints(table).view(len(batch), -1)
    counts, firsts, drafts, state_slots = columns.split_with_sizes([1, 1, most, most + 1], 1)
    checks = sampled[firsts + torch.arange(most, device=sampled.device)]
    accepted = (checks == drafts).cumprod(1).sum(1, keepdim=True)
    found = counts - accepted, firsts + accepted, state_slots.gather(1, accepted)
    return Verdicts(*torch.cat(found, 1).int().unbind(1))


def step_back(hardware: Hardware, inputs: InputBuffer, rows: BatchRows, shape: Shape) -> None:
    """Moves each span of a filled buffer back by the drafts that the last step has rejected."""
    rejected, _, state_slots = judge(hardware, rows.batch, inputs.sampled)
    parts, owners = inputs.parts(shape), hardware.upload_ints(rows.spans)
    parts.places[parts.row_starts[: len(rejected)]] -= rejected
    inputs.move(parts, owners, parts.positions[: len(owners)] - rejected[owners])
    if len(parts.states):
        parts.states.view(3, -1)[1, : len(owners)] = state_slots[owners]
