"""What the files of sentence-transformers and of the tokenizer say about a model's inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.config import MAX_COUNT, Config

TOKENIZER_CONFIG = "tokenizer_config.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
OLDER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

# For each `transformer_task`: the model's output, and the name under which the next module gets it.
OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}

# Each of these sets has the keys that are followed or that cannot change a result.
_LOADING = ("trust_remote_code", "revision", "cache_dir", "token", "local_files_only")
_SECTIONS = {
    ("model_args", "model_kwargs"): (
        *(*_LOADING, "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"),
        *("device_map", "use_safetensors"),
    ),
    ("config_args", "config_kwargs"): (*_LOADING, "use_cache"),
    ("tokenizer_args", "processor_kwargs"): (
        *(*_LOADING, "model_max_length", "truncation_side", "padding_side", "use_fast"),
    ),
}
_TRANSFORMER_KEYS = (
    *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
    *("module_output_name", "processing_kwargs", "unpad_inputs", "backend", "cache_dir"),
    *("query_length", "document_length"),  # `encode` and `predict` do not cut to these
    *(name for names in _SECTIONS for name in names),
)
_SIZE_KEYS = ("max_length", "truncation", "padding", "return_tensors")
_TEXT_KEYS = (
    *(*_SIZE_KEYS, "add_special_tokens", "return_token_type_ids", "return_attention_mask"),
    *("padding_side", "pad_to_multiple_of", "logits_to_keep"),
)
_CHAT_OPTIONS = (*_SIZE_KEYS, "chat_template", "add_generation_prompt", "restore_suffix")
_REFUSED_CHAT_OPTIONS = ("tools", "continue_final_message", "tokenizer_kwargs")


@dataclass(frozen=True)
class MessageFormat:
    """How a text becomes a message, for a model whose inputs go through its chat template."""

    has_parts: bool | None = None  # whether a content is a list; with None the template tells
    template: str | None = None  # a name or a text, in place of the default one
    add_generation_prompt: bool = False
    keeps_ending: bool = True  # what the template writes after the last text outlasts a cut
    variables: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class InputFormat:
    """How a pooling model's texts are prefixed, tokenized and truncated."""

    max_tokens: int = MAX_COUNT
    truncation_side: str = "right"
    pads_left: bool = False
    lower_case: bool = False
    has_special_tokens: bool = True
    has_token_types: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    messages: MessageFormat | None = None


def read_tokenizer_format(checkpoint: Checkpoint) -> InputFormat:
    """The input format of a model without modules, from its tokenizer's config."""
    return _of_tokenizer(_config(checkpoint, TOKENIZER_CONFIG))


def read_input_format(checkpoint: Checkpoint, model: Config, tasks: Collection[str]) -> InputFormat:
    """The input format of a sentence-transformers model.

    `model` is config_sentence_transformers.json. `tasks` are those that the modules allow.
    """
    config = _config(checkpoint, TRANSFORMER_CONFIG)
    if not config.values and not checkpoint.was_cached_without(OLDER_CONFIGS[0]):
        older = (
            Config(each, name) for name, each in checkpoint.optional_configs(OLDER_CONFIGS).items()
        )
        config = next(older, config)
    _allow(config, _TRANSFORMER_KEYS)
    for names, keys in _SECTIONS.items():
        for name in names:
            _allow(config.section(name), keys)
    _check_outputs(config, tasks)

    given = config.section("tokenizer_args" if config.has("tokenizer_args") else "processor_kwargs")
    tokenizer = _config(checkpoint, TOKENIZER_CONFIG)
    length = _length(given) or (config.has("max_seq_length") and config.count("max_seq_length"))
    found = _of_tokenizer(Config({**tokenizer.values, **given.values}, tokenizer.source))

    processing = config.section("processing_kwargs")
    text, common, chat = map(processing.section, ("text", "common", "chat_template"))
    messages = _messages(config.section("modality_config"), chat)
    for section in (text, common):
        _allow(section, _TEXT_KEYS)
    for section in (common, text, chat) if messages else (text, common):  # the last one decides
        length = section.count("max_length") if section.has("max_length") else length
        if section.values.get("truncation") in ("only_first", "only_second"):
            raise section.invalid("truncation", '"longest_first"')
    text = Config({**text.values, **common.values}, processing.source)
    prompts = _prompts(model)
    return replace(
        found,
        max_tokens=length or _length(tokenizer) or MAX_COUNT,
        lower_case=config.flag("do_lower_case"),
        has_special_tokens=text.flag("add_special_tokens", True) or messages is not None,
        has_token_types=text.flag("return_token_type_ids", found.has_token_types),
        prompts=prompts,
        default_prompt=prompts.get(model.text("default_prompt_name", ""), ""),
        messages=messages,
    )


