"""A batch's sampling settings as the sampler's inputs, and what is wanted of each output."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.histories import Histories
from stoker.backends.torch.inputs import BatchRows
from stoker.backends.torch.interface import NO_MASK, SamplerInputs
from stoker.backends.torch.sampling import noise_keys
from stoker.contracts.batch import Sampling, Span
from stoker.contracts.runner import StepLimits

MOST_FIXED_BIASES = 1 << 17  # in a step that a CUDA graph samples

_SETTINGS = struct.Struct("=Q6fi4x")  # the seed, and then as `SamplerInputs` starts
_SETTING_WORDS = _SETTINGS.size // 4
_NO_EXTRAS = np.array([[NO_MASK], [NO_MASK], [0], [0], [0], [0], [0]], np.int32)
_ROW_WORDS = 2 + 7 + len(_NO_EXTRAS)  # the noise key, the settings and the places of the extras

Biases = tuple["array[int]", "array[float]"]


class LogprobsMetadata(NamedTuple):
    """What the outputs need beyond a sampled token, by their number."""

    known_tokens: dict[int, int]  # which are scored, not sampled
    logprobs: dict[int, int]  # how many of the best
    named: dict[int, Sequence[int]]  # the tokens that some of those report after the best


class _Encoded:
    """What stays the same from one step of a request to the next."""

    def __init__(self, sampling: Sampling, mask_words: int) -> None:
        self.sampling = s = sampling  # so that its id stays its own
        penalties = s.repetition_penalty, s.frequency_penalty, s.presence_penalty
        top_p, min_p, top_k = (s.top_p, s.min_p, s.top_k) if s.temperature else (1, 0, 0)
        self.settings = _SETTINGS.pack(s.seed, s.temperature, top_p, min_p, *penalties, top_k)
        self.has_penalties = penalties != (1, 0, 0)
        self._banned: Sequence[int] = []
        self._biases = _bias_arrays(s.logit_bias)
        self.allowed = array("I")
        if s.allowed_token_ids is not None:
            bits = np.zeros(32 * mask_words, bool)
            bits[list(s.allowed_token_ids)] = True
            self.allowed.frombytes(np.packbits(bits, bitorder="little").tobytes())
        self.has_extras = bool(self.has_penalties or s.logit_bias or self.allowed)
        self.is_plain = not self.has_extras and s.logprobs is None

    def biases(self, banned: Sequence[int]) -> Biases:
        if banned != self._banned:
            self._banned = banned[:]
            barred = dict.fromkeys(banned, -math.inf)
            self._biases = _bias_arrays({**self.sampling.logit_bias, **barred})
        return self._biases


class _Extras:
    """The masks, biases and histories of one step. Few rows have any."""

    def __init__(self, mask_words: int) -> None:
        self.rows: list[int] = []
        self.places: list[int] = []  # seven for each of those rows, as in `_NO_EXTRAS`
        self.penalised: list[Span] = []
        self.history_numbers: list[int] = []  # for each of those rows: 0, or 1 for the first span
        self.masks: list[array[int]] = []
        self.num_masks, self._mask_words = 0, mask_words
        self.bias_tokens, self.bias_values = array("i"), array("f")

    def add(self, span: Span, encoded: _Encoded, first_row: int, positions: range) -> None:
        """For the rows that sample the tokens at these positions."""
        grammar = self._add_masks(span.mask, len(positions)) if span.mask else NO_MASK
        allowed = self._add_masks(encoded.allowed, 1) if encoded.allowed else NO_MASK
        first_bias = last_bias = len(self.bias_tokens)
        if span.banned_token_ids or span.sampling.logit_bias:
            tokens, values = encoded.biases(span.banned_token_ids)
            self.bias_tokens += tokens
            self.bias_values += values
            last_bias += len(tokens)
        if counts := encoded.has_penalties:
            self.penalised.append(span)
        prompt_end = counts * span.num_prompt_tokens
        start = 0 if span.sampling.penalises_prompt else prompt_end
        for position in positions:
            self.rows.append(first_row)
            self.history_numbers.append(counts * len(self.penalised))
            history = start, prompt_end, counts * position
            self.places += (grammar, allowed, first_bias, last_bias, *history)
            first_row += 1
            grammar += grammar != NO_MASK

    def _add_masks(self, masks: array[int], count: int) -> int:
        words = count * self._mask_words
        self.masks.append(masks if len(masks) == words else masks[:words])
        self.num_masks += count
        return self.num_masks - count


class SamplerStep(NamedTuple):
    """One step's sampling, on the host."""

    rows: BatchRows
    settings: bytes
    extras: _Extras
    wanted: LogprobsMetadata


