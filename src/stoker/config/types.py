"""The types of flag values. Each reads both the text of a command line and a Python value."""

from __future__ import annotations

import json
import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any, Literal

from stoker.errors import StartError, warn_once
from stoker.records import Record

TRUTH = {"true": True, "false": False}


class Unsupported(ValueError):
    """A value that is known, but cannot be served. Its text is the reason."""


class FlagType(Record):
    """How one flag's value is parsed, checked and described in errors and in `--help`."""

    placeholder: str  # stands for the value in --help
    expects: str  # completes "X must be ..."
    convert: Callable[[Any], Any]  # raises ValueError or TypeError
    words: Literal["none", "one", "many"] = "one"  # how many follow the flag
    if_alone: str = ""  # the value of a flag that may also stand without its word
    has_keys: bool = False  # `--flag.key value` sets one key
    # What follows if a flag that guards the server has no value. A blank is then an error.
    if_blank: str = ""

    def read(self, name: str, value: Any) -> Any:
        """The checked value. Raises `StartError`, which names the flag."""
        try:
            return self.convert(value)
        except Unsupported as why:
            raise StartError(f"{name} {value} is not supported: {why}.") from None
        except (ValueError, TypeError, OverflowError, RecursionError):
            raise StartError(f"{name} must be {self.expects}, not {value!r:.80}.") from None


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


def _boolean(value: Any) -> bool:
    if isinstance(value, str):
        value = TRUTH.get(value.strip().lower())
    _require(value in (True, False))
    return bool(value)


def _text(value: Any) -> str:
    text = os.fsdecode(value)
    _require(bool(text) and "\0" not in text)
    return text


def _path(value: Any) -> str:
    """Expands the `~` that no shell does: that of `--flag=~/x`, a config file or a keyword."""
    return os.path.expanduser(_text(value))  # noqa: PTH111 (Path would also rewrite "./x")


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _texts(value: Any) -> list[str]:
    return [_text(item) for item in _items(value)]


def _json_object(value: Any) -> dict[str, Any]:
    if is_dataclass(value):  # such as a `PoolerConfig`
        value = {key: each for key, each in vars(value).items() if each is not None}
    parsed = json.loads(value) if isinstance(value, str) else value
    _require(isinstance(parsed, Mapping))
    return dict(parsed)


def _renaming(value: Any) -> dict[str, str]:
    return {old: _text(new) for old, new in _json_object(value).items()}


def _whole(value: Any) -> int:
    """A whole number. `k m g t` are powers of 1000, and `K M G T` powers of 1024."""
    _require(not isinstance(value, bool))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return operator.index(value)
    if match := re.fullmatch(r"(\d+)([KMGT])", value.strip()):
        return int(match[1]) << 10 * (1 + "KMGT".index(match[2]))
    if match := re.fullmatch(r"(\d+)(?:\.(\d+))?([kmgt])", value.strip()):
        zeros = 3 * (1 + "kmgt".index(match[3]))
        return int(match[1] + (match[2] or "").ljust(zeros, "0")[:zeros])
    if re.search("[.eE]", value):
        _require(float(value).is_integer())
        return int(float(value))
    return int(value)


def integer(low: int, high: int | None = None) -> FlagType:
    def convert(value: Any) -> int:
        whole = _whole(value)
        _require(low <= whole < 2**63 if high is None else low <= whole <= high)
        return whole

    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    return FlagType("N", f"a whole number {span}", convert)


def number(expects: str, holds: Callable[[float], bool]) -> FlagType:
    def convert(value: Any) -> float:
        _require(not isinstance(value, bool))
        real = float(value)
        _require(math.isfinite(real) and holds(real))
        return real

    return FlagType("X", expects, convert)


def choice(*options: str, **synonyms: str) -> FlagType:
    """One of `options`, in any case. `synonyms` maps other names to them."""

    def convert(value: Any) -> str:
        name = str(value).lower().removeprefix("torch.")  # a torch.dtype counts as its name
        name = synonyms.get(name, name)
        _require(name in options)
        return name

    return FlagType("{" + ",".join(options) + "}", "one of " + ", ".join(options), convert)


def or_none(flag_type: FlagType, *words: str) -> FlagType:
    """`flag_type`, with each of `words` meaning that there is no value."""

    def convert(value: Any) -> Any:
        return None if str(value).lower() in words else flag_type.convert(value)

    return replace(flag_type, convert=convert)


def guard(flag_type: FlagType, if_blank: str) -> FlagType:
    """`flag_type` for a flag that protects the server, so that a blank value is an error."""
    return replace(flag_type, if_blank=if_blank)


