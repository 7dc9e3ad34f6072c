"""Threads with a stack for llguidance, which recurses along a chain of rules or of brackets."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

# A full stack would end the process. The deepest grammars that were tried take 800 bytes for each
# character, and those that are written from a schema have too few rules to need the most.
_BYTES_PER_CHARACTER = 2048
_LEAST_MIB, _MOST_MIB = 16, 1040
_stack_size_lock = threading.Lock()

Result = TypeVar("Result")


def run_with_stack(work: Callable[[], Result], num_characters: int) -> Future[Result]:
    """Runs a call on a thread with a large stack.

    For a grammar of that size. The stack is only address space until it is used.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # a panic in Rust is not an `Exception`
            future.set_exception(error if isinstance(error, Exception) else ValueError(error))

    mib = min(_LEAST_MIB + (num_characters * _BYTES_PER_CHARACTER >> 20), _MOST_MIB)
    with _stack_size_lock:
        usual = threading.stack_size(mib << 20)
        try:
            threading.Thread(target=run, name="stoker-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return future
