"""uvicorn, set up for token streams and for an orderly end."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from types import FrameType
from typing import TYPE_CHECKING, Any

import uvicorn
import uvloop
from starlette.types import ASGIApp

from stoker.llm.model import Model
from stoker.server.app import ROUTES, create_app
from stoker.server.guards import guarded
from stoker.server.headers import with_load_reports, with_request_ids
from stoker.server.http.connection import Connection
from stoker.server.http.listener import BACKLOG, Listener, allow_many_connections
from stoker.server.service import Service
from stoker.server.signals import exit_now
from stoker.server.stats_log import log_stats

if TYPE_CHECKING:
    from stoker.llm.listing import Listing

_KEEP_ALIVE_SECONDS = 120  # longer than clients keep a connection, or one may close under a request
_FAREWELL_SECONDS = 1.0  # for clients to read their last bytes
_TEMPLATE_TICK = 10  # Jinja is slow to import, so it waits until the first token is out
# libuv accepts one connection for each listening file in a turn of the loop, and with hundreds of
# streams a turn takes 10 ms. So a burst would wait for seconds, unless each socket is many files.
_ACCEPTS_AT_ONCE = 16
_OWN_FILES = 64  # more than a server holds open besides its connections

logger = logging.getLogger("stoker")


class WebServer(uvicorn.Server):
    """The uvicorn server for the routes, which drains requests before it ends."""

    def __init__(self, models: Model | Listing, listener: Listener) -> None:
        self._args = args = listener.args
        self.service = Service(models, args)
        self._drain_until: float | None = None
        self._max_open_files = allow_many_connections()
        self._has_warned_of_files = False
        connection: Any = self._connect
        app: ASGIApp = with_load_reports(create_app(self.service), self.service)
        if listener.tracing:
            for served in self.service.models:
                served.metrics.on_end = listener.tracing.record
            app = listener.tracing.around(app)
        app = self.service.traffic.around(guarded(app, args), ROUTES, args.root_path or "")
        super().__init__(
            uvicorn.Config(
                with_request_ids(app) if args.enable_request_id_headers else app,
                interface="asgi3",
                http=connection,
                ws="none",
                lifespan="off",
                log_level=args.uvicorn_log_level,
                access_log=args.uvicorn_log_level in ("info", "debug", "trace"),
                proxy_headers=False,
                server_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self.config.load()
        self.config.ssl = listener.tls

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        copies = [each.dup() for each in sockets or () for _ in range(_ACCEPTS_AT_ONCE - 1)]
        uvloop.run(self.serve(sockets and sockets + copies))

    async def main_loop(self) -> None:
        if self._args.disable_log_stats:
            return await super().main_loop()
        reporter = asyncio.create_task(log_stats(self.service, self._args.log_stats_interval))
        try:
            return await super().main_loop()
        finally:
            reporter.cancel()

    async def on_tick(self, counter: int) -> bool:
        """uvicorn calls this ten times a second. It says whether to shut down."""
        self._watch()
        if residency := self.service.residency:
            residency.advance()
        elif counter == _TEMPLATE_TICK:
            read = self.service.served.model.read_chat_template
            threading.Thread(target=read, name="stoker-template", daemon=True).start()
        if self._drain_until is not None and not self.should_exit:
            is_late = time.monotonic() >= self._drain_until
            if is_late and (left := len(self.service.admission)):
                logger.warning("--shutdown-timeout is over, which ends %d request(s).", left)
            self.should_exit = is_late or not self._is_answering()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Handles a signal. SIGTERM lets requests finish; a second signal ends at once."""
        if self.service.admission.is_closed:
            exit_now(sig, frame)
        self.service.admission.is_closed = True
        if sig == signal.SIGTERM:
            self._drain_until = time.monotonic() + self._args.shutdown_timeout
        else:
            self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops serving. Requests end with the engine's error, so no task is cancelled."""
        closing = asyncio.ensure_future(asyncio.to_thread(self.service.close))
        while not closing.done():
            await asyncio.wait([closing], timeout=0.1)
            self._watch()
            if any(x.watchdog.complaint for x in self.service.models) and not closing.done():
                os._exit(1)  # its step will never end
        closing.result()
        if residency := self.service.residency:
            residency.advance()  # which refuses those that wait
        asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _connect(self, **keywords: Any) -> Connection:
        """Makes a connection. It warns when files run low, as libuv then drops them silently."""
        count, limit = len(self.server_state.connections), self._max_open_files
        if count + _OWN_FILES >= limit and not self._has_warned_of_files:
            self._has_warned_of_files = True
            logger.warning(
                f"{count:,} connections are open, near the limit of {limit:,} open files, beyond "
                "which new ones are dropped: raise it with ulimit -n."
            )
        return Connection(timeout=self._args.client_timeout, **keywords)

    def _watch(self) -> None:
        for served in self.service.models:
            served.watchdog.look(served.loaded.engines if served.loaded else (), time.monotonic())

    def _is_answering(self) -> bool:
        state = self.server_state
        unsent = (each.transport.get_write_buffer_size() for each in state.connections)
        return bool(state.tasks) or any(unsent)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
