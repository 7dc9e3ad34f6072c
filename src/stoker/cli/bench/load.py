"""Sends a workload to a server, and sums up what came back."""

from __future__ import annotations

import math
import random
import statistics
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from stoker.cli.bench.client import Client, Prompt, Recording, Reply, RequestFailed, read_reply
from stoker.cli.options import BenchArgs
from stoker.errors import StokerError

# Each is one token in the common vocabularies.
_WORDS = (
    "time year people way day man thing world life hand part child eye place work week case point "
    "number group problem fact home water room mother area money story month book job word side"
)


@dataclass(frozen=True)
class Workload:
    """How many requests to send, how many at once, and how long each is."""

    requests: int
    concurrency: int
    prompt_tokens: int
    output_tokens: int
    prefix_tokens: int = 0

    @classmethod
    def from_args(cls, args: BenchArgs) -> Workload:
        lengths = args.prompt_tokens, args.output_tokens, args.prefix_tokens
        return cls(args.requests, min(args.concurrency, args.requests), *lengths)


@dataclass(frozen=True)
class Percentiles:
    """The median and the 99th percentile of a latency."""

    median: float
    p99: float


@dataclass(frozen=True)
class Result:
    """The figures of one workload. They count the requests that succeeded, in the time of all."""

    workload: Workload
    succeeded: int
    failures: dict[str, int]  # how many failed for each cause
    short_replies: int  # the server ended them before `output_tokens`
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    pieces: int  # fewer than `output_tokens` if the server sent several tokens at once
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    stream_tokens_per_second: float | None  # the median stream, after its first token
    first_token_ms: Percentiles | None
    gap_ms: Percentiles | None


class LoadGenerator:
    """Sends workloads to one server, with prompts that never repeat."""

    def __init__(self, client: Client, model: str, args: BenchArgs, vocab_size: int) -> None:
        self._client, self._model, self._api = client, model, args.api
        self.seed = random.randrange(10**9) if args.seed is None else args.seed
        self._random = random.Random(self.seed)
        self._token_ids = range(vocab_size // 30, vocab_size)  # the lowest are often special

    def warm_up(self) -> None:
        """Keeps lazy set-up out of the figures, and fails early if no request can work."""
        (prompt,) = self._prompts(Workload(1, 1, 4, 2))
        try:
            read_reply(self._client.record(self._model, prompt, 2))
        except RequestFailed as failure:
            raise StokerError(f"A trial request to {self._client.url} failed: {failure}.") from None

    def run(self, workload: Workload) -> Result:
        waiting = deque(self._prompts(workload))
        recordings: list[Recording] = []

        def work() -> None:
            with suppress(IndexError):
                while prompt := waiting.popleft():
                    recordings.append(
                        self._client.record(self._model, prompt, workload.output_tokens)
                    )

        # Daemons, unlike an executor's threads, let Ctrl-C end the program at once.
        workers = [threading.Thread(target=work, daemon=True) for _ in range(workload.concurrency)]
        began = time.perf_counter()
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return summarise(workload, recordings, time.perf_counter() - began)

    def _prompts(self, workload: Workload) -> list[Prompt]:
        sample, count = self._random.choices, workload.requests
        if self._api == "chat":
            words = _WORDS.split()
            start = sample(words, k=workload.prefix_tokens)
            return [" ".join(start + sample(words, k=workload.prompt_tokens)) for _ in range(count)]
        prefix = sample(self._token_ids, k=workload.prefix_tokens)
        return [prefix + sample(self._token_ids, k=workload.prompt_tokens) for _ in range(count)]


def summarise(workload: Workload, recordings: list[Recording], seconds: float) -> Result:
    replies: list[Reply] = []
    failures: Counter[str] = Counter()
    for recording in recordings:
        try:
            replies.append(read_reply(recording))
        except RequestFailed as failure:
            failures[str(failure)] += 1
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    stream_rates = [
        (reply.output_tokens - 1) / (reply.arrivals[-1] - reply.arrivals[0])
        for reply in replies
        if reply.arrivals[-1] > reply.arrivals[0]
    ]
    return Result(
        workload=workload,
        succeeded=len(replies),
        failures=dict(failures.most_common()),
        short_replies=sum(reply.output_tokens < workload.output_tokens for reply in replies),
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(reply.cached_tokens for reply in replies),
        output_tokens=output_tokens,
        pieces=sum(len(reply.arrivals) for reply in replies),
        requests_per_second=len(replies) / seconds,
        output_tokens_per_second=output_tokens / seconds,
        total_tokens_per_second=(prompt_tokens + output_tokens) / seconds,
        stream_tokens_per_second=statistics.median(stream_rates) if stream_rates else None,
        first_token_ms=_spread([reply.arrivals[0] - reply.sent_at for reply in replies]),
        gap_ms=_spread([b - a for reply in replies for a, b in pairwise(reply.arrivals)]),
    )


def _spread(seconds: list[float]) -> Percentiles | None:
    if not seconds:
        return None
    p99 = sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1]
    return Percentiles(1000 * statistics.median(seconds), 1000 * p99)
