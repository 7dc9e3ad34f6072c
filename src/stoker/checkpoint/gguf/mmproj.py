"""A GGUF model's vision tower, which llama.cpp's converter writes to a file of its own.

The file is presented as transformers has the tower: its config, its processor's settings and its
tensors, of which some are several of the file's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stoker.checkpoint.base import StoredWeights, WeightFiles
from stoker.checkpoint.config import GGUF, Config
from stoker.checkpoint.gguf.checkpoint import GgufCheckpoint
from stoker.checkpoint.gguf.keys import MAX_BLOCKS
from stoker.checkpoint.gguf.vocabulary import PREFIX
from stoker.checkpoint.tensors import FLOAT_BYTES, Tensor, TensorInfo
from stoker.errors import StartError

QWEN2_5, QWEN3 = "qwen2.5vl_merger", "qwen3vl_merger"
# By the model's architecture: the family that has its tower, and that one's `projector_type`.
TOWERS = {
    "qwen2vl": ("qwen2_5_vl", QWEN2_5),
    **dict.fromkeys(["qwen3vl", "qwen3vlmoe"], ("qwen3_vl", QWEN3)),
    **dict.fromkeys(["qwen35", "qwen35moe"], ("qwen3_5", QWEN3)),
}
_VISION = "clip.vision."
_SIZES = {
    "depth": "block_count",
    "hidden_size": "embedding_length",
    "num_heads": "attention.head_count",
    "out_hidden_size": "projection_dim",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
    "window_size": "window_size",
}
_PROCESSOR = {
    **{key: key for key in ("image_mean", "image_std")},
    **{key: f"image_{key}" for key in ("min_pixels", "max_pixels")},
}
# The tensors show the first two, and the converter takes the third from the decoder.
_OTHER_KEYS = (
    *("feed_forward_length", "image_size", "attention.layer_norm_epsilon"),
    *("is_deepstack_layers", "n_wa_pattern"),
)
_TOKENS = {"image": "image_pad", "video": "video_pad"}
_TOKENS |= {name: name for name in ("vision_start", "vision_end")}
_PATCHES = "patch_embed.proj"


class Mmproj(NamedTuple):
    """What the loader needs of a tower."""

    config: Config  # of the whole model
    processor: dict[str, Any]  # the settings that the file has
    weights: StoredWeights


def read_mmproj(file: GgufCheckpoint, model: GgufCheckpoint, config: Config) -> Mmproj:
    """`config` is the model's. Raises `StartError`."""
    architecture, stored = config.section(GGUF).text("architecture"), file.stored
    keys, (family, projector) = Config(file.metadata, file.name), TOWERS[architecture]
    if keys.values.get("clip.projector_type") != projector:
        raise keys.invalid("clip.projector_type", f'"{projector}" for this model')
    known = {_VISION + key for key in (*_SIZES.values(), *_PROCESSOR.values(), *_OTHER_KEYS)}
    for key in keys.values:
        if key.startswith(_VISION) and key not in known and keys.values[key]:
            raise keys.invalid(key, "absent, as stoker does not follow it")

    assert stored.tensors is not None
    vision = _vision_config(keys, stored.tensors)
    parts = dict(_parts(vision, stored.tensors))
    if unused := stored.tensors.keys() - {name for names in parts.values() for name in names}:
        raise StartError(f"{file.name} has {min(unused):.200}, which stoker cannot follow.")
    tensors = {name: _joined(file, [stored.tensors[x] for x in parts[name]]) for name in parts}
    is_quantised = any(each.dtype not in FLOAT_BYTES for each in tensors.values())

    rope = dict(config.section("rope_parameters").values)
    if isinstance(sections := model.metadata.get(f"{architecture}.rope.dimension_sections"), list):
        rope["mrope_section"] = sections[:3]  # a fourth is padding
    stacked = model.metadata.get(f"{architecture}.n_deepstack_layers", 0)
    if stacked != len(vision["deepstack_visual_indexes"]):
        raise keys.invalid(_VISION + "is_deepstack_layers", f"true {stacked} times for this model")
    values = {key: value for key, value in config.values.items() if key != GGUF} | {
        "model_type": family,
        "vision_config": vision,
        "rope_parameters": rope,
        "quantization_config": {"quant_method": "gguf"} if is_quantised else None,
        **_token_ids(model),
    }
    weights = StoredWeights(
        tensors, stored.problems, stored.download_bytes, lambda: _Renamed(stored.open(), parts)
    )
    return Mmproj(Config(values, file.name), _copied(keys, _PROCESSOR), weights)


def _copied(keys: Config, names: Mapping[str, str]) -> dict[str, Any]:
    return {
        name: keys.values[_VISION + key] for name, key in names.items() if keys.has(_VISION + key)
    }


