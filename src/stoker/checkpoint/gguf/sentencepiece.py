"""The two parts of a SentencePiece model that `tokenizers` cannot take as they are stored."""

from __future__ import annotations

import numpy as np

from stoker.checkpoint.gguf.vocabulary import PREFIX, TokenType, Vocabulary
from stoker.checkpoint.merges import merges_of


def merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    order = np.argsort(-vocabulary.scores, kind="stable")
    return merges_of(list(vocabulary.ids), order[vocabulary.types[order] == TokenType.NORMAL])


def read_charsmap(vocabulary: Vocabulary) -> bytes:
    """The normaliser's table, or nothing. A link that leads out of it would panic in a request."""
    key = PREFIX + "precompiled_charsmap"
    if not vocabulary.metadata.length(key):
        return b""
    if not _is_sound(charsmap := vocabulary.metadata.raw(key)):
        raise vocabulary.damaged(f"{key} is no table of characters")
    return charsmap


def _is_sound(charsmap: bytes) -> bool:
    """A table is a trie's size in bytes, the trie as a double array, and the texts of its leaves.

    A unit of 32 bits is a leaf (bit 31), with the place of its text, or else a node: a label in
    bits 0 to 7, whether it has a leaf in bit 8, and from bit 10 the offset of its 256 children,
    which bit 9 multiplies by 256.
    """
    size = int.from_bytes(charsmap[:4], "little")
    if not size or size % 1024 or 4 + size > len(charsmap):
        return False
    units, texts = np.frombuffer(charsmap, "<u4", size // 4, 4), charsmap[4 + size :]
    nodes = np.union1d([0], np.flatnonzero(units >> 31 == 0))
    children = nodes ^ (units[nodes] >> 10 << (units[nodes] >> 6 & 8))
    if children.max() >= len(units) or texts.decode(errors="ignore").encode() != texts:
        return False
    starts = units[children[units[nodes] >> 8 & 1 == 1]] & 0x7FFFFFFF
    return bool(np.isin(starts, np.flatnonzero(np.frombuffer(texts, "u1") >> 6 != 2)).all())
