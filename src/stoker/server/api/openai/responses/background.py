"""A response that is written in the background, while its client polls or streams it."""

from __future__ import annotations

import asyncio
import logging
from contextlib import aclosing

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError, StokerError
from stoker.server.api.common import Json
from stoker.server.api.openai.responses.reply import NOT_STORED, ResponseWriter, failure_of
from stoker.server.errors import notice
from stoker.server.http.replies import DetachedReply, EventStream, JsonReply
from stoker.server.jobs import Job
from stoker.server.store import Stored


class BackgroundWriter(ResponseWriter):
    """It is stored however it ends, and with its events if it was streamed."""

    opens_late = True

    def reply(self, stream: bool) -> Response:
        key, store, queued = self.choices.id, self.choices.context.responses, self.whole()
        if not store.could_hold(Stored(self.input or b"", msgspec.json.encode(queued))):
            raise RequestError(
                "A background response must be stored, and this one is too large for that; raise "
                "--responses-store-bytes.",
                "background",
            )
        job = Job(self.whole, is_streamed=stream)
        self._publish(
            job, [{"type": f"response.{x}", "response": queued} for x in ("created", "queued")]
        )

        def start() -> asyncio.Task[None]:
            store.jobs[key] = job
            return job.start(self._run(job))

        first = EventStream(key, job.follow(0), end=b"") if stream else JsonReply(queued)
        return DetachedReply(start, first)

    def opening(self) -> list[Json]:
        return [{"type": "response.in_progress", "response": super().whole()}]

    def whole(self) -> Json:
        response = super().whole()
        if response["status"] == "in_progress" and not self.choices.num_completion_tokens:
            response["status"] = "queued"
        return response

    def store(self) -> None:
        """That waits for the last event."""

    async def _run(self, job: Job) -> None:
        try:
            async with aclosing(self.events()) as batches:
                async for events in batches:
                    self.choices.context.slot.keep(self._publish(job, events))
        except asyncio.CancelledError:
            self.end_early("cancelled")
            self._publish(job, self.last_events())
        except Exception as error:
            if not isinstance(error, StokerError):
                logging.getLogger("stoker").exception("Request %r failed.", self.choices.id)
            self.end_early("failed", failure_of(error))
            self._publish(job, self.last_events())
        finally:
            self._shelve(job)

    def _publish(self, job: Job, events: list[Json]) -> int:
        """Returns how many bytes that has taken."""
        written = [self.encode(each) for each in events] if job.is_streamed else []
        job.add(written)
        return sum(map(len, written))

    def _shelve(self, job: Job) -> None:
        key, store = self.choices.id, self.choices.context.responses
        entry = Stored(self.input or b"", msgspec.json.encode(self.whole()), is_background=True)
        if not (store.put(key, entry._replace(events=job.events)) or store.put(key, entry)):
            notice(NOT_STORED)
        del store.jobs[key]
