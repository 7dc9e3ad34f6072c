"""What a route makes of a body, with no server and no generation."""

import json
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from starlette.datastructures import Headers

from stoker.multimodal.parts import take_media
from stoker.server.api import chat, completions, messages, responses
from stoker.server.http.body import parse_body
from stoker.server.service import Service
from tests.server import actor
from tests.server.harness import CHAT, COMPLETIONS
from tests.server.inside import application
from tests.text.families import FAMILIES

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ROUTES = {
    COMPLETIONS: (completions.CompletionBody, completions.complete),
    CHAT: (chat.ChatBody, chat.chat),
    RESPONSES: (responses.ResponsesBody, responses.respond),
    MESSAGES: (messages.MessagesBody, messages.create),
}
# It shows what real templates show, so not the name of a message.
TEMPLATE = (
    "{{ reasoning_effort }} {{ enable_thinking }} {{ preserve_thinking }} "
    "{{ tools | tojson if tools }}"
    "{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}{% endfor %}{# <think> #}"
)


class Ordered(Exception):
    pass


def _place(_service, order):
    raise Ordered(order)


@contextmanager
def order_taker(folder):
    """Gives `take(path, body)`, which returns the `Order`. A picture is written as `(image)`."""
    family = replace(FAMILIES["hermes"], template=TEMPLATE)
    service = application(actor.write_family(folder, family), actor.plan).state.service
    core = service.llm.core
    core.media = SimpleNamespace(take=lambda given: take_media(given, "({})".format))

    def take(path, body):
        schema, handler = ROUTES[path]
        try:
            with patch.object(Service, "prepare", _place):
                handler(service, parse_body(json.dumps(body).encode(), schema), Headers())
        except Ordered as ordered:
            return ordered.args[0]
        raise AssertionError("nothing was ordered")

    try:
        yield take
    finally:
        core.close()
