"""Admission control. A request holds a slot from its head to the end of its reply."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.errors import RequestError
from stoker.server.errors import TryLater

# Of one request. A small body can ask for much, as `n` and a list of prompts multiply all the rest.
MAX_SEQUENCES = 4096
MAX_BYTES = 2**30


class Admission:
    """Counts the sequences and bytes of all requests against two limits. Safe on any thread.

    A request is refused only if the others fill a limit without it. So the largest one fits an idle
    server, and the load passes a limit by one request at most.
    """

    def __init__(self, max_sequences: float = math.inf, max_bytes: float = math.inf) -> None:
        self._max_sequences, self._max_bytes = max_sequences, max_bytes
        self._lock = threading.Lock()
        self._slots: set[AdmissionSlot] = set()
        self._num_bytes = 0
        self.num_sequences = 0
        self.refusals = {"max_num_queued_reqs": 0, "max_queued_bytes": 0}  # by the bound
        self.is_closed = False

    def __len__(self) -> int:
        return len(self._slots)

    def check_open(self) -> None:
        if self.is_closed:
            refusal = TryLater("The server is shutting down, and takes no new requests.")
            refusal.headers["connection"] = "close"  # so that the next try reaches another server
            raise refusal

    @contextmanager
    def slot(self) -> Iterator[AdmissionSlot]:
        """Admit a request, as one sequence until more is known. Raises `TryLater`."""
        self.check_open()
        slot = AdmissionSlot(self)
        with self._lock:
            self._check_sequences(self.num_sequences)
            self._check_bytes(self._num_bytes)
            self._slots.add(slot)
            self.num_sequences += 1
        try:
            yield slot
        finally:
            with self._lock:
                self._slots.remove(slot)
                self.num_sequences -= max(1, slot.num_sequences)
                self._num_bytes -= slot.num_bytes

    def grow(self, slot: AdmissionSlot, sequences: int, size: int, *, may_refuse: bool) -> None:
        with self._lock:
            if slot not in self._slots:  # which stops a thread that is still preparing it
                raise TryLater("The client has left.")
            counted = max(1, slot.num_sequences)
            if more := max(1, slot.num_sequences + sequences) - counted:
                self._check_sequences(self.num_sequences - counted)
            if size and may_refuse:
                self._check_bytes(self._num_bytes - slot.num_bytes)
            slot.num_sequences += sequences
            slot.num_bytes += size
            self.num_sequences += more
            self._num_bytes += size

    def _check_sequences(self, others: int) -> None:
        if others >= self._max_sequences:
            self.refusals["max_num_queued_reqs"] += 1
            raise _refusal(f"{others} sequences", "--max-queued-requests")

    def _check_bytes(self, others: int) -> None:
        if others >= self._max_bytes:
            self.refusals["max_queued_bytes"] += 1
            raise _refusal(f"{others} bytes of requests", "--max-queued-bytes")


def _refusal(load: str, flag: str) -> TryLater:
    return TryLater(f"The server is full, with {load}; try again soon, or raise {flag}.")


class AdmissionSlot:
    """One request's share of the limits. Sizes are the estimates of `footprint.py`."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.num_sequences = 0
        self.num_bytes = 0

    def take(self, *, sequences: int = 0, size: int = 0, param: str | None = None) -> None:
        """Add to it before the request runs. Raises `RequestError`, or `TryLater`."""
        check_sequences(self.num_sequences + sequences, param)
        if self.num_bytes + size > MAX_BYTES:
            raise RequestError(
                "Over all its choices, the request's prompts, prompt logprobs, images and lists of "
                f"tokens need more than {MAX_BYTES >> 20} MiB of memory; split it.",
                param,
            )
        self._admission.grow(self, sequences, size, may_refuse=True)

    def keep(self, size: int) -> None:
        """Add what a running request keeps for its reply. A full server refuses others instead."""
        if self.num_bytes + size > MAX_BYTES:
            raise RequestError(
                f"The reply has grown to more than {MAX_BYTES >> 20} MiB of memory; stream it, "
                "split the request, or ask for fewer logprobs."
            )
        self._admission.grow(self, 0, size, may_refuse=False)


def check_sequences(count: int, param: str | None) -> None:
    if count > MAX_SEQUENCES:
        message = f"n times the number of prompts may be at most {MAX_SEQUENCES}, not {count}"
        raise RequestError(f"{message}; split the request.", param)