class SamplerBuffer:
    """The device memory of `SamplerInputs`, at addresses that a CUDA graph can rely on."""

    def __init__(self, hardware: Hardware, limits: StepLimits, vocab_size: int) -> None:
        self._hardware, self._mask_words = hardware, -(-vocab_size // 32)
        self._scored = _Encoded(Sampling(), self._mask_words).settings
        self._known: dict[int, _Encoded] = {}  # by the id of the original
        self._plain: tuple[list[Sampling], bytes] = [], b""  # of the last step that had no extras
        self._histories = Histories(hardware, limits)
        self.first_history = self._histories.tokens
        zeros = partial(torch.zeros, dtype=torch.int32, device=hardware.device)
        self._words, self._last_tokens = (zeros(n * limits.max_outputs) for n in (_ROW_WORDS, 1))
        self._bytes = self._words.view(torch.uint8)
        self._masks = zeros((2 * limits.max_outputs, self._mask_words))  # grammars, allowed tokens
        self._biases = zeros((2, MOST_FIXED_BIASES))  # the tokens, and the bits of the values
        self._views: dict[int, SamplerInputs] = {}

    @staticmethod
    def num_bytes(limits: StepLimits, vocab_size: int) -> int:
        words = limits.max_outputs * (_ROW_WORDS + 1 + vocab_size // 16) + 2 * MOST_FIXED_BIASES
        return 4 * words + Histories.num_bytes(limits)

    def encode(self, rows: BatchRows) -> SamplerStep:
        settings: list[bytes] = []
        extras, wanted = _Extras(self._mask_words), LogprobsMetadata({}, {}, {})
        samplings = [x.sampling for x in rows.batch if not (x.mask or x.banned_token_ids)]
        is_plain = rows.only_goes_on and len(samplings) == len(rows.batch)
        if is_plain and samplings == self._plain[0]:  # as long as no request comes or goes
            return SamplerStep(rows, self._plain[1], extras, wanted)
        earlier, known = self._known, {}
        for span in rows.batch:
            encoded = earlier.get(key := id(span.sampling))
            has_one = span.first_output + 1 == span.end == len(span.tokens)
            if (
                has_one
                and encoded
                and encoded.is_plain
                and not (span.mask or span.banned_token_ids)
            ):
                known[key] = encoded  # nearly every span is such a one
                settings.append(encoded.settings)
                continue
            sampling, first, stop = span.sampling, span.first_output + 1, span.end + 1
            first_sampled = len(span.tokens) - span.num_drafts
            if first < first_sampled:
                scored = span.tokens[first : min(stop, first_sampled)]
                for line, token in enumerate(scored, first - 1 - sampling.prompt_logprob_start):
                    wanted.known_tokens[len(settings)] = token
                    if sampling.prompt_logprobs is not None:
                        wanted.logprobs[len(settings)] = sampling.prompt_logprobs
                    if sampling.candidates:
                        wanted.named[len(settings)] = sampling.candidates.row(line)
                    settings.append(self._scored)
                first = first_sampled
            if first >= stop:
                continue
            encoded = known[key] = encoded or _Encoded(sampling, self._mask_words)
            row = len(settings)
            settings += [encoded.settings] * (stop - first)
            if encoded.has_extras or span.mask or span.banned_token_ids:
                extras.add(span, encoded, row, range(first, stop))
            if sampling.logprobs is not None:
                own, named = range(row, len(settings)), sampling.logprob_token_ids
                wanted.logprobs.update(dict.fromkeys(own, 0 if named else sampling.logprobs))
                wanted.named.update(dict.fromkeys(own if named else (), named))
        self._known, joined = known, b"".join(settings)
        if is_plain and not (extras.rows or wanted.logprobs):
            self._plain = samplings, joined
        return SamplerStep(rows, joined, extras, wanted)

    def fill(self, step: SamplerStep, size: int, last_tokens: Tensor) -> SamplerInputs:
        """The inputs of so many rows, with padding."""
        rows, count, extras = step.rows, len(step.rows.outputs), step.extras
        settings = step.settings + self._scored * (size - count)
        positions = np.zeros(size, np.uint64)
        positions[:count] = rows.positions[rows.outputs] + 1
        if count and rows.batch[0].lead:
            leads = np.array([span.lead for span in rows.batch], np.uint64)
            positions[:count] += leads[rows.spans[rows.outputs]]
        words = np.empty((_ROW_WORDS, size), np.int32)
        seeds = np.frombuffer(settings, np.uint64)[:: _SETTING_WORDS // 2]
        words[:2] = noise_keys(seeds, positions).view(np.int32).reshape(2, size)
        words[2:9] = np.frombuffer(settings, np.int32).reshape(size, -1).T[2:9]
        words[9:] = _NO_EXTRAS
        if extras.rows:
            places = np.array(extras.places, np.int32).reshape(-1, len(_NO_EXTRAS)).T
            if extras.penalised:
                starts = np.array([0, *self._histories.update(extras.penalised)], np.int32)
                places[-3:] += starts[extras.history_numbers]
                self._last_tokens[:count] = last_tokens[:count]
            words[9:, extras.rows] = places
        self._hardware.upload(words, self._bytes)
        params, upload = self._read(size), self._hardware.upload_joined
        if extras.penalised and self._histories.tokens is not params.history:
            params = params._replace(history=self._histories.tokens)
        if extras.masks:
            self._masks[: extras.num_masks] = upload(extras.masks).view(-1, self._mask_words)
        if num_biases := len(extras.bias_tokens):
            lists: list[array[Any]] = [extras.bias_tokens, extras.bias_values]
            biases = upload(lists).view(2, -1)
            if num_biases > MOST_FIXED_BIASES:
                values = biases[1].view(torch.float32)
                return params._replace(bias_tokens=biases[0], bias_values=values)
            self._biases[:, :num_biases] = biases
        return params

    def is_fixed(self, params: SamplerInputs) -> bool:
        """Whether they lie where all do that have as many rows, and a `history` as long."""
        return len(params.bias_tokens) == MOST_FIXED_BIASES

    def _read(self, size: int) -> SamplerInputs:
        """The inputs of so many rows, all in this buffer."""
        if (views := self._views.get(size)) is None:
            words = self._words[: _ROW_WORDS * size].view(_ROW_WORDS, size)
            top_k, grammar, allowed, bias_starts, bias_ends, *of_history = words[8:]
            parts = [*words[2:8].view(torch.float32), top_k, words[:2].view(-1).view(torch.int64)]
            parts += [self._masks, grammar, allowed]
            parts += [bias_starts, bias_ends, self._biases[0], self._biases[1].view(torch.float32)]
            parts += [self.first_history, *of_history, self._last_tokens[:size]]
            views = self._views[size] = SamplerInputs(*parts)
        return views


def _bias_arrays(biases: Mapping[int, float]) -> Biases:
    return array("i", biases), array("f", biases.values())
