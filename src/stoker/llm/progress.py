"""The progress of a blocking call, and its bar."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, TypeVar

from stoker.llm.request_state import RequestState

Item = TypeVar("Item")
UseTqdm = bool | Callable[..., Any]  # whether to show a bar, or what makes it


class Progress:
    """The finished requests of one call of `LLM`."""

    def __init__(self, total: int, use_tqdm: UseTqdm) -> None:
        self._total = total
        self._finished: set[RequestState] = set()
        self._prompt_tokens = 0
        self._output_tokens = 0
        self._started_at = time.monotonic()
        self._bar = _bar(use_tqdm, total, "Generating")

    @property
    def is_complete(self) -> bool:
        return len(self._finished) == self._total

    def add(self, finished: RequestState) -> None:
        self._finished.add(finished)
        if self._bar is not None:
            self._prompt_tokens += len(finished.prepared.prompt_token_ids)
            self._output_tokens += finished.num_output_tokens
            seconds = time.monotonic() - self._started_at
            rates = (
                f"{self._prompt_tokens / seconds:.0f} in, {self._output_tokens / seconds:.0f} out"
            )
            self._bar.set_postfix_str(f"tokens/s: {rates}", refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def counted(items: Sequence[Item], use_tqdm: UseTqdm, label: str) -> Generator[Item, None, None]:
    """The items, with a bar of those that have been dealt with."""
    if (bar := _bar(use_tqdm, len(items), label)) is None:
        yield from items
        return
    with closing(bar):
        for item in items:
            yield item
            bar.update()


def _bar(use_tqdm: UseTqdm, total: int, label: str) -> Any:
    if not (use_tqdm and total):
        return None
    if callable(use_tqdm):
        return use_tqdm(total=total, desc=label)
    from tqdm import tqdm

    return tqdm(total=total, desc=label, unit="prompt", dynamic_ncols=True)
