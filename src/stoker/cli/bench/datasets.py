"""The requests of `stoker bench serve` and `throughput`: random ones, or those of a file."""

from __future__ import annotations

import io
import json
import logging
import math
import random
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from stoker.cli.bench.client import Prompt
from stoker.cli.bench.load import RandomPrompts
from stoker.cli.bench_options import DatasetArgs
from stoker.errors import StartError

# The lengths of a ShareGPT conversation that vLLM takes, so that both measure the same load.
_MIN_TOKENS, _MAX_PROMPT_TOKENS, _MAX_TOKENS = 4, 1024, 2048
_SHAPES = {
    "custom": 'Each line must be like {"prompt": "Hello", "output_tokens": 8}.',
    "sharegpt": 'It must be like [{"conversations": [{"value": "Hello"}, {"value": "Hi"}]}].',
}

CountTokens = Callable[[str], int]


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
    image: Any = None
    video: Any = None


class Dataset:
    """A source of samples. Its file is read and checked at once, before any model is needed."""

    def __init__(self, args: DatasetArgs, source: random.Random) -> None:
        self._args, self._random = args, source
        self._rows: list[Any] = []  # samples, or for ShareGPT the texts of a prompt and its reply
        if args.dataset_path is not None:
            read = self._lines if args.dataset_name == "custom" else self._first_turns
            self._rows = list(read(_text_of(args.dataset_path)))
        if not args.disable_shuffle:
            source.shuffle(self._rows)

    def samples(self, prompts: RandomPrompts, count_tokens: CountTokens) -> list[Sample]:
        args, name = self._args, self._args.dataset_name
        if name == "random":
            return self._made_by(prompts)
        usable = self._rows if name == "custom" else self._of_usual_length(count_tokens)
        found = list(islice(usable, args.num_prompts if args.num_prompts > 0 else None))
        if not found:
            raise StartError(
                f"{args.dataset_path} holds no prompt that --dataset-name {name} takes."
            )
        if len(found) >= args.num_prompts:
            return found
        outcome = "repeats may hit the prefix cache" if args.oversample else "no more are sent"
        notice = (
            f"{args.dataset_path} gives {len(found)} of {args.num_prompts} prompts, so {outcome}."
        )
        logging.getLogger("stoker").warning(notice)
        return list(islice(cycle(found), args.num_prompts)) if args.oversample else found

    def _made_by(self, prompts: RandomPrompts) -> list[Sample]:
        args = self._args

        def lengths(mean: int, ratio: float) -> list[int]:
            low, high = max(1, math.floor(mean * (1 - ratio))), math.ceil(mean * (1 + ratio))
            return [self._random.randint(low, high) for _ in range(args.num_prompts)]

        input_ratio, output_ratio = args.random_range_ratio or (0, 0)
        made = prompts.make(lengths(args.random_input_len, input_ratio), args.random_prefix_len)
        output_lengths = lengths(args.output_len or args.random_output_len, output_ratio)
        return list(map(Sample, made, output_lengths))

    def _lines(self, text: str) -> Iterator[Sample]:
        length = self._args.output_len or self._args.custom_output_len
        # Unlike `splitlines`, this keeps the line separators that a JSON string may hold.
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            if line.strip():
                place = f"Line {number} of {self._args.dataset_path}"
                row = self._parse(line, _Line, place)
                if length < 1 and row.output_tokens is None:
                    raise StartError(f"{place} needs output_tokens, unless --output-len is given.")
                yield Sample(row.prompt, length if length > 0 else row.output_tokens)

    def _first_turns(self, text: str) -> Iterator[tuple[str, str]]:
        path = str(self._args.dataset_path)
        for number, talk in enumerate(self._parse(text, list[_Conversation], path), 1):
            if talk.image or talk.video:  # without which the load would be another
                raise StartError(f"Conversation {number} of {path} has media; only text is sent.")
            if len(turns := talk.conversations) > 1:
                yield turns[0].value, turns[1].value

    def _of_usual_length(self, count_tokens: CountTokens) -> Iterator[Sample]:
        length = self._args.output_len or self._args.sharegpt_output_len
        for prompt, reply in self._rows:
            if _MIN_TOKENS <= (prompt_tokens := count_tokens(prompt)) <= _MAX_PROMPT_TOKENS:
                output_tokens = length or count_tokens(reply)
                is_long_enough = length or output_tokens >= _MIN_TOKENS
                if is_long_enough and prompt_tokens + output_tokens <= _MAX_TOKENS:
                    yield Sample(prompt, output_tokens)

    def _parse(self, text: str, schema: Any, place: str) -> Any:
        try:
            return msgspec.convert(json.loads(text), schema, strict=False)
        except json.JSONDecodeError as error:
            problem = f"is not one JSON value: {error.msg}, at character {error.pos + 1}"
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            problem = f"is invalid: {error}"
        raise StartError(f"{place} {problem}. {_SHAPES[self._args.dataset_name]}")


def _text_of(path: str) -> str:
    try:
        data = Path(path).read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise StartError(f"Cannot read {path}: {error}; save it as UTF-8.") from None
