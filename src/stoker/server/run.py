"""From settings to a running server."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from stoker import __version__
from stoker.config.engine import EngineArgs
from stoker.config.server import ServerArgs
from stoker.errors import Problems, StartError
from stoker.machine import keep_heaps_small
from stoker.server.http.listener import Listener

if TYPE_CHECKING:
    from stoker.llm.listing import Listing
    from stoker.server.web import WebServer


def serve(
    engine_args: EngineArgs, server_args: ServerArgs, started_at: float, *, has_weights: bool = True
) -> None:
    """Serve until Ctrl-C or SIGTERM. `started_at` is `time.monotonic()` at launch.

    With no weights, only the routes that run no model are served.
    """
    with ExitStack() as cleanup:
        try:
            listener = Listener(server_args)
        except StartError as error:
            from stoker.llm.model import Model

            others = Model.problems(engine_args) if has_weights else ()
            raise StartError(*error.problems, *others) from None
        cleanup.callback(listener.close)

        # Imports come late, so that the weights need not wait for the HTTP stack.
        with ThreadPoolExecutor(1, "stoker-load") as loader, _without_collections():
            from stoker.llm.model import Model

            loading = loader.submit(Model, engine_args, is_served=True, has_weights=has_weights)
            from stoker.server.web import WebServer
        model = loading.result()
        cleanup.callback(model.close)
        _run(WebServer(model, listener), listener, model.summary, started_at)


def serve_listing(check: Callable[[], Listing], server_args: ServerArgs, started_at: float) -> None:
    """As `serve`, for models that are loaded as requests name them."""
    keep_heaps_small()  # as each load builds a tokenizer, on whichever thread
    with ExitStack() as cleanup:
        problems = Problems()
        with problems.gathering():
            listener = Listener(server_args)
            cleanup.callback(listener.close)
        with problems.gathering():
            listing = check()
        problems.raise_if_any()
        from stoker.server.web import WebServer

        server = WebServer(listing, listener)
        cleanup.callback(server.service.close)
        gc.collect()  # the plans
        _run(server, listener, listing.summary, started_at)


def _run(
    server: WebServer, listener: Listener, summary: Mapping[str, str], started_at: float
) -> None:
    gc.freeze()  # collections pause every stream, so let them skip what the start has made
    lines = dict(summary) | {
        "address": listener.url,
        "access": listener.access,
        "chat": f"open {listener.url}{listener.args.root_path or ''}/ in a browser",
        "time": f"ready in {time.monotonic() - started_at:.2f} s",
    }
    service = server.service
    if (
        listener.args.uds
        or service.only_renders
        or not any(x.card.generates for x in service.models)
    ):
        del lines["chat"]
    rows = (f"  {label:<8} {line}" for label, line in lines.items())
    print(f"stoker {__version__}", *rows, sep="\n", flush=True)
    server.run(listener.sockets)


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the garbage collector, which would spend a tenth of the start on the imports."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
