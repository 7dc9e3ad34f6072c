"""From a prompt and `SamplingParams` to checked requests for the engine."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from stoker.config.engine import EngineArgs
from stoker.contracts.batch import Sampling
from stoker.engine.constraint import Constraint
from stoker.engine.messages import Request
from stoker.errors import RequestError
from stoker.llm.grammars import GrammarCompiler, named_reasoning_parser
from stoker.llm.prompts import Prompt, PromptEncoder
from stoker.loader.defaults import Defaults
from stoker.loader.plan import ModelPlan
from stoker.lora.request import LoRARequest
from stoker.sampling_params import SamplingParams, checked_integer, checked_token_ids, invalid
from stoker.text.parsers.model_formats import ModelFormats
from stoker.text.parsers.reader import Phase, ReplyForm
from stoker.text.parsers.tools import ToolUse
from stoker.text.structured.thinking_budget import ThinkingBudget
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.llm.multimodal import MediaPrompts

_MIN_TOP_P = 1e-30  # keeps the best token alone, as anything smaller would, yet is a float32


@dataclass(frozen=True, slots=True)
class ProcessedRequest:
    """A request that has passed every check. It can be run once."""

    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams  # a private copy
    requests: list[Request]  # one for each sample, with consecutive ids
    arrival_time: float
    form: ReplyForm | None = None  # with one, the outputs are marked text for a `ReplyReader`
    lora_request: LoRARequest | None = None


class InputProcessor:
    """Safe on any thread."""

    def __init__(
        self,
        args: EngineArgs,
        planned: ModelPlan,
        tokenizer: Tokenizer,
        defaults: Defaults,
        formats: ModelFormats,
        media: MediaPrompts | None = None,
    ) -> None:
        self._formats = formats
        self._args = args
        self._tokenizer = tokenizer
        self._vocab_size = planned.vocab_size
        self._context = planned.limits.max_context
        self._max_tokens_cap = defaults.max_tokens_cap
        self._eos_token_ids = frozenset(
            each
            for each in (*defaults.eos_token_ids, tokenizer.eos_token_id, *formats.end_token_ids)
            if each is not None and 0 <= each < planned.vocab_size
        )
        self._prompts = PromptEncoder(tokenizer, planned.vocab_size, self._context, media)
        self._grammars = GrammarCompiler(
            tokenizer, planned.vocab_size, self._eos_token_ids, args.structured_outputs
        )
        self._seeds = random.Random(args.seed)
        self._job_numbers = itertools.count()

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        priority: int = 0,
        add_special_tokens: bool = True,
        score_only: bool = False,
        clamp_any_max_tokens: bool = False,
        form: ReplyForm | None = None,
    ) -> ProcessedRequest:
        """Tokenise and check everything. Raises `RequestError`.

        A `cache_salt` is a key of the prompt. `score_only` generates nothing, whatever
        `params.max_tokens` says: that is the server's `max_tokens: 0`. `max_tokens` is clamped to
        the room that the prompt leaves, but one above the whole context is refused unless
        `clamp_any_max_tokens`.
        """
        arrival_time = time.monotonic()
        if not isinstance(params, SamplingParams):
            raise invalid("sampling_params", "a SamplingParams", params)
        params = params.clone()
        wanted = 0 if score_only else params.max_tokens
        if wanted is not None and wanted > self._context and not clamp_any_max_tokens:
            raise RequestError(
                f"This model's maximum context length is {self._context} tokens, "
                f"so max_tokens must be at most that, not {wanted}.",
                "max_tokens",
            )
        encoded = self._prompts.encode(
            prompt,
            add_special_tokens=add_special_tokens,
            keep_last=self._prompt_tokens_to_keep(params.truncate_prompt_tokens, wanted),
            room=0 if score_only else 1,
        )
        max_tokens = min(self._context - len(encoded.token_ids), self._max_tokens_cap)
        if wanted is not None:
            max_tokens = min(max_tokens, wanted)
        stop_ids = frozenset(self._token_ids("stop_token_ids", params.stop_token_ids))
        all_stop_ids = stop_ids | self._eos_token_ids
        bad_words = self._bad_words(params)
        _check_first_draw(params, all_stop_ids, bad_words)
        structured = params.structured_outputs is not None
        form = form and self._placed(form, encoded.token_ids, structured=structured)
        constrain = self._constrain(params, form or self._unsplit_form(encoded.token_ids, params))
        first = Request(
            id=next(self._job_numbers) << 32,
            prompt_token_ids=encoded.token_ids,
            max_tokens=max_tokens,
            min_tokens=min(params.min_tokens, max_tokens),
            stop_token_ids=stop_ids if params.ignore_eos else all_stop_ids,
            early_banned_token_ids=all_stop_ids,
            bad_words=bad_words,
            constrain=constrain,
            priority=self._priority(priority),
            cache_salt=encoded.cache_salt,
            media=encoded.media,
            sampling=self._sampling(params),  # last, so that a refused request takes no seed
        )
        if params.n > 1:
            first = replace(first, parent_id=first.id)
        requests = [first, *(_sibling(first, index) for index in range(1, params.n))]
        return ProcessedRequest(
            encoded.text, encoded.token_ids, params, requests, arrival_time, form
        )

    def _placed(self, form: ReplyForm, prompt: list[int], *, structured: bool) -> ReplyForm:
        form = self._formats.after(prompt, form)
        form = replace(form, structured=structured and not form.tools.required)
        if form.is_bound and self._args.structured_outputs.enable_in_reasoning:
            phase = Phase.ANSWER if form.phase is Phase.THINKING else form.phase
            return replace(form, phase=phase, thinks_first=False)
        return form

    def _unsplit_form(self, prompt: list[int], params: SamplingParams) -> ReplyForm | None:
        """Whoever reads the raw text expects the structure alone, unless they asked for more."""
        structured = params.structured_outputs is not None
        has_budget = params.thinking_token_budget is not None
        if not (structured or has_budget) or (form := self._formats.reply_form(ToolUse())) is None:
            return None
        form = self._placed(form, prompt, structured=structured)
        is_asked = form.phase is Phase.THINKING or named_reasoning_parser(self._args) != "auto"
        return form if is_asked or not structured else None

    def _constrain(
        self, params: SamplingParams, form: ReplyForm | None
    ) -> Callable[[], Constraint] | None:
        stop_ids = frozenset(params.stop_token_ids or ())
        grammar = self._grammars.constrain(params.structured_outputs, form, stop_ids)
        budget = params.thinking_token_budget
        if budget is None or form is None or form.reasoning is None or not form.thinks_first:
            return grammar
        return partial(ThinkingBudget, budget, form, self._tokenizer, self._vocab_size, grammar)

    def _prompt_tokens_to_keep(self, asked: int | None, max_tokens: int | None) -> int | None:
        if asked == -1:
            if max_tokens is None or max_tokens >= self._context:
                return self._context - 1
            return self._context - max_tokens
        if asked is not None and asked > self._context:
            raise invalid("truncate_prompt_tokens", f"at most the context ({self._context})", asked)
        return asked

    def _token_ids(self, name: str, ids: object) -> list[int]:
        return checked_token_ids(name, ids or (), self._vocab_size)

    def _bad_words(self, params: SamplingParams) -> list[tuple[int, ...]]:
        """A word has one spelling in tokens at the start of a line and another after a space."""
        words = [word.lstrip() or word for word in params.bad_words or ()]
        runs = {
            tuple(self._tokenizer.encode(space + word, add_special_tokens=False))
            for word in words
            for space in ("", " ")
        }
        return sorted(run for run in runs if run and max(run) < self._vocab_size)

    def _priority(self, priority: object) -> int:
        checked = checked_integer("priority", priority, -(2**63))
        if checked and self._args.scheduling_policy != "priority":
            raise invalid("priority", "0 unless the scheduling policy is 'priority'", checked)
        return checked

    def _sampling(self, params: SamplingParams) -> Sampling:
        biases = params.logit_bias or {}
        allowed = self._token_ids("allowed_token_ids", params.allowed_token_ids)
        return Sampling(
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=max(params.top_p, _MIN_TOP_P),
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=dict(
                zip(self._token_ids("logit_bias", biases.keys()), biases.values(), strict=True)
            ),
            allowed_token_ids=sorted(set(allowed)) or None,
            logprobs=self._num_logprobs("logprobs", params.logprobs),
            prompt_logprobs=self._num_logprobs("prompt_logprobs", params.prompt_logprobs),
            seed=self._seed(params),
        )

    def _num_logprobs(self, name: str, asked: int | None) -> int | None:
        if asked is None:
            return None
        count = self._vocab_size if asked == -1 else asked
        if 0 <= self._args.max_logprobs < count:
            raise invalid(name, f"from 0 to max_logprobs ({self._args.max_logprobs})", asked)
        return min(count, self._vocab_size)

    def _seed(self, params: SamplingParams) -> int:
        if params.seed is not None:
            return params.seed % 2**64
        return self._seeds.getrandbits(64) if params.temperature else 0


def _check_first_draw(
    params: SamplingParams, stop_ids: frozenset[int], bad_words: list[tuple[int, ...]]
) -> None:
    if not params.allowed_token_ids:
        return
    left = set(params.allowed_token_ids) - {run[0] for run in bad_words if len(run) == 1}
    if not left:
        cause = "bad_words rules them all out"
    elif params.min_tokens and left <= stop_ids:
        cause = "min_tokens rules out those that end the output"
    else:
        return
    raise RequestError(
        f"None of allowed_token_ids can be drawn, as {cause}; allow another token.",
        "allowed_token_ids",
    )


def _sibling(first: Request, index: int) -> Request:
    """The samples share one prompt, so only the first scores it."""
    seed = (first.sampling.seed + index) % 2**64
    sampling = replace(first.sampling, seed=seed, prompt_logprobs=None)
    return replace(first, id=first.id + index, sampling=sampling)
