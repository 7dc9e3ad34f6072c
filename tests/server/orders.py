"""What a route makes of a body, with no server and no generation."""

import json
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock, patch

from starlette.datastructures import Headers

from stoker.llm.request import ChatPrompt
from stoker.multimodal.parts import take_media
from stoker.server.api.anthropic import messages
from stoker.server.api.openai import chat, completions
from stoker.server.api.openai.responses import routes as responses
from stoker.server.context import RequestContext
from stoker.server.http.body import parse_body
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


class Order(NamedTuple):
    """What the model is asked for, once its template has been applied."""

    prompts: list
    sampling: dict
    form: object


class Ordered(Exception):
    pass


def _take_order(context, _request_id, requests, **_options):
    prompts, inputs, form = [each.prompt for each in requests], context.model._inputs, None
    if isinstance(chat := prompts[0], ChatPrompt):
        prompts = [inputs._render(chat)]
        form = None if chat.tool_use is None else inputs._parser_config(chat, chat.tool_use)
    raise Ordered(Order(prompts, requests[0].params.fields, form))


def _unchecked(_context, fields):
    return SimpleNamespace(n=1, fields=fields)


@contextmanager
def order_taker(folder):
    """Gives `take(path, body)`, which returns the `Order`. A picture is written as `(image)`."""
    family = replace(FAMILIES["hermes"], template=TEMPLATE)
    media = SimpleNamespace(take=lambda given, _owner: take_media(given, "({})".format))
    with patch("stoker.llm.model._media_prompts", lambda *_: media):
        service = application(actor.write_family(folder, family), actor.plan).state.service
    nobody = dict.fromkeys(("adapter", "tenant", "seed")) | {"slot": Mock(num_bytes=0)}
    context = RequestContext(service=service, served=service.served, headers=Headers(), **nobody)
    context.model.info = replace(context.model.info, takes_media=True)

    def take(path, body):
        schema, handler = ROUTES[path]
        try:
            with patch.multiple(RequestContext, prepare=_take_order, sampling_params=_unchecked):
                handler(context, parse_body(json.dumps(body).encode(), schema))
        except Ordered as ordered:
            return ordered.args[0]
        raise AssertionError("nothing was ordered")

    try:
        yield take
    finally:
        context.model.close()
