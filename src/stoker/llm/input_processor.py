"""From a `GenerationRequest` to checked requests for the engine."""

from __future__ import annotations

import itertools
import random
import time
from array import array
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from stoker.config.engine import EngineArgs
from stoker.contracts.batch import Candidates, Sampling, Watermark
from stoker.engine.messages import Constraint, Markers, Request
from stoker.errors import RequestError, TextTooLong, warn_once
from stoker.llm.beams import as_beam
from stoker.llm.grammars import GrammarCompiler, named_reasoning_parser
from stoker.llm.prompts import PromptEncoder, TextPrompt, TokensPrompt
from stoker.llm.request import ChatPrompt, GenerationRequest, Masking, PreparedRequest
from stoker.llm.sampling_masks import check_maskable, widened
from stoker.loader.checked_plan import Plan
from stoker.loader.defaults import Defaults
from stoker.sampling_params import SamplingParams, checked_integer, checked_token_ids, invalid
from stoker.text.chat.formats import ModelFormats
from stoker.text.chat.table import REASONING_FORMATS
from stoker.text.parsers.parser import ParserConfig, Phase
from stoker.text.parsers.thinking_budget import ThinkingBudget
from stoker.text.parsers.tools import ToolChoice
from stoker.text.templates.messages import Message, normalise_messages
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.llm.multimodal import MediaPrompts

_MIN_TOP_P = 1e-30  # keeps the best token alone, as anything smaller would, yet is a float32
_NEED_TEXT = {  # fields of `SamplingParams`
    "stop": "The stop strings",
    "bad_words": "The bad_words",
    "structured_outputs": "Structured outputs",
    "thinking_token_budget": "Thinking budgets",
}


