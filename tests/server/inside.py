"""The application in this process, with no socket, so that a test can look into it."""

import asyncio

import pytest

from stoker.config.engine import EngineArgs
from stoker.config.server import ServerArgs
from stoker.llm.model import Model
from stoker.server.app import create_app
from stoker.server.service import Service
from tests.support.fake_model import use_fake_model


def application(folder, plan=None, **settings):
    with pytest.MonkeyPatch.context() as patches:
        if plan:
            use_fake_model(plan, patches.setattr)
        model = Model(EngineArgs(model=str(folder), **settings))
    return create_app(Service(model, ServerArgs(trust_request_chat_template=True)))


async def post(app, path, data, on_send=None, headers=()):
    """The status and the body. `on_send` is awaited with each part, as a client's socket is."""
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": data})

    async def send(message):
        sent.append(message)
        if on_send and "body" in message:
            await on_send(message["body"])

    scope = {"type": "http", "method": "POST", "path": path, "headers": list(headers)}
    await app(scope, incoming.get, send)
    return sent[0]["status"], b"".join(each.get("body", b"") for each in sent)