def _config(checkpoint: Checkpoint, name: str) -> Config:
    return Config(checkpoint.optional_configs([name]).get(name, {}), name)


def _allow(config: Config, keys: Collection[str]) -> None:
    for key, value in config.values.items():
        if key not in keys and value not in (None, {}):
            raise config.invalid(key, "absent, since it is not supported")


def _length(tokenizer: Config) -> int | None:
    length = tokenizer.values.get("model_max_length")  # a huge one stands for none
    return length if type(length) is int and 0 < length <= MAX_COUNT else None


def _of_tokenizer(config: Config) -> InputFormat:
    if (side := config.text("truncation_side", "right")) not in ("left", "right"):
        raise config.invalid("truncation_side", '"left" or "right"')
    names = config.values.get("model_input_names")
    has_types = not isinstance(names, list) or "token_type_ids" in names
    pads_left = config.values.get("padding_side") == "left"
    return InputFormat(truncation_side=side, pads_left=pads_left, has_token_types=has_types)


def _check_outputs(config: Config, tasks: Collection[str]) -> None:
    if (task := config.text("transformer_task", "feature-extraction")) not in tasks:
        raise config.invalid("transformer_task", f"{' or '.join(tasks)} with these modules")
    if not config.has("modality_config"):
        return
    output, name = OUTPUTS[task]
    if config.text("module_output_name", name) != name:
        raise config.invalid("module_output_name", f'"{name}"')
    modalities = config.section("modality_config")
    if not (modalities.has("message") or modalities.has("text")):
        raise config.invalid("modality_config", "for text or for messages")
    used = modalities.section("message" if modalities.has("message") else "text")
    for key, expected in (("method", "forward"), ("method_output_name", output)):
        if used.values.get(key) not in (expected, [expected]):
            raise used.invalid(key, f'"{expected}"')


def _messages(modalities: Config, options: Config) -> MessageFormat | None:
    if not modalities.has("message"):
        return None
    forms, message = (
        {"auto": None, "flat": False, "structured": True},
        modalities.section("message"),
    )
    if message.text("format", "auto") not in forms:
        raise message.invalid("format", '"flat" or "structured"')
    for key in _REFUSED_CHAT_OPTIONS:
        if options.values.get(key):
            raise options.invalid(key, "absent, since it is not supported")
    others = options.values.keys() - {*_CHAT_OPTIONS, *_REFUSED_CHAT_OPTIONS}
    return MessageFormat(
        forms[message.text("format", "auto")],
        options.text("chat_template", "") or None,
        options.flag("add_generation_prompt"),
        options.flag("restore_suffix", True),
        {key: options.values[key] for key in others},
    )


def _prompts(model: Config) -> dict[str, str]:
    """The prompts by name. Any model has `query` and `document`, if only as empty texts."""
    stored = model.section("prompts")
    prompts = {name: stored.text(name, "") for name in ("query", "document", *stored.values)}
    if model.has("default_prompt_name") and model.text("default_prompt_name") not in prompts:
        raise model.invalid("default_prompt_name", "one of its prompts")
    return prompts
