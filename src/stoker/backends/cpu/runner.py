"""Describes a batch to the native program, and reads its samples back."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from stoker.backends.cpu import abi
from stoker.backends.cpu.library import Team
from stoker.backends.cpu.memory import Region
from stoker.backends.cpu.resident import Resident
from stoker.contracts.batch import NO_TOKEN, Batch, Sample, Sampling, TokenLogprobs, last_visible
from stoker.contracts.runner import Tag
from stoker.weights.source import WeightValues

Piece = Callable[[Any], None]  # runs some of a program, for an `abi.Step`


def _address(values: array[Any]) -> int:
    return values.buffer_info()[0]


def _native_sampling(sampling: Sampling) -> Any:
    allowed = array("i", sampling.allowed_token_ids or ())
    biased, biases = array("i", sampling.logit_bias), array("f", sampling.logit_bias.values())
    native = abi.Sampling(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        top_k=sampling.top_k,
        seed=sampling.seed,
        logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
        prompt_logprobs=-1 if sampling.prompt_logprobs is None else sampling.prompt_logprobs,
        allowed=(_address(allowed), -1 if sampling.allowed_token_ids is None else len(allowed)),
        biased=(_address(biased), len(biased)),
        biases=_address(biases),
    )
    native.owned = (sampling, allowed, biased, biases)  # `sampling`, so that its id stays its own
    return native


def _last_visible(batch: Batch) -> array[int]:
    last = array("i")
    if any(span.bidirectional_ranges for span in batch):
        for span in batch:
            last.extend(last_visible(span))
    return last


def _given_rows(batch: Batch) -> tuple[array[int], list[object]]:
    """The address of each token's row, and the arrays that hold them."""
    addresses = array("Q")
    owners: list[object] = []
    for span in batch if any(span.rows for span in batch) else ():
        origin = len(addresses) - span.start
        addresses.extend([0] * (span.end - span.start))
        for position, values in span.rows:
            owners.append(rows := np.ascontiguousarray(values, np.float32))
            own = range(rows.ctypes.data, rows.ctypes.data + rows.nbytes, 4 * rows.shape[1])
            addresses[origin + position : origin + position + len(rows)] = array("Q", own)
    return addresses, owners


class CpuRunner:
    """The `Runner` of the native program.

    A step runs within `submit`: on a CPU, work that overlapped it would only take its cores.
    `ending` is the op that takes the samples, or the array in which a step leaves its vectors, or
    None in a stage before the last.
    """

    def __init__(
        self,
        team: Team,
        pieces: Sequence[Piece],
        ending: Any,
        regions: Sequence[Region],
        resident: Resident,
    ) -> None:
        self._team, self._pieces, self._regions, self._resident = team, pieces, regions, resident
        self._vectors = ending if isinstance(ending, np.ndarray) else None
        self._sample_op = ending if self._vectors is None else None
        self._samplings: dict[int, Any] = {}  # those of the last step, by the id of the original
        self._samples: list[Sample] = []

    def submit(self, batch: Batch) -> None:
        spans, tables = (abi.Span * len(batch))(), array("Q")
        row_spans, output_rows = array("i"), array("i")
        wanted: list[int | None] = []  # for each output, how many logprobs
        samplings: dict[int, Any] = {}
        banned_ids = []
        for number, span in enumerate(batch):
            sampling, first_row = span.sampling, len(row_spans)
            native = self._samplings.get(id(sampling)) or _native_sampling(sampling)
            native = samplings.setdefault(id(sampling), native)
            banned_ids.append(banned := array("i", span.banned_token_ids))
            spans[number] = abi.Span(
                tokens=span.tokens.buffer_info(),
                num_prompt_tokens=span.num_prompt_tokens,
                start=span.start,
                end=span.end,
                first_row=first_row,
                sampling=ctypes.addressof(native),
                banned=banned.buffer_info(),
                masks=_address(span.mask) if span.mask else 0,
                num_drafts=span.num_drafts,
                first_output=span.first_output,
                adapter_slot=span.adapter_slot,
            )
            tables.extend(map(_address, span.page_tables))
            row_spans.extend([number] * (span.end - span.start))
            for position in range(span.first_output, span.end):
                output_rows.append(first_row + position - span.start)
                known = position + 1 < len(span.tokens) - span.num_drafts
                wanted.append(sampling.prompt_logprobs if known else sampling.logprobs)
        self._samplings = samplings

        stride = max(filter(None, wanted), default=0)
        sampled = (abi.Sampled * len(wanted))()
        top_ids = array("i", [0]) * (stride * len(wanted))
        top_logprobs = array("f", [0]) * len(top_ids)
        if (op := self._sample_op) is not None:
            op.sampled = ctypes.addressof(sampled)
            op.top_token_ids, op.top_logprobs = _address(top_ids), _address(top_logprobs)
        last_seen, (given, _owners) = _last_visible(batch), _given_rows(batch)
        step = abi.Step(
            num_spans=len(batch),
            num_tokens=len(row_spans),
            num_outputs=len(wanted),
            spans=ctypes.addressof(spans),
            page_tables=_address(tables),
            num_groups=len(batch[0].page_tables),
            row_spans=_address(row_spans),
            output_rows=_address(output_rows),
            top_stride=stride,
            last_visible=_address(last_seen) if last_seen else 0,
            given=_address(given) if given else 0,
        )
        self._resident.check()  # before, so as not to read beyond a cut
        for piece in self._pieces:
            piece(step)
        self._resident.check()

        self._samples = []
        if self._vectors is not None:
            vectors = self._vectors[: len(wanted)].copy()
            self._samples = [Sample(NO_TOKEN, None, vector) for vector in vectors]
        if op is None:
            return
        for output, (result, count) in enumerate(zip(sampled, wanted, strict=True)):
            logprobs = None
            if count is not None and result.token_id != NO_TOKEN:
                top = slice(output * stride, output * stride + count)
                logprobs = TokenLogprobs(
                    result.logprob, result.rank, top_ids[top].tolist(), top_logprobs[top].tolist()
                )
            self._samples.append(Sample(result.token_id, logprobs))

    def collect(self) -> list[Sample]:
        return self._samples

    def write(self, values: WeightValues) -> None:
        self._resident.write(values)

    def forget_weights(self) -> None:
        self._resident.forget_weights()

    def sleep(self, tags: Collection[Tag]) -> None:
        self._resident.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        """Memory comes back as it is touched."""

    def close(self) -> None:
        self._team.close()
        vars(self).pop("_resident", None)
        self._pieces, self._regions, self._vectors = (), (), None
