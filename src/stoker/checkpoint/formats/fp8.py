"""`fp8`: e4m3 weights, with a scale for each block, tensor or output."""

from __future__ import annotations

from stoker.checkpoint.config import Config
from stoker.checkpoint.formats.scaled import Grid, Scaled
from stoker.checkpoint.formats.scheme import Format, except_listed
from stoker.checkpoint.formats.settings import block_size, names, unsupported

SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # both are multiplied in


def read(settings: Config, dtype: str) -> Format:
    if settings.text("fmt", "e4m3") != "e4m3":
        raise unsupported(settings, "fmt", "e4m3")
    if settings.has("weight_block_size"):
        grid = Grid(*block_size(settings, "weight_block_size"), "float32")
        schemes = [Scaled("FP8", "e4m3", grid, name) for name in reversed(SCALE_NAMES)]
    else:
        grids = [Grid(outputs, 0, "float32") for outputs in (0, 1)]
        schemes = [Scaled("FP8", "e4m3", grid, name) for grid in grids for name in SCALE_NAMES]
    spared = names(settings, "ignored_layers", "modules_to_not_convert")
    return Format(("fp8",), schemes, except_listed(schemes[0], spared))
