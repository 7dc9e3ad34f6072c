"""What a request holds, for how long, and on which thread its long work is done."""

import asyncio
import gc
import json
import threading
import weakref
from contextlib import aclosing
from functools import partial

import pytest

from stoker.checkpoint.tokenizer_folder import TokenizerFolder
from stoker.contracts.runner import StepLimits
from stoker.llm.thread_pools import ThreadPool
from stoker.server import admission, choices
from stoker.server.admission import Admission, AdmissionSlot
from stoker.server.api.anthropic.messages import CountBody
from stoker.server.api.openai.chat import ChatBody
from stoker.server.api.openai.responses.routes import ResponsesBody
from stoker.server.api.openai.writer import Writer
from stoker.server.api.sglang.generate import GenerateBody
from stoker.server.api.tokens import TokenizeBody
from stoker.server.context import RequestContext
from stoker.server.errors import TryLater
from stoker.server.http.body import parse_body
from stoker.server.store import Store, Stored
from stoker.text.parsers.reply_grammar import ReplyConstraint
from stoker.text.structured.grammar import Grammar, GrammarConstraint
from tests.server.harness import CHAT, COMPLETIONS, until
from tests.server.inside import application, post
from tests.server.parrot import Parrot

HELLO = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "note", "parameters": {"type": "object"}}}
SCORED = {"prompt": ["ab", "cd"], "max_tokens": 200, "logprobs": 20}
GENERATE = {
    "text": ["ab", "cd"],
    "sampling_params": {"max_new_tokens": 200},
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 20,
}


@pytest.fixture(scope="module")
def app(parrot_folder):
    app = application(
        parrot_folder,
        lambda args: Parrot(args, TokenizerFolder(parrot_folder), StepLimits(512, 64, 512, 512)),
    )
    yield app
    app.state.service.served.model.close()


@pytest.fixture
def one_mebibyte(monkeypatch):
    monkeypatch.setattr(admission, "MAX_BYTES", 2**20)


def ask(app, path, body, on_send=None):
    return asyncio.run(post(app, path, json.dumps(body).encode(), on_send))


def threads_of(monkeypatch, owner, name):
    """Collects, for each call of that method, whether it was made on the event loop."""
    on_loop, method = [], getattr(owner, name)

    def spy(*arguments, **options):
        on_loop.append(threading.current_thread() is threading.main_thread())
        return method(*arguments, **options)

    monkeypatch.setattr(owner, name, spy)
    return on_loop


@pytest.mark.usefixtures("one_mebibyte")
def test_only_a_reply_that_is_kept_has_a_limit(app):
    for path, body in ((COMPLETIONS, SCORED), ("/generate", GENERATE)):
        status, data = ask(app, path, body)
        assert status == 400 and b"reply has grown to more than 1 MiB" in data
    status, data = ask(app, COMPLETIONS, SCORED | {"stream": True})
    assert (status, data.count(b'"choices"')) == (200, 400)


@pytest.mark.usefixtures("one_mebibyte")
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "a" * 400, "n": 100}),
        (COMPLETIONS, {"prompt": "a" * 400, "prompt_logprobs": 20}),
        (COMPLETIONS, {"prompt": ["a"] * 100, "bad_words": ["b"] * 100}),
        (COMPLETIONS, {"prompt": "a", "unknown": [[]] * 10000}),
        ("/generate", {"text": ["a" * 400] * 100}),
        (
            CHAT,
            {"messages": [{"role": "assistant", "content": "a" * 20000}], "echo": True}
            | {"truncate_prompt_tokens": 1, "n": 100},
        ),
    ],
)
def test_all_that_a_short_body_multiplies_is_counted(app, path, body):
    status, data = ask(app, path, body)
    assert status == 400 and b"more than 1 MiB of memory; split it" in data


def test_a_stored_conversation_counts_for_the_request_that_names_it(app, monkeypatch):
    item = HELLO[0] | {"unknown": "x" * 2**20}
    first = json.loads(ask(app, "/v1/responses", {"input": [item], "max_output_tokens": 1})[1])
    body = {"input": "a", "previous_response_id": first["id"], "max_output_tokens": 1}
    assert ask(app, "/v1/responses", body)[0] == 200
    monkeypatch.setattr(admission, "MAX_BYTES", 2**20)
    assert ask(app, "/v1/responses", body)[0] == 400


def test_the_store_drops_the_least_recently_used():
    entry = Stored(b"[]", b"{}")
    store = Store(2 * entry.size)
    assert store.put("a", entry) and store.put("b", entry) and store.get("a")
    assert store.put("c", entry) and not store.put("d", Stored(b"[]", b" " * 2 * entry.size))
    assert [key for key in "abcd" if store.get(key)] == ["a", "c"]
    store.delete("c")
    assert store.put("e", entry) and store.get("a")


def test_a_growing_reply_is_never_refused_but_keeps_others_out():
    limits = Admission(max_bytes=100)
    with limits.slot() as first, limits.slot() as second:
        first.keep(100)
        second.keep(100)
        with pytest.raises(TryLater), limits.slot():
            pass


def test_a_large_reply_keeps_its_place_until_it_has_been_read(app):
    held = []

    async def read(piece):
        held.append((len(piece), len(app.state.service.admission)))

    status, data = ask(app, "/tokenize", {"prompt": "a" * 300_000}, read)
    assert (status, json.loads(data)["count"]) == (200, 300_001)
    assert len(held) > 1 and all(size <= 2**18 and places == 1 for size, places in held)


