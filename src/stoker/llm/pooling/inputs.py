"""From a text, or a pair of them, to token ids and types that fit the context."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from stoker.errors import RequestError
from stoker.llm.prompts import most_characters, unpack_prompt
from stoker.sampling_params import checked_text, checked_token_ids, invalid
from stoker.text.tokenizer import Slot, Tokenizer

# Tokenising takes a hundred times the text's memory, so what cannot fit is not tried.
MOST_CHARACTERS_PER_TOKEN = 256
AMPLE_CHARACTERS_PER_TOKEN = 16


class Piece(NamedTuple):
    token_ids: list[int]
    is_text: bool  # and so still without special tokens
    cache_salt: str | None


class Input(NamedTuple):
    token_ids: list[int]
    token_types: list[int]
    cache_salt: str | None


class InputEncoder:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, context: int, lower: bool) -> None:
        self._tokenizer, self._vocab_size, self._context = tokenizer, vocab_size, context
        self._lower = lower

    def length_to_keep(self, asked: int | None) -> int | None:
        if asked is not None and not (asked == -1 or 0 < asked <= self._context):
            expected = f"-1, or from 1 to the context ({self._context})"
            raise invalid("truncate_prompt_tokens", expected, asked)
        return self._context if asked == -1 else asked

    def piece(self, prompt: object, name: str, keep: int | None) -> Piece:
        text, ids, salt, *media = unpack_prompt(prompt)
        if any(media):
            raise RequestError("Only text can be embedded or scored; leave out the media.", name)
        if ids is not None:
            return Piece(checked_token_ids(name, ids, self._vocab_size), False, salt)
        return Piece(self._tokenize(checked_text(name, text), name, keep), True, salt)

    def join(self, pieces: Sequence[Piece], name: str, keep: int | None, *, framed: bool) -> Input:
        """One piece or two, if `framed` within the special tokens, which no cut removes."""
        frame = self._frames[len(pieces) - 1]
        frame = frame if framed else [slot for slot in frame if slot.text is not None]
        lengths = [len(piece.token_ids) for piece in pieces]
        num_special = len(frame) - len(pieces)
        if keep is not None:
            if keep <= num_special:
                expected = f"more than the {num_special} special tokens"
                raise invalid("truncate_prompt_tokens", expected, keep)
            lengths = _cut(lengths, keep - num_special)
        if (total := sum(lengths) + num_special) > self._context:
            raise self._too_long(f"{total} tokens", name)
        if not total:
            raise RequestError(f"{name} is empty.", name)
        ids, types = [], []
        for text, token_id, token_type in frame:
            run = [token_id] if text is None else pieces[text].token_ids[: lengths[text]]
            ids += run
            types += [token_type] * len(run)
        return Input(ids, types, pieces[0].cache_salt or pieces[-1].cache_salt)

    def _tokenize(self, text: str, name: str, keep: int | None) -> list[int]:
        """With `keep`, only a start of twice the context, so that no kept token feels the cut."""
        most = min(MOST_CHARACTERS_PER_TOKEN * self._context, most_characters(self._context))
        if len(text) > most and keep is None:
            raise self._too_long(f"{len(text)} characters", name)
        for length in (AMPLE_CHARACTERS_PER_TOKEN * self._context, most):
            start = text[:length].lower() if self._lower else text[:length]
            ids = self._tokenizer.encode(start, add_special_tokens=False)
            if len(text) <= length or len(ids) > 2 * self._context:
                break
        if len(text) > length and keep is None:
            raise self._too_long(f"{len(text)} characters", name)
        return ids

    @cached_property
    def _frames(self) -> list[list[Slot]]:
        return [self._tokenizer.frame(count) for count in (1, 2)]

    def _too_long(self, size: str, name: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._context} tokens, and an input has "
            f"{size}; shorten it, or set truncate_prompt_tokens to -1.",
            name,
        )


def _cut(lengths: list[int], room: int) -> list[int]:
    """Of two pieces, the longer loses tokens until they are level, and then both do."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [shorter, longer] if lengths[0] <= lengths[1] else [longer, shorter]
