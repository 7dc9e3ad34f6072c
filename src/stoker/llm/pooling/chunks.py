"""An input in chunks: cut before the model if it is too long, or after it for late chunking."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import takewhile

from stoker.errors import RequestError
from stoker.outputs import LateChunk, LateChunkingMetadata


def split(ids: list[int], others: Sequence[list[int]], context: int, name: str) -> list[list[int]]:
    """Chunks that fit the context, each wrapped as the whole is.

    The wrapping (special tokens, a prompt, a template) is what it shares with `others` at its ends.
    """
    start = num_shared([ids, *others])
    end = len(ids) - num_shared(map(reversed, [ids, *others]))
    room = context - len(ids) + end - start
    if 2 * room < context:
        raise RequestError(
            "An input is longer than the context, and its prompt and special tokens would fill "
            "more than half of each chunk; shorten it, or raise --max-model-len.",
            name,
        )
    head, text, tail = ids[:start], ids[start:end], ids[end:]
    return [head + text[at : at + room] + tail for at in range(0, len(text), room)]


def num_shared(runs: Iterable[Iterable[int]]) -> int:
    """The number of tokens that all the runs begin with."""
    return sum(1 for _ in takewhile(lambda x: len(set(x)) == 1, zip(*runs, strict=False)))


def late_chunks(offsets: Sequence[tuple[int, int]], size: int) -> LateChunkingMetadata:
    """Where each run of so many tokens lies. A token that is not of the text has an empty span."""
    chunks = []
    for first in range(0, len(offsets), size):
        own = offsets[first : first + size]
        edges = [edge for start, end in own if start < end for edge in (start, end)]
        characters = (min(edges), max(edges)) if edges else None
        chunks.append(LateChunk((first, first + len(own)), characters))
    return LateChunkingMetadata(size, len(offsets), chunks)