SWITCH = FlagType("", "true or false", _boolean, words="none")
TEXT = FlagType("TEXT", "text that is not empty", _text)
MAYBE_EMPTY_TEXT = FlagType("TEXT", "text", os.fsdecode)
PATH = FlagType("PATH", "a name or a path", _path)
NAMES = FlagType("NAME...", "one or more names", _texts, words="many")
JSON = FlagType("JSON", 'a JSON object such as {"key": 1}', _json_object, has_keys=True)
RENAMING = replace(JSON, expects='a JSON object such as {"old": "new"}', convert=_renaming)
DRAFTS = replace(JSON, expects='a JSON object such as {"method": "none"} or {"method": "ngram"}')
COUNT = integer(1)
BYTES = FlagType("BYTES", "a number of bytes such as 500m or 4G", COUNT.convert)
BYTES_OR_ZERO = replace(BYTES, convert=integer(0).convert)
LENGTH = or_none(
    FlagType("N", "auto or a number of tokens such as 4096, 25.6k or 32K", COUNT.convert),
    "auto",
    "-1",
)
POSITIVE = number("a number above 0", lambda real: real > 0)
TIMEOUT = number("from 0.001 to 86400 seconds", lambda seconds: 0.001 <= seconds <= 86400)
FRACTION = number("a number above 0 and at most 1", lambda real: 0 < real <= 1)
# For flags whose value stoker does not use.
ANY = FlagType("VALUE", "anything", lambda value: value, has_keys=True)
ANY_LIST = FlagType("VALUE...", "anything", _items, words="many")


# The engine's flags, with the synonyms of vLLM and SGLang.

