"""`fp8`: e4m3 weights, with a scale for each block, tensor or output. Experts may be in FP4."""

from __future__ import annotations

from stoker.checkpoint.config import Config
from stoker.weights.formats.fp4 import Fp4
from stoker.weights.formats.modelopt import NVFP4
from stoker.weights.formats.scaled import Grid, Scaled
from stoker.weights.formats.scheme import Format, Module, Scheme, except_listed
from stoker.weights.formats.settings import block_size, names, refuse_additions, unsupported

SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # both are multiplied in
DEEPSEEKS_SCALE = "scale"
MXFP4S = [
    Fp4("MXFP4", "weight", codes_dtype="int8", scale_name=name)
    for name in (DEEPSEEKS_SCALE, "weight_scale_inv")
]
SEMANTICS = "weight_scale_semantics"  # GPTQModel writes this, and divides by its scales
USUAL_BLOCK = (128, 128)  # in transformers, where the config names none


def read(settings: Config, dtype: str) -> Format:
    refuse_additions(settings)
    if settings.text("fmt", "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise unsupported(settings, "fmt", "e4m3")
    if settings.text(SEMANTICS, "inverse") != "inverse":
        raise unsupported(settings, SEMANTICS, "inverse")
    if settings.has("weight_block_size"):
        grids = [block_size(settings, "weight_block_size")]
        scale_names = [*SCALE_NAMES[::-1], DEEPSEEKS_SCALE]
    else:
        grids, scale_names = [(0, 0), (1, 0), USUAL_BLOCK], [*SCALE_NAMES]
    divides, has_fp8_inputs = settings.has(SEMANTICS), settings.has("activation_scheme")
    schemes = [
        Scaled("FP8", "e4m3", Grid(*grid, "float32"), name, divides, has_fp8_inputs)
        for grid in grids
        for name in scale_names
    ]
    spared = names(settings, "ignored_layers", "modules_to_not_convert")
    usual, of_experts = except_listed(schemes[0], spared), _four_bit_experts(settings)

    def foresee(module: Module) -> Scheme | None:
        scheme = usual(module)
        return of_experts[0] if scheme and of_experts and module.role == "expert" else scheme

    return Format(("fp8",), [*schemes, *of_experts], foresee)


def _four_bit_experts(settings: Config) -> list[Fp4]:
    """NVIDIA's editions of DeepSeek-V4 have experts in NVFP4, but for those of the draft head."""
    if (dtype := settings.text("expert_dtype", "fp8")) not in ("fp8", "fp4"):
        raise unsupported(settings, "expert_dtype", "fp8 and fp4")
    if not settings.has("moe_quant_algo"):
        return MXFP4S if dtype == "fp4" else []
    if settings.text("moe_quant_algo").upper() != "NVFP4":
        raise unsupported(settings, "moe_quant_algo", "NVFP4")
    return [NVFP4, *MXFP4S]
