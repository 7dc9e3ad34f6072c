"""`fp8`: e4m3 weights, with a scale for each block, tensor or output."""

from __future__ import annotations

from stoker.checkpoint.config import Config
from stoker.weights.formats.scaled import Grid, Scaled
from stoker.weights.formats.scheme import Format, except_listed
from stoker.weights.formats.settings import block_size, names, refuse_additions, unsupported

SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # both are multiplied in
SEMANTICS = "weight_scale_semantics"  # GPTQModel writes this, and divides by its scales
USUAL_BLOCK = (128, 128)  # in transformers, where the config names none


def read(settings: Config, dtype: str) -> Format:
    refuse_additions(settings)
    if settings.text("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise unsupported(settings, "fmt", "e4m3")
    for key, usual in (("expert_dtype", "fp8"), (SEMANTICS, "inverse")):
        if settings.text(key, usual) != usual:
            raise unsupported(settings, key, usual)
    if settings.has("weight_block_size"):
        grids, scale_names = [block_size(settings, "weight_block_size")], SCALE_NAMES[::-1]
    else:
        grids, scale_names = [(0, 0), (1, 0), USUAL_BLOCK], SCALE_NAMES
    schemes = [
        Scaled("FP8", "e4m3", Grid(*grid, "float32"), name, divides=settings.has(SEMANTICS))
        for grid in grids
        for name in scale_names
    ]
    spared = names(settings, "ignored_layers", "modules_to_not_convert")
    return Format(("fp8",), schemes, except_listed(schemes[0], spared))
