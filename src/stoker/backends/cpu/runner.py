"""Describes a batch to the native program, and reads its samples back."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.backends.base import Slices
from stoker.backends.cpu import abi
from stoker.backends.cpu.library import ThreadPool
from stoker.backends.cpu.memory import Region
from stoker.backends.cpu.model_memory import ModelMemory
from stoker.backends.named import input_runs, with_outputs
from stoker.contracts.batch import (
    NO_TOKEN,
    Batch,
    Sample,
    Sampling,
    Span,
    TokenLogprobs,
    last_visible,
    state_writes_by_row,
)
from stoker.contracts.runner import Block, Tag
from stoker.weights.source import WeightValues

Segment = Callable[[Any], None]  # runs some of a program, for an `abi.Step`


def _address(values: array[Any]) -> int:
    return values.buffer_info()[0]


def _native_sampling(sampling: Sampling) -> Any:
    allowed = array("i", sampling.allowed_token_ids or ())
    biased, biases = array("i", sampling.logit_bias), array("f", sampling.logit_bias.values())
    named = array("i", sampling.logprob_token_ids)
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
        named=_address(named) if named else 0,
        penalises_prompt=sampling.penalises_prompt,
    )
    if candidates := sampling.candidates:
        native.candidates = candidates.token_ids.buffer_info()
        native.candidates_start = sampling.prompt_logprob_start
        native.candidates_width = candidates.width
    if mark := sampling.watermark:
        native.watermark = mark.key, mark.context_width, mark.history, mark.searches_prompt
    native.owned = sampling, allowed, biased, biases, named  # the first, so its id stays its own
    return native


def _num_scores(sampling: Sampling, position: int) -> int | None:
    if (count := sampling.prompt_logprobs) is None or not sampling.candidates:
        return count
    return count + len(sampling.candidates.row(position - sampling.prompt_logprob_start))


def _last_visible(batch: Batch) -> array[int]:
    last = array("i")
    if any(span.bidirectional_ranges for span in batch):
        for span in batch:
            last.extend(last_visible(span))
    return last


def input_addresses(
    batch: Batch, inputs: Mapping[str, int | None], num_tokens: int
) -> tuple[NDArray[np.uint64] | None, list[object]]:
    """The table of `abi.Step.inputs`, and the arrays that it points into."""
    if not any(span.inputs for span in batch):
        return None, []
    addresses = np.zeros((len(inputs), num_tokens), np.uint64)
    owners: list[object] = []
    for own, (name, width) in zip(addresses, inputs.items(), strict=True):
        for row, values in input_runs(batch, name, width):
            offsets = np.arange(0, values.nbytes, 4 * (width or 1), dtype=np.uint64)
            own[row : row + len(values)] = offsets + np.uint64(values.ctypes.data)
            owners.append(values)
    return addresses, owners


def _read_samples(
    sampled: Any, wanted: list[int | None], top_ids: array[int], top_logprobs: array[float]
) -> list[Sample]:
    """What an `abi.SampleOp` has written. `wanted` is the number of logprobs for each output."""
    samples, stride = [], len(top_ids) // max(1, len(wanted))
    for output, (result, count) in enumerate(zip(sampled, wanted, strict=True)):
        logprobs = None
        if count is not None and result.token_id != NO_TOKEN:
            top = slice(output * stride, output * stride + count)
            logprobs = TokenLogprobs(
                result.logprob, result.rank, top_ids[top].tolist(), top_logprobs[top].tolist()
            )
        samples.append(Sample(result.token_id, logprobs))
    return samples


class Ports(NamedTuple):
    """Where a step's values enter and leave the native program."""

    inputs: Mapping[str, int | None]  # `Graph.inputs`, which the ops know by their numbers
    outputs: Mapping[str, NDArray[np.float32]]  # views of the rows of `Graph.returned`
    sample_op: Any  # an `abi.SampleOp`, or None for a graph without logits
    taps: NDArray[np.float32] | None = None  # a view of the rows of `TAP`


class CpuRunner:
    """The `Runner` of the native program.

    A step runs within `submit`: on a CPU, work that overlapped it would only take its cores.
    """

    def __init__(
        self,
        thread_pool: ThreadPool,
        segments: Sequence[Segment],
        ports: Ports,
        regions: Sequence[Region],
        memory: ModelMemory,
        slices: Callable[[Span], Slices],
        head: CpuRunner | None = None,
    ) -> None:
        self.head, self._slices = head, slices
        self._thread_pool, self._segments, self._regions, self._memory = (
            thread_pool,
            segments,
            regions,
            memory,
        )
        self._inputs, self._outputs, self._sample_op, self._taps = ports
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
                state_slot=span.state_slot,
                lead=span.lead,
                rope_shift=span.rope_shift,
            )
            tables.extend(map(_address, span.page_tables))
            row_spans.extend([number] * (span.end - span.start))
            for position in range(span.first_output, span.end):
                output_rows.append(first_row + position - span.start)
                known = position + 1 < len(span.tokens) - span.num_drafts
                wanted.append(_num_scores(sampling, position) if known else sampling.logprobs)
        self._samplings = samplings

        stride = max(filter(None, wanted), default=0)
        sampled = (abi.Sampled * len(wanted))()
        top_ids = array("i", [0]) * (stride * len(wanted))
        top_logprobs = array("f", [0]) * len(top_ids)
        if (op := self._sample_op) is not None:
            op.sampled = ctypes.addressof(sampled)
            op.top_token_ids, op.top_logprobs = _address(top_ids), _address(top_logprobs)
        last_seen, state_writes = _last_visible(batch), state_writes_by_row(batch)
        inputs, _owners = input_addresses(batch, self._inputs, len(row_spans))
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
            inputs=0 if inputs is None else inputs.ctypes.data,
            state_writes=_address(state_writes) if state_writes else 0,
        )
        self._memory.check()  # before, so as not to read beyond a cut
        for segment in self._segments:
            segment(step)
        self._memory.check()

        samples = [] if op is None else _read_samples(sampled, wanted, top_ids, top_logprobs)
        outputs = {name: rows[: len(wanted)] for name, rows in self._outputs.items()}
        self._samples = with_outputs(samples, outputs)

    def collect(self) -> list[Sample]:
        return self._samples

    def slices(self, span: Span) -> Slices:
        return self._slices(span)

    def taps(self) -> NDArray[np.float32]:
        assert self._taps is not None
        return self._taps

    def write(self, values: WeightValues) -> None:
        self._memory.write(values)

    def forget_weights(self) -> None:
        self._memory.forget_weights()

    def checksums(self) -> list[dict[str, str]]:
        return [self._memory.checksums()]

    def read_cache(self, blocks: Sequence[Block]) -> list[bytes]:
        return self._memory.read_cache(blocks)

    def write_cache(self, contents: Mapping[Block, memoryview | bytes]) -> None:
        self._memory.write_cache(contents)

    def sleep(self, tags: Collection[Tag]) -> None:
        self._memory.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        """Memory comes back as it is touched."""

    def close(self) -> None:
        self._thread_pool.close()
        vars(self).pop("_memory", None)
        vars(self).pop("_slices", None)
        self._segments, self._regions, self._outputs = (), (), {}
        self.head = self._taps = None
