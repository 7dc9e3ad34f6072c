"""What all of a server's requests share: the models that it serves, its limits and its threads."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING

from stoker.config.server import ServerArgs, ServiceArgs
from stoker.errors import RequestError, StartError
from stoker.llm.model import Model
from stoker.llm.thread_pools import ThreadPools
from stoker.server.admission import Admission
from stoker.server.errors import HttpError, listed, quoted
from stoker.server.served import ServedModel
from stoker.server.store import Store
from stoker.server.traffic import Traffic

if TYPE_CHECKING:
    from stoker.llm.listing import Listing
    from stoker.server.residency import Residency

_WAITING_THREADS = 64  # or clients could have any number of downloads in memory


class Service:
    """The state of one server, or of one run of a batch file.

    It has one model, which stays loaded, or a listing, whose models come and go.
    """

    def __init__(self, models: Model | Listing, args: ServiceArgs) -> None:
        self.args = args
        self.thread_pools = ThreadPools(_WAITING_THREADS)
        self.responses = Store(args.responses_store_bytes)
        self.traffic = Traffic()
        self.residency: Residency | None = None
        self.only_renders = isinstance(models, Model) and not models.info.num_replicas
        if isinstance(models, Model):
            self.models = [_resident(models, args)]
        else:
            from stoker.server import residency

            self.models = [ServedModel(each.names, each.card, args) for each in models.models]
            idle_timeout = args.model_idle_timeout if isinstance(args, ServerArgs) else None
            self.residency = residency.Residency(self.models, models, idle_timeout)
        self.admission = Admission()  # a batch file is never refused or hurried
        self.client_timeout: float | None = None
        if isinstance(args, ServerArgs):
            running = sum(each.card.max_running for each in self.models)
            most = args.max_num_queued_reqs or running + args.max_queued_requests
            self.admission = Admission(most, args.max_queued_bytes)
            self.client_timeout = args.client_timeout

    @property
    def served(self) -> ServedModel:
        """The model of a server that has no listing."""
        assert self.residency is None
        return self.models[0]

    @property
    def loaded(self) -> list[ServedModel]:
        return [each for each in self.models if each.state == "loaded"]

    def serves(self, name: str) -> bool:
        return any(each.answers_to(name) for each in self.models)

    def find(self, name: str | None) -> ServedModel:
        """What answers a request whose `model` is this. It is only ever compared with names."""
        if not name and len(self.models) == 1:
            return self.models[0]
        for each in self.models:
            if name and each.answers_to(name):
                return each
        known = listed([x for each in self.models for x in (*each.names, *each.adapter_names)])
        if not name:
            raise RequestError(f"This server has several models: set model to {known}.", "model")
        raise HttpError(404, f"The model {quoted(name)} does not exist; use {known}.", "model")

    def using(self, served: ServedModel) -> AbstractAsyncContextManager[None]:
        """Waits until the model is loaded, and keeps it so for the block."""
        return self.residency.using(served) if self.residency else nullcontext()

    def close(self) -> None:
        """Stops the engines, whose requests end with an error. It waits for their steps."""
        if self.residency:
            self.residency.is_closed = True
        for model in [each.loaded for each in self.models]:
            if model:
                model.close()


def _resident(model: Model, args: ServiceArgs) -> ServedModel:
    served = ServedModel(args.served_model_name or [model.info.args.model], model.info, args)
    if both := model.adapters.named.keys() & served.names:
        raise StartError(f"The adapter {min(both)!r} has the model's own name: choose another.")
    served.attach(model)
    served.state = "loaded"
    return served
