"""The flags of `stoker bench serve`, with vLLM's names and defaults."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Callable
from typing import Any

from stoker.config import types
from stoker.config.compat import key_flag
from stoker.config.flags import keyword_of
from stoker.config.settings import Settings, option
from stoker.config.types import FlagType
from stoker.errors import StartError

_REAL = types.number("a number", lambda _: True)
_RATIO = types.number("a number from 0 to below 1", lambda ratio: 0 <= ratio < 1)
_PERCENTILE = types.number("from 0 to 100", lambda rank: 0 <= rank <= 100)
_METRIC = types.choice("ttft", "tpot", "itl", "e2el")


def _rate(value: Any) -> float:
    return math.inf if float(value) == math.inf else float(types.POSITIVE.convert(value))


def _ratios(value: Any) -> tuple[float, float]:
    if isinstance(value, dict) or str(value).lstrip().startswith("{"):
        given = types.JSON.convert(value)
        return _RATIO.convert(given.get("input")), _RATIO.convert(given.get("output"))
    return _RATIO.convert(value), _RATIO.convert(value)


def _commas(item: FlagType) -> FlagType:
    def convert(value: Any) -> list[Any]:
        words = value if isinstance(value, list) else str(value).split(",")
        return [item.convert(str(word).strip()) for word in words]

    return FlagType("A,B", f"values between commas, each {item.expects}", convert)


def _pairs(
    placeholder: str, pattern: str, read: Callable[[str], Any] = str, kind: type = FlagType
) -> FlagType:
    def convert(value: Any) -> dict[str, Any]:
        found = [re.fullmatch(pattern, word.strip()) for word in types.NAMES.convert(value)]
        if not all(found):
            raise ValueError
        return {each[1]: read(each[2]) for each in found if each}

    made: FlagType = kind(f"{placeholder}...", f"words like {placeholder}", convert, words="many")
    return made


_RATE = FlagType("X", "a number above 0, or inf", _rate)
_RATIOS = FlagType("X", f'{_RATIO.expects}, or {{"input": X, "output": X}}', _ratios)
_PAIR = r"([\w.-]+) *= *(.*)"
_SAMPLING = "temperature top_p min_p frequency_penalty presence_penalty repetition_penalty"
_ROUTES = {
    "openai": "/completions",
    "openai-chat": "/chat/completions",
    "openai-decisions": "/decisions",
    "vllm-systemone": "/systemone",
}
# The flags that only some datasets follow.
_DATASET_FLAGS = {
    "random": "random_input_len random_output_len random_range_ratio random_prefix_len vocab_size",
    "custom": "custom_output_len skip_chat_template disable_shuffle oversample",
    "sharegpt": "sharegpt_output_len disable_shuffle oversample",
}


class BenchServeArgs(Settings):
    """The flags of `stoker bench serve`."""

    compat_flags = tuple(
        key_flag(f"--{key.replace('_', '-')}", flag_type, "extra_body", key)
        for keys, flag_type in (
            (_SAMPLING, _REAL),
            ("top_k", types.integer(-1)),
            ("chat_template_kwargs", types.JSON),
        )
        for key in keys.split()
    )

    host: str = option(types.TEXT, "127.0.0.1", "The server's address.")
    port: int = option(types.integer(1, 65535), 8000, "The server's port.")
    base_url: str | None = option(types.TEXT, None, "The server, in place of both.", also="--url")
    backend: str = option(
        types.choice(*_ROUTES, vllm="openai"),
        "openai",
        "Ask for completions, chats, or decisions in either dialect.",
    )
    endpoint: str | None = option(types.TEXT, None, "The route. By default, that of --backend.")
    api_key: str | None = option(types.PASSWORD, None, "The key. By default, OPENAI_API_KEY.")
    header: dict[str, str] = option(
        _pairs("NAME=VALUE", _PAIR, kind=types.Secret), dict, "More headers for each request."
    )
    insecure: bool = option(types.SWITCH, False, "Do not check the server's certificate.")
    model: str | None = option(types.TEXT, None, "The model. By default, the server's first.")
    served_model_name: str | None = option(types.TEXT, None, "Its name in requests, if another.")
    extra_body: dict[str, Any] = option(
        types.JSON,
        dict,
        "More fields for each request. --temperature, --top-p, --top-k, --min-p, the three "
        "penalties and --chat-template-kwargs also set theirs.",
    )
    dataset_name: str = option(types.choice(*_DATASET_FLAGS), "random", "The kind of prompts.")
    dataset_path: str | None = option(types.PATH, None, "The file of custom or sharegpt.")
    num_prompts: int = option(types.COUNT, 1000, "How many requests to send.")
    random_input_len: int = option(types.COUNT, 1024, "Tokens in a prompt.", also="--input-len")
    random_output_len: int = option(types.COUNT, 128, "Tokens in a reply.")
    random_range_ratio: tuple[float, float] | None = option(
        _RATIOS, None, "Lengths vary evenly by up to this share, to either side."
    )
    random_prefix_len: int = option(types.integer(0), 0, "Shared tokens before each prompt.")
    custom_output_len: int = option(
        types.integer(-1), 256, "Tokens in a reply. -1 takes each line's output_tokens."
    )
    sharegpt_output_len: int | None = option(
        types.COUNT, None, "Tokens in a reply. By default, those of the file's reply."
    )
    output_len: int | None = option(types.COUNT, None, "Tokens in a reply, for any dataset.")
    ignore_eos: bool = option(
        types.SWITCH, False, "Replies run to their length. Those to random prompts always do."
    )
    skip_chat_template: bool = option(types.SWITCH, False, "Complete custom prompts as they are.")
    disable_shuffle: bool = option(types.SWITCH, False, "Send a file's prompts in its order.")
    oversample: bool = option(types.SWITCH, True, "Repeat them to reach --num-prompts.")
    vocab_size: int = option(types.COUNT, 30000, "Token ids in prompts stay below this.")
    seed: int = option(types.integer(0), 0, "Seeds the prompts, their lengths and their times.")
    request_rate: float = option(_RATE, math.inf, "Requests a second; inf sends all at once.")
    burstiness: float = option(
        _RATE, 1.0, "The shape of the gaps' gamma distribution: 1 is Poisson, and inf is even."
    )
    max_concurrency: int | None = option(types.COUNT, None, "The most requests in flight.")
    probe_request_rate: float = option(
        types.number("0 or more", lambda rate: rate >= 0),
        0.0,
        "One-token requests a second, sent beside the load and reported apart.",
    )
    num_warmups: int = option(types.integer(0), 0, "Untimed requests, with prompts of their own.")
    ready_check_timeout_sec: int = option(types.integer(0), 0, "Wait so long for the server.")
    timeout: float = option(
        types.TIMEOUT, 21600, "Seconds of silence after which a request has failed."
    )
    percentile_metrics: list[str] | None = option(
        _commas(_METRIC), None, "Those to report, of ttft, tpot, itl and e2el. By default, three."
    )
    metric_percentiles: list[float] | None = option(
        _commas(_PERCENTILE), None, "The percentiles to report. By default, 99."
    )
    goodput: dict[str, float] = option(
        _pairs("ttft:MS", "(ttft|tpot|e2el):(.*)", types.POSITIVE.convert),
        dict,
        "Also report the rate of requests within these limits on ttft, tpot and e2el.",
    )
    disable_tqdm: bool = option(types.SWITCH, False, "Show no progress bar.")
    save_result: bool = option(types.SWITCH, False, "Write the figures to a JSON file.")
    append_result: bool = option(types.SWITCH, False, "Add them to that file, as one more line.")
    save_detailed: bool = option(types.SWITCH, False, "Also write each request's figures.")
    result_dir: str = option(types.PATH, ".", "The folder of that file.")
    result_filename: str | None = option(
        types.PATH,
        None,
        "Its name. By default, made of the label, the load, the model and the time.",
    )
    label: str | None = option(types.TEXT, None, "A label for the file. By default, --backend.")
    metadata: dict[str, str] = option(_pairs("KEY=VALUE", _PAIR), dict, "More keys for the file.")

    __repr__ = object.__repr__  # the usual one would show the key

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        route = f"/v1{_ROUTES[self.backend]}"
        address = (self.base_url or "").rstrip("/") + (self.endpoint or route)
        if not address.endswith(route):
            raise StartError(f"With --backend {self.backend}, --endpoint must end in {route}.")
        if (self.dataset_name == "random") != (self.dataset_path is None):
            raise StartError("--dataset-path and --dataset-name custom or sharegpt go together.")
        others = {name for names in _DATASET_FLAGS.values() for name in names.split()}
        others -= set(_DATASET_FLAGS[self.dataset_name].split())
        for name, value in keywords.items():
            if value is not None and keyword_of(name) in others:
                notice = f"{name} has no effect: the dataset is {self.dataset_name}."
                logging.getLogger("stoker").warning(notice)
        for name in ("save_detailed", "result_filename", "label", "metadata"):
            if getattr(self, name) and not (self.save_result or self.append_result):
                notice = f"--{name.replace('_', '-')} has no effect: --save-result is not set."
                logging.getLogger("stoker").warning(notice)

    @property
    def route(self) -> str:
        """Under /v1. Custom prompts need the chat template, which only the server has."""
        needs_template = self.dataset_name == "custom" and not self.skip_chat_template
        is_chat = self.backend == "openai" and needs_template
        return _ROUTES["openai-chat" if is_chat else self.backend]

    @property
    def generates(self) -> bool:
        return self.route.endswith("/completions")

    @property
    def sends_text(self) -> bool:
        return self.backend != "openai" or self.dataset_name != "random"
