"""Finds a model's processor, and its settings in the files and the user's options."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.checkpoint.config import Config
from stoker.errors import StartError
from stoker.models.multimodal import Tower
from stoker.multimodal.processors.base import Processor
from stoker.multimodal.processors.gemma3 import Gemma3Processor
from stoker.multimodal.processors.gemma4 import Gemma4Processor
from stoker.multimodal.processors.idefics3 import Idefics3Processor

PROCESSORS: Mapping[str, type[Processor]] = {
    "gemma3": Gemma3Processor,
    "gemma4": Gemma4Processor,
    "idefics3": Idefics3Processor,
}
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

    def make(self, options: Mapping[str, Any]) -> Processor:
        """A processor with these `mm_processor_kwargs`. Raises `StartError`."""
        kind = PROCESSORS[self.tower.family]
        for key in options:
            if key not in kind.options:
                raise StartError(
                    f"mm_processor_kwargs has {key!r:.40}, but this model's options are "
                    f"{', '.join(kind.options)}."
                )

        def settings(section: str, file: str) -> Config:
            found = Config(self.files.get(COMBINED, {}), COMBINED).section(section)
            if not found.values:
                found = Config(self.files.get(file, {}), file)
            source = f"{found.source} with mm_processor_kwargs" if options else found.source
            given = {key: value for key, value in found.values.items() if value is not None}
            return Config({**kind.defaults, **given, **options}, source)

        images, videos = settings("image_processor", IMAGES), settings("video_processor", VIDEOS)
        return kind(self.tower, self.model, images, videos)
