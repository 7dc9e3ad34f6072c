"""`gptq`: 4- or 8-bit weights stored as [in, out], with consecutive inputs in each word."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.config import Config
from stoker.checkpoint.quantized import INT4, UINT4, Quantization, Quantized, Window
from stoker.checkpoint.tensors import Tensor, transposed
from stoker.graph.roles import Role
from stoker.weights.formats.packing import codes_of, group_order, nibbles, num_words, reordered
from stoker.weights.formats.scheme import (
    Format,
    Headers,
    Part,
    Parts,
    StoredLayout,
    UnusableMatrix,
    except_listed,
    float_dtype,
)
from stoker.weights.formats.settings import ByModule, group_size, names, unsupported

ZERO_SHORTFALL = {"gptq": 1, "gptq_v2": 0}  # the first version stores each zero less one


def read(settings: Config, dtype: str) -> Format:
    if settings.flag("is_marlin_format"):
        raise unsupported(settings, "is_marlin_format", "false")
    roles: list[Role] = ["linear", "expert"]
    if settings.flag("lm_head"):
        roles.append("head")
    by_module = ByModule(settings, _scheme)
    usual = except_listed(by_module.usual, names(settings, "modules_to_not_convert"), roles)
    methods = "gptq", "moe_wna16"
    return Format(methods, _told_apart(by_module.schemes), by_module.foreseeing(usual))


def _scheme(settings: Config) -> Gptq:
    bits = settings.count("bits")
    symmetric = settings.flag("sym", bits == 8)  # without it, 4 bits go by the stored zeros
    if bits != 4 and (bits != 8 or not symmetric):
        raise unsupported(settings, "bits", "4, and 8 with sym")
    version_key = "checkpoint_format" if settings.has("checkpoint_format") else "format"
    version = settings.text(version_key, "gptq").lower()
    if version not in ZERO_SHORTFALL:
        raise unsupported(settings, version_key, " and ".join(ZERO_SHORTFALL))
    size = group_size(settings, 128)
    shuffled = size > 0 and settings.flag("desc_act") and not settings.flag("static_groups")
    return Gptq(bits, size, symmetric, shuffled, ZERO_SHORTFALL[version])


def _told_apart(schemes: Sequence[Gptq]) -> list[Gptq]:
    """Headers show only widths and groups, so each scheme covers all those of its width."""
    covering = (
        replace(
            scheme,
            symmetric=all(each.symmetric for each in schemes if each.bits == scheme.bits),
            shuffled=scheme.group_size > 0
            and any(each.shuffled for each in schemes if each.bits == scheme.bits),
        )
        for scheme in schemes
    )
    return list(dict.fromkeys(covering))


@dataclass(frozen=True)
class Gptq:
    """The `Scheme` of GPTQ's `qweight`, `qzeros`, `scales` and `g_idx`."""

    bits: int
    group_size: int
    symmetric: bool
    shuffled: bool
    zero_shortfall: int
    description = "GPTQ"

    def marks(self, headers: Headers) -> bool:
        return bool(headers("qweight") or headers("qzeros"))

    def layout(self, outputs: int, inputs: int, headers: Headers) -> StoredLayout:
        form = Quantization(
            "4bit" if self.bits == 4 else "int8",
            self.group_size,
            float_dtype(headers("scales"), "float16"),
            table=() if self.bits == 8 else INT4 if self.symmetric else UINT4,
            has_zeros=not self.symmetric,
            reordered=self.shuffled,
        )
        groups = form.num_groups(inputs)
        parts = {
            "qweight": Part("int32", (num_words(inputs, self.bits), outputs)),
            "qzeros": Part("int32", (groups, num_words(outputs, self.bits))),
            "scales": Part(form.scale_dtype, (groups, outputs)),
        }
        if self.shuffled or headers("g_idx"):
            parts["g_idx"] = Part("int32", (inputs,))

        def decode(parts: Parts, window: Window) -> Quantized:
            words = parts["qweight"].array[window.columns(32 // self.bits), window.rows]
            codes = codes_of(transposed(words), form, len(window.inputs))
            order = self._order(parts["g_idx"], form) if "g_idx" in parts else None
            return Quantized(
                codes if order is None else reordered(codes, form, order),
                Tensor(form.scale_dtype, parts["scales"].array.T),
                self._zeros(parts["qzeros"], outputs),
                order,
            )

        return StoredLayout(form, parts, decode, blanks=("bias",))

    def _zeros(self, stored: Tensor, outputs: int) -> NDArray[np.uint8] | None:
        # The ones were taken from whole words, so a zero of 0 has borrowed from its neighbour.
        ones = np.uint32(0xFFFFFFFF // (2**self.bits - 1) * self.zero_shortfall)
        words = stored.array.view(np.uint32) + ones
        zeros = (nibbles(words) if self.bits == 4 else words.view(np.uint8))[:, :outputs].T
        if self.symmetric and (zeros != 2 ** (self.bits - 1)).any():
            raise UnusableMatrix(
                "has zero points that are not symmetric: "
                "correct sym or checkpoint_format in config.json"
            )
        return None if self.symmetric else zeros

    def _order(self, groups: Tensor, form: Quantization) -> NDArray[np.int32] | None:
        order = group_order(groups.array, form)
        if order is None or not (self.shuffled or (np.diff(order) == 1).all()):
            raise UnusableMatrix(
                "has a g_idx that does not fit group_size and desc_act: correct them in config.json"
            )
        return order if self.shuffled else None
