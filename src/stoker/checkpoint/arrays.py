"""A trainer's tensors as ours, without importing torch."""

from __future__ import annotations

import sys
from typing import Any, cast

import numpy as np

from stoker.checkpoint.gpu_array import STORAGE, GpuArray, host_array
from stoker.checkpoint.tensors import Tensor, TensorInfo
from stoker.errors import RequestError


def describe(name: str, given: Any) -> TensorInfo:
    """What `as_tensor` will give, without touching the values."""
    if isinstance(given, Tensor):
        return TensorInfo(given.dtype, given.array.shape)
    if isinstance(given, np.ndarray | np.generic):
        dtype = given.dtype.name
    elif (torch := sys.modules.get("torch")) and isinstance(given, torch.Tensor):
        if given.is_meta or hasattr(given, "full_tensor"):
            fix = "gather it with full_tensor(), or load it"
            raise RequestError(f"The values of {name} are not all in this process: {fix}.")
        dtype = str(given.dtype).removeprefix("torch.")
    else:
        raise RequestError(f"{name} is a {type(given).__name__}, not a torch or numpy tensor.")
    if dtype not in STORAGE:
        raise RequestError(f"{name} is {dtype}, which no checkpoint holds.")
    return TensorInfo("float32" if dtype == "float64" else dtype, tuple(given.shape))


def is_on_gpu(given: Any) -> bool:
    return getattr(given, "is_cuda", False) is True


def as_tensor(name: str, given: Any, *, stays: bool = False) -> Tensor:
    """A torch or numpy tensor as ours, in C order on the host. It shares memory where it can.

    A torch tensor that `stays` is left where it is, as a `GpuArray`.
    """
    if isinstance(given, Tensor):
        return given
    info = describe(name, given)
    if isinstance(given, np.ndarray | np.generic):
        native = np.float32 if info.dtype == "float32" else given.dtype.newbyteorder("=")
        flat = np.ascontiguousarray(given, native).reshape(-1)
        return Tensor(info.dtype, flat.view(STORAGE[info.dtype]).reshape(info.shape))
    torch = sys.modules["torch"]
    own = given.detach().to(getattr(torch, info.dtype))
    if stays and own.is_cuda:  # the engine has a stream of its own
        torch.cuda.current_stream(own.device).synchronize()
    return Tensor(info.dtype, cast(Any, GpuArray(own)) if stays else host_array(own))
