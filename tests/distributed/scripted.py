"""A loader and a runner for ranks that misbehave on request. Ranks import this file."""

import threading
import time
from array import array
from collections import deque

from stoker.contracts.batch import Sampling, Span
from stoker.distributed.worker import TIMEOUT_SECONDS
from stoker.errors import RequestError


def batch_of(command):
    return [Span(array("i", command.encode().ljust(12)), 1, 0, 1, 0, [], Sampling())]


class Scripted:
    """Rank 1 does what a batch spells, and each rank answers with those words."""

    def load(self, worker, progress):
        self._rank, self._commands = worker.rank, deque()
        return self, None

    def submit(self, batch):
        self._commands.append(command := batch[0].tokens.tobytes().decode().strip())
        if self._rank != 1:
            return
        if command == "raise":
            raise ZeroDivisionError
        if command == "deadlock":
            threading.Event().wait()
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
