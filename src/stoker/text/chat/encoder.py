"""Tokenising a chat in which a request has spelt a control token, which must stay text."""

from __future__ import annotations

import os
from collections.abc import Iterator

import tokenizers
from tokenizers import AddedToken

from stoker.text.chat.control_tokens import ChatText, ControlTokens

_UNKNOWN = "\U0010fffd"  # no vocabulary has it


class ChatEncoder:
    """A twin of a tokenizer, in which the control tokens have names that no request can guess.

    It shares the model and every stage, so the text around a token is read as ever, and the
    spelling of a token as if there were no such token.
    """

    def __init__(self, backend: tokenizers.Tokenizer, controls: ControlTokens) -> None:
        self._twin = twin = tokenizers.Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added = backend.get_added_tokens_decoder()
        secret = os.urandom(16).hex()
        self._names = {
            token.content: f"<{secret}{key}>"
            for key, token in added.items()
            if token.content in controls.spellings
        }
        renamed = {key: self._renamed(token) for key, token in added.items()}
        twin.add_tokens(list(renamed.values()))
        self._ids = {twin.token_to_id(token.content): key for key, token in renamed.items()}
        # A vocabulary may hold a control token as a piece too, which the model then finds in text.
        self._pieces = {twin.model.token_to_id(each): each for each in self._names}

    def encode(self, text: ChatText) -> list[int]:
        """Without the tokens that the tokenizer lays around a text."""
        found = self._twin.encode_batch_fast(["".join(self._with_names(text))])[0].ids
        ids: list[int] = []
        for each in found:
            ids += self._spelt(each) if each in self._pieces else [self._ids.get(each, each)]
        return ids

    def _spelt(self, token_id: int) -> list[int]:
        """A letter at a time, unless it is the token that stands for an unknown character."""
        tokenize = self._twin.model.tokenize
        if [each.id for each in tokenize(_UNKNOWN)] == [token_id]:
            return [token_id]
        return [each.id for letter in self._pieces[token_id] for each in tokenize(letter)]

    def _with_names(self, text: ChatText) -> Iterator[str]:
        plain, end = str(text), 0
        for start, spelling in text.controls.find(text.marked):
            if start >= end and spelling in self._names:
                yield from (plain[end:start], self._names[spelling])
                end = start + len(spelling)
        yield plain[end:]

    def _renamed(self, token: AddedToken) -> AddedToken:
        if token.content not in self._names:
            return token
        name = self._names[token.content]
        return AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
