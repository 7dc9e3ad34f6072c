"""The real `Gpu`, on CPU tensors, over a `torch.cuda` that is as unforgiving as the real one.

A graph replays the very calls that it recorded, on the same tensors, and refuses to record one that
involves the host. A download holds rubbish until it has been waited for.
"""

import contextlib
import inspect
import mmap
import threading
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

from stoker.backends.torch import hardware, kernel_set, ops
from stoker.backends.torch.selftest import suite
from stoker.backends.torch.selftest.child import Outcome
from stoker.machine import Memory

GIB = 1 << 30
PASSED = Outcome("works", "passed")
WITH_THE_HOST = {"item", "tolist", "numpy", "cpu", "nonzero", "tensor", "new_tensor", "from_numpy"}
WITH_THE_HOST |= {"__bool__", "__int__", "__float__", "__index__", "unique", "bincount"}


def tensors(result):
    found = result if isinstance(result, tuple | list) else [result]
    return [each for each in found if isinstance(each, torch.Tensor)]


class FakeGraph(TorchFunctionMode):
    real = torch.cuda.CUDAGraph

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.calls, self.replays = gpu, [], 0

    def capture_begin(self, *args, **options):
        inspect.signature(self.real.capture_begin).bind(self, *args, **options)
        assert self.gpu.thread.on_stream, "the default stream cannot be captured"
        self.stream = self.gpu.thread.on_stream
        if self.gpu.capture_error:
            raise RuntimeError(self.gpu.capture_error)
        self.gpu.thread.graph, self.gpu.open_pool = self.__enter__(), options["pool"]

    def capture_end(self):
        self.__exit__(None, None, None)
        self.gpu.thread.graph = None
        self.gpu.check_capture()
        self.gpu.open_pool = None
        self.gpu.graphs.append(self)

    def __torch_function__(self, function, types, args=(), options=None):
        if function.__name__ in WITH_THE_HOST:
            raise RuntimeError(f"{function.__name__} is not permitted when stream is capturing")
        result = function(*args, **(options or {}))
        if tensors(result) or function.__name__ == "__setitem__":
            self.calls.append((function, args, options or {}, result))
        return result

    def replay(self):
        assert self.gpu.thread.on_stream
        self.replays += 1
        for function, args, options, recorded in self.calls:
            for old, new in zip(
                tensors(recorded), tensors(function(*args, **options)), strict=True
            ):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class FakeStream:
    """All work is done at once, so it only notes whether any ran on it."""

    def __init__(self, gpu):
        self.record_event, self.synchronize = gpu.record_event, gpu.synchronize
        self.has_run = False
        gpu.has_context = True

    def wait_stream(self, other):
        assert other is not self


class FakeGpu:
    def __init__(self, monkeypatch, *, triton):
        self.total, self.free, self.capture_error = 80 * GIB, 80 * GIB - GIB // 2, None
        self.graphs, self.downloads, self.pinned = [], [], []
        self.spoils_captures, self.open_pool, self.has_context = False, None, False
        self.thread = type("State", (threading.local,), {"on_stream": False, "graph": None})()
        self.outcomes, self.checks = {}, []  # those that fail, and all of the last start
        self.kernels = {}  # in place of the usual ones

        fakes = {
            "init": lambda: None,
            "device_count": lambda: 2,
            "get_device_properties": lambda _: SimpleNamespace(name="Fake", major=8, minor=0),
            "mem_get_info": lambda _: (self.free, self.total),
            "empty_cache": lambda: None,
            "graph_pool_handle": lambda: (0, 1),
            "device": lambda _: contextlib.nullcontext(),
            "stream": self._on_stream,
            "Stream": lambda _: FakeStream(self),
            "CUDAGraph": lambda: FakeGraph(self),
        }
        assert all(hasattr(torch.cuda, name) for name in fakes)
        parts = {"cuda": SimpleNamespace(**fakes), "version": SimpleNamespace(cuda="13.0")}
        parts["_C"] = SimpleNamespace(_cuda_endAllocateToPool=self._close_pool)
        parts["_C"]._host_emptyCache = self.pinned.clear
        assert hasattr(torch.cuda.memory, "_cuda_endAllocateToPool")
        monkeypatch.setattr(hardware, "torch", SimpleNamespace(**vars(torch) | parts))
        monkeypatch.setattr(hardware, "open_hardware", self._open)
        monkeypatch.setattr(hardware.Gpu, "_staging", hardware.Hardware._staging)
        monkeypatch.setattr(hardware.Gpu, "download", lambda _, tensor: self._download(tensor))
        monkeypatch.setattr(suite, "run", lambda _, checks, __: self._self_test(checks))
        monkeypatch.setattr(suite, "memory_of", lambda _: Memory(self.total, self.free, True))
        real = kernel_set.kernel if triton else lambda name: self.launch(getattr(ops, name))
        monkeypatch.setattr(kernel_set, "kernel", lambda name: self.kernels.get(name) or real(name))
        if triton:
            from stoker.backends.torch.triton.interpreter import interpreter

            run = self.launch(interpreter.InterpretedFunction.run, returns=False)
            monkeypatch.setattr(interpreter.InterpretedFunction, "run", run)

    def record_event(self):
        awaited, self.downloads = self.downloads, []
        return SimpleNamespace(synchronize=lambda: self._deliver(awaited))

    def synchronize(self):
        assert self.thread.graph is None

    def check_capture(self):
        """A spoiled capture shows at its next launch, and again at its end."""
        if self.spoils_captures:
            raise RuntimeError("operation failed due to a previous error during capture")

    def _close_pool(self, gpu, pool):
        assert pool == self.open_pool
        self.open_pool = None

    def _open(self, name):
        gpu = hardware.Gpu(torch.device(name))
        gpu.device = torch.device("cpu")
        return gpu

    def _self_test(self, checks):
        self.checks = checks
        return {check: self.outcomes.get(check, PASSED) for check in checks}

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self.thread.on_stream = self.thread.on_stream, stream
        try:
            yield
        finally:
            self.thread.on_stream = before

    def _download(self, tensor):
        assert self.thread.on_stream
        rubbish = self._like(tensor, is_pinned=True).fill_(77)
        self.downloads.append((rubbish, self._like(tensor).copy_(tensor)))
        return rubbish

    def _like(self, tensor, is_pinned=False):
        """Large buffers lie outside the heap, and torch keeps pinned ones until it is told."""
        if tensor.nbytes < 1 << 16:
            return torch.empty_like(tensor)
        mapping = mmap.mmap(-1, tensor.nbytes, mmap.MAP_PRIVATE)
        self.pinned += [mapping] * is_pinned
        return torch.frombuffer(mapping, dtype=tensor.dtype).view(tensor.shape)

    def _deliver(self, downloads):
        with torch.inference_mode():
            for destination, values in downloads:
                destination.copy_(values)

    def launch(self, function, returns=True):
        """A graph records a kernel as one call, whatever goes on inside."""

        def launch(*args, **options):
            assert self.thread.on_stream
            if (graph := self.thread.graph) is None:
                self.thread.on_stream.has_run = True
                return function(*args, **options)
            self.check_capture()
            with torch._C.DisableTorchFunction():
                result = function(*args, **options) if returns else None
            graph.calls.append((function, args, options, result))
            return result

        return launch
