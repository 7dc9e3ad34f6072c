"""Sends a workload to a server, and sums up what came back."""

from __future__ import annotations

import math
import random
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from stoker.cli.bench.client import Client, Prompt, Recording, Reply, read_reply
from stoker.cli.connection import RequestFailed
from stoker.cli.options import BenchArgs
from stoker.errors import StokerError
from stoker.server.http.listener import allow_many_connections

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


class RandomPrompts:
    """Prompts that never repeat: token ids, or words."""

    def __init__(self, source: random.Random, vocab_size: int, *, as_text: bool) -> None:
        self._random, self._as_text = source, as_text
        self._token_ids = range(vocab_size // 30, vocab_size)  # the lowest are often special

    def make(self, lengths: Sequence[int], prefix_tokens: int = 0) -> list[Prompt]:
        units: Sequence[Any] = _WORDS.split() if self._as_text else self._token_ids
        prefix = self._random.choices(units, k=prefix_tokens)
        prompts = (prefix + self._random.choices(units, k=length) for length in lengths)
        return [" ".join(prompt) if self._as_text else prompt for prompt in prompts]


class LoadGenerator:
    """Sends workloads to one server."""

    def __init__(self, client: Client, model: str, args: BenchArgs, vocab_size: int) -> None:
        self._url, self._record = client.url, partial(client.record, model)
        self.seed = random.randrange(10**9) if args.seed is None else args.seed
        source = random.Random(self.seed)
        self._prompts = RandomPrompts(source, vocab_size, as_text=args.api == "chat")

    def warm_up(self) -> None:
        check_trial(self._url, self._record(self._prompts.make([4])[0], 2))

    def run(self, workload: Workload) -> Result:
        lengths = [workload.prompt_tokens] * workload.requests
        prompts = self._prompts.make(lengths, workload.prefix_tokens)
        jobs = [Job(0, partial(self._record, each, workload.output_tokens)) for each in prompts]
        return summarise(workload, *send(jobs, workload.concurrency))


def check_trial(url: str, recording: Recording) -> None:
    """A first request keeps lazy set-up out of the figures, and fails early if none can work."""
    try:
        read_reply(recording)
    except RequestFailed as failure:
        raise StokerError(f"A trial request to {url} failed: {failure}.") from None


class Job(NamedTuple):
    """One request of a load."""

    due: float  # in seconds after the start
    record: Callable[[], Recording]


def send(jobs: Sequence[Job], concurrency: int) -> tuple[list[Recording], float]:
    """Each job's recording, and the seconds for all. A job waits until it is due and has room."""
    waiting = deque(enumerate(jobs))
    recordings: dict[int, Recording] = {}

    def work() -> None:
        with suppress(IndexError):
            while True:
                number, job = waiting.popleft()
                if (early := began + job.due - time.perf_counter()) > 0:
                    time.sleep(early)
                recordings[number] = job.record()

    allow_many_connections()
    # Daemons, unlike an executor's threads, let Ctrl-C end the program at once.
    workers = [threading.Thread(target=work, daemon=True) for _ in jobs[:concurrency]]
    began = time.perf_counter()
    try:
        for worker in workers:
            worker.start()
    except RuntimeError:
        waiting.clear()
        raise StokerError(
            f"Cannot start {len(workers)} threads: lower --max-concurrency."
        ) from None
    for worker in workers:
        worker.join()
    return [recordings[number] for number in range(len(jobs))], time.perf_counter() - began


@contextmanager
def probing(record: Callable[[], Recording], rate: float) -> Iterator[list[Recording]]:
    """Sends one request at a time, at most `rate` a second, until the block ends."""
    recordings: list[Recording] = []
    is_over = threading.Event()

    def work() -> None:
        while rate and not is_over.is_set():
            recordings.append(record())
            is_over.wait(recordings[-1].sent_at + 1 / rate - time.perf_counter())

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    try:
        yield recordings
    finally:
        is_over.set()
    worker.join()  # not after Ctrl-C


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
