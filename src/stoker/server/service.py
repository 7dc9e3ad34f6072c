"""What all of a server's requests share: the model that it serves, its limits and its threads."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from stoker import machine
from stoker.config.server import ServerArgs, ServiceArgs
from stoker.errors import EngineError, RequestError, StartError
from stoker.llm.model import Model
from stoker.llm.thread_pools import ThreadPools
from stoker.server.admission import Admission
from stoker.server.errors import HttpError, quoted
from stoker.server.metrics import Metrics
from stoker.server.store import Store
from stoker.server.watchdog import Watchdog

if TYPE_CHECKING:
    from stoker.llm.lora import LoraAdapter

_WAITING_THREADS = 64  # or clients could have any number of downloads in memory


class ServedModel:
    """A model with what the server keeps about it. Safe on any thread, but for `metrics`."""

    def __init__(self, model: Model, args: ServiceArgs, admission: Admission) -> None:
        self.model = model
        self.names = args.served_model_name or [model.info.args.model]
        self.created = int(time.time())
        self.metrics = Metrics(model, self.names[0], admission)
        self.changing_adapters = asyncio.Lock()
        self.watchdog = Watchdog(0, computes_here=False)  # a batch file is never given up
        if isinstance(args, ServerArgs):
            on_cpu = model.info.args.device == "cpu" or not machine.has_gpu()
            self.watchdog = Watchdog(args.watchdog_timeout, computes_here=on_cpu)
        if both := model.adapters.named.keys() & self.names:
            raise StartError(f"The adapter {min(both)!r} has the model's own name: choose another.")

    def find_adapter(self, model: str | None, lora_path: str | None) -> LoraAdapter | None:
        """The adapter that a request names, or None for the model itself.

        SGLang's clients name an adapter as `model:adapter`, or in `lora_path`.
        """
        adapters, name = self.model.adapters.named, None
        if model and model not in self.names:
            base, _, suffix = model.rpartition(":")
            name = suffix if base in self.names and model not in adapters else model
            if name not in adapters:
                served = _listed([*self.names, *adapters])
                message = f"The model {quoted(model)} does not exist; use {served}."
                raise HttpError(404, message, "model")
        if lora_path:
            if lora_path not in adapters:
                hint = f"use {_listed(list(adapters))}" if adapters else "leave lora_path out"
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


class Service:
    """The state of one server, or of one run of a batch file. Safe on any thread."""

    def __init__(self, model: Model, args: ServiceArgs) -> None:
        self.args = args
        self.thread_pools = ThreadPools(_WAITING_THREADS)
        self.responses = Store(args.responses_store_bytes)
        self.admission = Admission()  # a batch file is never refused or hurried
        self.client_timeout: float | None = None
        if isinstance(args, ServerArgs):
            running = model.info.max_num_seqs * model.info.num_replicas
            most = args.max_num_queued_reqs or running + args.max_queued_requests
            self.admission = Admission(most, args.max_queued_bytes)
            self.client_timeout = args.client_timeout
        self.served = ServedModel(model, args, self.admission)

    def resolve(
        self, model: str | None, lora_path: str | None
    ) -> tuple[ServedModel, LoraAdapter | None]:
        """What answers a request that gives these names. Nothing else reads a request's `model`."""
        return self.served, self.served.find_adapter(model, lora_path)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(quoted, names[:20])) + ", or another of /v1/models" * (len(names) > 20)
