"""The flags of vLLM and SGLang, retired ones too, that set a field of stoker's in another way.

Those that do nothing here are in `foreign_flags.txt`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stoker.config.flags import Translated
from stoker.config.parsers import REASONING_PARSER
from stoker.config.types import (
    COUNT,
    JSON,
    PATH,
    POSITIVE,
    SWITCH,
    TEXT,
    FlagType,
    Unsupported,
    choice,
    integer,
)

# Those of `media_io_kwargs` that a processor has too.
MEDIA_IO_OPTIONS = ("video.num_frames", "video.fps", "image.rgba_background_color")


def _switch(spelling: str, meaning: str, **fields: Any) -> Translated:
    """A switch that sets some fields, and does nothing when it is off."""
    return Translated(spelling, SWITCH, meaning, lambda on: fields if on else {})


def key_flag(spellings: str, flag_type: FlagType, field: str, key: str) -> Translated:
    """A flag that sets one key of a JSON flag."""
    dotted = f"--{field.replace('_', '-')}.{key}"
    return Translated(spellings, flag_type, dotted, lambda value: {field: {key: value}})


def _usual_markers(value: Any) -> dict[str, Any]:
    """The keys that say more than stoker does anyway."""
    given: dict[str, Any] = JSON.convert(value)
    given = {key: each for key, each in given.items() if each}  # a blank is vLLM's default
    parser = given.pop("reasoning_parser", None)
    usual = {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"}
    if usual | given != usual:
        raise Unsupported("the markers of reasoning are those of --reasoning-parser")
    return {"reasoning_parser": REASONING_PARSER.convert(parser)} if parser else {}


def _media_fields(value: Any) -> dict[str, Any]:
    """The fields that `--media-io-kwargs` stands for."""
    fields: dict[str, Any] = {}
    for kind, options in JSON.convert(value).items():
        for key, each in JSON.convert(options).items():
            if key == "max_filesize_mb":
                size = int(POSITIVE.convert(each) * 2**20)
                fields["max_media_bytes"] = max(size, fields.get("max_media_bytes", 0))
            elif (kind, key, each) == ("image", "image_mode", "RGB"):  # as always
                continue
            elif f"{kind}.{key}" not in MEDIA_IO_OPTIONS:
                raise Unsupported(
                    f"it has {kind}.{key}, and may have only max_filesize_mb, "
                    + ", ".join(MEDIA_IO_OPTIONS)
                )
            elif each != -1:  # which leaves the choice to the processor
                fields.setdefault("mm_processor_kwargs", {})[key] = each
    return fields


_DRAFTS, _GRAMMARS = "speculative_config", "structured_outputs_config"

_TASKS = {
    "auto": {},
    "generate": {"runner": "generate"},
    "embed": {"convert": "embed"},
    "classify": {"convert": "classify"},
    "score": {"runner": "pooling"},
}

ENGINE_FLAGS = (
    Translated(
        "--task", choice(*_TASKS, embedding="embed"), "--runner and --convert", _TASKS.__getitem__
    ),
    _switch("--is-embedding", "--runner pooling", runner="pooling"),
    _switch(
        "--disable-normalize-embedding",
        "--pooler-config.use_activation false",
        pooler_config={"use_activation": False},
    ),
    _switch("--use-ray", "--distributed-executor-backend ray", distributed_executor_backend="ray"),
    Translated(
        "--data-parallel-backend -dpb",
        choice("mp", "ray"),
        "--distributed-executor-backend, if ray",
        lambda name: {"distributed_executor_backend": name} if name == "ray" else {},
    ),
    Translated(
        "--expert-parallel-size --ep-size",
        COUNT,
        "--enable-expert-parallel, if above 1",
        lambda size: {"enable_expert_parallel": size > 1},
    ),
    _switch(
        "--disable-mm-preprocessor-cache", "--mm-processor-cache-gb 0", mm_processor_cache_gb=0
    ),
    Translated(
        "--enable-multimodal",
        SWITCH,
        "--language-model-only, if off",
        lambda on: {} if on else {"language_model_only": True},
    ),
    Translated(
        "--media-io-kwargs",
        replace(JSON, convert=_media_fields),
        "--mm-processor-kwargs for video.num_frames, video.fps and image.rgba_background_color; "
        "--max-media-bytes for max_filesize_mb",
        dict,
    ),
    Translated(
        "--media-url-max-file-size-mb",
        COUNT,
        "--max-media-bytes, in MiB",
        lambda size: {"max_media_bytes": size << 20},
    ),
    Translated(
        "--disable-radix-cache",
        SWITCH,
        "--no-enable-prefix-caching",
        lambda off: {"enable_prefix_caching": not off},
    ),
    Translated(
        "--disable-overlap-schedule",
        SWITCH,
        "--no-async-scheduling",
        lambda off: {"async_scheduling": not off},
    ),
    Translated(
        "--sampling-defaults",
        choice("model", "openai"),
        "--generation-config auto or vllm",
        lambda source: {"generation_config": "auto" if source == "model" else "vllm"},
    ),
    Translated(
        "--reasoning-config",
        replace(JSON, convert=_usual_markers),
        "--reasoning-parser, whose own markers hold; only <think> and </think> may be named",
        dict,
    ),
    key_flag("--rope-scaling", JSON, "hf_overrides", "rope_scaling"),
    key_flag("--rope-theta", POSITIVE, "hf_overrides", "rope_theta"),
    key_flag("--speculative-algorithm --spec-method", TEXT, _DRAFTS, "method"),
    key_flag(
        "--speculative-model --speculative-draft-model-path --speculative-draft-model --spec-model",
        PATH,
        _DRAFTS,
        "model",
    ),
    key_flag(
        "--num-speculative-tokens --speculative-num-steps --spec-tokens",
        COUNT,
        _DRAFTS,
        "num_speculative_tokens",
    ),
    Translated(
        "--speculative-num-draft-tokens",
        integer(2),
        "--speculative-config.num_speculative_tokens, plus one",
        lambda verified: {_DRAFTS: {"num_speculative_tokens": verified - 1}},
    ),
    key_flag("--speculative-draft-model-revision", TEXT, _DRAFTS, "revision"),
    key_flag("--speculative-draft-model-quantization", TEXT, _DRAFTS, "quantization"),
    key_flag("--ngram-prompt-lookup-min", COUNT, _DRAFTS, "prompt_lookup_min"),
    key_flag("--ngram-prompt-lookup-max", COUNT, _DRAFTS, "prompt_lookup_max"),
    key_flag(
        "--guided-decoding-disable-any-whitespace --constrained-json-disable-any-whitespace",
        SWITCH,
        _GRAMMARS,
        "disable_any_whitespace",
    ),
    key_flag(
        "--guided-decoding-disable-additional-properties",
        SWITCH,
        _GRAMMARS,
        "disable_additional_properties",
    ),
    key_flag("--constrained-json-whitespace-pattern", TEXT, _GRAMMARS, "whitespace_pattern"),
)

SERVICE_FLAGS = (
    Translated(
        "--disable-log-requests",
        SWITCH,
        "--no-enable-log-requests",
        lambda off: {"enable_log_requests": not off},
    ),
    Translated(
        "--enable-response-store",
        SWITCH,
        "--responses-store-bytes 0, if off",
        lambda on: {} if on else {"responses_store_bytes": 0},
    ),
)
