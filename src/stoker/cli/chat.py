"""`stoker chat`: a streaming conversation in the terminal, or one turn per line of a pipe."""

from __future__ import annotations

import asyncio
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import aclosing, closing, suppress
from dataclasses import asdict, dataclass

from stoker.cli.options import ChatArgs
from stoker.cli.terminal import printable, remark
from stoker.config.engine import EngineArgs
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.llm.request import ChatPrompt, GenerationRequest
from stoker.outputs import RequestMetrics
from stoker.sampling_params import SamplingParams

_KEYS = "Ctrl-C stops a reply, /clear starts afresh, Ctrl-D or /exit leaves."


def chat(engine_args: EngineArgs, args: ChatArgs, started_at: float) -> None:
    """Runs `stoker chat`."""
    sampling = {name: value for name, value in asdict(args).items() if value is not None}
    sampling.pop("system", None)
    model = Model(engine_args)
    try:
        fields = {"max_tokens": None, **model.info.default_sampling, **sampling}
        params = SamplingParams(**fields)
        conversation = Conversation(model, params, args.system)
        if sys.stdin.isatty():
            remark(f"{engine_args.model} is ready after {time.monotonic() - started_at:.1f} s.")
            _talk(conversation)
        else:
            for line in sys.stdin:
                if not conversation.handle(line, interruptible=False):
                    break
    finally:
        model.close()


def _talk(conversation: Conversation) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # it no longer ends the program
    remark(_KEYS)
    for line in _typed_lines():
        try:
            if not conversation.handle(line, interruptible=True):
                return
        except RequestError as error:
            remark(str(error))
        except KeyboardInterrupt:  # just before the reply began, or just after it ended
            print()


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


@dataclass
class _Reply:
    """The assistant's turn so far."""

    pieces: list[str]
    tokens: int = 0
    finish_reason: str | None = None  # stays None if the user stopped it
    metrics: RequestMetrics | None = None


class Conversation:
    """A terminal chat's history, and the commands and turns that change it."""

    def __init__(self, model: Model, params: SamplingParams, system: str | None) -> None:
        self._model, self._params = model, params
        self._context = model.info.max_model_len
        self._full = f"The context of {self._context} tokens is full"
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, str]] = []
        self._prompt("Hello")  # a missing or broken chat template should not wait for the user

    def handle(self, line: str, *, interruptible: bool) -> bool:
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
            self._answer(text, interruptible)
        return True

    def _answer(self, text: str, interruptible: bool) -> None:
        prompt, reply = self._prompt(text), _Reply([])
        with closing(asyncio.new_event_loop()) as loop:
            task = loop.create_task(self._stream(prompt, reply))
            loop.add_signal_handler(signal.SIGINT, task.cancel)
            with suppress(asyncio.CancelledError):
                loop.run_until_complete(task)
        print(flush=True)
        if task.cancelled() and not interruptible:
            raise KeyboardInterrupt
        if reply.tokens:
            self._turns.append({"role": "user", "content": text})
            self._turns.append({"role": "assistant", "content": "".join(reply.pieces)})
        remark(_statistics(reply))
        if reply.finish_reason == "length":
            if len(prompt) + reply.tokens >= self._context:
                remark(f"{self._full}, so the reply is cut short; /clear starts afresh.")
            else:
                remark("The reply is cut short; --max-tokens sets the limit.")

    def _prompt(self, text: str) -> list[int]:
        messages = [*self._opening, *self._turns, {"role": "user", "content": text}]
        token_ids = self._model.tokenize(ChatPrompt(messages=messages), add_special_tokens=False)
        if len(token_ids) >= self._context:
            fix = "/clear starts afresh" if self._turns else "say less, or raise --max-model-len"
            raise RequestError(f"{self._full} ({len(token_ids)} needed); {fix}.")
        return token_ids

    async def _stream(self, prompt: list[int], reply: _Reply) -> None:
        request = GenerationRequest(prompt, self._params, clamp_max_tokens=True)
        async with aclosing(self._model.stream(self._model.prepare(request), "chat")) as ready:
            async for deltas in ready:
                reply.metrics = deltas[0].state.times
                for delta in deltas:
                    reply.pieces.append(delta.text)
                    reply.tokens += len(delta.token_ids)
                    reply.finish_reason = delta.finish_reason
                    print(printable(delta.text.replace("\r", "")), end="", flush=True)


def _statistics(reply: _Reply) -> str:
    parts = [] if reply.finish_reason else ["stopped"]
    parts.append(f"{reply.tokens} token{'' if reply.tokens == 1 else 's'}")
    times = reply.metrics
    if times and times.first_token_time and times.last_token_time:
        if seconds := times.last_token_time - times.first_token_time:
            parts.append(f"{(reply.tokens - 1) / seconds:.1f} tokens/s")
        parts.append(f"first after {times.first_token_time - times.arrival_time:.2f} s")
    return ", ".join(parts)