class InputProcessor:
    """Renders, tokenises and checks requests, and compiles their grammars. Safe on any thread."""

    def __init__(
        self,
        args: EngineArgs,
        plan: Plan,
        tokenizer: Tokenizer,
        defaults: Defaults,
        formats: ModelFormats,
        media: MediaPrompts | None,
        share: Callable[[object], None],  # as in `LoadedModel`
    ) -> None:
        self._formats = formats
        self._media = media
        self._args = args
        self._tokenizer = tokenizer
        self._vocab_size = plan.vocab_size
        self._routing = plan.routing
        self._context = plan.limits.max_context
        self._max_tokens_cap = defaults.max_tokens_cap
        self._eos_token_ids = frozenset(
            each
            for each in (*defaults.eos_token_ids, tokenizer.eos_token_id, *formats.end_token_ids)
            if each is not None and 0 <= each < plan.vocab_size
        )
        self._markers = Markers()
        if plan.cache.num_slots:
            self._markers = Markers(self._eos_token_ids, _reasoning_ids(tokenizer))
        width = plan.embedding_width if args.enable_prompt_embeds else None
        self._prompts = PromptEncoder(tokenizer, plan.vocab_size, self._context, media, width)
        self._grammars = GrammarCompiler(
            tokenizer, plan.vocab_size, self._eos_token_ids, args.structured_outputs, share
        )
        self._seeds = random.Random(args.seed)
        self._request_numbers = itertools.count()

    def prepare(self, request: GenerationRequest) -> PreparedRequest:
        """The engine's requests for it. Raises `RequestError`."""
        prompt, parsing, score_only = request.prompt, None, request.score_only
        chat = None
        if isinstance(prompt, ChatPrompt):
            chat = prompt
            prompt = self._render(chat) if chat.rendered is None else self._rendered(chat)
            parsing = None if chat.tool_use is None else self._parser_config(chat, chat.tool_use)
            if not prompt:  # even where the tokenizer would add a start token
                raise RequestError("The prompt is empty.", "prompt")
        arrival_time = time.monotonic()
        if not isinstance(request.params, SamplingParams):
            raise invalid("sampling_params", "a SamplingParams", request.params)
        params = request.params.clone()
        _warn_of_idle_fields(params)
        if self._tokenizer.is_absent:
            params.detokenize = False
            for name, feature in _NEED_TEXT.items():
                if getattr(params, name) not in (None, []):
                    self._tokenizer.require(feature, name)
        if chat and self._formats.turns_thinking_off(chat.chat_template_kwargs or {}):
            params.thinking_token_budget = 0  # as some templates have no switch
        wanted = 0 if score_only else params.max_tokens
        if wanted is not None and wanted > self._context and not request.clamp_max_tokens:
            raise RequestError(
                f"This model's maximum context length is {self._context} tokens, "
                f"so max_tokens must be at most that, not {wanted}.",
                "max_tokens",
            )
        encoded = self._prompts.encode(
            prompt,
            add_special_tokens=request.add_special_tokens,
            cache_salt=request.cache_salt,
            keep=self._prompt_tokens_to_keep(params.truncate_prompt_tokens, wanted),
            side=request.truncation_side,
            room=0 if score_only else 1,
            with_offsets=request.with_offsets,
        )
        scoring = self._scoring(params, len(encoded.token_ids))
        if encoded.inputs and scoring:
            raise RequestError("prompt_embeds have no tokens to score.", "prompt_logprobs")
        max_tokens = min(self._context - len(encoded.token_ids), self._max_tokens_cap)
        if wanted is not None:
            max_tokens = min(max_tokens, wanted)
        stop_ids = frozenset(self._token_ids("stop_token_ids", params.stop_token_ids))
        all_stop_ids = stop_ids | self._eos_token_ids
        bad_words = self._bad_words(params)
        _check_first_token(params, all_stop_ids, bad_words)
        structured = params.structured_outputs is not None
        parsing = parsing and self._placed(parsing, encoded.token_ids, structured=structured)
        followed = parsing or self._unparsed_config(encoded.token_ids, params, chat)
        constrain = None if score_only else self._constrain(params, followed)
        if has_masks := self._has_masks(request):
            check_maskable(params)
        first = Request(
            id=next(self._request_numbers) << 32,
            prompt_token_ids=encoded.token_ids,
            max_tokens=max_tokens,
            min_tokens=min(params.min_tokens, max_tokens),
            stop_token_ids=stop_ids if params.ignore_eos else all_stop_ids,
            early_banned_token_ids=all_stop_ids,
            bad_words=bad_words,
            constrain=constrain,
            priority=self._priority(request.priority),
            cache_salt=encoded.cache_salt,
            reads_cache=not params.skip_reading_prefix_cache,
            routes_from=self._routes_from(request, params, len(encoded.token_ids)),
            markers=self._markers,
            media=encoded.media,
            inputs=encoded.inputs or {},
            # Last, so that a refused request takes no seed.
            sampling=self._sampling(params, scoring, has_tokens=not encoded.inputs),
        )
        if request.length_penalty is not None:
            if first.sampling.watermark:
                warn_once("A beam search has no watermark: nothing is drawn.")
            first = as_beam(first, params, request.length_penalty, self._args, self._vocab_size)
        masking = Masking(first.sampling.logprobs, self._vocab_size) if has_masks else None
        if masking:
            first = replace(first, sampling=widened(first.sampling, params.top_k, self._vocab_size))
        if params.n > 1 or first.beams:
            first = replace(first, parent_id=first.id)
        requests = [first, *(_sibling(first, index) for index in range(1, params.n))]
        return PreparedRequest(
            encoded.text,
            encoded.token_ids,
            params,
            requests,
            arrival_time,
            parsing,
            shown=encoded.shown,
            routing=self._routing,
            offsets=encoded.offsets,
            masking=masking,
        )

    def tokenize(
        self, prompt: str | ChatPrompt, add_special_tokens: bool, max_bytes: float
    ) -> list[int]:
        """The token ids of a prompt of any length, with those of its images."""
        param = "messages" if isinstance(prompt, ChatPrompt) else "prompt"

        def encode(text: str) -> list[int]:
            if len(text.encode(errors="replace")) > max_bytes:
                raise TextTooLong(f"{param} may hold at most {max_bytes} bytes.", param)
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

        given = self._render(prompt) if isinstance(prompt, ChatPrompt) else prompt
        if isinstance(given, str):
            return encode(given)
        assert self._media is not None
        data, options = given["multi_modal_data"], given["mm_processor_kwargs"]
        return self._media.expand(given["prompt"], data, options, encode)[0]

    def _render(self, chat: ChatPrompt) -> str | TextPrompt:
        """Apply the chat template. The text is a `ChatText`, which knows its control tokens."""
        self._tokenizer.require("Chats", "messages")
        if not isinstance(chat.chat_template_kwargs, Mapping | None):
            raise invalid("chat_template_kwargs", "a map", chat.chat_template_kwargs)
        messages, media = self._take_media(chat)
        text = self._formats.prompt(
            messages,
            chat_template=chat.chat_template,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            tools=chat.tools,
            reads_calls=chat.tool_use is not None,
            variables=chat.chat_template_kwargs or {},
        )
        if not media:
            return text
        options = chat.mm_processor_kwargs or {}
        return {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": options}

    def _rendered(self, chat: ChatPrompt) -> TokensPrompt:
        """The token ids that a chat has brought, with any media of its messages."""
        assert chat.rendered is not None
        self._tokenizer.require("Chats", "messages")
        media = self._take_media(chat)[1]
        options = chat.mm_processor_kwargs or {}
        return {"multi_modal_data": media, "mm_processor_kwargs": options, **chat.rendered}

    def _take_media(self, chat: ChatPrompt) -> tuple[object, dict[str, list[Any]]]:
        return self._media.take(chat.messages, chat.owner) if self._media else (chat.messages, {})

    def _parser_config(self, chat: ChatPrompt | None, tools: ToolChoice) -> ParserConfig | None:
        """How the reply is to be parsed, or None if it is plain text."""
        parsing = self._formats.parser_config(tools, _continued(chat))
        if parsing and parsing.reasoning and chat and chat.phase:
            return replace(parsing, phase=chat.phase)
        return parsing

    def _placed(
        self, parsing: ParserConfig, prompt: list[int], *, structured: bool
    ) -> ParserConfig:
        """The parser config, in the phase in which the prompt leaves the reply."""
        parsing = self._formats.after_prompt(prompt, parsing)
        parsing = replace(parsing, structured=structured and not parsing.tools.required)
        if parsing.is_bound and self._args.structured_outputs.enable_in_reasoning:
            phase = Phase.ANSWER if parsing.phase is Phase.THINKING else parsing.phase
            return replace(parsing, phase=phase, thinks_first=False)
        return parsing

    def _unparsed_config(
        self, prompt: list[int], params: SamplingParams, chat: ChatPrompt | None
    ) -> ParserConfig | None:
        """The config that a grammar or a thinking budget needs for a reply that is not parsed.

        Whoever reads the raw text expects the structure alone, unless they asked for reasoning.
        """
        structured = params.structured_outputs is not None
        has_budget = params.thinking_token_budget is not None
        if (
            not (structured or has_budget)
            or (parsing := self._parser_config(chat, ToolChoice())) is None
        ):
            return None
        parsing = self._placed(parsing, prompt, structured=structured)
        is_asked = parsing.phase is Phase.THINKING or named_reasoning_parser(self._args) != "auto"
        return parsing if is_asked or not structured else None

    def _constrain(
        self, params: SamplingParams, parsing: ParserConfig | None
    ) -> Callable[[], Constraint] | None:
        stop_ids = frozenset(params.stop_token_ids or ())
        grammar = self._grammars.constrain(params.structured_outputs, parsing, stop_ids)
        budget = params.thinking_token_budget
        if (
            budget is None
            or parsing is None
            or parsing.reasoning is None
            or not parsing.thinks_first
            or (parsing.phase is Phase.ANSWER and not parsing.reasoning.next_turn)  # it is over
        ):
            return grammar
        return partial(ThinkingBudget, budget, parsing, self._tokenizer, self._vocab_size, grammar)

    def _prompt_tokens_to_keep(self, asked: int | None, max_tokens: int | None) -> int | None:
        if asked == -1:
            if max_tokens is None or max_tokens >= self._context:
                return self._context - 1
            return self._context - max_tokens
        if asked is not None and asked > self._context:
            raise invalid("truncate_prompt_tokens", f"at most the context ({self._context})", asked)
        return asked

    def _routes_from(
        self, request: GenerationRequest, params: SamplingParams, length: int
    ) -> int | None:
        name, start = "routed_experts_prompt_start", params.routed_experts_prompt_start or 0
        if start and not self._routing:
            raise RequestError(f"{name} needs --enable-return-routed-experts.", name)
        if start > length:
            raise invalid(name, f"at most the prompt's length ({length})", start)
        # The last token's row comes anyway, with the first sample.
        return min(start, length - 1) if self._routing and _is_sampled(request) else None

    def _has_masks(self, request: GenerationRequest) -> bool:
        is_drawn = _is_sampled(request) and request.params.temperature > 0
        return self._args.return_sampling_mask and request.with_masks and is_drawn

    def _scoring(self, params: SamplingParams, length: int) -> dict[str, Any]:
        """The fields of `Sampling` by which a prompt of this length is scored, if it is."""
        name, start = "prompt_logprob_start", params.prompt_logprob_start or 0
        count = self._num_logprobs("prompt_logprobs", params.prompt_logprobs)
        if (rows := params.prompt_logprob_token_ids) is None and count is None:
            if start:
                raise RequestError(
                    f"{name} needs prompt_logprobs or prompt_logprob_token_ids.", name
                )
            return {}
        if start and start >= length - 1:
            raise invalid(name, f"below the prompt's last position ({length - 1})", start)
        fields: dict[str, Any] = {"prompt_logprobs": count or 0, name: start}
        if rows is not None:
            name, needed = "prompt_logprob_token_ids", length - 1 - start
            if len(rows) != needed:
                problem = f"{name} has {len(rows)} rows, but the prompt has {needed} scored rows"
                raise RequestError(f"{problem}: one for each token after position {start}.", name)
            self._token_ids(name, [rows.max(initial=0)])
            fields["candidates"] = Candidates(array("i", rows.clip(0).tobytes()), rows.shape[1])
        return fields

    def _token_ids(self, name: str, ids: object) -> list[int]:
        return checked_token_ids(name, ids or (), self._vocab_size)

    def _bad_words(self, params: SamplingParams) -> list[tuple[int, ...]]:
        """Each word as runs of tokens: one for the start of a line, and one after a space."""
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
            warn_once("A priority has no effect unless --scheduling-policy is 'priority'.")
        return checked

    def _sampling(
        self, params: SamplingParams, scoring: dict[str, Any], *, has_tokens: bool
    ) -> Sampling:
        biases = params.logit_bias or {}
        allowed = self._token_ids("allowed_token_ids", params.allowed_token_ids)
        named = self._token_ids("logprob_token_ids", params.logprob_token_ids)
        return Sampling(
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=max(params.top_p, _MIN_TOP_P),
            min_p=params.min_p,
            repetition_penalty=params.repetition_penalty,
            penalises_prompt=has_tokens,
            frequency_penalty=params.frequency_penalty,
            presence_penalty=params.presence_penalty,
            logit_bias=dict(
                zip(self._token_ids("logit_bias", biases.keys()), biases.values(), strict=True)
            ),
            allowed_token_ids=sorted(set(allowed)) or None,
            logprobs=len(named) or self._num_logprobs("logprobs", params.logprobs),
            logprob_token_ids=tuple(named),
            **scoring,
            watermark=self._watermark(params),
            seed=self._seed(params),
        )

    def _watermark(self, params: SamplingParams) -> Watermark | None:
        config = self._args.watermarking
        if config is None:
            if params.watermarking:
                warn_once("A request's watermarking has no effect without --watermark-config.")
            return None
        if params.watermarking is False:
            if not config.enforce:
                return None
            warn_once("watermarking=false has no effect, as --watermark-config has enforce.")
        if params.temperature == 0 or params.top_k == 1:
            warn_once("A reply at temperature 0 or top_k 1 has no watermark: nothing is drawn.")
            return None
        scope = config.deduplicate_contexts
        history = 0 if scope == "none" else config.deduplicate_contexts_max_history
        return Watermark(int(config.key), config.context_width, history, scope == "all")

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


def _is_sampled(request: GenerationRequest) -> bool:
    """Neither a prompt that is only scored, nor a beam search."""
    return not request.score_only and request.length_penalty is None


def _warn_of_idle_fields(params: SamplingParams) -> None:
    if params.stream_interval not in (None, 1):
        warn_once("stream_interval has no effect: tokens are passed on as soon as they are read.")
    backend = getattr(params.structured_outputs, "backend", None)  # of `GuidedDecodingParams`
    if backend not in (None, "auto", "guidance", "llguidance"):
        warn_once("A structure's backend has no effect: every grammar is llguidance's.")


def _reasoning_ids(tokenizer: Tokenizer) -> tuple[int, int] | None:
    """The tokens around reasoning, if the vocabulary has a known pair. No template is read."""
    for each in REASONING_FORMATS.values():
        opener, closer = tokenizer.convert_tokens_to_ids([each.opener, each.closer])
        if opener is not None and closer is not None:
            return opener, closer
    return None


def _continued(chat: ChatPrompt | None) -> Message | None:
    """The message that a chat leaves open, with its content as one text."""
    if chat is None or not chat.continue_final_message:
        return None
    return normalise_messages(chat.messages[-1:], keep_parts=False)[0]


def _check_first_token(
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
        f"None of allowed_token_ids can be sampled, as {cause}; allow another token.",
        "allowed_token_ids",
    )


def _sibling(first: Request, index: int) -> Request:
    """The request for a further sample. They share one prompt, which only the first reports on."""
    seed = (first.sampling.seed + index) % 2**64
    sampling = replace(first.sampling, seed=seed, prompt_logprobs=None, candidates=None)
    routes_from = None if first.routes_from is None else len(first.prompt_token_ids) - 1
    return replace(first, id=first.id + index, sampling=sampling, routes_from=routes_from)
