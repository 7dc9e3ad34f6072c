"""A step's tokens and logprobs on their way from the device to the engine."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.interface import SamplerInputs, SamplerOutputs
from stoker.backends.torch.sampler_inputs import LogprobsMetadata, SamplerStep
from stoker.backends.torch.sampling import masked
from stoker.contracts.batch import NO_TOKEN, Sample, TokenLogprobs

CHUNK_VALUES = 1 << 24  # logits at a time, which bounds the memory that logprobs take
BLOCK = 128  # tokens, of which only the best is looked at unless it is among the best of all

_new_tuple = tuple.__new__  # twice as quick as a named tuple's own constructor


class PendingSamples:
    """One step's tokens and logprobs, on their way to the host.

    It launches the work and the copies. Wait for them before asking for `samples`.
    """

    def __init__(self, hardware: Hardware, step: SamplerStep, tokens: Tensor) -> None:
        self.on_device = tokens  # which last until the next CUDA graph runs
        self._hardware, self._wanted = hardware, step.wanted
        self._has_masks, self._tokens = bool(step.extras.masks), hardware.download(tokens)
        self._chunks: list[list[Tensor]] = []

    def add_logprobs(
        self, logits: Tensor, params: SamplerInputs, sampled: SamplerOutputs, mode: str
    ) -> None:
        wanted, hardware = self._wanted, self._hardware
        lines = _table(wanted)
        table = hardware.upload(lines).view(torch.int64).view(lines.shape)
        most = max(wanted.logprobs.values())
        # Sorting takes 16 bytes for each token that it looks at, and masking 8.
        width = logits.shape[1] * (1 + self._has_masks) + 4 * min(logits.shape[1], most * BLOCK)
        for chunk in table.split_with_sizes(_chunk_sizes(len(table), width)):
            rows, known, named = chunk[:, 0], chunk[:, 1], chunk[:, 2:]
            if mode.startswith("processed"):
                scores = sampled.scores[rows]
                scores = scores.masked_fill(scores < sampled.thresholds[rows, None], -torch.inf)
            else:
                scores = logits[rows].float()
                if self._has_masks:
                    scores = masked(scores, params, params.grammar_masks[rows])
            tokens = torch.where(known == NO_TOKEN, sampled.tokens[rows].clamp(min=0), known)
            parts = _report(scores, tokens, most, named, as_logits=mode.endswith("logits"))
            self._chunks.append([hardware.download(part) for part in parts])

    def samples(self) -> list[Sample]:
        tokens = self._tokens.tolist()
        for row, known in self._wanted.known_tokens.items():
            if tokens[row] != NO_TOKEN:
                tokens[row] = known
        samples = [_new_tuple(Sample, (token, None, None)) for token in tokens]
        first_named = 1 + max(self._wanted.logprobs.values(), default=0)
        for (row, count), (rank, ids, values) in zip(
            self._wanted.logprobs.items(), self._reports(), strict=True
        ):
            if tokens[row] != NO_TOKEN:
                found = TokenLogprobs(values[0], rank, ids[1 : 1 + count], values[1 : 1 + count])
                if named := self._wanted.named.get(row):
                    found.top_token_ids.extend(named)
                    found.top_logprobs.extend(values[first_named : first_named + len(named)])
                samples[row] = Sample(tokens[row], found)
        return samples

    def _reports(self) -> Iterator[tuple[int, list[int], list[float]]]:
        for chunk in self._chunks:
            yield from zip(*(part.tolist() for part in chunk), strict=True)


def _table(wanted: LogprobsMetadata) -> NDArray[np.int64]:
    """For each row that reports: its number, any known token, and its named tokens, padded."""
    most_named = max(map(len, wanted.named.values()), default=0)
    table = np.zeros((len(wanted.logprobs), 2 + most_named), np.int64)
    table[:, :2] = [(row, wanted.known_tokens.get(row, NO_TOKEN)) for row in wanted.logprobs]
    for line, row in enumerate(wanted.logprobs if most_named else ()):
        named = wanted.named.get(row, ())
        table[line, 2 : 2 + len(named)] = named
    return table


def _chunk_sizes(rows: int, width: int) -> list[int]:
    step = max(1, CHUNK_VALUES // width)
    return [min(step, rows - start) for start in range(0, rows, step)]


def _report(
    scores: Tensor, tokens: Tensor, most: int, named: Tensor, *, as_logits: bool
) -> list[Tensor]:
    """Each row's rank, and the ids and values of its token, its best ones and the named ones."""
    ids = tokens[:, None]
    ranks = 1 + (scores > scores.gather(1, ids)).sum(1)
    if most:
        ids = torch.cat([ids, best_tokens(scores, most)], dim=1)
    if named.numel():
        ids = torch.cat([ids, named], dim=1)
    return [ranks, ids, (scores if as_logits else scores.log_softmax(1)).gather(1, ids)]


def best_tokens(scores: Tensor, count: int) -> Tensor:
    """Each row's best tokens, by score and then by id. It reads most scores only once.

    They lie in as many best blocks, since each of those has a token that beats all of a worse one.
    """
    width = scores.shape[1]
    whole = width - width % BLOCK
    if count * BLOCK >= whole:
        return _best_places(scores, count)
    blocks = (
        _best_places(scores[:, :whole].view(len(scores), -1, BLOCK).amax(2), count).sort().values
    )
    within = (blocks[..., None] * BLOCK + torch.arange(BLOCK, device=scores.device)).flatten(1)
    rest = torch.arange(whole, width, device=scores.device).expand(len(scores), -1)
    candidates = torch.cat([within, rest], dim=1)
    return candidates.gather(1, _best_places(scores.gather(1, candidates), count))


def _best_places(scores: Tensor, count: int) -> Tensor:
    """`topk` breaks ties as it likes. Adding 0 makes -0 into 0, which a radix sort tells apart."""
    return (scores + 0).sort(descending=True, stable=True).indices[:, :count]
