"""Kinds of value that only the engine's flags have, with the synonyms of vLLM and SGLang."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any

from stoker.config import kinds

TOOL_CALL_PARSER = kinds.choice(
    *("auto", "hermes", "qwen3_xml", "llama3_json", "mistral", "gemma4", "openai"),
    qwen="hermes",
    qwen25="hermes",
    qwen3_coder="qwen3_xml",
    llama3="llama3_json",
    **{"gpt-oss": "openai"},
)
REASONING_PARSER = kinds.choice(
    *("auto", "none", "qwen3", "deepseek_r1", "mistral", "gemma4", "openai_gptoss"),
    **{"deepseek-r1": "deepseek_r1", "qwen3-thinking": "deepseek_r1", "gpt-oss": "openai_gptoss"},
)
DTYPE = kinds.choice(
    "auto",
    "bfloat16",
    "float16",
    "float32",
    bf16="bfloat16",
    half="float16",
    fp16="float16",
    float="float32",
    fp32="float32",
)
QUANTIZATION = kinds.choice(
    *("bitsandbytes", "fp8", "int8", "int4", "awq", "gptq", "compressed-tensors", "mxfp4"),
    awq_marlin="awq",
    gptq_marlin="gptq",
    compressed_tensors="compressed-tensors",
)
CACHE_DTYPE = kinds.choice(
    *("auto", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16"),
    fp8="fp8_e4m3",
    bf16="bfloat16",
    half="float16",
    fp16="float16",
)
LOAD_FORMAT = kinds.choice(
    *("auto", "safetensors", "dummy", "bitsandbytes"),
    hf="auto",
    fastsafetensors="safetensors",
    runai_streamer="safetensors",
)
RANKS = kinds.integer(1, 1024)
_X86 = ("avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2")
_ARM = ("neon_bf16", "neon_dotprod", "neon")
_OWN = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}.get(os.uname().machine, ())
# The help is the same everywhere, but an error offers only this architecture's.
ISA = replace(
    kinds.choice("auto", *_X86, *_ARM, "portable"),
    expects=kinds.choice("auto", *_OWN, "portable").expects,
)


def isa_from_environment() -> Any:
    return ISA.read("STOKER_ISA", os.environ.get("STOKER_ISA") or "auto")


def _device(value: Any) -> str:
    name = re.sub("^(gpu|rocm|hip)", "cuda", str(value).lower())
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError
    return name


def _sizes(value: Any) -> list[int]:
    words = re.findall(r"[^][(),'\s]+", str(value))
    return sorted({kinds.COUNT.convert(word) for word in words})


DEVICE = kinds.Kind("DEVICE", "auto, cpu, cuda, cuda:N or mps", _device)
SIZES = kinds.Kind("N...", "whole numbers of at least 1", _sizes, words="many")


def device_from_environment() -> Any:
    return DEVICE.read("STOKER_DEVICE", os.environ.get("STOKER_DEVICE") or "auto")
