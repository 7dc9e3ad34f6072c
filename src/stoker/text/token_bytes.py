"""The exact bytes that a token adds to a text, which may be part of a character."""

from __future__ import annotations

import re

from tokenizers import Tokenizer

# Byte-level vocabularies write a printable Latin-1 byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenBytes(dict[int, bytes]):
    """By token id, worked out on first use. An id that the tokenizer lacks has no bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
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
