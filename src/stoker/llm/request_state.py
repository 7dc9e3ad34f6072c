"""A running request: the engine's updates go in, and outputs come out when they are asked for."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import TYPE_CHECKING, Any

from stoker.contracts.batch import TokenLogprobs
from stoker.engine.messages import Update
from stoker.errors import StokerError
from stoker.llm.request import Masking, PreparedRequest
from stoker.llm.sampling_masks import kept_tokens
from stoker.outputs import (
    CompletionOutput,
    Logprob,
    PositionLogprobs,
    RequestMetrics,
    RequestOutput,
    SamplingMask,
)
from stoker.sampling_params import RequestOutputKind
from stoker.text.detokenizer import Detokenizer, StopStrings
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_MANY_SCORES = 10_000  # logprobs; each takes a microsecond to spell out


class RequestState:
    """The output of one running request, which only its reader's thread may use.

    Nothing queues: a reader who comes late finds one larger output.
    """

    def __init__(
        self,
        prepared: PreparedRequest,
        request_id: str,
        tokenizer: Tokenizer,
        on_output: Callable[[RequestState], object],  # called whenever `take` has something new
    ) -> None:
        self.prepared = prepared
        self.request_id = request_id
        self.error: StokerError | None = None
        self.weight_version: str | None = None  # set with each update
        self._tokenizer = tokenizer
        self._on_output = on_output
        stops = {each: each for each in prepared.params.stop or ()}  # by how they may be written
        if prepared.parser_config is not None:
            stops |= {prepared.parser_config.marks.mark(each): each for each in stops}
        matcher = StopStrings(stops, keep_match=prepared.params.include_stop_str_in_output)
        self._samples = {
            request.id: SampleState(index, prepared, tokenizer, stops, copy(matcher))
            for index, request in enumerate(prepared.requests)
        }
        self.live_ids = set(self._samples)
        self._changed: set[int] = set()  # the ids of samples that have changed since the last delta
        self.raw_scores: list[TokenLogprobs] | None = None  # of the prompt, while there are many
        self.prompt_logprobs: list[PositionLogprobs | None] | None = None
        self.candidate_scores: NDArray[np.float32] | None = None  # of `prompt_logprob_token_ids`
        self._awaits_first_sample = True
        self.num_cached_tokens = 0
        self.num_preemptions: dict[int, int] = {}  # of the samples that have ended, by index
        self._scheduled_time: float | None = None
        self._first_token_time: float | None = None
        self._last_token_time: float | None = None

    @property
    def finished(self) -> bool:
        return not self.live_ids

    @property
    def num_output_tokens(self) -> int:
        return sum(sample.num_tokens for sample in self._samples.values())

    @property
    def times(self) -> RequestMetrics:
        return RequestMetrics(
            self.prepared.arrival_time,
            self._scheduled_time,
            self._first_token_time,
            self._last_token_time,
        )

    def apply(self, update: Update, now: float) -> bool:
        """Add an update. Says whether a stop string has ended a sample that the engine still runs.

        What the engine sends for that sample afterwards is dropped, so the result does not
        depend on how soon it hears of the abort.
        """
        if update.id not in self.live_ids:
            return False
        sample = self._samples[update.id]
        if self._awaits_first_sample and sample.index == 0:
            self._read_prompt_facts(update)
        if update.token_ids:
            self._first_token_time = self._first_token_time or now
            self._last_token_time = now
        self._changed.add(update.id)
        sample.extend(update)
        if update.routes and self.prepared.routing:
            sample.routes.append(self.prepared.routing.array(update.routes))
        if sample.finish_reason is not None:
            self.live_ids.remove(update.id)
            self.num_preemptions[sample.index] = update.num_preemptions
        if self.finished or self._streams():
            self._on_output(self)
        return sample.finish_reason is not None and update.finish_reason is None

    def supply(self, token_ids: list[int], finish_reason: Any) -> None:
        """Add tokens of the first sample that another engine has generated."""
        self.apply(Update(self.prepared.requests[0].id, token_ids, finish_reason=finish_reason), 0)

    def end(self, finish_reason: str, error: StokerError | None = None) -> None:
        """Finish all samples now, without a word from the engine."""
        self.error = error
        for engine_id in self.live_ids:
            self._samples[engine_id].finish_reason = finish_reason
        self._changed |= self.live_ids
        self.live_ids.clear()
        self._on_output(self)

    def spell_out_scores(self) -> None:
        """Turn `raw_scores` to `prompt_logprobs`. Another thread may do it, while updates come."""
        tokenizer = self._tokenizer if self.prepared.params.detokenize else None
        first = 1 + self.prepared.requests[0].sampling.prompt_logprob_start
        scored = zip(self.prepared.prompt_token_ids[first:], self.raw_scores or (), strict=True)
        self.prompt_logprobs = [*[None] * first, *(_position(*each, tokenizer) for each in scored)]
        self.raw_scores = None

    def take_changed(self) -> list[SampleState]:
        """The samples that have changed since the last call, in their order."""
        changed, self._changed = sorted(self._changed), set()
        return [self._samples[each] for each in changed]

    def take(self) -> RequestOutput:
        """The output as `LLM` and `AsyncLLM` give it."""
        if self.raw_scores:
            self.spell_out_scores()
        prompt_logprobs, candidate_scores = self.prompt_logprobs, self.candidate_scores
        if self.prepared.params.output_kind is RequestOutputKind.DELTA:
            self.prompt_logprobs = self.candidate_scores = None
            outputs = [each.take_delta() for each in self.take_changed()]
        else:
            outputs = [each.so_far() for each in self._samples.values()]
        if self.prepared.routing:
            for each in filter(CompletionOutput.finished, outputs):
                each.routed_experts = self.routed_experts(each.index)
        return RequestOutput(
            self.request_id,
            self.prepared.prompt,
            self.prepared.prompt_token_ids,
            prompt_logprobs,
            outputs,
            self.finished,
            self.times,
            self.num_cached_tokens,
            self.weight_version,
            self.prepared.lora_request,
            candidate_scores,
        )

    def routed_experts(self, index: int) -> NDArray[np.unsignedinteger] | None:
        """Of a sample that has finished, if they were asked for and it has a token."""
        import numpy as np

        first, own = (self.prepared.requests[each] for each in (0, index))
        shared, sample = self._samples[first.id].routes, self._samples[own.id]
        if first.routes_from is None or own.routes_from is None or not (shared and sample.routes):
            return None
        if sample.experts is None:  # cumulative outputs repeat them while other samples run
            before = shared[0][: own.routes_from - first.routes_from]
            start = self.prepared.params.routed_experts_prompt_start or 0
            end = len(first.prompt_token_ids) + sample.num_tokens - 1  # as a stop string has cut it
            rows = np.concatenate([before, *sample.routes])
            sample.experts = rows[start - first.routes_from : end - first.routes_from]
        return sample.experts

    def _streams(self) -> bool:
        """Whether news is passed on at once: not before sample 0 brings the prompt's facts."""
        final_only = self.prepared.params.output_kind is RequestOutputKind.FINAL_ONLY
        return not final_only and not self._awaits_first_sample

    def _read_prompt_facts(self, update: Update) -> None:
        self._awaits_first_sample = False
        self.num_cached_tokens = update.num_cached_tokens
        self._scheduled_time = update.scheduled_at or None
        params = self.prepared.params
        if update.candidate_scores is not None:
            import numpy as np

            ids = params.prompt_logprob_token_ids
            self.candidate_scores = np.frombuffer(update.candidate_scores, "f").reshape(ids.shape)
            self.candidate_scores[ids < 0] = -np.inf
        if update.prompt_logprobs is not None and params.prompt_logprobs is not None:
            self.raw_scores = update.prompt_logprobs
            width = 1 + (self.prepared.requests[0].sampling.prompt_logprobs or 0)
            if len(self.raw_scores) * width <= _MANY_SCORES:
                self.spell_out_scores()


