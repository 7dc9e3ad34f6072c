"""A streaming conversation in the terminal, or one turn per line of a pipe."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from stoker.cli.terminal import printable, remark
from stoker.errors import RequestError

Messages = list[dict[str, str]]

_KEYS = "Ctrl-C stops a reply, /clear starts afresh, Ctrl-D or /exit leaves."


@dataclass
class Reply:
    """The assistant's turn so far."""

    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None  # stays None if the user stopped it
    if_cut: str = "The reply is cut short; --max-tokens sets the limit."
    asked_at: float = field(default_factory=time.monotonic)
    arrivals: list[float] = field(default_factory=list)

    def show(self, text: str, tokens: int, *, is_kept: bool = True) -> None:
        self.text += text * is_kept
        self.tokens += tokens
        self.arrivals.append(time.monotonic())
        print(printable(text.replace("\r", "")), end="", flush=True)

    @property
    def statistics(self) -> str:
        parts = [] if self.finish_reason else ["stopped"]
        parts.append(f"{self.tokens} token{'' if self.tokens == 1 else 's'}")
        if self.arrivals:
            if seconds := self.arrivals[-1] - self.arrivals[0]:
                parts.append(f"{(self.tokens - 1) / seconds:.1f} tokens/s")
            parts.append(f"first after {self.arrivals[0] - self.asked_at:.2f} s")
        return ", ".join(parts)


class Conversation:
    """A terminal chat's history, and the commands and turns that change it.

    `speak` shows the reply to some messages as it comes. Ctrl-C raises `KeyboardInterrupt` in it.
    """

    def __init__(self, speak: Callable[[Messages, Reply], None], system: str | None) -> None:
        self._speak = speak
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: Messages = []

    def run(self, greeting: str, quick: str | None) -> None:
        if quick:
            self._answer(quick, interruptible=False)
        elif sys.stdin.isatty():
            remark(greeting)
            self._talk()
        else:
            for line in sys.stdin:
                if not self._handle(line, interruptible=False):
                    break

    def _talk(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # it no longer ends the program
        remark(_KEYS)
        for line in _typed_lines():
            try:
                if not self._handle(line, interruptible=True):
                    return
            except RequestError as error:
                remark(str(error))
            except KeyboardInterrupt:  # just before the reply began, or just after it ended
                print()

    def _handle(self, line: str, *, interruptible: bool) -> bool:
        """Answers one line of input. False if it asks to leave."""
        text = line.strip()
        if text in ("/exit", "/quit", "/bye"):
            return False
        if text == "/clear":
            self._turns.clear()
            remark("The conversation is cleared.")
        elif text in ("/help", "/?"):
            remark(_KEYS)
        elif text:
            self._answer(text, interruptible=interruptible)
        return True

    def _answer(self, text: str, *, interruptible: bool) -> None:
        question, reply = {"role": "user", "content": text}, Reply()
        try:
            self._speak([*self._opening, *self._turns, question], reply)
        except KeyboardInterrupt:
            if not interruptible:
                print(flush=True)
                raise
        except RequestError:
            print(end="\n" * bool(reply.arrivals), flush=True)
            raise
        print(flush=True)
        if reply.tokens:
            self._turns += [question, {"role": "assistant", "content": reply.text}]
        remark(reply.statistics)
        if reply.finish_reason == "length":
            remark(reply.if_cut)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # gives `input` line editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # a pasted page is one message
    while True:
        try:
            if sys.stdout.isatty():
                print()
                yield input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
        except KeyboardInterrupt:
            print(file=sys.stderr)
            remark(_KEYS)
        except EOFError:
            print(file=sys.stderr)
            return
