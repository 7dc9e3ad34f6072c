"""The part of a picture that a tower reads at once, and its form as rows."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.models.multimodal import (
    PATCH_INDEX,
    PATCH_X,
    PATCH_Y,
    PIXEL_VALUES,
    WINDOW_FIRST,
    WINDOW_LAST,
    Tower,
)

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Tile:
    """The pixels that attend to each other in the tower: a picture, a crop or a few frames."""

    tower: Tower
    pixels: NDArray[np.uint8]  # [height, width, 3] in whole cells, or a stack of `tower.frames`
    levels: NDArray[np.float32]  # [3, 256]: the tower's input for each value of each colour
    token_id: int  # what stands for it in the prompt, once for each cell
    # Set if M-RoPE counts from the same origin as in the tile before: its place on the time axis.
    time: int | None = None

    @property
    def grid(self) -> tuple[int, int]:
        """Its cells, down and across."""
        (height, width), side = self.pixels.shape[-3:-1], self.tower.cell * self.tower.patch
        return height // side, width // side

    @property
    def num_tokens(self) -> int:
        down, across = self.grid
        return down * across

    @property
    def num_patches(self) -> int:
        return self.num_tokens * self.tower.cell**2

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(repr((self.pixels.shape, self.time)).encode())
        digest.update(self.levels.tobytes())
        digest.update(np.ascontiguousarray(self.pixels).data)
        return digest.digest()

    def patches(self) -> dict[str, NDArray[Any]]:
        """The tower's inputs, with a value for each patch.

        Those of one cell are neighbours, and so are the cells of one window.
        """
        tower, (down, across) = self.tower, self.grid
        cell, windows = tower.cell, self._windows()
        order = windows.argsort(kind="stable")
        places = np.indices((down * cell, across * cell)).reshape(2, down, cell, across, cell)
        y, x = places.transpose(0, 1, 3, 2, 4).reshape(2, len(order), -1)[:, order].reshape(2, -1)
        inputs: dict[str, NDArray[Any]] = {PIXEL_VALUES: self._pixel_rows(order)}
        inputs |= {PATCH_X: x, PATCH_Y: y, PATCH_INDEX: x + tower.stride * y}
        if tower.window:
            own = windows[order].repeat(cell**2)
            inputs[WINDOW_FIRST] = own.searchsorted(own)
            inputs[WINDOW_LAST] = own.searchsorted(own, "right") - 1
        return inputs | tower.place_inputs(y, x)

    def in_reading_order(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """The tower's output, which has the order of `patches`, with the cells row by row."""
        if not self.tower.window:
            return rows
        return rows[self._windows().argsort(kind="stable").argsort()]

    def _windows(self) -> NDArray[np.intp]:
        """A number for the window of each cell."""
        y, x = np.indices(self.grid).reshape(2, -1) // (self.tower.window or self.num_tokens)
        return np.asarray(y * self.grid[1] + x)

    def _pixel_rows(self, order: NDArray[np.intp]) -> NDArray[np.float32]:
        tower, (down, across) = self.tower, self.grid
        cell, patch = tower.cell, tower.patch
        pixels = self.pixels.reshape(-1, down, cell, patch, across, cell, patch, 3)
        rows = np.empty((self.num_patches, 3, tower.frames, patch**2), np.float32)
        for colour, levels in enumerate(self.levels):
            cells = pixels[..., colour].transpose(1, 4, 2, 5, 0, 3, 6).reshape(len(order), -1)
            # A still picture is every one of the frames.
            rows[:, colour] = levels.take(cells[order]).reshape(len(rows), -1, patch**2)
        return (rows if tower.colours_first else rows.transpose(0, 2, 3, 1)).reshape(len(rows), -1)
