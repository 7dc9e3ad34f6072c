"""A step's tokens and logprobs on their way from the device to the engine."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.interface import SamplerInputs, SamplerOutputs
from stoker.backends.torch.sampler_inputs import LogprobsMetadata
from stoker.backends.torch.sampling import masked
from stoker.contracts.batch import NO_TOKEN, Sample, TokenLogprobs

CHUNK_VALUES = 1 << 23  # logits at a time, which bounds the memory that logprobs take


class PendingSamples:
    """One step's tokens and logprobs, on their way to the host.

    Creating one launches the work and the copies. Wait for them before asking for `samples`.
    """

    def __init__(
        self,
        hardware: Hardware,
        logits: Tensor,
        params: SamplerInputs,
        sampled: SamplerOutputs,
        wanted: LogprobsMetadata,
        logprobs_mode: str,
    ) -> None:
        self._wanted, self._tokens = wanted, hardware.download(sampled.tokens)
        self._chunks: list[list[Tensor]] = []
        if wanted.logprobs:
            pairs = [(row, wanted.known_tokens.get(row, NO_TOKEN)) for row in wanted.logprobs]
            table = hardware.upload(np.array(pairs, np.int64)).view(torch.int64).view(-1, 2)
            most = max(wanted.logprobs.values())
            for chunk in table.split_with_sizes(_chunk_sizes(len(table), logits.shape[1])):
                rows, known = chunk.unbind(1)
                if logprobs_mode.startswith("processed"):
                    scores = sampled.scores[rows]
                    scores = scores.masked_fill(scores < sampled.thresholds[rows, None], -torch.inf)
                else:
                    scores = masked(logits[rows].float(), params, params.grammar_masks[rows])
                tokens = torch.where(known == NO_TOKEN, sampled.tokens[rows].clamp(min=0), known)
                parts = _report(scores, tokens, most, as_logits=logprobs_mode.endswith("logits"))
                self._chunks.append([hardware.download(part) for part in parts])

    def samples(self) -> list[Sample]:
        tokens = self._tokens.tolist()
        for row, known in self._wanted.known_tokens.items():
            if tokens[row] != NO_TOKEN:
                tokens[row] = known
        samples = [Sample(token, None) for token in tokens]
        for (row, count), (rank, ids, values) in zip(
            self._wanted.logprobs.items(), self._reports(), strict=True
        ):
            if tokens[row] != NO_TOKEN:
                best = slice(1, 1 + count)
                found = TokenLogprobs(values[0], rank, ids[best], values[best])
                samples[row] = Sample(tokens[row], found)
        return samples

    def _reports(self) -> Iterator[tuple[int, list[int], list[float]]]:
        for chunk in self._chunks:
            yield from zip(*(part.tolist() for part in chunk), strict=True)


def _chunk_sizes(rows: int, width: int) -> list[int]:
    step = max(1, CHUNK_VALUES // width)
    return [min(step, rows - start) for start in range(0, rows, step)]


def _report(scores: Tensor, tokens: Tensor, most: int, *, as_logits: bool) -> list[Tensor]:
    """Each row's rank, and the ids and values of its token and then of its best ones."""
    ids = tokens[:, None]
    ranks = 1 + (scores > scores.gather(1, ids)).sum(1)
    if most:
        ids = torch.cat([ids, _best(scores, most)], dim=1)
    return [ranks, ids, (scores if as_logits else scores.log_softmax(1)).gather(1, ids)]


def _best(scores: Tensor, count: int) -> Tensor:
    """`topk` breaks ties as it likes, so it gets integers that order by score and then by id."""
    bits = (scores + 0).view(torch.int32)  # adding makes -0 into 0
    ordered = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits).long()
    keys = ordered * 2**32 - torch.arange(scores.shape[1], device=scores.device)
    return keys.topk(count).indices
