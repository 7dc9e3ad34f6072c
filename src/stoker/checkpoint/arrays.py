"""A trainer's tensors as ours, without importing torch."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from stoker.checkpoint.safetensors import DTYPES
from stoker.checkpoint.tensors import Tensor, TensorInfo
from stoker.errors import RequestError

_STORAGE = dict(DTYPES.values())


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
    if dtype not in _STORAGE:
        raise RequestError(f"{name} is {dtype}, which no checkpoint holds.")
    return TensorInfo("float32" if dtype == "float64" else dtype, tuple(given.shape))


def as_tensor(name: str, given: Any) -> Tensor:
    """A torch or numpy tensor as ours, in C order on the host. It shares memory where it can."""
    if isinstance(given, Tensor):
        return given
    info = describe(name, given)
    if isinstance(given, np.ndarray | np.generic):
        native = np.float32 if info.dtype == "float32" else given.dtype.newbyteorder("=")
        flat = np.ascontiguousarray(given, native).reshape(-1)
    else:
        torch = sys.modules["torch"]
        own = given.detach().to("cpu", getattr(torch, info.dtype))
        flat = own.contiguous().view(-1).view(torch.uint8).numpy()
    return Tensor(info.dtype, flat.view(_STORAGE[info.dtype]).reshape(info.shape))
