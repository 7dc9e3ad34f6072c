"""Marks the control tokens that a template's source spells, whole or in pieces."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cache

from jinja2 import nodes

from stoker.text.templates.control_tokens import ControlTokens

# It stands before the first piece of what may become a token, such as the "<|" of
# `'<|' + role + '|>'`. It is a lone surrogate too, and no stand-in.
_JOINT = "\udbff"
_FIELD = re.compile(r"(\{\w*\}|%s)")  # of a format string
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython", "observation")


class Literals:
    """The control tokens in a template's string literals. Creating one marks them in the tree.

    A token counts as the template's only if its own strings and the usual roles can make it up.
    Otherwise `'<' ~ key ~ '>'` would let a request write any token, as the key of a schema.
    """

    def __init__(self, tree: nodes.Template, controls: ControlTokens) -> None:
        constants = [each for each in tree.find_all(nodes.Const) if isinstance(each.value, str)]
        passages = list(tree.find_all(nodes.TemplateData))
        texts = [each.value for each in constants] + [each.data for each in passages]
        pieces = {piece for text in texts for piece in _FIELD.split(text)[::2] if piece}
        self._controls = controls
        self._composed, self._openings = _compositions(controls.spellings, pieces)
        for constant in constants:
            constant.value = self._marked(constant.value)
        for passage in passages:
            passage.data = self._marked(passage.data)

    def settle(self, output: str) -> str:
        """Marks the tokens whose pieces have come together."""
        for token in self._composed:
            output = output.replace(_JOINT + token, self._controls.mark(token))
        return output.replace(_JOINT, "")

    def _marked(self, text: str) -> str:
        pieces = _FIELD.split(self._controls.mark(text))
        pieces[::2] = map(self._jointed, pieces[::2])
        return "".join(pieces)

    def _jointed(self, piece: str) -> str:
        opening = next(filter(piece.endswith, self._openings), None)
        return piece if opening is None else piece.removesuffix(opening) + _JOINT + opening


def _compositions(tokens: Collection[str], pieces: set[str]) -> tuple[list[str], list[str]]:
    """The tokens that are the end of one piece, whole others, and the start of a last one.

    And those ends. Both lists have the longest first.
    """
    longest = max(map(len, tokens), default=0)
    ends = {piece[-length:] for piece in pieces for length in range(1, longest)}
    starts = {piece[:length] for piece in pieces for length in range(1, longest)}
    whole = {each.lower() for each in (*pieces, *_ROLES)}

    @cache
    def can_finish(rest: str) -> bool:
        return rest in starts or any(
            rest[:cut].lower() in whole and can_finish(rest[cut:]) for cut in range(1, len(rest))
        )

    found = {
        (token, token[:cut])
        for token in tokens
        for cut in range(1, len(token))
        if token[:cut] in ends and can_finish(token[cut:])
    }
    composed, openings = {token for token, _ in found}, {opening for _, opening in found}
    return sorted(composed, key=len, reverse=True), sorted(openings, key=len, reverse=True)
