"""POST /v1/completions"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.deltas import Delta
from stoker.llm.request import PreparedRequest
from stoker.llm.request_state import RequestState
from stoker.outputs import PositionLogprobs
from stoker.server.api.common import Json
from stoker.server.api.common.generation_body import GenerationBody
from stoker.server.api.common.logprobs import best, floored
from stoker.server.api.openai.writer import Writer
from stoker.server.choices import Choices
from stoker.server.context import RequestContext
from stoker.server.endpoint import post
from stoker.server.http.replies import encoded
from stoker.text.detokenizer import Detokenizer
from stoker.text.infill import Infill

_DEFAULT_MAX_TOKENS = 16
_SUFFIX_ALONE = "suffix needs a prompt of text, with neither echo nor truncate_prompt_tokens."


class CompletionBody(GenerationBody, kw_only=True):
    """The body of /v1/completions."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        k: v for k, v in GenerationBody.unsupported.items() if k != "suffix"
    }
    with_experts: ClassVar[bool] = True

    prompt: str | list[int | str | list[int]]
    suffix: str = ""
    logprobs: int | None = None
    add_special_tokens: bool = True


def complete(context: RequestContext, body: CompletionBody) -> Response:
    return CompletionWriter(completion_choices(context, body), body).reply()


def completion_choices(context: RequestContext, body: CompletionBody) -> Choices:
    sampling: Json = {}
    score_only = body.max_tokens == 0
    if score_only and not body.echo:
        raise RequestError("max_tokens must be at least 1, or 0 with echo.", "max_tokens")
    if score_only or body.max_tokens is None:
        sampling["max_tokens"] = _DEFAULT_MAX_TOKENS
    if body.echo and body.logprobs is not None:
        counts = (body.logprobs, body.prompt_logprobs or 0)
        sampling["prompt_logprobs"] = min(counts) if min(counts) < 0 else max(counts)
    prompts = _prompts(body.prompt)
    if body.suffix:
        if body.echo or body.truncate_prompt_tokens or set(map(type, prompts)) != {str}:
            raise RequestError(_SUFFIX_ALONE, "suffix")
        infill = Infill.of(context.model.tokenizer)
        prompts = [infill.prompt(each, body.suffix) for each in prompts]
        sampling["stop_token_ids"] = [*(body.stop_token_ids or ()), *infill.stop_token_ids]
    return body.prepare(
        context,
        body.reply_id(context, "cmpl"),
        prompts,
        sampling,
        add_special_tokens=body.add_special_tokens,
        score_only=score_only,
    )


def _prompts(prompt: str | list[Any]) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise RequestError("prompt must be a list of token ids or of prompts, not a mix.", "prompt")
    return [prompt] if kinds <= {int} else list(prompt)


class CompletionWriter(Writer):
    """Writes each choice as text, after its prompt if that is echoed."""

    object_name = chunk_object_name = "text_completion"

    def __init__(self, choices: Choices, body: CompletionBody) -> None:
        super().__init__(choices, body)
        self._num_best = body.logprobs
        self._openings: dict[RequestState, tuple[str, Json, Json]] = {}
        self._cursors: dict[int, _Cursor] = {}  # by choice

    def whole(self, choices: list[Delta]) -> Json:
        return {"choices": [self._choice(delta) for delta in choices]}

    def piece(self, delta: Delta) -> Json:
        return {"choices": [self._choice(delta)]}

    def chunks(self, delta: Delta) -> bytes:
        return self.chunk(self.piece(delta), delta.state, delta.start + len(delta.token_ids))

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.index,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
            "token_ids": delta.token_ids if self.body.return_token_ids else None,
            **self.routing_fields(delta),
        }
        echo, echo_logprobs = "", None
        if not delta.start:
            if delta.state not in self._openings:
                self._openings[delta.state] = self._opening(delta.state)
            echo, echo_logprobs, fields = self._openings[delta.state]
            choice |= {"text": echo + delta.text, **fields}
        if self._num_best is None:
            return choice
        if not delta.start:
            self._cursors[delta.index] = _Cursor(self._detokenizer(delta.state.prepared), len(echo))
        offsets = [self._cursors[delta.index].step(each) for each in delta.token_ids]
        if delta.logprobs is not None:
            count = len(delta.logprobs)  # /derender may be given fewer than there are tokens
            logprobs = self._logprobs(delta.token_ids[:count], delta.logprobs, offsets[:count])
            if echo_logprobs:
                logprobs = {key: echo_logprobs[key] + each for key, each in logprobs.items()}
            choice["logprobs"] = logprobs
        return choice

    def _opening(self, state: RequestState) -> tuple[str, Json, Json]:
        """What all the prompt's choices begin with: the echo, its logprobs, and other fields."""
        text, logprobs = "", {}
        if self.body.echo:
            given, token_ids = state.prepared.prompt, state.prepared.prompt_token_ids
            text = self.tokenizer.decode(token_ids) if given is None else given
            if self._num_best is not None and (positions := state.prompt_logprobs) is not None:
                if (shown := state.prepared.shown) is not None:
                    token_ids, positions = (
                        [token_ids[x] for x in shown],
                        [positions[x] for x in shown],
                    )
                offsets = self._prompt_offsets(token_ids, text)
                logprobs = self._logprobs(token_ids, positions, offsets)
        return text, logprobs, self.prompt_fields(state)

    def _prompt_offsets(self, token_ids: list[int], text: str) -> list[int]:
        tokenizer, offsets = self.tokenizer, []
        cursor = _Cursor(Detokenizer(tokenizer, skip_special_tokens=False), 0)
        for token_id in token_ids:
            offsets.append(min(cursor.offset, len(text)))
            # The tokenizer may have added a special token that the text does not show.
            special = tokenizer.added_tokens[token_id] if token_id in tokenizer.special_ids else ""
            if text.startswith(special, cursor.offset):
                cursor.step(token_id)
        return offsets

    def _detokenizer(self, prepared: PreparedRequest) -> Detokenizer:
        params = prepared.params
        return Detokenizer(
            self.tokenizer,
            prepared.prompt_token_ids,
            skip_special_tokens=params.skip_special_tokens,
            spaces_between_special_tokens=params.spaces_between_special_tokens,
        )

    def _logprobs(
        self, token_ids: list[int], positions: Sequence[PositionLogprobs | None], offsets: list[int]
    ) -> Json:
        scored = zip(token_ids, positions, strict=True)
        return {
            "text_offset": offsets,
            "tokens": list(map(self._spell, token_ids)),
            "token_logprobs": [floored(each[key]) if each else None for key, each in scored],
            "top_logprobs": [encoded(self._top(each)) if each else None for each in positions],
        }

    def _top(self, position: PositionLogprobs) -> dict[str, float]:
        entries = best(position, self._num_best or 0).items()
        return {self._spell(token_id): floored(entry) for token_id, entry in entries}

    def _spell(self, token_id: int) -> str:
        """A token as a key. Parts of characters must differ, so are bytes, as OpenAI."""
        if self.tokens_as_ids:
            return f"token_id:{token_id}"
        spelling = self.tokenizer.token_bytes(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class _Cursor:
    """Where tokens begin in a text. Deltas cannot tell, as stop strings hold their text back."""

    def __init__(self, detokenizer: Detokenizer, offset: int) -> None:
        self._detokenizer = detokenizer
        self.offset = offset

    def step(self, token_id: int) -> int:
        begins = self.offset
        self.offset += len(self._detokenizer.push(token_id))
        return begins


ROUTES = [post("/v1/completions", CompletionBody, complete)]
