"""A prompt that is given as its embeddings, which only a caller in this process can do."""

from __future__ import annotations

from collections.abc import Mapping
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.contracts.cache import PAGE_TOKENS
from stoker.errors import RequestError
from stoker.models.multimodal import INPUTS_EMBEDS
from stoker.records import Frozen

if TYPE_CHECKING:
    from stoker.contracts.batch import Runs


class EmbeddedPage(Frozen):
    """The `MultimodalItem` by which the prefix cache tells one page of rows from another."""

    start: int
    end: int
    key: bytes
    is_bidirectional: bool = False
    cost: int = 0
    rope_shift: int = 0


def read_embeddings(given: Any, width: int) -> tuple[list[EmbeddedPage], Mapping[str, Runs]]:
    """A request's `media` and `inputs`, from a tensor or an array. Raises `RequestError`."""
    if hasattr(given, "detach"):  # numpy reads neither bfloat16 nor a GPU's memory
        given = given.detach().cpu().float().numpy()
    if not (isinstance(given, np.ndarray) and given.dtype.kind == "f"):
        raise RequestError("prompt_embeds must be a tensor or an array of floats.", "prompt_embeds")
    if given.ndim == 3 and len(given) == 1:
        given = given[0]
    if given.shape[1:] != (width,) or not len(given):
        message = f"prompt_embeds must have the shape (tokens, {width}), not {given.shape}."
        raise RequestError(message, "prompt_embeds")
    rows = np.array(given, np.float32, order="C")  # a copy, as the caller may go on to change it
    if not np.isfinite(rows).all():
        raise RequestError("prompt_embeds must be finite.", "prompt_embeds")
    pages = []
    for start in range(0, len(rows), PAGE_TOKENS):
        page = rows[start : start + PAGE_TOKENS]
        pages.append(EmbeddedPage(start, start + len(page), blake2b(page.data).digest()))
    return pages, {INPUTS_EMBEDS: [(0, rows)]}
