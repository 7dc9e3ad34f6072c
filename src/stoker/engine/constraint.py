"""What the engine knows of a grammar: which tokens may come next."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Protocol


class Constraint(Protocol):
    """Follows one sequence's output. Masks are laid out as `Span.mask`, and are never changed."""

    @property
    def mask(self) -> array[int] | None:
        """For the next token. None while the output is free, as it is before a tool call."""

    @property
    def must_end(self) -> bool:
        """Whether `mask` allows nothing but an end."""

    def advance(self, token_ids: Sequence[int]) -> None:
        """Move past tokens that the masks allowed. Raises `RequestError` if it cannot go on."""

    def look_ahead(self, token_ids: Sequence[int]) -> list[array[int]]:
        """The mask after each of these tokens, without moving past them.

        It stops short of a token that is not allowed, or after which the output must end.
        While `mask` is None only their number counts: it stops short of a token that may bind.
        """
