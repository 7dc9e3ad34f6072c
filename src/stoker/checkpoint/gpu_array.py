"""A trainer's tensor that stays on its GPU, in the place of a numpy array."""

from __future__ import annotations

import sys
from functools import cached_property
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.checkpoint.safetensors import DTYPES

STORAGE = dict(DTYPES.values())  # the numpy type that holds the bits of each of torch's
SUMMED_VALUES = 1 << 24  # at a time
_NO_COUNTER = b"/stoker_no_counter"  # a reader passes over a file that is not there


def host_array(tensor: Any) -> NDArray[Any]:
    """A torch tensor's bits, in C order. It shares memory where it can."""
    flat = tensor.cpu().contiguous().view(-1).view(sys.modules["torch"].uint8).numpy()
    storage = STORAGE[str(tensor.dtype).removeprefix("torch.")]
    array: NDArray[Any] = flat.view(storage).reshape(tensor.shape)
    return array


def can_map(reader: int, source: int) -> bool:
    """Whether one GPU can read another's memory. Asking opens neither."""
    return reader == source or sys.modules["torch"].cuda.can_device_access_peer(reader, source)


def _uncounted_handle(tensor: Any) -> tuple[Any, tuple[Any, ...]]:
    """A handle for any number of readers, which leaves the tensor's life to its giver.

    Torch counts down from one reader, in an unsigned word, and frees the tensor only at zero. So
    with no reader, or with two, the giver's GPU would never get that memory back.
    """
    rebuild, given = import_module("torch.multiprocessing.reductions").reduce_tensor(tensor)
    arguments = signature(rebuild).bind(*given).arguments
    if counter := arguments.get("ref_counter_handle"):
        arguments["storage_cls"]._release_ipc_counter(counter, arguments["ref_counter_offset"])
        arguments["ref_counter_handle"] = _NO_COUNTER
    return rebuild, tuple(arguments.values())


class GpuArray:
    """It is cut and reshaped where it is. All else that numpy does is to a copy on the host.

    It pickles as a CUDA IPC handle, so its giver must keep it until the other processes are done.
    One that only passes it on, as an engine does to its ranks, never opens it.
    """

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor

    def __getstate__(self) -> dict[str, Any]:
        return {"_handle": vars(self).get("_handle") or _uncounted_handle(self.tensor)}

    @cached_property
    def tensor(self) -> Any:
        """Opened at its first use, so that a failure is the update's and not the connection's.

        The reader's own GPU maps it if it can, since a context on the giver's takes memory there.
        """
        rebuild, given = vars(self)["_handle"]
        arguments = signature(rebuild).bind(*given).arguments
        if (source := arguments.get("storage_device")) is not None:
            own = sys.modules["torch"].cuda.current_device()
            arguments["storage_device"] = own if can_map(own, source) else source
        return rebuild(*arguments.values())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.tensor.nbytes)

    @property
    def T(self) -> GpuArray:
        return GpuArray(self.tensor.T)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> GpuArray:
        return GpuArray(self.tensor[index])

    def reshape(self, *shape: Any) -> GpuArray:
        return GpuArray(self.tensor.reshape(*shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(host_array(self.tensor), dtype)

    def astype(self, dtype: Any) -> NDArray[Any]:
        return np.array(self, dtype)

    def row_sums(self) -> NDArray[np.uint64]:
        """Of a matrix's bits as float32."""
        chunks = self.tensor.split(max(1, SUMMED_VALUES // self.shape[1]))
        words = (chunk.float().view(sys.modules["torch"].int32) for chunk in chunks)
        sums = [host_array((each.long() & 0xFFFFFFFF).sum(1)) for each in words]
        return np.concatenate(sums).astype(np.uint64)
