"""The keys of a file's architecture, read so that none can be overlooked."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from stoker.checkpoint.config import GGUF_SOURCE, MAX_COUNT, Config
from stoker.checkpoint.tensors import Tensor, TensorInfo
from stoker.errors import StartError

MAX_BLOCKS = 512


class Keys:
    """What a header says of its model. Keys are given without the architecture in front.

    As in llama.cpp, a zero means that something is absent or off.
    """

    def __init__(
        self,
        architecture: str,
        metadata: Mapping[str, Any],
        tensors: Mapping[str, TensorInfo],
        read: Callable[[str], Tensor],
    ) -> None:
        self.metadata, self.tensors, self.read = metadata, tensors, read
        self.names: dict[str, str] = {}  # for a key of the config, the one that it was copied from
        self._prefix, self._config = f"{architecture}.", Config(metadata, GGUF_SOURCE)
        self._unread = dict.fromkeys(key for key in metadata if key.startswith(self._prefix))
        self._blocks = self.count("block_count", maximum=MAX_BLOCKS)
        self.draft_layers = self.count("nextn_predict_layers", 0, maximum=self._blocks - 1)
        self.layers = range(self._blocks - self.draft_layers)

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(self._take(key), default)

    def count(self, key: str, default: int | None = None, maximum: int = MAX_COUNT) -> int:
        name = self._take(key)
        values = Config({name: self._uniform(key)}, GGUF_SOURCE)
        return values.count(name, default, minimum=int(default != 0), maximum=maximum)

    def number(self, key: str, default: float | None = None) -> float:
        if default and not self.get(key):
            return default
        return self._config.number(self._take(key))

    def flag(self, key: str, default: bool) -> bool:
        return self._config.flag(self._take(key), default)

    def by_layer(self, key: str) -> list[int]:
        """From a list, or from one value for all layers."""
        values = self.get(key)
        values = values if isinstance(values, list) else [values] * self._blocks
        if len(values) != self._blocks or not all(isinstance(each, int) for each in values):
            raise self.invalid(key, f"a whole number, or one for each of {self._blocks} layers")
        return values[: len(self.layers)]

    def required(self, **keys: str) -> dict[str, int]:
        """These counts, under their names in a config."""
        self.names |= {name: self._prefix + key for name, key in keys.items()}
        return {name: self.count(key) for name, key in keys.items()}

    def optional(self, **keys: str) -> dict[str, Any]:
        """Those of these values that are set, under their names in a config, which checks them."""
        self.names |= {name: self._prefix + key for name, key in keys.items()}
        return {name: value for name, key in keys.items() if (value := self._uniform(key))}

    def expect(self, key: str, value: int, reason: str) -> None:
        if self.get(key, value) != value:
            raise self.invalid(key, f"{value}, {reason}")

    def skip(self, *starts: str) -> None:
        """The keys that begin so change nothing in this model."""
        skipped = tuple(self._prefix + start for start in starts)
        self._unread = {key: None for key in self._unread if not key.startswith(skipped)}

    def unread(self) -> list[str]:
        """The keys that are set, and that nothing has asked for."""
        return [key for key in self._unread if self.metadata[key]]

    def in_layers(self, *names: str) -> bool:
        """Whether any layer has one of these tensors."""
        return any(f"blk.{i}.{name}" in self.tensors for name in names for i in self.layers)

    def rows(self, name: str) -> int:
        """Of a matrix. llama-quantize stores a single row as a vector."""
        if name not in self.tensors:
            raise StartError(f"The GGUF file lacks {name}, which this model needs.")
        shape = self.tensors[name].shape
        return shape[0] if len(shape) > 1 else 1

    def invalid(self, key: str, expected: str) -> StartError:
        return self._config.invalid(self._prefix + key, expected)

    def _take(self, key: str) -> str:
        self._unread.pop(self._prefix + key, None)
        return self._prefix + key

    def _uniform(self, key: str) -> Any:
        """A list by layer stands for its one value, beside zeros where a layer has no such part."""
        if not isinstance(value := self.get(key), list):
            return value
        if len(values := {*value} - {0}) > 1:
            raise self.invalid(key, "the same in all the layers that have it")
        return next(iter(values), 0)
