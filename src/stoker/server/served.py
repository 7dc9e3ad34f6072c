"""One of a server's models, whether or not it is loaded."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Literal

from stoker import machine
from stoker.config.server import ServerArgs, ServiceArgs
from stoker.errors import EngineError, RequestError
from stoker.llm.model import Model, ModelCard
from stoker.server.errors import HttpError, listed, quoted
from stoker.server.metrics import Metrics
from stoker.server.watchdog import Watchdog

if TYPE_CHECKING:
    from stoker.llm.lora import LoraAdapter

State = Literal["unloaded", "loading", "loaded", "unloading"]


class ServedModel:
    """A model with what the server keeps about it. Safe on any thread, but for `metrics`."""

    def __init__(self, names: Sequence[str], card: ModelCard, args: ServiceArgs) -> None:
        self.names = names
        self.card = card
        self.created = int(time.time())
        self.metrics = Metrics(names[0], card.max_model_len)
        self.changing_adapters = asyncio.Lock()
        self.loaded: Model | None = None
        self.state: State = "unloaded"
        self.is_on_cpu = card.args.device == "cpu" or not machine.has_gpu()
        # A batch file is never given up.
        timeout = args.watchdog_timeout if isinstance(args, ServerArgs) else 0
        self.watchdog = Watchdog(timeout, computes_here=self.is_on_cpu)

    @property
    def model(self) -> Model:
        """For a request that is `Service.using` it, or on a server of one model."""
        assert self.loaded
        return self.loaded

    @property
    def adapter_names(self) -> Collection[str]:
        if model := self.loaded:
            return model.adapters.named
        return [each.name for each in self.card.args.lora_modules]

    @property
    def adapters(self) -> list[tuple[str, str, str | None]]:
        """The name, path and base model of each."""
        if model := self.loaded:
            requests = [each.request for each in model.adapters.named.values()]
            return [(each.lora_name, each.lora_path, each.base_model_name) for each in requests]
        return [(x.name, x.path, x.base_model_name) for x in self.card.args.lora_modules]

    def attach(self, model: Model | None) -> None:
        self.loaded = model
        self.card = model.info if model else self.card
        self.metrics.follow(model)

    def answers_to(self, model: str) -> bool:
        return model in self.names or self.adapter_in(model) is not None

    def adapter_in(self, model: str) -> str | None:
        """The adapter that a request's `model` names. SGLang's clients write `model:adapter`."""
        base, _, suffix = model.rpartition(":")
        name = suffix if base in self.names and model not in self.adapter_names else model
        return name if name in self.adapter_names and model not in self.names else None

    def find_adapter(self, model: str | None, lora_path: str | None) -> LoraAdapter | None:
        """The adapter that a request names in either field, or None for the model itself."""
        adapters, name = self.model.adapters.named, self.adapter_in(model) if model else None
        if lora_path:
            if lora_path not in adapters:
                hint = f"use {listed(list(adapters))}" if adapters else "leave lora_path out"
                message = f"No adapter is named {quoted(lora_path)}; {hint}."
                raise RequestError(message, "lora_path")
            if name not in (None, lora_path):
                raise RequestError("model and lora_path name two adapters; give one.", "lora_path")
        return adapters[name] if (name := lora_path or name) else None

    def check_health(self, *, needs_weights: bool = False) -> None:
        """Raises a 503 if the engine has failed, or lacks the weights that are needed."""
        try:
            self.model.check_health()
            if needs_weights:
                self.model.control.check()
        except EngineError as error:
            raise HttpError(503, str(error)) from None
