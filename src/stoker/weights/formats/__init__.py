"""One file for each `quant_method`, with a function `read(settings, dtype) -> Format`."""

from __future__ import annotations

import importlib

from stoker.checkpoint.config import Config
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.errors import StartError
from stoker.weights.formats.scheme import Format

METHODS = ("awq", "bitsandbytes", "compressed-tensors", "fp8", "gguf", "gptq", "modelopt", "mxfp4")
# Older writers name no method, and are known by these keys.
IMPLIED = {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes", "quant_algo": "modelopt"}


def stored_format(config: Config) -> Format | None:
    """What `config.json` says of quantisation. Raises `StartError` if that is not supported."""
    levels = (config, config.section("text_config"))
    keys = ("quantization_config", "compression_config")
    sections = (level.section(key) for key in keys for level in levels)
    settings = next((section for section in sections if section.values), None)
    if settings is None:
        return None
    implied = next((IMPLIED[key] for key in IMPLIED if settings.values.get(key)), None)
    method = settings.text("quant_method", implied).lower()
    method = "modelopt" if method.startswith("modelopt") else method
    if method not in METHODS:
        raise StartError(
            f"Checkpoints quantised with {method!r} are not supported: use one in 16 bits, "
            f"or in one of {', '.join(METHODS)}."
        )
    if config.has("expert_dtype"):  # where DeepSeek-V4 has it
        settings = settings.with_defaults(expert_dtype=config.values["expert_dtype"])
    dtypes = (level.text(key, "") for level in levels for key in ("dtype", "torch_dtype"))
    dtype = next((dtype for dtype in dtypes if dtype in FLOAT_BYTES), "bfloat16")
    module = importlib.import_module(f"{__name__}.{method.replace('-', '_')}")
    found: Format = module.read(settings, dtype)
    return found