def _vision_config(keys: Config, tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    depth = keys.count(_VISION + "block_count", maximum=MAX_BLOCKS)
    period = keys.count(_VISION + "n_wa_pattern", 1)
    if not isinstance(is_tapped := keys.values.get(_VISION + "is_deepstack_layers", []), list):
        raise keys.invalid(_VISION + "is_deepstack_layers", "a list")

    def rows(name: str) -> int | None:
        return math.prod(tensors[name].shape[:1]) if name in tensors else None

    return _copied(keys, _SIZES) | {
        "intermediate_size": rows("v.blk.0.ffn_gate.weight") or rows("v.blk.0.ffn_up.weight"),
        "num_position_embeddings": rows("v.position_embd.weight"),
        "deepstack_visual_indexes": [layer for layer, each in enumerate(is_tapped[:depth]) if each],
        "fullatt_block_indexes": [*range(period - 1, depth, period)],
        "tokens_per_second": 2,  # which no file has, and every published Qwen2.5-VL does
    }


def _token_ids(model: GgufCheckpoint) -> dict[str, int]:
    tokens, found = model.metadata.strings(PREFIX + "tokens"), {}
    for name, spelling in _TOKENS.items():
        if (token := tokens.find(f"<|{spelling}|>")) is None:
            raise StartError(f"{model.name} has no token <|{spelling}|>, which pictures need.")
        found[f"{name}_token_id"] = token
    return found


def _modules(vision: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> dict[str, str]:
    """The file's names for transformers' modules. Spaces part those that are joined."""
    is_gated, up, down = "v.blk.0.ffn_gate.weight" in tensors, "ffn_up", "ffn_down"
    first = tensors.get(f"v.blk.0.{down}.weight")
    if first and first.shape[:1] != (vision.get("hidden_size"),):  # as older converters had it
        up, down = down, up
    block = {"norm1": "ln1", "norm2": "ln2", "attn.proj": "attn_out"}
    if is_gated:
        block |= {"attn.qkv": "attn_q attn_k attn_v", "mlp.gate_proj": "ffn_gate"}
        block |= {"mlp.up_proj": up, "mlp.down_proj": down}
        merger = ("ln_q", "mlp.0", "mlp.2")
    else:
        block |= {"attn.qkv": "attn_qkv", "mlp.linear_fc1": up, "mlp.linear_fc2": down}
        merger = ("norm", "linear_fc1", "linear_fc2")
    modules = {_PATCHES: "v.patch_embd", "pos_embed": "v.position_embd"}
    modules |= zip((f"merger.{x}" for x in merger), ("v.post_ln", "mm.0", "mm.2"), strict=True)
    for layer in range(int(vision["depth"])):
        for module, names in block.items():
            modules[f"blocks.{layer}.{module}"] = " ".join(
                f"v.blk.{layer}.{x}" for x in names.split()
            )
    for number, layer in enumerate(vision["deepstack_visual_indexes"]):
        for module, name in zip(merger, ("norm", "fc1", "fc2"), strict=True):
            modules[f"deepstack_merger_list.{number}.{module}"] = f"v.deepstack.{layer}.{name}"
    return modules


def _parts(
    vision: Mapping[str, Any], tensors: Mapping[str, TensorInfo]
) -> Iterator[tuple[str, list[str]]]:
    """Each of transformers' tensors that the file has, with the names of its parts."""
    for module, names in _modules(vision, tensors).items():
        for suffix in ("weight", "bias"):
            parts = [f"{name}.{suffix}" for name in names.split()]
            if (module, suffix) == (_PATCHES, "weight"):
                parts.append(f"{parts[0]}.1")  # a kernel for each frame
            if all(part in tensors for part in parts):
                yield f"model.visual.{module}.{suffix}", parts


def _joined(file: GgufCheckpoint, parts: list[TensorInfo]) -> TensorInfo:
    """Kernels are stacked after their colours, and other parts follow each other."""
    dtype, shape = parts[0].dtype, parts[0].shape
    if not shape or any((each.dtype, each.shape) != (dtype, shape) for each in parts):
        raise StartError(
            f"In {file.name}, the parts of one matrix differ in type or shape: use an mmproj file "
            "as llama.cpp's converter wrote it."
        )
    if len(shape) == 4:
        return TensorInfo(dtype, (*shape[:2], len(parts), *shape[2:]))
    return TensorInfo(dtype, (len(parts) * shape[0], *shape[1:]))


class _Renamed:
    """The `WeightFiles` that have those tensors."""

    def __init__(self, files: WeightFiles, parts: Mapping[str, list[str]]) -> None:
        self.tensors, self.release, self._files, self._parts = (
            files.tensors,
            files.release,
            files,
            parts,
        )
        self.paths: set[Path] = set(files.paths)

    def read(self, name: str) -> Tensor:
        first, *_ = parts = [self._files.read(part) for part in self._parts[name]]
        if len(parts) == 1:
            return first
        arrays = [each.array for each in parts]
        joined = np.stack(arrays, axis=2) if first.array.ndim == 4 else np.concatenate(arrays)
        return Tensor(first.dtype, joined)
