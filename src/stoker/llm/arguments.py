"""The forms that arguments of `LLM`'s methods may take, such as one prompt or several."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from stoker.config.compat import MEDIA_IO_OPTIONS
from stoker.errors import RequestError, warn_once
from stoker.sampling_params import invalid

_HAS_PARTS = {"auto": None, "string": False, "openai": True}  # by a message's content format


def prompt_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def with_media_options(prompt: Any, options: Mapping[str, Any] | None) -> Any:
    """The prompt with a call's `mm_processor_kwargs`, over which its own win."""
    if not isinstance(options, Mapping | None):
        raise invalid("mm_processor_kwargs", "a dict", options)
    if not (options and isinstance(prompt, Mapping)):
        return prompt
    own = prompt.get("mm_processor_kwargs") or {}
    return {**prompt, "mm_processor_kwargs": {**options, **own}}


def media_options(
    media_io_kwargs: Mapping[str, Mapping[str, Any]] | None, options: Mapping[str, Any] | None
) -> dict[str, Any] | None:
    """`mm_processor_kwargs`, with the options that `media_io_kwargs` stands for."""
    if not isinstance(options, Mapping | None):
        raise invalid("mm_processor_kwargs", "a dict", options)
    given, own = media_io_kwargs or {}, {}
    if not (isinstance(given, Mapping) and all(isinstance(x, Mapping) for x in given.values())):
        raise invalid("media_io_kwargs", "a dict of dicts", given)
    for kind, keys in given.items():
        for key, value in keys.items():
            if key == "timeout":  # it changes no result
                warn_once("A timeout in media_io_kwargs has no effect: see --media-fetch-timeout.")
            elif (name := f"{kind}.{key}") not in MEDIA_IO_OPTIONS:
                raise RequestError(
                    f"media_io_kwargs has {name!r:.60}, and may have only "
                    f"{', '.join(MEDIA_IO_OPTIONS)}.",
                    "media_io_kwargs",
                )
            elif value != -1:  # which leaves the choice to the processor
                own[key] = value
    return {**own, **(options or {})} or None


def has_parts(content_format: str) -> bool | None:
    if content_format not in list(_HAS_PARTS):
        raise invalid("chat_template_content_format", " or ".join(_HAS_PARTS), content_format)
    return _HAS_PARTS[content_format]


def check_content_format(content_format: str) -> None:
    if has_parts(content_format) is not None:
        logging.getLogger("stoker").warning(
            "chat_template_content_format has no effect on chat: the template itself shows "
            "whether it reads text or parts."
        )


def one_each(name: str, given: object, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"{name} has {len(given)} entries for {count} prompts.", name)
    return given
