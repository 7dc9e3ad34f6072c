"""Runs a request's inputs through the engine, and writes what the route makes of the results."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec
from starlette.responses import Response

from stoker.errors import RequestError
from stoker.llm.deltas import DeltaReader
from stoker.llm.pooling.batch import PoolingBatch, PoolingState, Vector
from stoker.outputs import LateChunkingMetadata
from stoker.server import footprint
from stoker.server.admission import MAX_SEQUENCES
from stoker.server.api.common import Json
from stoker.server.api.pooling.body import PoolingBody
from stoker.server.context import RequestContext
from stoker.server.http.body import request_name
from stoker.server.http.replies import LateJsonReply
from stoker.server.metrics import RequestMeter

_MANY_VALUES = 2**15  # writing these takes some milliseconds, for which other requests would wait
_VALUE_BYTES = 24  # in a vector, and as text


class Results(NamedTuple):
    """What a request has computed, and what most replies say besides."""

    arrays: list[Vector]
    envelope: Json  # id, model, weight_version and usage
    late_chunking: list[LateChunkingMetadata | None]

    def listed(self, entry: Callable[[Vector], Json]) -> Json:
        data = [{"index": index, **entry(array)} for index, array in enumerate(self.arrays)]
        for each, late in zip(data, self.late_chunking, strict=True):
            each |= {"late_chunking": msgspec.to_builtins(late)} if late else {}
        return {**self.envelope, "object": "list", "created": int(time.time()), "data": data}


def reply(
    context: RequestContext,
    body: PoolingBody,
    prefix: str,
    batch: PoolingBatch,
    write: Callable[[Results], object],  # gives JSON, or a whole response
) -> Response:
    context.served.check_health(needs_weights=True)
    batch = replace(batch, inputs=[context.scoped(each) for each in batch.inputs])
    request_id = f"{prefix}-{request_name(context.headers, body.request_id)}"
    tokens = sum(len(each.token_ids) for each in batch.readouts)
    task = context.model.pooler.task
    values = (tokens if task.is_per_token else len(batch.inputs)) * task.width
    size = tokens * footprint.NUMBER + values * _VALUE_BYTES
    # An embedder scores a pair as two inputs, and the limit is on pairs.
    if len(batch.inputs) > max(MAX_SEQUENCES, len(batch.readouts)):
        message = f"The inputs make more than {MAX_SEQUENCES} chunks; split the request."
        raise RequestError(message)
    context.slot.take(sequences=min(len(batch.inputs), MAX_SEQUENCES), size=size)
    if context.args.enable_log_requests:
        logging.getLogger("stoker").info(
            "Request %r: prompt_tokens=%d inputs=%d", request_id, tokens, len(batch.inputs)
        )

    def written(states: list[PoolingState]) -> object:
        envelope = {
            "id": request_id,
            "model": body.model or context.model_name,
            "weight_version": states[0].weight_version if states else context.model.control.version,
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }
        outputs = batch.outputs(states)
        arrays, late = [x.outputs.data for x in outputs], [x.late_chunking for x in outputs]
        return write(Results(arrays, envelope, late))

    async def content() -> object:
        meters = [RequestMeter(context.served.metrics, each, request_id) for each in batch.inputs]
        try:
            states = await context.model.pool(batch, request_id) if batch.inputs else []
            for meter, state in zip(meters, states, strict=True):
                meter.record(DeltaReader(state.prepared, by_token=False).take(state))
        finally:
            for meter in meters:
                meter.end("abort")
        if any(state.vector is None for state in states):
            context.served.check_health()
        if values <= _MANY_VALUES:
            return written(states)
        return await context.service.thread_pools.writing.run(partial(written, states))

    return LateJsonReply(content)
