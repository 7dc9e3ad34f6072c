"""The part of a picture that a tower reads at once, and its form as rows."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.models.multimodal import PATCH_INDEX, PATCH_ROPE, PATCH_X, PATCH_Y, PIXEL_VALUES, Tower

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Tile:
    """The pixels that the vision tower encodes in one step: a whole picture, a crop or a frame."""

    tower: Tower
    pixels: NDArray[np.uint8]  # [height, width, 3], in whole cells
    levels: NDArray[np.float32]  # [3, 256]: the tower's input for each value of each colour
    token_id: int  # what stands for it in the prompt, once for each cell

    @property
    def num_tokens(self) -> int:
        return self.num_patches // self.tower.cell**2

    @property
    def num_patches(self) -> int:
        return self.pixels.size // (3 * self.tower.patch**2)

    def digest(self) -> bytes:
        digest = hashlib.sha256(repr(self.pixels.shape).encode() + self.levels.tobytes())
        digest.update(np.ascontiguousarray(self.pixels).data)
        return digest.digest()

    def patches(self) -> dict[str, NDArray[Any]]:
        """The tower's inputs, with a value for each patch. Those of one cell are neighbours."""
        tower = self.tower
        cell, patch = tower.cell, tower.patch
        down, across = (side // (cell * patch) for side in self.pixels.shape[:2])
        values = np.stack([self.levels[c].take(self.pixels[..., c]) for c in range(3)])
        values = values.reshape(3, down, cell, patch, across, cell, patch)
        within = (0, 3, 6) if tower.colours_first else (3, 6, 0)
        rows = values.transpose(1, 4, 2, 5, *within).reshape(self.num_patches, -1)

        grid = np.indices((down * cell, across * cell)).reshape(2, down, cell, across, cell)
        y, x = grid.transpose(0, 1, 3, 2, 4).reshape(2, -1)
        inputs = {PIXEL_VALUES: rows, PATCH_X: x, PATCH_Y: y, PATCH_INDEX: x + tower.stride * y}
        if tower.frequencies:
            angles = [np.outer(axis, tower.frequencies) for axis in (x, y)]
            turns = [wave(angle) for angle in angles for wave in (np.cos, np.sin)]
            inputs[PATCH_ROPE] = np.concatenate(turns, axis=1, dtype=np.float32)
        return inputs
