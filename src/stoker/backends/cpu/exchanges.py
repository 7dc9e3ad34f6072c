"""The two ways in which a program's rows reach other ranks.

On one host the kernels pass them through shared memory. Between hosts the program stops at each
exchange, a `Link` moves the rows, and the program resumes.
"""

from __future__ import annotations

import mmap
import os
import tempfile
from array import array
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.backends.base import Link
from stoker.backends.cpu import abi
from stoker.backends.cpu.memory import Region
from stoker.errors import StartError
from stoker.graph import ops

KINDS = {
    ops.AllReduce: abi.EXCHANGE_KIND["sum"],
    ops.AllGather: abi.EXCHANGE_KIND["gather"],
    ops.Send: abi.EXCHANGE_KIND["send"],
    ops.Receive: abi.EXCHANGE_KIND["receive"],
}


def new_mailboxes(ranks: int) -> BinaryIO:
    """A file without a name, so that it goes with the last process that has it."""
    if hasattr(os, "memfd_create"):  # unlike /dev/shm, which containers make small
        file: BinaryIO = os.fdopen(os.memfd_create("stoker-mailboxes"), "r+b")
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(ranks * abi.MAILBOX_BYTES)
    return file


class Mailboxes:
    """One rank's view of the shared memory through which a host's ranks exchange rows."""

    def __init__(self, descriptor: int, rank: int, tensor_ranks: int) -> None:
        self.region = Region.of(mmap.mmap(descriptor, 0))
        self._rank, self._tensor_ranks = rank, tensor_ranks

    def connect(self, op: Any) -> None:
        node, count = op.node, self._tensor_ranks
        op.owned = array("i", getattr(node, "widths", [node.width] * count))
        if max(op.owned) > abi.SLOT_FLOATS:
            raise StartError(
                f"Ranks pass on rows of up to {abi.SLOT_FLOATS:,} values, and this model's have "
                f"{max(op.owned):,}: use one rank."
            )
        op.widths, _ = op.owned.buffer_info()
        op.rank, op.num_ranks = self._rank % count, count
        op.mailboxes = self.region.address + (self._rank - op.rank) * abi.MAILBOX_BYTES


class Stop(NamedTuple):
    """An exchange that Python makes, between two native programs."""

    op: Any
    link: Link
    workspace: Region

    def run(self, step: Any) -> None:
        node = self.op.node
        x = self._view(self.op.out if isinstance(node, ops.Receive) else self.op.x, step)
        result = self.link.exchange(node, np.ascontiguousarray(x))
        if not isinstance(node, ops.Send):
            self._view(self.op.out, step)[:] = result

    def _view(self, rows: Any, step: Any) -> NDArray[np.float32]:
        count = (step.num_outputs if rows.per_output else step.num_tokens) * rows.repeat
        offset, strides = rows.data - self.workspace.address, (4 * rows.stride, 4)
        return np.ndarray((count, rows.width), np.float32, self.workspace.bytes, offset, strides)
