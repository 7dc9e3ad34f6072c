"""Running an order. Streamed and plain replies are made of the same pieces, so cannot differ."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from stoker.errors import EngineError
from stoker.llm.input_processor import ProcessedRequest
from stoker.outputs import PositionLogprobs
from stoker.server import footprint
from stoker.server.metrics import JobMeter
from stoker.server.service import Order, Service

# Pieces with this footprint take about 15 ms to write, and each by itself as long as 1,000 bytes.
_BULKY_BYTES = 2**21
_PIECE_BYTES = 1000
_STARTS_AT_ONCE = 64  # each takes the event loop a tenth of a millisecond

Written = TypeVar("Written")


@dataclass(slots=True, eq=False)
class Prompt:
    """One of an order's prompts. It is complete before its first piece comes."""

    job: ProcessedRequest
    token_bytes: int  # the footprint of each token that is generated
    logprobs: list[PositionLogprobs | None] | None = None
    num_cached_tokens: int = 0


@dataclass(slots=True)
class Piece:
    """A stretch of one choice."""

    index: int  # of the choice: the prompt's number times n, plus the sample's
    prompt: Prompt
    start: int  # how many tokens the choice had before
    text: str
    token_ids: list[int]
    logprobs: list[PositionLogprobs] | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


Pieces = AsyncGenerator[list[Piece], None]


class Run:
    """Creating it checks the order. It runs, once, while `stream` or `complete` is being read."""

    def __init__(self, service: Service, order: Order) -> None:
        self.service = service
        self.id = order.id
        self.prompts = [
            Prompt(job, footprint.of_token(job.requests[0].sampling.logprobs))
            for job in service.prepare(order)
        ]
        self.num_completion_tokens = 0
        self.weight_version: str | None = None  # known once there is a piece

    def stream(self, *, by_token: bool = True) -> Pieces:
        """Lists of the pieces that are ready. Closing it aborts."""
        sources = [self._run(number, by_token) for number in range(len(self.prompts))]
        return sources[0] if len(sources) == 1 else merge(sources)

    async def complete(self) -> list[Piece]:
        """One piece for each choice, in their order."""
        choices: dict[int, Piece] = {}
        texts: dict[int, list[str]] = {}
        async with aclosing(self.stream(by_token=False)) as ready:
            async for pieces in ready:
                for piece in pieces:
                    self.keep(piece)
                    texts.setdefault(piece.index, []).append(piece.text)
                    whole = choices.setdefault(piece.index, piece)
                    if whole is not piece:
                        _extend(whole, piece)
        for index, whole in choices.items():
            whole.text = "".join(texts[index])
        return [choices[index] for index in sorted(choices)]

    def keep(self, piece: Piece) -> None:
        """For a piece that is held until the reply ends. Raises `RequestError`."""
        self.service.place.keep(len(piece.token_ids) * piece.prompt.token_bytes + len(piece.text))

    async def write_aside(
        self, write: Callable[[list[Piece]], Written], pieces: list[Piece]
    ) -> Written:
        """For pieces that `are_bulky`."""
        return await self.service.lanes.writing.run(partial(write, pieces))

    async def _run(self, number: int, by_token: bool) -> Pieces:
        prompt = self.prompts[number]
        n = prompt.job.params.n
        lengths = [0] * n
        meter = JobMeter(self.service.metrics, prompt.job, self.id)
        outputs = self.service.llm.stream(prompt.job, self.id)
        try:
            async for output in outputs:
                meter.record(output)
                if self.weight_version not in (None, output.weight_version):
                    raise EngineError("The weights changed between two prompts; try again.")
                self.weight_version = output.weight_version
                prompt.logprobs = prompt.logprobs or output.prompt_logprobs
                prompt.num_cached_tokens = output.num_cached_tokens
                pieces: list[Piece] = []
                for delta in output.outputs:
                    if delta.finish_reason == "abort":
                        self.service.check_health()  # a shutdown is an error, not a short answer
                    piece = Piece(
                        number * n + delta.index,
                        prompt,
                        lengths[delta.index],
                        delta.text,
                        delta.token_ids,
                        delta.logprobs,
                        delta.finish_reason,
                        delta.stop_reason,
                    )
                    count = len(piece.token_ids)
                    lengths[delta.index] += count
                    self.num_completion_tokens += count
                    pieces += self._split(piece) if by_token and count > 1 else (piece,)
                yield pieces
        except Exception:
            meter.end("error")
            raise
        finally:
            meter.end("abort")
            await outputs.aclose()

    def _split(self, piece: Piece) -> list[Piece]:
        """A reader that falls behind finds several tokens at once, but clients count chunks.

        Each token takes its own text where that comes next, and the last takes what is left.
        """
        parts, taken = [], 0
        form = piece.prompt.job.form
        marks = {} if form is None else form.marks.by_token
        for offset, token_id in enumerate(piece.token_ids):
            text = marks.get(token_id) or self.service.tokenizer.token_text(token_id)
            text = text if piece.text.startswith(text, taken) else ""
            taken += len(text)
            scores = piece.logprobs and [piece.logprobs[offset]]
            start = piece.start + offset
            parts.append(Piece(piece.index, piece.prompt, start, text, [token_id], scores))
        last = parts[-1]
        last.text += piece.text[taken:]
        last.finish_reason, last.stop_reason = piece.finish_reason, piece.stop_reason
        return parts


def are_bulky(pieces: list[Piece], with_prompts: bool) -> bool:
    """Whether writing them would hold up the event loop. A choice may begin with its prompt."""
    size = 0
    for piece in pieces:
        size += _PIECE_BYTES + len(piece.token_ids) * piece.prompt.token_bytes
        if with_prompts and not piece.start:
            size += footprint.of_prompt(piece.prompt.job)
    return size > _BULKY_BYTES


def _extend(whole: Piece, piece: Piece) -> None:
    """All but the text, which is joined at the end."""
    whole.token_ids += piece.token_ids
    if whole.logprobs is not None:
        whole.logprobs += piece.logprobs or ()
    whole.finish_reason, whole.stop_reason = piece.finish_reason, piece.stop_reason


async def merge(sources: list[Pieces]) -> Pieces:
    """Read all sources side by side. If one fails, or the reader leaves, all are closed.

    A reader gets all that is ready at once, so one that sips cannot fall ever further behind.
    """
    queue: asyncio.Queue[list[Piece] | Exception | None] = asyncio.Queue(len(sources))

    async def forward(source: Pieces) -> None:
        try:
            async with aclosing(source):
                async for pieces in source:
                    await queue.put(pieces)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    tasks, num_open = [], len(sources)
    try:
        for source in sources:
            tasks.append(asyncio.create_task(forward(source)))
            if not len(tasks) % _STARTS_AT_ONCE:
                await asyncio.sleep(0)
        while num_open:
            items = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
            num_open -= items.count(None)
            if pieces := [piece for item in items if isinstance(item, list) for piece in item]:
                yield pieces
            for item in items:
                if isinstance(item, Exception):
                    raise item
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
