"""How a request names its LoRA adapter."""

from __future__ import annotations

import os
from dataclasses import dataclass

from stoker.errors import RequestError

__all__ = ["LoRARequest"]


@dataclass(frozen=True)
class LoRARequest:
    """The LoRA adapter that a request runs with.

    It is read once for each name, id and path, unless `load_inplace` is set.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""  # a folder that PEFT has written, or a name on the hub
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike):
            object.__setattr__(self, "lora_path", os.fsdecode(self.lora_path))
        name, number, path = self.lora_name, self.lora_int_id, self.lora_path
        for field, is_valid, expected in (
            ("lora_name", isinstance(name, str) and name, "text that is not empty"),
            ("lora_int_id", isinstance(number, int) and number > 0, "a whole number from 1"),
            ("lora_path", isinstance(path, str) and "\0" not in path, "a folder or a hub name"),
        ):
            if not is_valid:
                found = getattr(self, field)
                raise RequestError(f"{field} must be {expected}, not {found!r:.80}.", field)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
