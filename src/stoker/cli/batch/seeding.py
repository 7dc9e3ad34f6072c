"""Seeds that belong to a line, so that its samples do not depend on which others run, or when."""

from __future__ import annotations

import copy
import random
from dataclasses import replace

from stoker.cli.batch.requests import Line
from stoker.llm.input_processor import ProcessedRequest
from stoker.server.service import Order, Service


class SeededService(Service):
    """A `seed` in the body would not do: Messages has none, and all prompts would share it."""

    _line: Line  # only in a view from `answering`

    def answering(self, line: Line) -> SeededService:
        view = copy.copy(self)
        view._line = line
        return view

    def prepare(self, order: Order) -> list[ProcessedRequest]:
        line = self._line
        seeds = random.Random(ascii((self.llm.core.args.seed, line.custom_id)).encode() + line.body)
        return [_seeded(job, seeds) for job in super().prepare(order)]


def _seeded(job: ProcessedRequest, seeds: random.Random) -> ProcessedRequest:
    if job.params.seed is not None or not job.params.temperature:
        return job
    requests = [
        replace(request, sampling=replace(request.sampling, seed=seeds.getrandbits(64)))
        for request in job.requests
    ]
    return replace(job, requests=requests)
