"""Decides whether a multimodal checkpoint's tower is loaded, and holds it against the files."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from stoker.checkpoint.config import Config
from stoker.checkpoint.files import ModelFiles
from stoker.checkpoint.tensors import TensorInfo
from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.models.multimodal import VISION_MODULES, Tower, build_tower
from stoker.multimodal.families import FILES, IMAGES, ProcessorMaker, has_settings
from stoker.multimodal.limits import Limits
from stoker.multimodal.processor import Processor
from stoker.weights.binding import Binding, bind

log = logging.getLogger("stoker")

_AS_TEXT = "This multimodal checkpoint runs as a text model, since"


@dataclass(frozen=True)
class CheckedVision:
    tower: Tower
    binding: Binding
    maker: ProcessorMaker
    processor: Processor  # with the options of the start
    limits: Limits

    @property
    def tile_tokens(self) -> int:
        """The most that one tile takes of a prompt."""
        return self.processor.max_patches // self.tower.cell**2


def check_vision(
    args: EngineArgs,
    files: ModelFiles,
    config: Config,
    tensors: Mapping[str, TensorInfo] | None,
    *,
    config_alone: bool,
) -> CheckedVision | None:
    """None if the model is to run as a text model. Raises `StartError`."""
    if tensors is not None:
        tensors = {
            name: info
            for name, info in tensors.items()
            if name.removeprefix("model.").partition(".")[0] in VISION_MODULES
        }
    stored = files.optional_configs(FILES)
    if not (config_alone or has_settings(stored)):
        log.warning(f"{_AS_TEXT} it has no {IMAGES}.")
        return None
    try:
        if tensors == {} or (tower := build_tower(config)) is None:
            log.warning(f"{_AS_TEXT} it has no vision tower that stoker can load.")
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
    return CheckedVision(tower, binding, maker, processor, _limits(args))


def _limits(args: EngineArgs) -> Limits:
    folder = None
    if (given := args.allowed_local_media_path) is not None:
        folder = Path(os.path.realpath(given))
        if not os.path.isdir(folder):  # noqa: PTH112 (pathlib raises where it may not look)
            raise StartError(f"--allowed-local-media-path {given} is not a folder.")
    return Limits(
        args.max_media_bytes,
        args.max_media_pixels,
        args.max_video_frames,
        args.media_fetch_timeout,
        folder,
        args.allowed_media_domains,
    )
