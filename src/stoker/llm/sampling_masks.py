"""Sampling masks: the tokens that top-k, top-p and min-p have kept, for a trainer to replay.

They are read off the sampler's own processed logprobs, in which every other token has -inf. So no
backend knows of them, and a request only has to report enough of its best tokens.
"""

from __future__ import annotations

import math
from dataclasses import replace

from stoker.contracts.batch import Sampling, TokenLogprobs
from stoker.errors import RequestError
from stoker.sampling_params import SamplingParams, invalid

_MAX_TOP_K = 1024
_SPARE_TOKENS = 32
_FLAG = "--return-sampling-mask"


def check_maskable(params: SamplingParams) -> None:
    if not 0 < params.top_k <= _MAX_TOP_K:
        expected = f"from 1 to {_MAX_TOP_K} with {_FLAG}, as it bounds each mask"
        raise invalid("top_k", expected, params.top_k)
    if params.logprob_token_ids:
        raise RequestError(f"{_FLAG} rules out logprob_token_ids.", "logprob_token_ids")


def widened(sampling: Sampling, top_k: int, vocab_size: int) -> Sampling:
    """With room for the tokens that tie with the k-th, which top-k keeps too."""
    count = max(2 * top_k + _SPARE_TOKENS, sampling.logprobs or 0)
    return replace(sampling, logprobs=min(count, vocab_size))


def kept_tokens(scores: TokenLogprobs, vocab_size: int) -> list[int]:
    """Raises `RequestError` if there may be more than have been reported."""
    ids, values = scores.top_token_ids, scores.top_logprobs
    if values[-1] == -math.inf:
        return ids[: values.index(-math.inf)]
    if len(ids) == vocab_size:
        return ids
    problem = f"So many logits tie that top_k has kept {len(ids)} tokens or more"
    raise RequestError(f"{problem}, which is too many for a sampling mask; raise it.", "top_k")
