"""A model's tokenizer, as the rest of stoker uses it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers
from tokenizers import normalizers
from tokenizers.models import BPE

from stoker.checkpoint.pre_tokenizers import LETTER_OF_BYTE
from stoker.checkpoint.tokenizer import StoredTokenizer, TokenizerSource
from stoker.errors import RequestError
from stoker.sampling_params import checked_text, checked_token_ids
from stoker.text.templates.control_tokens import (
    NONE,
    VIDEO,
    ChatEncoder,
    ChatText,
    ControlTokens,
    is_control_token,
)

_LONG_TEXT = 256  # characters; a shorter text is done before another thread could use the GIL
_MANY_TOKENS = 4096  # likewise

_BYTE_OF_LETTER = {letter: byte for byte, letter in enumerate(LETTER_OF_BYTE)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Slot(NamedTuple):
    """One place in a tokenizer's frame: a special token, or the tokens of a text."""

    text: int | None  # which text
    token_id: int
    token_type: int


class Tokenizer:
    """A model's tokenizer, with its special tokens and chat templates.

    It is safe on any thread. Users get a `PublicTokenizer` over it.
    """

    def __init__(
        self,
        source: TokenizerSource | None,
        *,
        trusts_requests: bool = False,
        template: str | None = None,
    ) -> None:
        """A `template` takes the place of the source's, which are then not read.

        With no source the vocabulary is empty: no token has any text, and no text is encoded.
        """
        self._trusts_requests = trusts_requests
        self.is_absent = source is None
        stored = source.read() if source else StoredTokenizer(tokenizers.Tokenizer(BPE()), {}, None)
        self._backend, self.special_tokens_map, self.model_type, self.extra_special_tokens = stored
        self.chat_template = template or (source.templates() if source else None)

        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {key: token.content for key, token in added.items()}
        self.special_ids = frozenset(key for key, token in added.items() if token.special)
        _, self.eos_token_id = self.special_token("eos_token")
        self._bytes = TokenBytes(self._backend)

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    @property
    def num_plain_tokens(self) -> int:
        """The size of the vocabulary, without the tokens that were added to it."""
        return int(self._backend.get_vocab_size(with_added_tokens=False))

    @cached_property
    def digest(self) -> str:
        """A hash of all that decides a text's tokens, whichever files it came from."""
        from hashlib import sha256

        described = self._backend.to_str() + repr(sorted(self.special_tokens_map.items()))
        return sha256(described.encode()).hexdigest()

    def require(self, feature: str, param: str | None = None) -> None:
        """Raises `RequestError` if there is no vocabulary."""
        if self.is_absent:
            raise RequestError(
                f"{feature} require a tokenizer, and this model was started with "
                "--skip-tokenizer-init: use token ids, or start it without that.",
                param,
            )

    def lower_case(self) -> None:
        """Makes it lower-case all text but added tokens. Call it before anything is encoded."""
        own = [] if self._backend.normalizer is None else [self._backend.normalizer]
        self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])

    @cached_property
    def controls(self) -> ControlTokens:
        """The tokens that the text of a chat request cannot write."""
        if self._trusts_requests:
            return NONE
        found = (
            spelling
            for key, spelling in self.added_tokens.items()
            if is_control_token(spelling, is_special=key in self.special_ids)
        )
        return ControlTokens([*found, VIDEO])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The token ids of a text.

        Any spelling of an added token becomes that token, unless it is a `ChatText`.
        """
        self.require("Prompts in text", "prompt")
        ids: list[int]
        if len(checked_text("prompt", text)) < _LONG_TEXT:
            ids = self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        else:  # only the batch calls release the GIL
            batch = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            ids = batch[0].ids
        if not isinstance(text, ChatText) or not self._has_unmarked(text, ids, add_special_tokens):
            return ids
        ids = self._chat_encoder.encode(text)
        if not add_special_tokens:
            return ids
        return [
            x for slot in self.frame(1) for x in ([slot.token_id] if slot.text is None else ids)
        ]

    def offsets(self, text: str, add_special_tokens: bool) -> list[tuple[int, int]]:
        """The characters of each token, as a start and an end. One that is added has none."""
        [found] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return list(found.offsets)

    def first_tokens(self, text: str, count: int) -> str:
        """The start of a text that has at most so many tokens, special ones aside."""
        while len(found := self._backend.encode_batch([text], add_special_tokens=False)[0]) > count:
            (_, end), (next_start, _) = found.offsets[count - 1 : count + 1]
            text = text[: min(end, next_start, len(text) - 1)]  # a character may be several tokens
        return text

    def _has_unmarked(self, text: ChatText, ids: list[int], is_framed: bool) -> bool:
        """Whether a control token among its ids is not meant as one."""
        added = (self.added_tokens[each] for each in filter(self.added_tokens.__contains__, ids))
        found = [each for each in added if each in text.controls.spellings]
        if any(each in text.marked for each in set(found)):
            return True
        # A normaliser can make a token of other characters, such as wide ones.
        num_framing = self._backend.num_special_tokens_to_add(False) if is_framed else 0
        return len(found) > text.num_marks + num_framing

    @cached_property
    def _chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self._backend, self.controls)

    def decode(self, token_ids: int | Sequence[int], skip_special_tokens: bool = False) -> str:
        """The text of some tokens. Ids past the vocabulary, from a padded model, have none."""
        ids = checked_token_ids("tokens", [token_ids] if isinstance(token_ids, int) else token_ids)
        if len(ids) < _MANY_TOKENS:
            return str(self._backend.decode(ids, skip_special_tokens=skip_special_tokens))
        return str(self._backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0])

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if isinstance(tokens, str):
            return self._backend.token_to_id(tokens)
        return [self._backend.token_to_id(each) for each in tokens]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        """Tokens as the vocabulary spells them, such as "Ġthe". None for an id that it lacks."""
        if isinstance(ids, int):
            return self._backend.id_to_token(ids)
        return [self._backend.id_to_token(each) for each in ids]

    def get_vocab(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def frame(self, num_texts: int) -> list[Slot]:
        """How special tokens and token types are laid around one text, or around a pair."""
        if self.is_absent:
            return [Slot(text, 0, 0) for text in range(num_texts)]
        found = self._backend.encode("a 0", "a 0" if num_texts == 2 else None)
        slots = map(Slot, found.sequence_ids, found.ids, found.type_ids)
        # A key for each special token, and one for all the tokens of a text.
        return [*{-1 - i if s.text is None else s.text: s for i, s in enumerate(slots)}.values()]

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text: its leading space included."""
        return self._bytes[token_id]

    def token_text(self, token_id: int) -> str:
        """`token_bytes` as text, with a replacement mark for part of a character."""
        return self._bytes[token_id].decode(errors="replace")

    def special_token(self, role: str) -> tuple[str | None, int | None]:
        token = self.special_tokens_map.get(role)
        return token, None if token is None else self._backend.token_to_id(token)


def is_conversation_list(messages: object) -> bool:
    """Whether this is a batch of conversations, and not one list of messages."""
    return isinstance(messages, list | tuple) and any(
        isinstance(first, list | tuple) for first in messages[:1]
    )


class TokenBytes(dict[int, bytes]):
    """The bytes that each token adds to a text, which may be part of a character.

    They are worked out on first use. An id that the tokenizer lacks has no bytes.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        decoder = tokenizer.decoder
        self._join = " ".join if decoder is None else decoder.decode
        self._byte_level = self._join(["a", "\u0100"]) == "a\0"
        self._byte_fallback = self._join(["a", "<0x41>"]).endswith("A")

    def __missing__(self, token_id: int) -> bytes:
        token = self._tokenizer.id_to_token(token_id)
        if token is None:
            return b""
        self[token_id] = spelling = self._spell(token)
        return spelling

    def _spell(self, token: str) -> bytes:
        if self._byte_level and all(letter in _BYTE_OF_LETTER for letter in token):
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders treat the ends of a text specially, so put the token between two others.
        text: str = self._join(["a", token, "a"])
        return text.removeprefix("a").removesuffix(self._join(["a", "a"])[1:]).encode()
