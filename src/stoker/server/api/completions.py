"""POST /v1/completions"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.outputs import PositionLogprobs
from stoker.server.api.openai import GenerationBody, Json, Writer, best, floored, ranked
from stoker.server.endpoint import post
from stoker.server.http.replies import encoded
from stoker.server.running import Piece, Prompt, Run
from stoker.server.service import Service
from stoker.text.detokenizer import Detokenizer

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True


def complete(service: Service, body: CompletionBody, headers: Headers) -> Response:
    sampling: Json = {}
    score_only = body.max_tokens == 0
    if score_only and not body.echo:
        raise RequestError("max_tokens must be at least 1, or 0 with echo.", "max_tokens")
    if score_only or body.max_tokens is None:
        sampling["max_tokens"] = _DEFAULT_MAX_TOKENS
    if body.echo and body.logprobs is not None:
        counts = (body.logprobs, body.prompt_logprobs or 0)
        sampling["prompt_logprobs"] = min(counts) if min(counts) < 0 else max(counts)
    order = body.order(
        "cmpl",
        headers,
        _prompts(body.prompt),
        sampling,
        add_special_tokens=body.add_special_tokens,
        score_only=score_only,
    )
    return _CompletionWriter(Run(service, order), body).reply()


def _prompts(prompt: str | list[Any]) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    kinds = set(map(type, prompt))
    if int in kinds and len(kinds) > 1:
        raise RequestError("prompt must be a list of token ids or of prompts, not a mix.", "prompt")
    return [prompt] if kinds <= {int} else list(prompt)


class _CompletionWriter(Writer):
    object_name = chunk_object_name = "text_completion"

    def __init__(self, run: Run, body: CompletionBody) -> None:
        super().__init__(run, body)
        self._num_best = body.logprobs
        self._openings: dict[Prompt, tuple[str, Json, Json]] = {}
        self._cursors: dict[int, _Cursor] = {}  # by choice

    def whole(self, choices: list[Piece]) -> Json:
        return {"choices": [self._choice(piece) for piece in choices]}

    def chunks(self, piece: Piece) -> bytes:
        num_tokens = piece.start + len(piece.token_ids)
        return self.chunk({"choices": [self._choice(piece)]}, piece.prompt, num_tokens)

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {
            "index": piece.index,
            "text": piece.text,
            "logprobs": None,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
            "token_ids": piece.token_ids if self.body.return_token_ids else None,
        }
        echo, echo_logprobs = "", None
        if not piece.start:
            if piece.prompt not in self._openings:
                self._openings[piece.prompt] = self._opening(piece.prompt)
            echo, echo_logprobs, fields = self._openings[piece.prompt]
            choice |= {"text": echo + piece.text, **fields}
        if piece.logprobs is not None:
            if not piece.start:
                self._cursors[piece.index] = _Cursor(self._detokenizer(piece.prompt), len(echo))
            offsets = list(map(self._cursors[piece.index].step, piece.token_ids))
            logprobs = self._logprobs(piece.token_ids, piece.logprobs, offsets)
            if echo_logprobs:
                logprobs = {key: echo_logprobs[key] + each for key, each in logprobs.items()}
            choice["logprobs"] = logprobs
        return choice

    def _opening(self, prompt: Prompt) -> tuple[str, Json, Json]:
        """What all the prompt's choices begin with: the echo, its logprobs, and other fields."""
        text, logprobs = "", {}
        if self.body.echo:
            token_ids = prompt.job.prompt_token_ids
            text = prompt.job.prompt or self.tokenizer.decode(token_ids)
            if self._num_best is not None and prompt.logprobs is not None:
                offsets = self._prompt_offsets(token_ids, text)
                logprobs = self._logprobs(token_ids, prompt.logprobs, offsets)
        return text, logprobs, self.prompt_fields(prompt)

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

    def _detokenizer(self, prompt: Prompt) -> Detokenizer:
        params = prompt.job.params
        return Detokenizer(
            self.tokenizer,
            prompt.job.prompt_token_ids,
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
        entries = ranked(best(position, self._num_best or 0))
        return {self._spell(token_id): floored(entry) for token_id, entry in entries}

    def _spell(self, token_id: int) -> str:
        """Spellings are keys, so parts of characters must differ. They are written as OpenAI's."""
        if self.tokens_as_ids:
            return f"token_id:{token_id}"
        spelling = self.tokenizer.token_bytes(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class _Cursor:
    """Where tokens begin in a text. Pieces cannot tell, as stop strings hold their text back."""

    def __init__(self, detokenizer: Detokenizer, offset: int) -> None:
        self._detokenizer = detokenizer
        self.offset = offset

    def step(self, token_id: int) -> int:
        begins = self.offset
        self.offset += len(self._detokenizer.push(token_id))
        return begins


ROUTES = [post("/v1/completions", CompletionBody, complete)]
