"""The requests of `stoker bench serve`: random ones, or those of a file."""

from __future__ import annotations

import io
import json
import math
import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from stoker.cli.bench.client import Prompt
from stoker.cli.bench.load import RandomPrompts
from stoker.cli.bench_serve_options import BenchServeArgs
from stoker.errors import StartError

# The lengths of a ShareGPT conversation that vLLM takes, so that both measure the same load.
_MIN_TOKENS, _MAX_PROMPT_TOKENS, _MAX_TOKENS = 4, 1024, 2048


class Sample(NamedTuple):
    """A prompt, with the length of its reply."""

    prompt: Prompt
    output_tokens: int


class _Line(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]
    output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None


class _Turn(msgspec.Struct):
    value: str


class _Conversation(msgspec.Struct):
    conversations: list[_Turn] = []
    image: None = None  # media are refused, as the load would be another without them
    video: None = None


def samples(
    args: BenchServeArgs, source: random.Random, count_tokens: Callable[[str], int]
) -> list[Sample]:
    if args.dataset_path is None:
        return _random(args, source)
    path = args.dataset_path
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise StartError(f"Cannot read {path}: {error}; save it as UTF-8.") from None
    shuffle = (lambda _: None) if args.disable_shuffle else source.shuffle
    if args.dataset_name == "custom":
        found = list(_custom(args, text))
        shuffle(found)
    else:
        talks = [each.conversations for each in _parse(text, list[_Conversation], path)]
        pairs = [(turns[0].value, turns[1].value) for turns in talks if len(turns) > 1]
        shuffle(pairs)
        found = list(islice(_sharegpt(args, pairs, count_tokens), args.num_prompts))
    if not found:
        raise StartError(f"{path} holds no prompt that the {args.dataset_name} dataset can use.")
    return list(islice(cycle(found) if args.oversample else found, args.num_prompts))


def _random(args: BenchServeArgs, source: random.Random) -> list[Sample]:
    def lengths(mean: int, ratio: float) -> list[int]:
        low, high = max(1, math.floor(mean * (1 - ratio))), math.ceil(mean * (1 + ratio))
        return [source.randint(low, high) for _ in range(args.num_prompts)]

    input_ratio, output_ratio = args.random_range_ratio or (0, 0)
    maker = RandomPrompts(source, args.vocab_size, as_text=args.sends_text)
    prompts = maker.make(lengths(args.random_input_len, input_ratio), args.random_prefix_len)
    output_lengths = lengths(args.output_len or args.random_output_len, output_ratio)
    return list(map(Sample, prompts, output_lengths))


def _custom(args: BenchServeArgs, text: str) -> Iterator[Sample]:
    length = args.output_len or args.custom_output_len
    # Unlike `splitlines`, this keeps the line separators that a JSON string may hold.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            place = f"Line {number} of {args.dataset_path}"
            row = _parse(line, _Line, place)
            if length < 1 and row.output_tokens is None:
                raise StartError(f"{place} needs output_tokens, unless --output-len is given.")
            yield Sample(row.prompt, length if length > 0 else row.output_tokens)


def _sharegpt(
    args: BenchServeArgs, pairs: list[tuple[str, str]], count_tokens: Callable[[str], int]
) -> Iterator[Sample]:
    length = args.output_len or args.sharegpt_output_len
    for prompt, reply in pairs:
        if _MIN_TOKENS <= (prompt_tokens := count_tokens(prompt)) <= _MAX_PROMPT_TOKENS:
            output_tokens = length or count_tokens(reply)
            is_long_enough = length or output_tokens >= _MIN_TOKENS
            if is_long_enough and prompt_tokens + output_tokens <= _MAX_TOKENS:
                yield Sample(prompt, output_tokens)


def _parse(text: str, schema: Any, place: str) -> Any:
    try:
        return msgspec.convert(json.loads(text), schema, strict=False)
    except json.JSONDecodeError as error:
        raise StartError(
            f"{place} is not one JSON value: {error.msg}, at character {error.pos + 1}."
        ) from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise StartError(f"{place} is invalid: {error}.") from None
