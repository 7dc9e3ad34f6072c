"""From logits to tokens in five launches. A row is cut into chunks, so that one row fills the GPU.

1. `_score` applies masks, biases, penalties and temperature.
2. `_shortlist` and 3. `_search`, in `thresholds.py`, do min-p, top-k and top-p.
4. `_sample_chunks` finds each chunk's best score plus noise, and 5. `_pick` each row's.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch import interface
from stoker.backends.torch.interface import SamplerInputs, SamplerOutputs
from stoker.backends.torch.triton import thresholds
from stoker.backends.torch.triton.launching import blocks, kernel, padded
from stoker.backends.torch.triton.thresholds import CHUNK, CLASSES, INFINITY, row_best
from stoker.contracts import batch

LOGIT_BOUND = tl.constexpr(interface.LOGIT_BOUND)
NO_TOKEN = tl.constexpr(batch.NO_TOKEN)
IN_PROMPT = tl.constexpr(1 << 30)  # a flag above the count of times that a token was generated
LISTED = tl.constexpr(1024)  # biases, or tokens of history, at a time


@triton.jit
def _masked(scores, tokens, inside, masks, mask_stride, number):
    if number >= 0:
        words = tl.load(masks + number.to(tl.int64) * mask_stride + (tokens >> 5), inside, 0)
        scores = tl.where(((words >> (tokens & 31)) & 1) != 0, scores, -INFINITY)
    return scores


# The next two turn a list into a value for each token of the chunk, by way of the chunk's own
# memory. Threads read what others wrote, hence the barriers, and the loads that pass by L1.
@triton.jit
def _biases(scratch, tokens, inside, low, bias_tokens, bias_values, start, end):
    tl.store(scratch + tokens, 0.0, inside)
    tl.debug_barrier()
    for first in range(start, end, LISTED):
        places = first + tl.arange(0, LISTED)
        listed = tl.load(bias_tokens + places, places < end, -1)
        own = (listed >= low) & (listed < low + CHUNK)
        tl.store(scratch + listed, tl.load(bias_values + places, own), own)
    tl.debug_barrier()
    biases = tl.load(scratch + tokens, inside, 0.0, volatile=True)
    tl.debug_barrier()
    return biases


@triton.jit
def _counts(scratch, tokens, inside, low, vocabulary, history, start, prompt_end, end, last_token):
    tl.store(scratch + tokens, 0, inside)
    tl.debug_barrier()
    for first in range(start, end, LISTED):
        places = first + tl.arange(0, LISTED)
        listed = tl.load(history + places, places < end, -1)
        listed = tl.where(places == end - 1, last_token, listed)
        own = (listed >= low) & (listed < tl.minimum(low + CHUNK, vocabulary))
        tl.atomic_or(scratch + listed, IN_PROMPT, own & (places < prompt_end), sem="relaxed")
        tl.atomic_add(scratch + listed, 1, own & (places >= prompt_end), sem="relaxed")
    tl.debug_barrier()
    return tl.load(scratch + tokens, inside, 0, volatile=True)


@kernel(
    varying="temperatures repetition_penalties frequency_penalties presence_penalties masks "
    "grammar_masks allowed_masks bias_starts bias_ends bias_tokens bias_values history "
    "history_starts prompt_ends history_ends last_tokens mask_stride"
)
def _score(
    logits, all_scores, all_scratch, chunk_bests, class_bests, shortlist_sizes,
    temperatures, repetition_penalties, frequency_penalties, presence_penalties,
    masks, grammar_masks, allowed_masks, bias_starts, bias_ends, bias_tokens, bias_values,
    history, history_starts, prompt_ends, history_ends, last_tokens,
    mask_stride, logit_stride, vocabulary,
):  # fmt: skip
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    low = chunk * CHUNK
    tokens = low + tl.arange(0, CHUNK)
    inside = tokens < vocabulary
    scores = tl.load(logits + row * logit_stride + tokens, inside, -INFINITY).to(tl.float32)
    grammar, allowed = tl.load(grammar_masks + row), tl.load(allowed_masks + row)
    bias_start, bias_end = tl.load(bias_starts + row), tl.load(bias_ends + row)
    start, end = tl.load(history_starts + row), tl.load(history_ends + row)
    temperature = tl.load(temperatures + row)
    scratch = all_scratch + row * vocabulary

    broken = ~(scores < INFINITY)
    scores = _masked(scores, tokens, inside, masks, mask_stride, grammar)
    scores = _masked(scores, tokens, inside, masks, mask_stride, allowed)
    if bias_start < bias_end:
        scores += _biases(
            scratch, tokens, inside, low, bias_tokens, bias_values, bias_start, bias_end
        )
    if start < end:
        counts = _counts(
            scratch.to(tl.pointer_type(tl.int32)), tokens, inside, low, vocabulary,
            history, start, tl.load(prompt_ends + row), end, tl.load(last_tokens + row),
        )  # fmt: skip
        penalty = tl.load(repetition_penalties + row)
        weakened = tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty)
        weakened = tl.clamp(weakened, -LOGIT_BOUND, LOGIT_BOUND)
        scores = tl.where((counts != 0) & (scores > -INFINITY), weakened, scores)
        generated = counts & (IN_PROMPT - 1)
        scores -= tl.load(frequency_penalties + row) * generated.to(tl.float32)
        scores -= tl.where(generated > 0, tl.load(presence_penalties + row), 0.0)
    if (temperature > 0) & (temperature != 1):
        scores = tl.div_rn(scores, temperature)
    tl.store(all_scores + row * vocabulary + tokens, scores, inside)

    # An infinite best tells the later kernels that the row has no token.
    bests = tl.max(tl.reshape(tl.where(broken, INFINITY, scores), [CHUNK // CLASSES, CLASSES]), 0)
    place = row * tl.num_programs(1) + chunk
    tl.store(class_bests + place * CLASSES + tl.arange(0, CLASSES), bests)
    tl.store(chunk_bests + place, tl.max(bests))
    if chunk == 0:
        tl.store(shortlist_sizes + row, 0)


@triton.jit
def _scramble(x):
    x = (x ^ (x >> 16)) * tl.full([], 0x7FEB352D, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full([], 0x846CA68B, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def gumbel_noise(key, tokens):
    """`-log(-log(1 - u))` for a uniform `u` of 31 bits, all of which count at either end."""
    bits = _scramble(
        _scramble(tokens.to(tl.uint32) + key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32)
    )
    whole = (bits >> 1).to(tl.int32)
    u = (whole.to(tl.float32) + 0.5) * 2.0**-31
    rest = tl.maximum(((0x7FFFFFFF - whole).to(tl.float32) + 0.5) * 2.0**-31, 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(rest)))


@kernel(varying="temperatures noise_keys")
def _sample_chunks(
    all_scores, chunk_bests, all_thresholds, temperatures, noise_keys, winners, winning, vocabulary,
    CHUNKS: tl.constexpr,
):  # fmt: skip
    row, chunk, num_chunks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    place = row * num_chunks + chunk
    best, threshold = row_best(chunk_bests, row, num_chunks, CHUNKS), tl.load(all_thresholds + row)
    own_best, greedy = tl.load(chunk_bests + place), tl.load(temperatures + row) == 0
    if (own_best < tl.where(greedy, best, threshold)) | (tl.abs(best) == INFINITY):
        tl.store(winning + place, -INFINITY)
        return
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    scores = tl.load(all_scores + row * vocabulary + tokens, tokens < vocabulary, -INFINITY)
    values = tl.where(scores >= threshold, scores - best, -INFINITY)
    if not greedy:
        values += gumbel_noise(tl.load(noise_keys + row), tokens)
    value = tl.max(values)
    tl.store(winning + place, value)
    tl.store(winners + place, tl.min(tl.where(values == value, tokens, vocabulary)))


@kernel()
def _pick(winners, winning, out, num_chunks, CHUNKS: tl.constexpr):
    row, chunks = tl.program_id(0), tl.arange(0, CHUNKS)
    values = tl.load(winning + row * num_chunks + chunks, chunks < num_chunks, -INFINITY)
    best = tl.max(values)
    chunk = tl.min(tl.where(values == best, chunks, CHUNKS))
    tl.store(out + row, tl.load(winners + row * num_chunks + chunk, best > -INFINITY, NO_TOKEN))


def sample(logits: Tensor, params: SamplerInputs) -> SamplerOutputs:
    rows, vocabulary = logits.shape
    chunks = blocks(vocabulary, CHUNK.value)
    scores = logits.new_empty((rows, vocabulary), dtype=torch.float32)
    scratch, class_bests = torch.empty_like(scores), scores.new_empty((rows, chunks, CLASSES.value))
    chunk_bests, winning = scores.new_empty((rows, chunks)), scores.new_empty((rows, chunks))
    winners = scores.new_empty((rows, chunks), dtype=torch.int32)
    sizes, tokens = winners.new_empty(rows), winners.new_empty(rows)
    _score[(rows, chunks)](
        logits, scores, scratch, chunk_bests, class_bests, sizes,
        params.temperature, params.repetition_penalty, params.frequency_penalty,
        params.presence_penalty, params.masks, params.grammar_masks, params.allowed_masks,
        params.bias_starts, params.bias_ends, params.bias_tokens, params.bias_values,
        params.history, params.history_starts, params.prompt_ends, params.history_ends,
        params.last_tokens, params.masks.stride(0), logits.stride(0), vocabulary, num_warps=8,
        enable_fp_fusion=False,
    )  # fmt: skip
    row_thresholds = thresholds.find_thresholds(
        scores, chunk_bests, class_bests, scratch, sizes, params
    )
    _sample_chunks[(rows, chunks)](
        scores, chunk_bests, row_thresholds, params.temperature, params.noise_keys, winners,
        winning, vocabulary, padded(chunks), num_warps=8,
    )  # fmt: skip
    _pick[(rows,)](winners, winning, tokens, chunks, padded(chunks), num_warps=1)
    return SamplerOutputs(tokens, scores, row_thresholds)
