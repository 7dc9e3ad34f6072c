"""The forms that a prompt may take, and its way to token ids that fit the context."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from stoker.contracts.batch import MultimodalItem
from stoker.errors import ContextOverflow, MediaRefused, RequestError
from stoker.records import Record
from stoker.sampling_params import checked_text, checked_token_ids, invalid
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.contracts.batch import Runs
    from stoker.llm.multimodal import MediaPrompts

_KEYS = ("prompt", "prompt_token_ids", "cache_salt", "multi_modal_data", "mm_processor_kwargs")
_Cut = TypeVar("_Cut", str, range)


class _Salted(TypedDict, total=False):
    cache_salt: str  # only prompts with the same salt share the prefix cache


class _Extras(_Salted, total=False):
    multi_modal_data: Mapping[str, Any]  # an "image" and a "video", or lists of them
    multi_modal_uuids: Mapping[str, Any]  # their names, by which later prompts may leave them out
    mm_processor_kwargs: Mapping[str, Any]


class TextPrompt(_Extras):
    """A prompt as text, with what may go with it."""

    prompt: str


class TokensPrompt(_Extras):
    """A prompt as token ids, with what may go with it."""

    prompt_token_ids: Sequence[int]


class EmbedsPrompt(_Salted):
    """A prompt as a tensor or an array with a row for each token."""

    prompt_embeds: Any


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt | EmbedsPrompt
Offsets = list[tuple[int, int]]  # each token's start and end in a text


class EncodedPrompt(Record):
    """A prompt whose token ids fit the context."""

    text: str | None
    token_ids: list[int]
    cache_salt: str | None
    media: Sequence[MultimodalItem] = ()
    shown: Sequence[int] | None = None  # as in `PreparedRequest`
    inputs: Mapping[str, Runs] | None = None  # as in `Request`
    offsets: Offsets | None = None  # as in `PreparedRequest`


class PromptEncoder(Record):
    """Turns a prompt in any form to checked token ids, with its media items."""

    tokenizer: Tokenizer
    vocab_size: int
    context: int
    media: MediaPrompts | None = None
    embeds_width: int | None = None  # of `prompt_embeds`, if the model takes them

    def encode(
        self,
        prompt: Prompt,
        *,
        add_special_tokens: bool,
        cache_salt: str | None,
        keep: int | None,
        side: str | None,
        room: int,
        with_offsets: bool = False,
    ) -> EncodedPrompt:
        """Cut the prompt's `side` to `keep` tokens. It must leave `room` tokens of the context.

        With no side it loses its start. The tokens that the tokenizer has added stay, if they fit.
        """
        if isinstance(prompt, Mapping) and prompt.get("prompt_embeds") is not None:
            return self._embedded(prompt, keep, room)
        text, ids, salt, data, options = unpack_prompt(prompt)
        salt = salt if cache_salt is None else cache_salt
        if text is not None:
            text = checked_text("prompt", text)
        media: Sequence[MultimodalItem] = ()
        if data is not None:
            ids, media = self._expand(text, ids, data, options, add_special_tokens)
        shown = offsets = None
        is_framed, side = add_special_tokens and ids is None, side or "left"
        if text is not None and ids is None:
            read = self._worth_reading(text, None if keep is None else side)
            ids = self.tokenizer.encode(read, add_special_tokens=add_special_tokens)
            if with_offsets:
                skipped = len(text) - len(read) if side == "left" else 0
                offsets = self._offsets(read, skipped, add_special_tokens, len(ids))
        token_ids = checked_token_ids("prompt", ids, self.vocab_size)
        if not token_ids:
            raise RequestError("The prompt is empty.", "prompt")
        if keep is not None and len(token_ids) > keep:
            if media:
                message = "A prompt with images cannot be truncated; shorten it yourself."
                raise RequestError(message, "truncate_prompt_tokens")
            places, shown = self._cut(len(token_ids), keep, side, is_framed)
            token_ids = [token_ids[each] for each in places]
            offsets = offsets and [offsets[each] for each in places]
            if text is not None:
                text = self.tokenizer.decode([token_ids[at] for at in shown])
        if len(token_ids) + room > self.context:
            raise self._too_long(f"{len(token_ids)} tokens", len(token_ids))
        if salt is not None and not checked_text("cache_salt", salt):
            raise RequestError("cache_salt must not be empty.", "cache_salt")
        return EncodedPrompt(text and str(text), token_ids, salt, media, shown, offsets=offsets)

    def _embedded(self, prompt: Mapping[str, Any], keep: int | None, room: int) -> EncodedPrompt:
        """Its tokens are stand-ins: the vocabulary's last, which models are least apt to write."""
        from stoker.llm.prompt_embeds import read_embeddings

        if self.embeds_width is None:
            raise RequestError("prompt_embeds need enable_prompt_embeds=True.", "prompt_embeds")
        if others := {x for x in prompt if prompt[x] is not None} - {"prompt_embeds", "cache_salt"}:
            raise RequestError(f"prompt_embeds cannot go with {min(others)!r}.", "prompt")
        pages, inputs = read_embeddings(prompt["prompt_embeds"], self.embeds_width)
        if keep is not None and pages[-1].end > keep:
            message = "prompt_embeds cannot be truncated; shorten them yourself."
            raise RequestError(message, "truncate_prompt_tokens")
        ids, salt = [self.vocab_size - 1] * pages[-1].end, prompt.get("cache_salt")
        encoded = self.encode(
            ids, add_special_tokens=False, cache_salt=salt, keep=None, side=None, room=room
        )
        return replace(encoded, media=pages, inputs=inputs)

    def _cut(
        self, length: int, keep: int, side: str, is_framed: bool
    ) -> tuple[list[int], list[int]]:
        """The places that are kept, and which of those hold tokens of the text's own."""
        frame = self.tokenizer.frame(1) if is_framed else []
        before = next((at for at, slot in enumerate(frame) if slot.text is not None), 0)
        own = range(before, length - max(0, len(frame) - before - 1))
        if (room := keep - (length - len(own))) >= 0:
            places = [*range(before), *_kept(own, room, side), *range(own.stop, length)]
        else:
            places = [*_kept(range(length), keep, side)]
        return places, [at for at, each in enumerate(places) if each in own]

    def _offsets(self, text: str, skipped: int, is_framed: bool, count: int) -> Offsets | None:
        """Of a text that has lost so many characters of its start.

        They are unknown where a chat's `count` tokens are not those of its text.
        """
        found = self.tokenizer.offsets(text, is_framed)
        moved = [(start + skipped, end + skipped) if end else (0, 0) for start, end in found]
        return moved if len(found) == count else None

    def _expand(
        self, text: str, ids: object, data: object, options: object, add_special_tokens: bool
    ) -> tuple[object, Sequence[MultimodalItem]]:
        if isinstance(data, Mapping) and not data:
            return ids, ()
        if self.media is None:
            raise MediaRefused("This model takes only text, and no multi_modal_data.", "prompt")
        given = text if ids is None else checked_token_ids("prompt", ids, self.vocab_size)

        def tokenize(part: str) -> list[int]:
            return self.tokenizer.encode(self._worth_reading(part, None), add_special_tokens)

        return self.media.expand(given, data, options, tokenize)

    def _worth_reading(self, text: str, side: str | None) -> str:
        """As much of a text as may be tokenised. `side` is the one that may be cut, if any."""
        # Tokenising takes a hundred times the text's memory, so what cannot fit is not tried.
        if len(text) > 8 * self.context and (length := self._plenty(text, side or "left")):
            if side is None:
                raise self._too_long(f"{len(text)} characters", 2 * self.context)
            text = _kept(text, length, side)
        return text

    def _plenty(self, text: str, side: str) -> int:
        """The characters that fill the context twice, so a cut beyond them is not felt; or 0."""
        most, step, count = most_characters(self.context), min(2**16, 8 * self.context), 0
        for length in range(step, len(text), step):
            start = len(text) - length if side == "left" else length - step
            count += len(self.tokenizer.encode(text[start : start + step], False))
            if count > 2 * self.context:
                return length
            if length >= most:
                raise RequestError(f"A prompt may hold at most {most} characters.", "prompt")
        return 0

    def _too_long(self, size: str, num_tokens: int) -> ContextOverflow:
        return ContextOverflow(
            f"This model's maximum context length is {self.context} tokens, and a prompt of {size} "
            "leaves no room for an answer; shorten it or set truncate_prompt_tokens.",
            num_tokens,
            self.context,
        )


