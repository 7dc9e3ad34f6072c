"""Drafts behind the step in flight, by a head or a smaller model, with nothing read by the host.

The device takes this in turn, and the host reads a step and the next drafts during the next body:

    body, sampler, [a head's cache]  |  a pass for each draft  |  body, sampler, [a head's cache]
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.backends.torch.body import Body
from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import BatchRows, InputBuffer, Shape
from stoker.backends.torch.sampling import noise_keys
from stoker.backends.torch.tail import Tail
from stoker.backends.torch.verdicts import judge
from stoker.contracts.batch import DRAFT_POSITIONS, DRAFT_STATE, NO_TOKEN, Batch, Sampling

_GREEDY = Sampling()
_NONE = -1  # among picks


class _Guesses(NamedTuple):
    """A round of drafts, until the host has read them."""

    numbers: dict[int | None, int]  # of the spans, by their `pending`
    counts: Sequence[int]
    on_device: Tensor  # [spans, passes]
    on_host: Tensor
    wait: Callable[[], None]


class Guesser:
    """Drafts by a smaller model, whose runner has this body and tail.

    Its buffers are filled once a round, and the device moves them on from draft to draft. All spans
    take as many passes as the longest, and stand still at their last position.
    """

    _lead = 0  # a draft's row stands so far before the token that it reads
    _stride = 1  # and so far after the row of the draft before it
    _vocabulary: Tensor | None = None
    agree: Callable[[Tensor], Tensor] | None = None  # with the other ranks, on the drafts

    def __init__(self, hardware: Hardware, model: InputBuffer, body: Body, tail: Tail) -> None:
        self._hardware, self._model, self._body, self._tail = hardware, model, body, tail
        self._guesses: _Guesses | None = None

    def guess(self, batch: Batch, counts: Sequence[int]) -> None:
        """As `Guessing.guess`, for pending spans alone."""
        hardware, body, size, passes = self._hardware, self._body, len(batch), max(counts)
        rejected, samples, state_slots = judge(hardware, batch, self._model.sampled)
        tokens, state = self._model.sampled[samples], self._first_state(batch, rejected)
        if self._vocabulary is not None:  # its logits are not numbered by token
            batch = [replace(span, sampling=_GREEDY) for span in batch]
        rows = BatchRows(batch)
        shape = body.graphs.padded(rows.shape)
        body.fill(rows, shape)
        parts, params = body.inputs.parts(shape), self._tail.prepare(rows, tokens)
        ahead = np.minimum.outer(self._stride * np.arange(passes) - self._lead, np.add(counts, -1))
        positions = hardware.upload_ints(rows.positions + ahead) - rejected
        keys = _noise_keys(hardware, batch, rejected, passes)
        owners = torch.arange(size, device=hardware.device)
        drafts = tokens.new_empty(size, passes)
        if has_slots := bool(batch[0].state_writes):
            slots = parts.states.view(3, -1)[1:, :size]  # those to read, and those to write
            turns = slots.clone(), slots.flip(0)
        for number in range(passes):
            body.inputs.move(parts, owners, positions[number])
            body.inputs.set_tokens(parts, tokens)
            if has_slots:
                slots.copy_(turns[number % 2])
                if not number:
                    slots[0] = state_slots
            if state is not None and body.extras:
                body.extras.put(DRAFT_STATE, state)
                body.extras.put(DRAFT_POSITIONS, positions[number] + 1)
            params.noise_keys[:size], params.last_tokens[:size] = keys[number], tokens
            found, outputs = self._tail.sample(body.run(shape).values, params, size)
            tokens, state = found.clamp(min=0), outputs.get(DRAFT_STATE)
            if self._vocabulary is not None:
                tokens = self._vocabulary[tokens]
            drafts[:, number] = tokens.where(found != NO_TOKEN, NO_TOKEN)
        if self.agree:
            drafts = self.agree(drafts)
        numbers = {span.pending: number for number, span in enumerate(batch)}
        on_host = hardware.download(drafts)
        self._guesses = _Guesses(numbers, counts, drafts, on_host, hardware.mark())

    def put_drafts(self, rows: BatchRows, shape: Shape) -> None:
        """Into the model's filled buffer, in the places that its spans hold for them."""
        if (guesses := self._guesses) is None:
            return
        picks, passes = np.full(len(rows.spans), _NONE), guesses.on_device.shape[1]
        for span, end in zip(rows.batch, rows.ends.tolist(), strict=True):
            if (count := span.num_drafts) and span.pending in guesses.numbers:
                first = passes * guesses.numbers[span.pending]
                picks[end - count : end] = range(first, first + count)
        ids = self._model.parts(shape).ids[: len(picks)]
        drafts = guesses.on_device.view(-1).clamp(min=0)
        ids.copy_(_picked(drafts, self._hardware.upload_ints(picks), ids))

    def collect(self) -> list[list[int]]:
        guesses, self._guesses = self._guesses, None
        if guesses is None:
            return []
        guesses.wait()
        found = zip(guesses.on_host.tolist(), guesses.counts, strict=True)
        return [list(takewhile(NO_TOKEN.__ne__, drafts[:count])) for drafts, count in found]

    def keep_taps(self, rows: BatchRows, taps: Tensor) -> None:
        """After the model's body."""

    def follow(self, begun: BatchRows, rows: BatchRows) -> None:
        """After the model's sampler. `rows` are those that it `begun` with, once settled."""

    def _first_state(self, batch: Batch, rejected: Tensor) -> Tensor | None:
        return None