DTYPE = choice(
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
QUANTIZATION = choice(
    *("bitsandbytes", "fp8", "int8", "int6", "int4", "awq", "gptq", "compressed-tensors", "mxfp4"),
    *("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8", "gguf"),
    "moe_wna16",  # GPTQ or AWQ, whichever the checkpoint is
    auto_awq="awq",
    awq_marlin="awq",
    auto_gptq="gptq",
    gptq_marlin="gptq",
    compressed_tensors="compressed-tensors",
    gpt_oss_mxfp4="mxfp4",
)
CACHE_DTYPE = choice(
    *("auto", "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16"),
    fp8="fp8_e4m3",
    bf16="bfloat16",
    half="float16",
    fp16="float16",
)
LOAD_FORMAT = choice(
    *("auto", "safetensors", "gguf", "dummy", "bitsandbytes", "mistral"),
    hf="auto",
    fastsafetensors="safetensors",
    instanttensor="safetensors",
    runai_streamer="safetensors",
)
RANKS = integer(1, 1024)
_X86 = ("avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2")
_ARM = ("neon_bf16", "neon_dotprod", "neon")
_OWN = {"x86_64": _X86, "aarch64": _ARM, "arm64": _ARM}.get(os.uname().machine, ())
# The help is the same everywhere, but an error offers only this architecture's.
ISA = replace(
    choice("auto", *_X86, *_ARM, "portable"),
    expects=choice("auto", *_OWN, "portable").expects,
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
    return sorted({COUNT.convert(word) for word in words})


DEVICE = FlagType("DEVICE", "auto, cpu, cuda, cuda:N or mps", _device)
SIZES = FlagType("N...", "whole numbers of at least 1", _sizes, words="many")


def device_from_environment() -> Any:
    return DEVICE.read("STOKER_DEVICE", os.environ.get("STOKER_DEVICE") or "auto")


# The flags about images and video.

DEFAULT_MEDIA_COUNTS = {"image": 100, "video": 10}
# Beside a count. vLLM sizes the media of its trial run by them, and no request's.
_TRIAL_SIZES = ("num_frames", "width", "height", "length")


def _media_counts(value: Any) -> dict[str, int]:
    """A JSON object, perhaps with a `count` in each value, or the older `image=2,video=1`."""
    if isinstance(value, str) and re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", value):
        value = dict(re.findall(r"(\w+)=(\d+)", value))
    counts = {}
    for modality, given in JSON.convert(value).items():
        if modality not in (*DEFAULT_MEDIA_COUNTS, "audio"):
            raise ValueError
        options = dict(given) if isinstance(given, Mapping) else {"count": given}
        if (count := options.pop("count", None)) is not None:
            counts[modality] = integer(0).convert(count)
        for key in options:
            if key in _TRIAL_SIZES:
                why = "--mm-processor-kwargs sets the size of media, and so their memory"
            elif key == "allow_embeds":
                why = "media are never taken as embeddings"
            else:
                raise Unsupported(f"it has {modality}.{key}, which is neither count nor a size")
            warn_once(f"--limit-mm-per-prompt: {modality}.{key} has no effect: {why}.")
    return counts


def _media_hosts(value: Any) -> list[str]:
    names = (name.strip() for each in NAMES.convert(value) for name in each.split(","))
    hosts = [name.lower().strip("[]").removesuffix(".") for name in names]
    if not all(re.fullmatch(r"\*|[\w.-]+|[0-9a-f.]*(:[0-9a-f.]*){2,}", host) for host in hosts):
        raise ValueError
    return hosts


MEDIA_COUNTS = FlagType(
    "JSON", 'counts such as {"image": 4, "video": 0}', _media_counts, has_keys=True
)
MEDIA_HOSTS = FlagType(
    "HOST...",
    "host names or addresses, with no port",
    _media_hosts,
    words="many",
    if_blank="let requests fetch from any public host",
)
GIB = number("a number of GiB from 0", lambda real: real >= 0)


# Secrets, and the HTTP server's flags.


class Secret(FlagType):
    """A type whose error does not quote the value."""

    def read(self, name: str, value: Any) -> Any:
        try:
            return super().read(name, value)
        except StartError:
            raise StartError(f"{name} must be {self.expects}.") from None


class _Unshown(str):
    """Text that stays out of the `repr` of whatever holds it."""

    def __repr__(self) -> str:
        return "<hidden>"


def _matching(pattern: str, text: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, text, re.ASCII):
        return match
    raise ValueError


def _keys(value: Any) -> list[str]:
    """API keys, stripped: one read from a file often ends in a newline."""
    return [_matching("[ -~]+", os.fsdecode(key).strip())[0] for key in ANY_LIST.convert(value)]


def _token(value: Any) -> str | bool | None:
    """As the hub's client takes it: None for the user's login, and False for no token at all."""
    text = (str(value) if isinstance(value, bool) else os.fsdecode(value)).strip()
    if text.lower() in ("", "true", "false"):
        return False if text.lower() == "false" else None
    return _Unshown(_matching("[!-~]+", text)[0])


def _watermark_key(value: Any) -> str:
    digits = _matching(r"\d{1,20}", str(value).strip())[0]
    _require(int(digits) < 2**64)
    return _Unshown(int(digits))


def _watermark(value: Any) -> dict[str, Any]:
    config = {} if str(value).lower() == "false" else _json_object(value)
    if config.get("key") is not None:
        config["key"] = _Unshown(config["key"])
    return config


def _list_of(placeholder: str, expects: str, convert: Callable[[str], str]) -> FlagType:
    """A list type whose items are words, or one JSON list as in vLLM."""

    def convert_all(value: Any) -> list[str]:
        words = NAMES.convert(value)
        if len(words) == 1 and re.match(r'\s*\[\s*["\]]', words[0]):
            words = NAMES.convert(json.loads(words[0]))
        return [convert(word) for word in words]

    return FlagType(placeholder, expects, convert_all, words="many")


def _server_host(word: str) -> str:
    return _matching(r"(?:https?://)?(\*|(?:\*\.)?[\w.-]+)(?::\d+)?/?", word.lower())[1]


def _origin(word: str) -> str:
    origin = _matching(r"\*|null|[\w+.-]+://[\w.:\[\]-]*", re.sub(r"(?<!/)/$", "", word))[0]
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower())


def _prefix(value: Any) -> str | None:
    path = _matching(r"([\w.~@:+=,-]+(/|$))*", os.fsdecode(value).strip("/"))[0]
    return f"/{path}" if path else None


KEYS = Secret(
    "KEY...",
    "one or more keys, each one line of ASCII text that is not blank",
    _keys,
    words="many",
    if_blank="let anyone in without a key",
)
TOKEN = Secret("TOKEN", "one word of ASCII text", _token, if_alone="true")
PASSWORD = Secret("TEXT", TEXT.expects, TEXT.convert)
WATERMARK = guard(
    Secret("JSON", 'a JSON object such as {"key_file": "key"}', _watermark, has_keys=True),
    "leave all text unmarked",
)
WATERMARK_KEY = Secret("N", "a whole number from 0 to 2**64 - 1", _watermark_key)
SERVER_HOSTS = _list_of(
    "NAME...", "names such as llm.example.com, *.example.com or *", _server_host
)
ORIGINS = _list_of("ORIGIN...", "origins such as https://example.com, or *", _origin)
WORDS = _list_of("NAME...", "names, or a JSON list", lambda word: _matching(r"[\w*-]+", word)[0])
PREFIX = FlagType("PATH", "the start of a URL's path, such as /llm", _prefix)
