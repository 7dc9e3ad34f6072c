"""Rows between ranks through torch.distributed: NCCL between GPUs, and Gloo between CPUs."""

from __future__ import annotations

import math
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed import FileStore, TCPStore  # type: ignore[attr-defined]
from torch.nn import functional

from stoker.backends.torch.hardware import BEFORE_CAPTURE
from stoker.graph import ops
from stoker.graph.shard import ParallelLayout

# The last resort, for a GPU that never finishes a kernel. Other hangs are noticed in seconds.
TIMEOUT = timedelta(minutes=10)


def open_store(host: str) -> TCPStore:
    """Where ranks on several hosts meet. It listens on a free port, of this address alone."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class TorchLink:
    """The `Link` over a torch process group."""

    def __init__(
        self,
        meeting: int | tuple[str, int],
        layout: ParallelLayout,
        rank: int,
        device: Any,
        ordered: bool,
    ) -> None:
        """`meeting` is an empty file that all the ranks have open, or the address of the store.

        With `ordered`, GPUs add up in the order of the ranks too, whatever the tensor's size.
        """
        device, size = torch.device(device), layout.tensor
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=FileStore(f"/dev/fd/{meeting}", layout.ranks)
            if isinstance(meeting, int)
            else TCPStore(*meeting, timeout=TIMEOUT),
            rank=rank,
            world_size=layout.ranks,
            timeout=TIMEOUT,
            device_id=device if on_gpu else None,  # connects now, and not within a graph's capture
        )
        stages = [list(range(first, first + size)) for first in range(0, layout.ranks, size)]
        self._stage = [dist.new_group(ranks, TIMEOUT) for ranks in stages][rank // size]
        self._rank, self._size = rank, size
        self._ordered = size > 2 and (ordered or not on_gpu)  # two terms have one sum
        self.is_waiting = False
        # NCCL does not watch the exchanges in a CUDA graph, so the worker holds a step to this.
        self.patience_seconds = TIMEOUT.total_seconds() if on_gpu else math.inf
        if on_gpu and torch.version.hip:
            BEFORE_CAPTURE.append(self.settle)

    def settle(self) -> None:
        """Waits until NCCL's watchdog has no event left to poll, which on ROCm spoils a capture."""
        for group in filter(None, [dist.group.WORLD, self._stage]):
            group._wait_for_pending_works()

    def exchange(self, node: ops.Exchange, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return self.exchange(node, torch.from_numpy(x)).numpy()
        if not x.numel():
            return x.new_empty(*x.shape[:-1], node.width)
        self.is_waiting = True
        try:
            return self._exchange(node, x.contiguous())
        finally:
            self.is_waiting = False

    def from_first(self, x: Tensor) -> Tensor:
        """The first tensor rank's `x`, in all of them."""
        self.is_waiting = True
        try:
            return self._from_all(x)[0]
        finally:
            self.is_waiting = False

    def _exchange(self, node: ops.Exchange, x: Tensor) -> Tensor:
        match node:
            case ops.AllReduce() if self._ordered:
                first, *others = self._from_all(x)
                return sum(others, first)
            case ops.AllReduce():
                dist.all_reduce(x, group=self._stage)
            case ops.AllGather():
                parts = self._from_all(functional.pad(x, (0, max(node.widths) - x.shape[-1])))
                cut = [part[..., :width] for part, width in zip(parts, node.widths, strict=True)]
                return torch.cat(cut, dim=-1)
            case ops.Send():
                dist.send(x, self._rank + self._size)
            case ops.Receive():
                dist.recv(x, self._rank - self._size)
        return x

    def _from_all(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self._size)]
        dist.all_gather(parts, x, group=self._stage)
        return parts
