"""Tries native code in a child process, which it may kill."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Literal, NamedTuple

_ANSWER = "stoker-probe:"  # libraries print too
# The child finds modules exactly where this process does.
_CHILD = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import answer; answer(sys.argv[1])"
)
_LONGEST_DETAIL = 500


class Outcome(NamedTuple):
    """The result of one check."""

    status: Literal["works", "absent", "fails", "crashes", "hangs"]
    detail: str


def failure(error: BaseException) -> Outcome:
    """The outcome of a check that has raised.

    A compiler's message quotes the source first, so a long one keeps both its ends.
    """
    text = f"{type(error).__name__}: {' '.join(str(error).split())}"
    if len(text) > _LONGEST_DETAIL:
        text = f"{text[: _LONGEST_DETAIL // 2 - 5]} ... {text[-_LONGEST_DETAIL // 2 :]}"
    return Outcome("fails", text)


def try_in_child(
    module: str, names: Sequence[str], arguments: Sequence[object], timeout: float
) -> dict[str, Outcome]:
    """Calls the module's `attempt(name, *arguments)` for each name, up to the first that fails.

    That gives a detail, or None if the thing is absent.
    """
    task = json.dumps([module, names, arguments])
    command = [sys.executable, "-c", _CHILD, task, *map(str, sys.path)]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired as expired:
        output, errors = expired.stdout or b"", ""
        end = Outcome("hangs", f"no answer in {timeout} s")
    except OSError as error:
        output, errors = b"", ""
        end = Outcome("fails", f"no process could be started to try it: {error.strerror}")
    else:
        output, errors = child.stdout, child.stderr.decode(errors="replace")
        words = [_describe_end(child.returncode), *errors.strip().splitlines()[-1:]]
        end = Outcome("crashes", ": ".join(words)[:_LONGEST_DETAIL])
    answers = output.decode(errors="replace").split(_ANSWER)[1:]
    outcomes = [Outcome(*json.loads(answer.partition("\n")[0])) for answer in answers]
    if all(outcome.status == "works" for outcome in outcomes):
        outcomes.append(end)
    elif outcomes[-1].detail.startswith("CalledProcessError"):  # Triton lets its compiler speak
        why = next((line for line in errors.splitlines() if "error" in line), errors.strip())
        outcomes[-1] = Outcome("fails", f"the compiler failed: {why}"[:_LONGEST_DETAIL])
    return dict(zip(names, outcomes, strict=False))


def answer(task: str) -> None:
    """The child's side of `try_in_child`."""
    module, names, arguments = json.loads(task)
    for name in names:
        try:
            found = import_module(module).attempt(name, *arguments)
            outcome = Outcome("works", found) if found else Outcome("absent", "not installed")
        except Exception as error:
            outcome = failure(error)
        print(f"\n{_ANSWER}{json.dumps(outcome)}", flush=True)
        if outcome.status != "works":
            break
    os._exit(0)  # a half-loaded library may hang in an orderly exit


def _describe_end(status: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"killed by {names[status]}" if status in names else f"exit status {status}"
