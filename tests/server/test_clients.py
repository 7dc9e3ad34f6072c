"""One request, as the clients of other languages and systems write it."""

import http.client
import json
import socket
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from stoker import SamplingParams
from stoker.server.api.openai.chat import ChatBody
from stoker.server.http import decoding
from stoker.server.http.body import parse_body
from tests.server.harness import CHAT, COMPLETIONS, PATIENCE_SECONDS

BODY = {"prompt": "né", "max_tokens": 4, "echo": True}
DATA = json.dumps(BODY, ensure_ascii=False).encode()
HELLO = [{"role": "user", "content": "Hi"}]
# What Java's HttpClient sends by default.
OFFER = (
    b"POST /v1/completions HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nHost: localhost\r\n"
    b"HTTP2-Settings: AAEAAEAAAAIAAAAB\r\nUpgrade: h2c\r\nContent-Type: application/json\r\n"
)
SIZED = b"Content-Length: %d\r\n\r\n%b" % (len(DATA), DATA)
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(DATA), DATA)


def connect(server):
    place = urlsplit(server.url)
    return socket.create_connection((place.hostname, place.port), PATIENCE_SECONDS)


def reply_on(link):
    with closing(http.client.HTTPResponse(link)) as reply:
        reply.begin()
        return json.loads(reply.read())["choices"]


@pytest.mark.parametrize("rest", [SIZED, CHUNKED], ids=["sized", "chunked"])
def test_an_offer_of_http2_is_declined_and_the_request_answered(parrot, rest):
    expected = parrot.json(COMPLETIONS, BODY)["choices"]
    with connect(parrot) as link:
        link.sendall(OFFER + rest)
        assert reply_on(link) == expected
        head, end, body = rest.partition(b"\r\n\r\n")
        link.sendall(OFFER + b"Expect: 100-continue\r\n" + head + end)
        assert link.recv(25, socket.MSG_WAITALL) == b"HTTP/1.1 100 Continue\r\n\r\n"
        link.sendall(body)
        assert reply_on(link) == expected
        link.sendall(OFFER + rest + OFFER + b"Connection: close\r\n" + rest)
        assert b"".join(iter(lambda: link.recv(4096), b"")).count(b"HTTP/1.1 200") == 2
    assert "upgrade" not in parrot.log()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark(parrot, encoding):
    marked = parrot.json(COMPLETIONS, DATA.decode().encode(encoding))
    assert marked["choices"] == parrot.json(COMPLETIONS, BODY)["choices"]


@pytest.mark.parametrize(
    ("path", "body", "part"),
    [
        (COMPLETIONS, {"prompt": [[104, 105]], "top_k": 20, "n": 2, "logprobs": 1}, "choices"),
        (CHAT, {"messages": HELLO, "max_tokens": 3, "seed": 7, "stop_token_ids": [9]}, "choices"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 3, "top_k": 20}, "content"),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3}, "usage"),
        ("/generate", {"input_ids": [104], "sampling_params": [{"max_new_tokens": 3}]}, None),
        ("/detokenize", {"tokens": [104, 105]}, "prompt"),
    ],
)
def test_a_whole_float_is_an_integer(parrot, path, body, part):
    doubles = json.loads(json.dumps(body), parse_int=float)
    replies = [parrot.json(path, each) for each in (body, doubles)]
    plain, other = (each[part] if part else each["text"] for each in replies)
    assert plain == other


def test_a_whole_float_stays_one_where_no_integer_is_due():
    body = {"messages": HELLO, "top_k": 20.0, "chat_template_kwargs": {"version": 2.0}}
    parsed = parse_body(json.dumps(body).encode(), ChatBody)
    assert repr((parsed.top_k, parsed.chat_template_kwargs)) == "(20, {'version': 2.0})"


def test_python_takes_whole_floats_too():
    params = SamplingParams(top_k=20.0, stop_token_ids=[9.0])
    assert repr((params.top_k, params.stop_token_ids)) == "(20, [9])"


def test_too_many_token_ids_are_refused_before_they_are_decoded(parrot):
    def ids(count):
        return b'{"prompt": [%b7]}' % (b"7," * (count - 1))

    status, data = parrot.request(COMPLETIONS, ids(10**7))
    assert (status, b"more than 4194304 values" in data) == (413, True)
    status, data = parrot.request(COMPLETIONS, ids(2**20 + 1))
    assert (status, b"prompt has a list of 1048577 items" in data) == (400, True)


def test_a_large_body_is_decoded_in_small_parts(monkeypatch):
    sizes, whole = [], decoding._whole
    monkeypatch.setattr(decoding, "_whole", lambda part: sizes.append(len(part)) or whole(part))
    row = [10**30, -1.5, 'é"]\\', None, {"a": [True]}] * 2000
    body = {"a": [row] * 8, "b": {"c": [[row] * 8, "é" * 10**6]}, "d": 1}
    assert decoding.decode(json.dumps(body, indent=1).encode()) == body
    assert max(sizes) <= 2**19