class HeadGuesser(Guesser):
    """Drafts by a head, which shares the model's `InputBuffer`. `drafting.py` tells of its cache.

    A step's taps wait in the head's own input until the next round has taken its first states.
    """

    _lead = 1

    def __init__(
        self,
        hardware: Hardware,
        body: Body,
        tail: Tail,
        *,
        has_cache: bool,
        vocabulary: Sequence[int] | None,
    ) -> None:
        super().__init__(hardware, body.inputs, body, tail)
        assert body.extras is not None
        self._extras, self._stride = body.extras, int(has_cache)
        self._sampled_rows = np.zeros(0, np.int64)  # of the last step's samples
        if vocabulary is not None:
            self._vocabulary = hardware.upload_ints(vocabulary)

    def keep_taps(self, rows: BatchRows, taps: Tensor) -> None:
        self._extras.fill(rows)
        self._extras.put(DRAFT_STATE, taps)

    def follow(self, begun: BatchRows, rows: BatchRows) -> None:
        """The head runs over the model's own inputs, with each token replaced by the next."""
        self._sampled_rows = begun.outputs[rows.outputs_among(begun)]
        if not self._stride:
            return
        picks, known = table = np.zeros((2, len(begun.spans)), np.int32)
        picks[:] = _NONE
        picks[self._sampled_rows] = range(len(self._sampled_rows))
        for span, row in zip(rows.batch, [0, *begun.ends.tolist()], strict=False):
            if (stop := min(span.end + 1, len(span.tokens) - span.num_drafts)) > span.start + 1:
                own = slice(row, row + stop - span.start - 1)
                picks[own], known[own] = _NONE, span.tokens[span.start + 1 : stop]
        inputs, shape = self._model, self._body.graphs.padded(begun.shape)
        tokens = _picked(inputs.sampled, *self._hardware.upload_ints(table))
        inputs.set_tokens(inputs.parts(shape), tokens)
        self._body.run(shape)

    def _first_state(self, batch: Batch, rejected: Tensor) -> Tensor:
        last_rows = self._sampled_rows[[span.pending or 0 for span in batch]]
        return self._extras.values[DRAFT_STATE][self._hardware.upload_ints(last_rows) - rejected]


def _picked(source: Tensor, picks: Tensor, others: Tensor) -> Tensor:
    return source[picks].where(picks != _NONE, others)


def _noise_keys(hardware: Hardware, batch: Batch, rejected: Tensor, passes: int) -> Tensor:
    """[passes, spans]: those of the model's samples, so that the two agree when sampling too."""
    most = max(span.num_unsure for span in batch)
    seeds = np.array([span.sampling.seed for span in batch], np.uint64)
    positions = np.add.outer(np.arange(-most, passes), [span.end for span in batch])
    table = hardware.upload(noise_keys(seeds, positions)).view(torch.int64).view(-1, len(batch))
    return table.gather(
        0, torch.arange(most, most + passes, device=table.device)[:, None] - rejected
    )
