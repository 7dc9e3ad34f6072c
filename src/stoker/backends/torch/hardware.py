"""A torch device, and every call that is particular to one."""

from __future__ import annotations

import gc
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from stoker import machine

Result = TypeVar("Result")

# While one engine of this process captures, torch lets no other capture or empty the cache.
_ALLOCATOR = threading.RLock()
_STREAMS: WeakKeyDictionary[Gpu, list[torch.cuda.Stream]] = WeakKeyDictionary()
_POOLED_STREAMS = 32  # which torch hands out in turn
BEFORE_CAPTURE: list[Callable[[], None]] = []  # each waits for something that would spoil one


class Recorder(Protocol):
    """Captures CUDA graphs."""

    def capture(self, run: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """Gives a way to replay what `run` launches, and the tensors that each replay fills."""


class Hardware:
    """The CPU, or Apple's GPU. Copies to and from it are done when they return."""

    num_gpus = 0
    compute_capability: tuple[int, int] | None = None  # of a GPU from NVIDIA
    threads: int | None = None  # for torch on the CPU, if they are not left to it
    known_memory: machine.Memory | None = None  # of a GPU, if another process has asked it

    def __init__(self, device: torch.device, threads: int | None = None) -> None:
        self.device, self.threads = device, threads
        self.name = self.identity = "Apple's GPU" if device.type == "mps" else "the CPU"

    def memory(self) -> machine.Memory:
        total, available, _ = machine.memory()
        if self.device.type == "mps":
            available = min(available, torch.mps.recommended_max_memory())
        return machine.Memory(total, available)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Any thread does its work within this. The device then does it all in one order."""
        if self.threads:
            torch.set_num_threads(self.threads)  # here, since it holds for the calling thread
        with torch.inference_mode():
            yield

    def upload(self, values: NDArray[Any], out: Tensor | None = None) -> Tensor:
        """The array's bytes in C order, at the start of `out`. It may be changed at once."""
        staged = self._staging((values.nbytes,), torch.uint8)
        np.copyto(staged.numpy().view(values.dtype).reshape(values.shape), values)
        return self._send(staged, out)

    def upload_ints(self, values: ArrayLike) -> Tensor:
        """As int32, in their own shape."""
        words = np.asarray(values, np.int32)
        return self.upload(words).view(torch.int32).view(words.shape)

    def upload_joined(self, parts: Sequence[array[Any]]) -> Tensor:
        """Arrays of 32-bit values, one after another, as int32."""
        staged = self._staging((sum(map(len, parts)),), torch.int32)
        view, end = staged.numpy().data.cast("B"), 0
        for part in parts:
            start, end = end, end + 4 * len(part)
            view[start:end] = memoryview(part).cast("B")
        return self._send(staged, None)

    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which may be read after waiting for a later `mark`."""
        return self._copy(self._staging(tensor.shape, tensor.dtype), tensor)

    def mark(self) -> Callable[[], None]:
        """Gives a way to wait for the copies so far."""
        return lambda: None

    def recorder(self) -> Recorder | None:
        return None

    def trim(self) -> None:
        """Gives back the memory of tensors that are gone."""
        if self.device.type == "mps":
            torch.mps.empty_cache()

    def trim_pinned(self) -> None:
        """Gives back the host's buffers of finished copies, which torch keeps for later ones."""

    def _send(self, staged: Tensor, out: Tensor | None) -> Tensor:
        if out is None:
            return self._copy(
                torch.empty(len(staged), dtype=staged.dtype, device=self.device), staged
            )
        return self._copy(out[: len(staged)], staged)

    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu")

    def _copy(self, destination: Tensor, source: Tensor) -> Tensor:
        return destination.copy_(source)


class Gpu(Hardware):
    """A GPU under CUDA or ROCm, with one stream to run on and one to capture on.

    The process has no context on it until it runs something or asks for the memory.

    Copies go through pinned buffers. Torch hands such a buffer out again only once its last copy
    is done, so they take turns by themselves, however many steps are in flight.
    """

    def __init__(self, device: torch.device) -> None:
        if not (torch.version.cuda or torch.version.hip):
            raise RuntimeError(f"torch {torch.__version__} was built without CUDA")
        torch.cuda.init()  # type: ignore[no-untyped-call]
        self.device, self.num_gpus = device, torch.cuda.device_count()
        if (device.index or 0) >= self.num_gpus:
            raise RuntimeError(f"there is no {device} among {self.num_gpus} visible GPUs")
        gpu = torch.cuda.get_device_properties(device)
        self.name = f"{gpu.name} ({device})"
        self.identity = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
        self.compute_capability = (gpu.major, gpu.minor) if torch.version.cuda else None

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return self._own_streams()[0]

    def _own_streams(self) -> list[torch.cuda.Stream]:
        with _ALLOCATOR:
            own = _STREAMS.setdefault(self, [])
            while len(own) < 2:
                own.append(_unused_stream(self.device))
        return own

    def memory(self) -> machine.Memory:
        if self.known_memory:
            return self.known_memory
        self.trim()
        free, total = torch.cuda.mem_get_info(self.device)
        return machine.Memory(total, free, dedicated=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            torch.inference_mode(),
            torch.cuda.device(self.device),
            torch.cuda.stream(self._stream),
        ):
            yield

    def mark(self) -> Callable[[], None]:
        event: torch.cuda.Event = self._stream.record_event()
        return event.synchronize

    def recorder(self) -> Recorder:
        return _CudaRecorder(self.device.index or 0, *self._own_streams())

    def trim(self) -> None:
        self._stream.synchronize()
        with _ALLOCATOR, torch.cuda.device(self.device):
            torch.cuda.empty_cache()

    def trim_pinned(self) -> None:
        with _ALLOCATOR:
            torch._C._host_emptyCache()

    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def _copy(self, destination: Tensor, source: Tensor) -> Tensor:
        return destination.copy_(source, non_blocking=True)


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """One that no other engine has, if there is one.

    A capture records whatever is launched on its stream. And when a graph ends, torch frees the
    workspace of cuBLAS for its stream, which the other graphs of that stream still write to.
    """
    taken = [stream for own in _STREAMS.values() for stream in own]
    for _ in range(_POOLED_STREAMS):
        if (stream := torch.cuda.Stream(device)) not in taken:  # type: ignore[no-untyped-call]
            break
    return stream


class _CudaRecorder:
    """A `Recorder` whose graphs share memory, so one's results last only until another runs.

    cuBLAS has a workspace for each stream, and `torch.compile` frees them all. Nothing runs on the
    stream that is captured, so its workspace comes from the graphs' pool, and stays there.
    """

    def __init__(self, gpu: int, running: torch.cuda.Stream, captured: torch.cuda.Stream) -> None:
        self._gpu, self._pool = gpu, torch.cuda.graph_pool_handle()
        self._running, self._captured = running, captured

    def capture(self, run: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        for wait in BEFORE_CAPTURE:
            wait()
        # A capture begins by setting the generator's state, as does each replay.
        self._captured.wait_stream(self._running)
        with torch.cuda.stream(self._captured):
            recorded = self._record(run)
        self._running.wait_stream(self._captured)
        return recorded

    def _record(self, run: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        # `torch.cuda.graph` would wait for the steps in flight and empty the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        with _ALLOCATOR, _without_collection():  # a finalizer that called CUDA would spoil it
            # Other threads, such as a trainer's, may go on allocating and launching meanwhile.
            with torch.inference_mode(False):  # it makes tensors that their captures update too
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                result = run()
            except BaseException:
                with suppress(RuntimeError):
                    self._end(graph)
                raise
            self._end(graph)
        return graph.replay, result

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Some versions raise before telling the allocator, which then never empties its cache.
            with suppress(RuntimeError, AttributeError):
                torch._C._cuda_endAllocateToPool(self._gpu, self._pool)
            raise


@contextmanager
def _without_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def open_hardware(name: str) -> Hardware:
    device = torch.device(name)
    return Gpu(device) if device.type == "cuda" else Hardware(device)