class SampleState:
    """The output of one of a request's `n` samples. Its lists hold what has not been taken."""

    def __init__(
        self,
        index: int,
        prepared: PreparedRequest,
        tokenizer: Tokenizer,
        stops: dict[str, str],
        matcher: StopStrings,
    ) -> None:
        params = prepared.params
        self.index = index
        self.finish_reason: str | None = None
        self._params = params
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(
            tokenizer,
            prepared.prompt_token_ids,
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens,
            marks=prepared.parser_config.marks.by_token if prepared.parser_config else None,
        )
        self._stop_strings, self._stops = stops, matcher
        self._stop_token_ids = prepared.requests[index].stop_token_ids
        self.stop_reason: int | str | None = None
        self.num_tokens = 0
        self.routes: list[NDArray[np.unsignedinteger]] = []  # of each update; never taken
        self.experts: NDArray[np.unsignedinteger] | None = None  # those and the prompt's, joined
        self._cumulative_logprob = 0.0
        self._texts: list[str] = []  # one for each token, and then what the end has released
        self._token_ids: list[int] = []
        self._logprobs: list[PositionLogprobs] = []
        self._masking = prepared.masking
        self._masks: list[list[int]] = []

    def extend(self, update: Update) -> None:
        params = self._params
        for offset, token_id in enumerate(update.token_ids):
            scores = update.logprobs[offset] if update.logprobs else None
            if scores and self._masking:
                scores = self._note_mask(scores, self._masking)
            self.num_tokens += 1
            self._token_ids.append(token_id)
            if scores:
                self._cumulative_logprob += scores.logprob
                tokenizer = self._tokenizer if params.detokenize else None
                is_named = bool(params.logprob_token_ids)
                self._logprobs.append(_position(token_id, scores, tokenizer, is_named))
            shown = params.include_stop_str_in_output or token_id not in self._stop_token_ids
            if not (params.detokenize and shown):
                self._texts.append("")
            elif self._write(self._detokenizer.push(token_id)):
                return
        if update.finish_reason is not None:
            self._finish(update)

    def take_tokens(self) -> tuple[list[str], list[int], list[PositionLogprobs] | None]:
        """The texts, ids and logprobs of the new tokens."""
        logprobs = None if self._params.logprobs is None else self._logprobs
        taken = self._texts, self._token_ids, logprobs
        self._texts, self._token_ids, self._logprobs = [], [], []
        return taken

    def take_masks(self) -> list[list[int]] | None:
        """The sampling masks of the new tokens."""
        if not self._masking:
            return None
        masks, self._masks = self._masks, []
        return masks

    def take_delta(self) -> CompletionOutput:
        output = self._output(self._token_ids, self._logprobs)
        self._texts, self._token_ids, self._logprobs, self._masks = [], [], [], []
        return output

    def so_far(self) -> CompletionOutput:
        output = self._output(self._token_ids.copy(), self._logprobs.copy())
        self._texts = [output.text]
        return output

    def _note_mask(self, scores: TokenLogprobs, masking: Masking) -> TokenLogprobs | None:
        """Keeps the token's sampling mask. Returns only the logprobs that the caller asked for."""
        self._masks.append(kept_tokens(scores, masking.vocab_size))
        if (count := masking.num_logprobs) is None:
            return None
        logprob, rank, ids, values = scores
        return TokenLogprobs(logprob, rank, ids[:count], values[:count])

    def _write(self, text: str) -> bool:
        """Returns whether the text has completed a stop string."""
        armed = self.num_tokens > self._params.min_tokens
        released, match = self._stops.push(text, armed=armed)
        self._texts.append(released)
        if match is not None:
            self.finish_reason, self.stop_reason = "stop", self._stop_strings[match]
        return match is not None

    def _finish(self, update: Update) -> None:
        if self._write(self._detokenizer.flush()):
            return
        self._texts.append(self._stops.flush())
        self.finish_reason = update.finish_reason
        if update.finish_reason == "stop" and update.token_ids:  # pooling stops with no token
            last = update.token_ids[-1]
            if last != self._tokenizer.eos_token_id or self._params.ignore_eos:
                self.stop_reason = last

    def _output(self, token_ids: list[int], logprobs: list[PositionLogprobs]) -> CompletionOutput:
        scored = self._params.logprobs is not None
        return CompletionOutput(
            self.index,
            "".join(self._texts),
            token_ids,
            self._cumulative_logprob if scored else None,
            logprobs if scored else None,
            self.finish_reason,
            self.stop_reason,
            sampling_mask=SamplingMask(self._masks.copy()) if self._masking else None,
        )


def _position(
    token_id: int, scores: TokenLogprobs, tokenizer: Tokenizer | None, is_named: bool = False
) -> PositionLogprobs:
    position = {token_id: Logprob(scores.logprob, scores.rank)}
    best = zip(scores.top_token_ids, scores.top_logprobs, strict=True)
    for rank, (other_id, logprob) in enumerate(best, 1):
        if not (is_named and other_id == token_id):
            position[other_id] = Logprob(logprob, None if is_named else rank)
    if tokenizer is not None:
        for each_id, entry in position.items():
            entry.decoded_token = tokenizer.token_text(each_id)
    return position