def _kept(whole: _Cut, length: int, side: str) -> _Cut:
    return whole[len(whole) - length :] if side == "left" else whole[:length]


def most_characters(context: int) -> int:
    """The longest text of a prompt. Only a vocabulary's longest tokens could fit more."""
    return max(2**22, 16 * context)


def unpack_prompt(prompt: object) -> tuple[Any, ...]:
    """The values of `_KEYS`, unchecked. Each is None if absent."""
    if isinstance(prompt, str):
        return prompt, None, None, None, None
    if prompt is None:
        raise invalid("prompt", "a string or a list of token ids", prompt)
    if not isinstance(prompt, Mapping):
        return None, prompt, None, None, None
    rest = dict(prompt)
    text, ids, salt, data, options = (rest.pop(key, None) for key in _KEYS)
    if (uuids := rest.pop("multi_modal_uuids", None)) is not None:
        from stoker.multimodal.parts import with_uuids

        data = with_uuids(data, uuids, (None, salt and checked_text("cache_salt", salt)))
    for key, value in rest.items():
        if value is not None:
            raise RequestError(f"A prompt with {key!r} is not supported.", "prompt")
    if text is None and ids is None:
        raise RequestError("A prompt needs the key 'prompt' or 'prompt_token_ids'.", "prompt")
    return text, ids, salt, data, options


@contextmanager
def at_index(index: int, count: int) -> Iterator[None]:
    """An error within the block says which of several prompts it is about."""
    try:
        yield
    except RequestError as error:
        where = f" (At index {index}.)" if count > 1 else ""
        raise RequestError(f"{error}{where}", error.param) from None
