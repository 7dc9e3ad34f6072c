"""The flags of `stoker bench serve`, `throughput` and `latency`, with vLLM's names and defaults."""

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
    if isinstance(value, tuple):  # as a script's parser has read them
        value = dict(zip(("input", "output"), value, strict=True))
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
_OF_REPLIES = "|".join([r"\w*output_len", "ignore_eos", "top_k", *_SAMPLING.split()])
_ROUTES = {
    "openai": "/completions",
    "vllm": "/completions",
    "openai-chat": "/chat/completions",
    "openai-decisions": "/decisions",
    "vllm-systemone": "/systemone",
}
# The flags that only some datasets follow.
_DATASET_FLAGS = {
    "random": "random_input_len input_len random_output_len random_range_ratio random_prefix_len "
    "prefix_len vocab_size",
    "custom": "custom_output_len skip_chat_template disable_shuffle oversample",
    "sharegpt": "sharegpt_output_len disable_shuffle oversample",
}


def _no_effect(name: str, reason: str) -> None:
    logging.getLogger("stoker").warning("%s has no effect: %s.", name, reason)


class DatasetArgs(Settings):
    """The flags that choose the requests of `stoker bench serve` and `throughput`."""

    dataset_name: str = option(types.choice(*_DATASET_FLAGS), "random", "The kind of prompts.")
    dataset_path: str | None = option(types.PATH, None, "The file of custom or sharegpt.")
    num_prompts: int = option(
        types.integer(-1), 1000, "How many requests. 0 or -1 takes all of a file."
    )
    random_input_len: int = option(types.COUNT, 1024, "Tokens in a prompt.", also="--input-len")
    random_output_len: int = option(types.COUNT, 128, "Tokens in a reply.")
    random_range_ratio: tuple[float, float] | None = option(
        _RATIOS, None, "Lengths vary evenly by up to this share, to either side."
    )
    random_prefix_len: int = option(
        types.integer(0), 0, "Shared tokens before each prompt.", also="--prefix-len"
    )
    custom_output_len: int = option(
        types.integer(-1), 256, "Tokens in a reply. -1 takes each line's output_tokens."
    )
    sharegpt_output_len: int | None = option(
        types.COUNT, None, "Tokens in a reply. By default, those of the file's reply."
    )
    output_len: int | None = option(types.COUNT, None, "Tokens in a reply, for any dataset.")
    skip_chat_template: bool = option(types.SWITCH, False, "Complete custom prompts as they are.")
    disable_shuffle: bool = option(types.SWITCH, False, "Send a file's prompts in its order.")
    oversample: bool = option(types.SWITCH, True, "Repeat them to reach --num-prompts.")

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        if (self.dataset_name == "random") != (self.dataset_path is None):
            raise StartError("--dataset-path and --dataset-name custom or sharegpt go together.")
        if self.dataset_name == "random" and self.num_prompts < 1:
            raise StartError("--num-prompts must be at least 1 for the random dataset.")
        others = {name for names in _DATASET_FLAGS.values() for name in names.split()}
        others -= set(_DATASET_FLAGS[self.dataset_name].split())
        for name in (name for name, value in keywords.items() if value is not None):
            if keyword_of(name) in others:
                _no_effect(name, f"the dataset is {self.dataset_name}")
            elif self.output_len and keyword_of(name) == f"{self.dataset_name}_output_len":
                _no_effect(name, "--output-len is set")


class BenchServeArgs(DatasetArgs):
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
        types.choice(*_ROUTES),
        "openai",
        "Ask for completions (openai, vllm), chats, or decisions in either dialect.",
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
    ignore_eos: bool = option(
        types.SWITCH, False, "Replies run to their length. Those to random prompts always do."
    )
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
        for name in (name for name, value in keywords.items() if value is not None):
            if not self.generates and re.fullmatch(_OF_REPLIES, keyword_of(name)):
                _no_effect(name, "a decision generates no reply")
            elif keyword_of(name) == "chat_template_kwargs" and self.route == "/completions":
                _no_effect(name, "completions have no chat template")
        for name in ("save_detailed", "result_filename", "label", "metadata"):
            if getattr(self, name) and not (self.save_result or self.append_result):
                _no_effect(f"--{name.replace('_', '-')}", "--save-result is not set")

    @property
    def route(self) -> str:
        """Under /v1. Custom prompts need the chat template, which only the server has."""
        needs_template = self.dataset_name == "custom" and not self.skip_chat_template
        route = _ROUTES[self.backend]
        return "/chat/completions" if route == "/completions" and needs_template else route

    @property
    def generates(self) -> bool:
        return self.route.endswith("/completions")

    @property
    def sends_text(self) -> bool:
        return self.route != "/completions" or self.dataset_name != "random"


class OfflineArgs(Settings):
    """The flags that `stoker bench throughput` and `latency` share."""

    n: int = option(types.COUNT, 1, "Replies to each prompt.")
    disable_detokenize: bool = option(types.SWITCH, False, "Make no text of the replies.")
    output_json: str | None = option(types.PATH, None, "Also write the figures to this file.")


class ThroughputArgs(OfflineArgs, DatasetArgs):
    """The flags of `stoker bench throughput`."""

    num_warmups: int = option(types.integer(0), 0, "Untimed requests, which leave no cache hits.")
    backend: str | None = option(
        types.choice("auto", "cpu", "triton", "torch", vllm="auto"),
        None,
        "The engine's flag, for which vllm means auto.",
    )

    def __init__(self, **keywords: Any) -> None:
        has_file = "dataset_path" in map(keyword_of, keywords)
        super().__init__(**{"dataset_name": "sharegpt" if has_file else "random"} | keywords)


class LatencyArgs(OfflineArgs):
    """The flags of `stoker bench latency`."""

    input_len: int = option(types.COUNT, 32, "Tokens in a prompt.")
    output_len: int = option(types.COUNT, 128, "Tokens in a reply.")
    batch_size: int = option(types.COUNT, 8, "Prompts in the batch.")
    use_beam_search: bool = option(types.SWITCH, False, "Search with --n beams, and do not sample.")
    num_iters_warmup: int = option(types.integer(0), 10, "Untimed runs of the batch.")
    num_iters: int = option(types.COUNT, 30, "Timed runs of the batch.")
