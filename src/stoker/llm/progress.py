"""The progress of a blocking call, and its bar."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from stoker.llm.request_state import RequestState

UseTqdm = bool | Callable[..., Any]  # whether to show a bar, or what makes it


class Progress:
    """The finished requests of one call of `LLM`."""

    def __init__(self, total: int, use_tqdm: UseTqdm) -> None:
        self._total = total
        self._finished: set[RequestState] = set()
        self._prompt_tokens = 0
        self._output_tokens = 0
        self._started_at = time.monotonic()
        self._bar: Any = None
        if use_tqdm and total:
            make_bar = use_tqdm if callable(use_tqdm) else _default_bar()
            self._bar = make_bar(total=total, desc="Generating")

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


def _default_bar() -> Callable[..., Any]:
    from tqdm import tqdm

    return partial(tqdm, unit="prompt", dynamic_ncols=True)
