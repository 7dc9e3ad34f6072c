"""What a request must be like for a beam search, what the engine is told, and the result."""

from __future__ import annotations

from dataclasses import replace

from stoker.config.engine import EngineArgs
from stoker.contracts.batch import Sampling
from stoker.engine.messages import Beams, Request
from stoker.errors import RequestError
from stoker.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from stoker.sampling_params import MAX_NAMED_TOKENS, SamplingParams, checked_length_penalty, invalid
from stoker.text.tokenizer import Tokenizer

# The fields that a search cannot follow, each with the value that asks nothing.
NOT_SEARCHED = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0),
    "repetition_penalty": 1,
    **dict.fromkeys(("logit_bias", "bad_words", "logprob_token_ids", "prompt_logprobs")),
    "structured_outputs": None,
    "skip_reading_prefix_cache": False,  # as each round takes the one before from there
}


def as_beam(
    request: Request, params: SamplingParams, penalty: float, args: EngineArgs, vocab_size: int
) -> Request:
    """The request of a prompt's first sample, as that of its best beam. Raises `RequestError`."""
    _check_fields(request, params, args)
    stop_ids = request.early_banned_token_ids
    allowed = request.sampling.allowed_token_ids or ()
    num_going_on = len(set(allowed) - stop_ids) if allowed else vocab_size - len(stop_ids)
    if num_going_on ** min(request.max_tokens, params.n) < params.n:
        raise RequestError(f"Too few tokens are allowed for {params.n} different outputs.", "n")
    shown = request.sampling.logprobs
    # So many of each beam's best tokens hold the best n of all beams that do not stop.
    count = len(allowed) or min(max(params.n + len(stop_ids), shown or 0), vocab_size)
    candidates = Sampling(logprobs=count, logprob_token_ids=allowed)
    return replace(
        request, sampling=candidates, beams=Beams(checked_length_penalty(penalty), shown)
    )


def search_output(
    result: RequestOutput, tokenizer: Tokenizer, skip_special_tokens: bool
) -> BeamSearchOutput:
    """The samples as `LLM.beam_search` gives them, each beginning with the prompt."""
    sequences = []
    for beam in result.outputs:
        tokens = [*result.prompt_token_ids, *beam.token_ids]
        sequence = BeamSearchSequence(
            tokens,
            tokenizer.decode(tokens, skip_special_tokens),
            beam.logprobs or [],
            beam.cumulative_logprob or 0.0,
            beam.finish_reason,
            beam.stop_reason,
        )
        sequences.append(sequence)
    return BeamSearchOutput(sequences)


def _check_fields(request: Request, params: SamplingParams, args: EngineArgs) -> None:
    for name, plain in NOT_SEARCHED.items():
        if getattr(params, name) not in (plain, None, [], {}):
            raise RequestError(f"A beam search takes no {name}; leave it out.", name)
    if request.constrain:
        raise RequestError("A beam search takes no tools or thinking budget.", "use_beam_search")
    if not request.max_tokens:
        raise invalid("max_tokens", "at least 1 in a beam search", 0)
    for name in ("allowed_token_ids", "stop_token_ids"):
        if (count := len(getattr(params, name) or ())) > MAX_NAMED_TOKENS:
            raise invalid(name, f"at most {MAX_NAMED_TOKENS} ids in a beam search", count)
    if 0 <= args.max_logprobs < params.n:
        raise RequestError(
            f"A beam search is at most as wide as max_logprobs ({args.max_logprobs}).", "n"
        )
    if args.logprobs_mode.endswith("logits"):
        message = f"A beam search needs logprobs, but logprobs_mode is {args.logprobs_mode}."
        raise RequestError(message, "use_beam_search")
