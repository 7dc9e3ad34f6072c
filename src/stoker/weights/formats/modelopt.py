"""`modelopt`: NVFP4, FP8 and their kin as NVIDIA's ModelOpt writes them, alone or mixed by layer.

Its settings are in `quantization_config`, or in `hf_quant_config.json`, which then prevails. The
checkpoint puts that file's `quantization` among the settings.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from stoker.checkpoint.config import Config
from stoker.weights.formats.fp4 import Fp4
from stoker.weights.formats.scaled import Grid, Scaled
from stoker.weights.formats.scheme import (
    Format,
    Headers,
    Module,
    Scheme,
    StoredLayout,
    UnusableMatrix,
    except_listed,
)
from stoker.weights.formats.settings import names, unsupported

MIXED = "MIXED_PRECISION"
NVFP4, MXFP4 = Fp4("NVFP4", "weight", "weight_scale_2"), Fp4("MXFP4", "weight")
W8A8 = partial(Scaled, "FP8", "e4m3", has_fp8_inputs=True)

# By `quant_algo`: the scheme, its `group_size`, and vLLM's name. Those of one scheme differ only
# in their activations. The AWQ, SQ and SVD kinds need more than a product with the stored matrix.
ALGORITHMS: dict[str, tuple[Scheme, int, str]] = {
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], (NVFP4, 16, "modelopt_fp4")),
    "FP8": (W8A8(Grid(0, 0, "float32")), 0, "fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": (W8A8(Grid(1, 0, "float32")), 0, "fp8"),
    "FP8_PB_WO": (Scaled("FP8", "e4m3", Grid(128, 128, "float32")), 128, "fp8"),
    "MXFP8": (Scaled("MXFP8", "e4m3", Grid(1, 32, "e8m0")), 32, "modelopt_mxfp8"),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], (MXFP4, 32, "modelopt_fp4")),
    "W8A16": (Scaled("W8A16", "int8", Grid(1, 0, "float32")), 0, "modelopt"),
}


def read(settings: Config, dtype: str) -> Format:
    if settings.has("quantization"):
        settings = Config(settings.section("quantization").values, "hf_quant_config.json")
    if not settings.has("quant_algo"):  # only the KV cache was calibrated
        return Format(("modelopt",), [], lambda _: None)
    if settings.text("quant_algo").upper() != MIXED:
        scheme, name = _algorithm(settings)
        spared = names(settings, "exclude_modules", "ignore")
        return Format(("modelopt", name), _schemes([scheme]), except_listed(scheme, spared))
    layers = settings.section("quantized_layers")
    by_module = {name: _algorithm(layers.section(name))[0] for name in layers.values}

    def foresee(module: Module) -> Scheme | None:
        """One entry may stand for all the experts of a layer."""
        owners = (name.rsplit(".", cut)[0] for cut in range(3) for name in module.names)
        return next(filter(None, map(by_module.get, owners)), None)

    return Format(("modelopt", "modelopt_mixed"), _schemes(by_module.values()), foresee)


def _schemes(named: Iterable[Scheme]) -> list[Scheme]:
    """All, since some published settings name only the chief one. The first wins a tie."""
    others = (scheme for scheme, _, _ in ALGORITHMS.values())
    return list(dict.fromkeys([*named, *others, TurnedExperts()]))


def _algorithm(settings: Config) -> tuple[Scheme, str]:
    if (found := ALGORITHMS.get(settings.text("quant_algo").upper())) is None:
        raise unsupported(settings, "quant_algo", ", ".join(ALGORITHMS))
    scheme, group_size, name = found
    if group_size and settings.count("group_size", group_size) != group_size:
        raise unsupported(settings, "group_size", f"{group_size} in {scheme.description}")
    if settings.flag("pre_quant_scale"):
        raise unsupported(settings, "pre_quant_scale", "matrices that take their inputs unscaled")
    return scheme, name


class TurnedExperts:
    """The `Scheme` that refuses gpt-oss's experts, which ModelOpt stacks as [in, out]."""

    description = ""

    def marks(self, headers: Headers) -> bool:
        return headers("weight_weight_scale") is not None

    def layout(self, outputs: int, inputs: int, headers: Headers) -> StoredLayout:
        raise UnusableMatrix(
            "has ModelOpt's transposed stack of experts, which is not supported: "
            "use the model's own checkpoint"
        )
