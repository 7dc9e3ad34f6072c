"""Finds a model's processor, and its settings in the files and the user's options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.checkpoint.config import Config
from stoker.errors import StartError
from stoker.models.multimodal import Tower
from stoker.multimodal.processors.base import BACKGROUND, Processor
from stoker.multimodal.processors.gemma3 import Gemma3Processor
from stoker.multimodal.processors.gemma4 import Gemma4Processor
from stoker.multimodal.processors.idefics3 import Idefics3Processor
from stoker.multimodal.processors.qwen import Qwen2Processor, Qwen3Processor

PROCESSORS: Mapping[str, type[Processor]] = {
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "idefics3": Idefics3Processor,
    "qwen2_5_vl": Qwen2Processor,
    "qwen3_vl": Qwen3Processor,
}
SCOPES = ("images_kwargs", "videos_kwargs")  # options within these are for one kind alone
# transformers 5 nests in the first file what it used to write to the other two.
COMBINED, IMAGES, VIDEOS = FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)


def has_settings(files: Mapping[str, Mapping[str, Any]]) -> bool:
    return IMAGES in files or "image_processor" in files.get(COMBINED, {})


@dataclass(frozen=True)
class ProcessorMaker:
    """Makes a model's processor, with the options of the start or those of a request."""

    tower: Tower
    model: Config
    files: Mapping[str, Mapping[str, Any]]  # those of `FILES` that the model has

    def make(self, *layers: Mapping[str, Any]) -> Processor:
        """A processor with these `mm_processor_kwargs`, the last first. Raises `StartError`."""
        kind = PROCESSORS[self.tower.family]
        options = [Config(each, "mm_processor_kwargs") for each in layers if each]
        for each in options:
            scoped = [key for scope in SCOPES for key in each.section(scope).values]
            for key in (*each.values, *scoped):
                if key not in (*kind.options, BACKGROUND) and (key not in SCOPES or key in scoped):
                    raise StartError(
                        f"mm_processor_kwargs has {key!r:.40}, but this model's options are "
                        f"{', '.join(kind.options)}."
                    )

        def settings(stored: Config, scope: str, defaults: Mapping[str, Any]) -> Config:
            values = {**kind.defaults, **defaults}
            for layer in (stored, *(x for each in options for x in (each, each.section(scope)))):
                given = {key: value for key, value in layer.values.items() if value is not None}
                values |= kind.normalised(Config(given, layer.source))
            return Config(values, stored.source + " with mm_processor_kwargs" * bool(options))

        images, videos = (
            self._stored("image_processor", IMAGES),
            self._stored("video_processor", VIDEOS),
        )
        if kind.shares_settings and not videos.values:
            videos = images
        return kind(
            self.tower,
            self.model,
            settings(images, SCOPES[0], {}),
            settings(videos, SCOPES[1], kind.video_defaults),
        )

    def _stored(self, section: str, file: str) -> Config:
        found = Config(self.files.get(COMBINED, {}), COMBINED).section(section)
        return found if found.values else Config(self.files.get(file, {}), file)
