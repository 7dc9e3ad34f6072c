"""The forms in which an update may come."""

from __future__ import annotations

import logging
import os
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stoker.checkpoint import arrays
from stoker.checkpoint.base import Checkpoint
from stoker.checkpoint.gpu_array import can_map
from stoker.checkpoint.hf import HfCheckpoint
from stoker.checkpoint.layouts import open_checkpoint
from stoker.checkpoint.tensors import Tensor, TensorInfo
from stoker.config.engine import EngineArgs
from stoker.errors import RequestError, StartError
from stoker.loader.devices import nth_gpu, wants_gpu
from stoker.weights.source import WeightValues
from stoker.weights.updates import TensorIndex, WeightUpdate


class WeightStream(NamedTuple):
    """Pairs whose names and shapes are known beforehand."""

    headers: Iterable[tuple[str, TensorInfo | Tensor]]  # the values, where they must be compared
    pairs: Iterable[Any] | AsyncIterable[Any]


def feed(
    weights: Any,
    tensor_index: TensorIndex,
    write: Callable[[WeightValues], None],
    is_in_reach: Callable[[int], bool],
) -> None:
    """Write an update tensor by tensor, after every check that can be made before the first.

    Matrices of floats stay on their GPU, if that `is_in_reach` of all who will read them.
    """

    def ours(name: str, given: Any) -> Tensor:
        stays = arrays.is_on_gpu(given) and given.ndim > 1 and tensor_index.is_plain(name)
        return arrays.as_tensor(name, given, stays=stays and is_in_reach(given.get_device()))

    try:
        pairs = _rehearsed(weights, tensor_index, ours)
        update = WeightUpdate(tensor_index)
        for pair in pairs:
            name, given = _checked(pair)
            if values := update.take(name, ours(name, given)):
                write(values)
            del pair, given, values
        write(update.finish())
    except StartError as error:
        raise RequestError(" ".join(error.problems)) from None


def is_in_reach(args: EngineArgs, gpu: int) -> bool:
    """Whether the processes of these settings can all read a trainer's GPU. If not, it says why.

    Without peer access, each would open that GPU, with memory that no plan has.
    """
    processes = args.tensor_parallel_size * args.pipeline_parallel_size * args.data_parallel_size
    if processes == 1 or not wants_gpu(args):
        return processes == 1
    readers = (int(nth_gpu(args.device, each).partition(":")[2]) for each in range(processes))
    if args.distributed_executor_backend == "ray":
        reason = "Ray's actors may be on other hosts"
    elif all(can_map(reader, gpu) for reader in readers):
        return True
    else:
        reason = "not all of the engine's GPUs have peer access to it"
    notice = f"Updates from cuda:{gpu} pass through the host's memory, which is slower: {reason}."
    logging.getLogger("stoker").warning(notice)
    return False


def _rehearsed(weights: Any, tensor_index: TensorIndex, ours: Callable[[str, Any], Tensor]) -> Any:
    headers, pairs = _opened(weights, tensor_index, ours)
    if headers is not None:
        rehearsal = WeightUpdate(tensor_index)
        for name, info in headers:
            rehearsal.take(name, info)
        rehearsal.finish()
    return pairs


def _opened(
    weights: Any, tensor_index: TensorIndex, ours: Callable[[str, Any], Tensor]
) -> tuple[Iterable[tuple[str, TensorInfo | Tensor]] | None, Any]:
    if isinstance(weights, str | os.PathLike):
        weights = _folder(Path(weights).expanduser())
    if isinstance(weights, HfCheckpoint):
        return _stored(weights, tensor_index)
    if isinstance(weights, WeightStream):
        return weights
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    if not isinstance(pairs, Iterable):
        raise RequestError(
            "An update is a folder, a map or (name, tensor) pairs, which only AsyncLLM takes from "
            f"an asynchronous stream. This is of type {type(pairs).__name__}."
        )
    if isinstance(pairs, Collection):
        return (
            (name, (ours if tensor_index.is_tied(name) else arrays.describe)(name, given))
            for name, given in map(_checked, pairs)
        ), pairs
    return None, pairs


def _checked(pair: Any) -> tuple[str, Any]:
    match pair:
        case (str(name), given):
            return name, given
    raise RequestError(f"An update is made of (name, tensor) pairs, not of {type(pair).__name__}.")


def _folder(folder: Path) -> Checkpoint:
    if not os.path.isdir(folder):  # noqa: PTH112 (which takes any text without raising)
        raise RequestError(f"{str(folder)[:200]!r} is not a folder: give one with safetensors.")
    if (checkpoint := open_checkpoint(str(folder.absolute()))).gguf_parts:
        raise RequestError("An update is never read from GGUF: give a folder with safetensors.")
    return checkpoint


def _stored(checkpoint: Checkpoint, tensor_index: TensorIndex) -> WeightStream:
    if (found := checkpoint.weights).problems:
        raise StartError(*found.problems)
    files = found.open()

    def pairs() -> Iterator[tuple[str, Tensor]]:
        for name in sorted(files.tensors, key=lambda name: files.tensors[name].path):
            yield name, files.read(name)
            files.release()

    headers = (
        (name, files.read(name) if tensor_index.is_tied(name) else info)
        for name, info in files.tensors.items()
    )
    return WeightStream(headers, pairs())