def test_a_reader_that_is_behind_gets_all_that_is_ready():
    async def source(name):
        yield [name]
        await asyncio.Future()

    async def scenario():
        async with aclosing(choices.merge([source(name) for name in "abc"])) as merged:
            return await anext(merged)

    assert asyncio.run(scenario()) == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (COMPLETIONS, {"prompt": "a", "n": 0}, 400),
        (COMPLETIONS, {"prompt": "a" * 5000}, 400),
        (COMPLETIONS, {"prompt": [[]] * 5000}, 400),
        (COMPLETIONS, '{"prompt": "a', 400),
        (COMPLETIONS, {"prompt": "a", "structured_outputs": {"json": {"$ref": "#/x"}}}, 400),
        (COMPLETIONS, {"prompt": [ord("a")], "structured_outputs": {"regex": "a+"}}, 200),
        (CHAT, {"messages": HELLO, "tools": [TOOL]}, 200),
    ],
)
def test_a_request_is_freed_without_the_garbage_collector(app, path, body, status):
    """The collector counts objects, and knows nothing of the bytes that these hold."""

    def alive():
        young = gc.get_objects(generation=0)
        return sum(
            type(each) in (AdmissionSlot, GrammarConstraint, ReplyConstraint, Grammar)
            for each in young
        )

    data = body if isinstance(body, str) else json.dumps(body | {"max_tokens": 8})
    num_kept = 1 if status == 200 else 0  # its grammar
    gc.collect()
    gc.disable()
    try:
        given, reply = asyncio.run(post(app, path, data.encode()))
        assert given == status, reply
        until(lambda: alive() <= num_kept)  # a thread may still be letting go
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("path", "body", "is_on_loop"),
    [
        (COMPLETIONS, {"prompt": "a"}, True),
        (COMPLETIONS, {"prompt": "a", "n": 9}, False),
        (COMPLETIONS, {"prompt": ["a"] * 40, "bad_words": ["b"] * 40}, False),
        ("/generate", {"text": "a", "sampling_params": {"n": 9, "max_new_tokens": 1}}, False),
        (CHAT, {"messages": HELLO, "chat_template": "{{ messages }}"}, False),
    ],
)
def test_only_little_is_prepared_on_the_event_loop(app, monkeypatch, path, body, is_on_loop):
    on_loop = threads_of(monkeypatch, RequestContext, "prepare")
    assert ask(app, path, body | {"max_tokens": 1})[0] == 200
    assert on_loop == [is_on_loop]


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_echo_is_written_off_the_event_loop(app, monkeypatch, stream):
    on_loop = threads_of(monkeypatch, Writer, "prompt_fields")
    body = {"prompt": "a" * 500, "max_tokens": 0, "echo": True, "logprobs": 20, "stream": stream}
    assert ask(app, COMPLETIONS, body)[0] == 200
    assert on_loop == [False]


def test_a_reply_is_the_same_wherever_it_is_written(app, monkeypatch):
    def replies():
        chat = {"messages": HELLO, "logprobs": True, "max_tokens": 3}
        bodies = {COMPLETIONS: SCORED | {"max_tokens": 3, "echo": True}, CHAT: chat}
        written = [json.loads(ask(app, *each)[1])["choices"] for each in bodies.items()]
        body = GENERATE | {"sampling_params": {"max_new_tokens": 3}}
        generated = json.loads(ask(app, "/generate", body)[1])
        return written, [each["meta_info"]["input_top_logprobs"] for each in generated]

    on_loop = replies()
    monkeypatch.setattr(choices, "_BULKY_BYTES", 0)
    assert replies() == on_loop


URL = "https://example.com/a.png"
ANTHROPIC_IMAGE = {"type": "image", "source": {"type": "url", "url": URL}}


@pytest.mark.parametrize(
    ("schema", "body", "has_media"),
    [
        (ChatBody, {"messages": [{"role": "user", "content": "An image, or a video?"}]}, False),
        (ChatBody, {"messages": [{"content": [{"type": "video_url", "video_url": URL}]}]}, True),
        (ChatBody, {"messages": [{"content": [{"image_url": {"url": URL}}]}]}, True),
        (TokenizeBody, {"messages": [{"content": [{"type": "image", "url": URL}]}]}, True),
        (ResponsesBody, {"input": "image"}, False),
        (ResponsesBody, {"input": [{"output": [{"type": "input_image", "image_url": URL}]}]}, True),
        (ResponsesBody, {"input": [{"type": "image_generation_call", "result": "AA=="}]}, True),
        (
            CountBody,
            {"messages": [{"role": "user", "content": [{"content": [ANTHROPIC_IMAGE]}]}]},
            True,
        ),
        (CountBody, {"messages": HELLO, "system": [ANTHROPIC_IMAGE]}, True),
        (GenerateBody, {"text": "image"}, False),
        (GenerateBody, {"text": "a", "image_data": URL}, True),
    ],
)
def test_a_body_knows_whether_it_has_media(schema, body, has_media):
    assert parse_body(json.dumps(body).encode(), schema).has_media is has_media


def test_work_that_is_cancelled_in_the_queue_is_let_go_at_once():
    release = threading.Event()

    async def scenario():
        pool, work = ThreadPool(1), partial(print)
        running = asyncio.create_task(pool.run(release.wait))
        queued, held = asyncio.create_task(pool.run(work)), weakref.ref(work)
        await asyncio.sleep(0)
        queued.cancel()
        await asyncio.wait([queued])
        del work, queued
        is_gone = held() is None
        release.set()
        await running
        return is_gone

    assert asyncio.run(scenario())
