"""A loader and a runner for ranks that misbehave on request. Ranks import this file."""

import math
import threading
import time
from array import array
from collections import deque

from stoker.contracts.batch import Sampling, Span
from stoker.distributed.worker import TIMEOUT_SECONDS
from stoker.errors import RequestError
from tests.engine.fake_model import FakeRunner


def batch_of(command):
    return [Span(array("i", command.encode().ljust(12)), 1, 0, 1, 0, [], Sampling())]


class FakeLoader:
    def __init__(self, *sizes):
        self._sizes = sizes

    def load(self, worker, progress):
        return FakeRunner(*self._sizes), None


class Scripted:
    """Rank 1 does what a batch spells, and each rank answers with those words."""

    patience_seconds = math.inf  # as a link has

    def load(self, worker, progress):
        self._rank, self._commands = worker.rank, deque()
        return self, self

    def submit(self, batch):
        self._commands.append(command := batch[0].tokens.tobytes().decode().strip())
        if self._rank != 1:
            return
        if command == "raise":
            raise ZeroDivisionError
        if command == "deadlock":
            threading.Event().wait()
        if command == "spin":
            self.patience_seconds = 1
            while True:
                time.sleep(0.01)
        if command == "work":
            for _ in range(100):
                time.sleep((TIMEOUT_SECONDS + 2) / 100)

    def collect(self):
        return [self._commands.popleft()]

    def refuse(self, really=True):
        if really:
            raise RequestError(f"No, says rank {self._rank}.")

    def close(self):
        pass
