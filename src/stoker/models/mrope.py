"""M-RoPE, by which Qwen's decoders know a token's place in a picture or a video."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import MAX_COUNT, Config
from stoker.graph.ops import Input, IntInput, Node, RopeTable

# A decoder's inputs for M-RoPE: the positions of text, and the whole rows of a picture's tokens.
ROPE_POSITIONS, ROPE_ROWS = "rope_positions", "rope_rows"


class MRope(NamedTuple):
    """RoPE in which each pair turns by a token's time, its row or its column.

    For text the three are equal, so only a picture's tokens need more than the plain table.
    """

    table: RopeTable
    axes: NDArray[np.intp]  # of each pair

    def rows(self, positions: NDArray[np.intp]) -> NDArray[np.float32]:
        """For [tokens, 3] positions. Angles are rounded to float32, as in the table."""
        frequencies = np.array(self.table.frequencies, np.float32)
        distinct, places = np.unique(positions, return_inverse=True)
        angles = np.outer(distinct.astype(np.float32), frequencies).astype(np.float64)
        own = places.reshape(positions.shape)[:, self.axes], np.arange(len(frequencies))
        waves = [(self.table.magnitude * wave(angles))[own] for wave in (np.cos, np.sin)]
        return np.concatenate(waves, axis=1, dtype=np.float32)


def with_mrope(node: Node) -> Node:
    """What takes the place of any node, in a graph whose pictures have M-RoPE."""
    if not isinstance(node, RopeTable):
        return node
    return Input(
        ROPE_ROWS, node.width, replace(node, positions=IntInput(ROPE_POSITIONS, "shifted"))
    )


def interleaved_axes(rope: Config, pairs: int) -> NDArray[np.intp]:
    """The axes take turns, and time has the pairs that are left over."""
    sections, turns, axes = _sections(rope, is_interleaved=True), *np.divmod(np.arange(pairs), 3)
    return np.where(turns < sections[axes], axes, 0)


def consecutive_axes(rope: Config, pairs: int) -> NDArray[np.intp]:
    if (sections := _sections(rope, is_interleaved=False)).sum() != pairs:
        raise rope.invalid("mrope_section", f"three numbers that add up to {pairs}")
    return np.arange(3).repeat(sections)


def _sections(rope: Config, *, is_interleaved: bool) -> NDArray[np.intp]:
    if rope.flag("mrope_interleaved", is_interleaved) != is_interleaved:
        raise rope.invalid("mrope_interleaved", f"{str(is_interleaved).lower()} in this family")
    match rope.values.get("mrope_section"):
        case [int(), int(), int()] as sizes if 0 <= min(sizes) <= max(sizes) <= MAX_COUNT:
            return np.array(sizes)
    raise rope.invalid("mrope_section", "three whole numbers")
