"""A recipe and a runner for ranks that misbehave on request. Ranks import this file."""

import threading
import time
from array import array
from collections import deque

from stoker.contracts.batch import Sampling, Span
from stoker.distributed.worker import PATIENCE_SECONDS
from stoker.errors import RequestError


def batch_of(order):
    return [Span(array("i", order.encode().ljust(12)), 1, 0, 1, 0, [], Sampling())]


class Scripted:
    """Rank 1 does what a batch spells, and each rank answers with those words."""

    def load(self, seat, progress):
        self._rank, self._orders = seat.rank, deque()
        return self, None

    def submit(self, batch):
        self._orders.append(order := batch[0].tokens.tobytes().decode().strip())
        if self._rank != 1:
            return
        if order == "raise":
            raise ZeroDivisionError
        if order == "deadlock":
            threading.Event().wait()
        if order == "work":
            for _ in range(100):
                time.sleep((PATIENCE_SECONDS + 2) / 100)

    def collect(self):
        return [self._orders.popleft()]

    def refuse(self, really=True):
        if really:
            raise RequestError(f"No, says rank {self._rank}.")

    def close(self):
        pass
