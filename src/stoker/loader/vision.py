"""Decides whether a multimodal checkpoint's tower is loaded, and holds it against the files."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path

from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.graph.costs import flops_per_token
from stoker.loader.model import CheckedModel
from stoker.models.multimodal import VISION_MODULES, build_tower, has_tower, with_tower
from stoker.multimodal.encoder import EncoderCache
from stoker.multimodal.limits import MediaLimits
from stoker.multimodal.processors.registry import FILES, IMAGES, ProcessorMaker, has_settings
from stoker.multimodal.vision import Vision
from stoker.weights.binding import bind

log = logging.getLogger("stoker")

_AS_TEXT = "This multimodal checkpoint runs as a text model, since"
_NO_TOWER = f"{_AS_TEXT} it has no vision tower that stoker can load."


def check_encoder(
    args: EngineArgs, decoder: CheckedModel, *, config_alone: bool
) -> tuple[CheckedModel, CheckedModel, Vision] | None:
    """The decoder as it takes the tower's embeddings, the tower, and the settings for media.

    None if the model is to run as a text model. Raises `StartError`.
    """
    files, config = decoder.files, decoder.config
    tensors = decoder.weights.tensors if decoder.weights else None
    if tensors is not None:
        tensors = {
            name: info
            for name, info in tensors.items()
            if name.removeprefix("model.").partition(".")[0] in VISION_MODULES
        }
    if not has_tower(config):
        log.warning(_NO_TOWER)
        return None
    stored = files.optional_configs(FILES)
    if not (config_alone or has_settings(stored)):
        log.warning(f"{_AS_TEXT} it has no {IMAGES}.")
        return None
    try:
        if tensors == {} or (tower := build_tower(config)) is None:
            log.warning(_NO_TOWER)
            return None
        # --quantization is for the decoder: a tower is small, and its errors reach every token.
        binding = bind(tower.graph, config, tensors, None)
        if binding.problems:
            raise StartError(*binding.problems)
    except StartError as error:
        *others, last = error.problems
        raise StartError(*others, f"{last} --language-model-only leaves the tower out.") from None
    maker = ProcessorMaker(tower, config, stored)
    processor = maker.make(args.mm_processor_kwargs)
    if not any(args.limit_mm_per_prompt[kind] for kind in processor.placeholders):
        return None
    cache = EncoderCache(int(args.mm_processor_cache_gb * 2**30))
    vision = Vision(tower, maker, processor, _limits(args), cache, flops_per_token(decoder.graph))
    encoder = replace(
        decoder, role="encoder", graph=tower.graph, binding=binding, head_is_guess=False
    )
    return replace(decoder, graph=with_tower(decoder.graph, tower)), encoder, vision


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
