"""A batch's sampling settings as the sampler's inputs, and what is wanted of each output."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.inputs import BatchRows
from stoker.backends.torch.interface import NO_MASK, SamplerInputs
from stoker.backends.torch.sampling import noise_keys
from stoker.contracts.batch import Sampling, Span

_SETTINGS = struct.Struct("=Q6fi4x")  # the seed, and then as `SamplerInputs` starts
_SETTING_WORDS = _SETTINGS.size // 4
_NO_EXTRAS = np.array([[NO_MASK], [NO_MASK], [0], [0], [0], [0], [0]], np.int32)


class LogprobsMetadata(NamedTuple):
    """What the outputs need beyond a sampled token, by their number."""

    known_tokens: dict[int, int]  # which are scored, not sampled
    logprobs: dict[int, int]  # how many of the best


class _Encoded:
    """What stays the same from one step of a request to the next."""

    def __init__(self, sampling: Sampling, mask_words: int) -> None:
        self.sampling = s = sampling  # so that its id stays its own
        penalties = s.repetition_penalty, s.frequency_penalty, s.presence_penalty
        top_p, min_p, top_k = (s.top_p, s.min_p, s.top_k) if s.temperature else (1, 0, 0)
        self.settings = _SETTINGS.pack(s.seed, s.temperature, top_p, min_p, *penalties, top_k)
        self.has_penalties = penalties != (1, 0, 0)
        self.biases = _bias_arrays(s.logit_bias)
        self.allowed = b""
        if s.allowed_token_ids is not None:
            bits = np.zeros(32 * mask_words, bool)
            bits[list(s.allowed_token_ids)] = True
            self.allowed = np.packbits(bits, bitorder="little").tobytes()
        self.has_extras = bool(self.has_penalties or s.logit_bias or self.allowed)


class _Extras:
    """The masks, biases and histories of one step. Few rows have any."""

    def __init__(self, mask_words: int) -> None:
        self.rows: list[int] = []
        self.places: list[int] = []  # seven for each of those rows, as in `_NO_EXTRAS`
        self.histories: list[array[int]] = []  # which are long, and so are copied only once
        self.history_length, self.masks = 0, array("I")
        self.bias_tokens, self.bias_values = array("i"), array("f")
        self._mask_words = mask_words

    def add(self, span: Span, encoded: _Encoded, first_row: int, positions: range) -> None:
        """For the rows that sample the tokens at these positions."""
        grammar, allowed = len(self.masks) // self._mask_words, NO_MASK
        if span.mask:
            self.masks += span.mask[: len(positions) * self._mask_words]
        if encoded.allowed:
            allowed = len(self.masks) // self._mask_words
            self.masks.frombytes(encoded.allowed)
        first_bias, (tokens, values) = len(self.bias_tokens), encoded.biases
        if span.banned_token_ids:
            banned = dict.fromkeys(span.banned_token_ids, -math.inf)
            tokens, values = _bias_arrays({**span.sampling.logit_bias, **banned})
        self.bias_tokens += tokens
        self.bias_values += values
        start, counts = self.history_length, encoded.has_penalties
        if counts:
            self.histories.append(span.tokens)
            self.history_length += len(span.tokens)
        for number, position in enumerate(positions):
            self.rows.append(first_row + number)
            self.places += (grammar + number if span.mask else NO_MASK, allowed)
            self.places += (first_bias, len(self.bias_tokens))
            self.places += (
                start,
                start + counts * span.num_prompt_tokens,
                start + counts * position,
            )


class SamplerInputEncoder:
    """Makes and uploads each step's `SamplerInputs`."""

    def __init__(self, hardware: Hardware, vocab_size: int) -> None:
        self._hardware, self._mask_words = hardware, -(-vocab_size // 32)
        self._scored = _Encoded(Sampling(), self._mask_words).settings
        self._known: dict[int, _Encoded] = {}  # those of the last step, by the id of the original

    def encode(
        self, rows: BatchRows, last_tokens: Tensor
    ) -> tuple[SamplerInputs, LogprobsMetadata]:
        settings: list[bytes] = []
        extras, wanted = _Extras(self._mask_words), LogprobsMetadata({}, {})
        earlier, known = self._known, {}
        for span in rows.batch:
            sampling, first, stop = span.sampling, span.first_output + 1, span.end + 1
            first_sampled = len(span.tokens) - span.num_drafts
            if first < first_sampled:
                for token in span.tokens[first : min(stop, first_sampled)]:
                    wanted.known_tokens[len(settings)] = token
                    if sampling.prompt_logprobs is not None:
                        wanted.logprobs[len(settings)] = sampling.prompt_logprobs
                    settings.append(self._scored)
                first = first_sampled
            if first >= stop:
                continue
            key, row = id(sampling), len(settings)
            encoded = known[key] = earlier.get(key) or _Encoded(sampling, self._mask_words)
            settings += [encoded.settings] * (stop - first)
            if encoded.has_extras or span.mask or span.banned_token_ids:
                extras.add(span, encoded, row, range(first, stop))
            if sampling.logprobs is not None:
                wanted.logprobs.update(dict.fromkeys(range(row, len(settings)), sampling.logprobs))
        self._known = known
        return self._upload(b"".join(settings), extras, rows, last_tokens), wanted

    def _upload(
        self, settings: bytes, extras: _Extras, rows: BatchRows, last_tokens: Tensor
    ) -> SamplerInputs:
        count = len(rows.outputs)
        seeds = np.frombuffer(settings, np.uint64)[:: _SETTING_WORDS // 2]
        positions = rows.positions[rows.outputs] + 1
        if rows.batch[0].lead:
            positions += np.array([span.lead for span in rows.batch])[rows.spans[rows.outputs]]
        keys = noise_keys(seeds, positions)
        columns = np.frombuffer(settings, np.int32).reshape(count, -1).T[2:9]
        places = _NO_EXTRAS.repeat(count, axis=1)
        if extras.rows:
            places[:, extras.rows] = np.array(extras.places, np.int32).reshape(-1, len(places)).T
        fixed = array("i", keys.tobytes() + columns.tobytes() + places.tobytes())
        lists: list[array[Any]] = [extras.masks, extras.bias_tokens, extras.bias_values]
        words = self._hardware.upload_joined([fixed, *lists, *extras.histories])

        sizes = [2 * count, 6 * count, *[count] * 8, *map(len, lists), extras.history_length]
        parts = words.split_with_sizes(sizes)
        noise, floats, top_k, grammar, allowed, bias_starts, bias_ends = parts[:7]
        history_starts, prompt_ends, history_ends, masks, bias_tokens, biases, history = parts[7:]
        temperature, top_p, min_p, repetition, frequency, presence = floats.view(
            torch.float32
        ).chunk(6)
        return SamplerInputs(
            *(temperature, top_p, min_p, repetition, frequency, presence, top_k),
            noise.view(torch.int64),
            *(masks.view(-1, self._mask_words), grammar, allowed),
            *(bias_starts, bias_ends, bias_tokens, biases.view(torch.float32)),
            *(history, history_starts, prompt_ends, history_ends, last_tokens),
        )


def _bias_arrays(biases: Mapping[int, float]) -> tuple[array[int], array[float]]:
    return array("i", biases), array("f", biases.values())
