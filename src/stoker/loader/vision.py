"""Decides whether a multimodal checkpoint's tower is loaded, and holds it against the files."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.backends.base import Backend
from stoker.checkpoint.config import GGUF, MMPROJ_ARCHITECTURES
from stoker.checkpoint.tensors import TensorInfo
from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.graph.costs import flops_per_token
from stoker.loader.component import Component, compile_component
from stoker.loader.memory import demand_of
from stoker.loader.model import CheckedModel
from stoker.machine import Memory, describe_bytes
from stoker.models.multimodal import VISION_MODULES, build_tower, has_tower, with_tower
from stoker.multimodal.encoder import EncoderCache
from stoker.multimodal.limits import MediaLimits
from stoker.multimodal.named import NamedMedia
from stoker.multimodal.processors.registry import (
    FILES,
    IMAGES,
    SCOPES,
    VIDEOS,
    ProcessorMaker,
    has_settings,
)
from stoker.multimodal.vision import Vision
from stoker.weights.binding import bind

log = logging.getLogger("stoker")

_AS_TEXT = "This multimodal checkpoint runs as a text model, since"
_NO_TOWER = f"{_AS_TEXT} it has no vision tower that stoker can load."
# The most of the memory that a tile's workspace takes, and of what the models leave.
_SHARE_OF_ALL, _SHARE_OF_REST = 1 / 8, 1 / 4
_LEAST_TILE_TOKENS = 2048


Seeing = tuple[CheckedModel, CheckedModel, Vision]


def check_encoder(args: EngineArgs, decoder: CheckedModel, *, config_alone: bool) -> Seeing | None:
    """The decoder as it takes the tower's embeddings, the tower, and the settings for media.

    None if the model is to run as a text model. Raises `StartError`.
    """
    if args.mmproj or decoder.config.has(GGUF):
        return _check_mmproj(args, decoder)
    if not has_tower(decoder.config):
        log.warning(_NO_TOWER)
        return None
    stored = decoder.files.optional_configs(FILES)
    if not (config_alone or has_settings(stored)):
        log.warning(f"{_AS_TEXT} it has no {IMAGES}.")
        return None
    tensors = decoder.weights.tensors if decoder.weights else None
    if tensors is not None:
        tensors = {
            name: info
            for name, info in tensors.items()
            if name.removeprefix("model.").partition(".")[0] in VISION_MODULES
        }
    return _check_tower(args, decoder, decoder, tensors, stored)


def _check_mmproj(args: EngineArgs, decoder: CheckedModel) -> Seeing | None:
    """A file that the user did not name cannot keep the model from starting."""
    from stoker.checkpoint.gguf.checkpoint import GgufCheckpoint
    from stoker.checkpoint.gguf.mmproj import read_mmproj

    model, architecture = decoder.files, decoder.config.section(GGUF).text("architecture", "")
    if not isinstance(model, GgufCheckpoint) or architecture not in MMPROJ_ARCHITECTURES:
        raise StartError(
            f"--mmproj is for GGUF models of the architectures {', '.join(MMPROJ_ARCHITECTURES)}: "
            "drop it, or for pictures serve the model's safetensors."
        )
    try:
        if (file := model.mmproj(args.mmproj)) is None:
            log.warning(f"{_AS_TEXT} no mmproj file is clearly its own: --mmproj names one.")
            return None
        config, settings, weights = read_mmproj(file, model, decoder.config)
        if weights.problems:
            raise StartError(*weights.problems)
        holder = replace(decoder, files=file, config=config, weights=decoder.weights and weights)
        stored = {IMAGES: settings, VIDEOS: {k: v for k, v in settings.items() if "image" in k}}
        return _check_tower(args, decoder, holder, weights.tensors, stored)
    except StartError as error:
        if args.mmproj or args.mm_processor_kwargs:
            raise
        log.warning(f"{_AS_TEXT} the mmproj file beside it cannot be used. {error.problems[0]}")
        return None


def _check_tower(
    args: EngineArgs,
    decoder: CheckedModel,
    holder: CheckedModel,  # the model whose files have the tower
    tensors: Mapping[str, TensorInfo] | None,
    stored: Mapping[str, Mapping[str, Any]],
) -> Seeing | None:
    config = holder.config
    try:
        if tensors == {} or (tower := build_tower(config)) is None:
            log.warning(_NO_TOWER)
            return None
        # --quantization is for the decoder: a tower is small, and its errors reach every token.
        binding = bind(tower.graph, config, tensors, None)
        if binding.problems:
            raise StartError(*binding.problems)
        mrope = tower.mrope(decoder.graph)
    except StartError as error:
        *others, last = error.problems
        raise StartError(*others, f"{last} --language-model-only leaves the tower out.") from None
    maker = ProcessorMaker(tower, config, stored)
    processor = maker.make(args.mm_processor_kwargs)
    if not any(args.limit_mm_per_prompt[kind] for kind in processor.placeholders):
        return None
    cache_bytes = int(args.mm_processor_cache_gb * 2**30)
    caches = EncoderCache(cache_bytes), NamedMedia(cache_bytes)
    token_flops = max(1, flops_per_token(decoder.graph))
    vision = Vision(tower, maker, processor, _limits(args), *caches, token_flops, mrope)
    encoder = replace(
        holder, role="encoder", graph=tower.graph, binding=binding, head_is_guess=False
    )
    return replace(decoder, graph=with_tower(decoder.graph, tower)), encoder, vision


def compile_encoder(
    args: EngineArgs, model: CheckedModel, vision: Vision, tile_tokens: int, backend: Backend
) -> Component:
    encoder = compile_component(args, model, vision.encoder_limits(tile_tokens), backend)
    return replace(encoder, output_cache_bytes=vision.cache.max_bytes)


def fit_tiles(
    args: EngineArgs, vision: Vision, components: list[Component], memory: Memory
) -> list[Component]:
    """The components, with a smaller largest tile if its workspace would crowd out the KV cache.

    Qwen's processors allow 16,384 tokens in a tile, which takes gigabytes of the plan even where
    only text is served. The user's own `max_pixels` is never lowered.
    """
    decoder, encoder, *others = components
    replicas, tokens = args.data_parallel_size, encoder.limits.max_outputs
    needed = encoder.footprint.workspace_bytes * replicas
    left = memory.available + needed - sum(demand_of(x, replicas).fixed_bytes for x in components)
    room = max(0, min(_SHARE_OF_ALL * memory.total, _SHARE_OF_REST * left))
    fitting = max(_LEAST_TILE_TOKENS, 1 << int(tokens * room / needed).bit_length() >> 1)
    if fitting >= tokens or not _may_shrink(vision, args):
        return components
    pixels = fitting * (vision.tower.cell * vision.tower.patch) ** 2
    log.warning(
        f"Pictures are scaled down to at most {pixels:,} pixels, since this model's largest would "
        f"take {describe_bytes(needed)} of memory: for more, give --mm-processor-kwargs max_pixels."
    )
    decoder = replace(decoder, limits=replace(decoder.limits, max_tile_tokens=fitting))
    return [
        decoder,
        compile_encoder(args, encoder.model, vision, fitting, encoder.backend),
        *others,
    ]


def _may_shrink(vision: Vision, args: EngineArgs) -> bool:
    options = args.mm_processor_kwargs
    given = {*options, *(key for scope in SCOPES for key in options.get(scope) or ())}
    return "max_pixels" in vision.processor.options and given.isdisjoint(["max_pixels", "size"])


def _limits(args: EngineArgs) -> MediaLimits:
    folder = None
    if (given := args.allowed_local_media_path) is not None:
        folder = Path(os.path.realpath(given))
        if not os.path.isdir(folder):  # noqa: PTH112 (pathlib raises where it may not look)
            raise StartError(f"--allowed-local-media-path {given} is not a folder.")
    return MediaLimits(
        args.max_media_bytes,
        args.max_media_pixels,
        args.max_video_frames,
        args.media_fetch_timeout,
        folder,
        args.allowed_media_domains,
    )
