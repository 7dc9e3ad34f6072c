"""More work than the server takes, and clients that do not keep up."""

import asyncio
import json
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from select import select
from urllib.parse import urlsplit

import pytest

from stoker.llm.thread_pools import ThreadPool
from stoker.server.admission import Admission
from stoker.server.errors import TryLater
from tests.server.harness import CHAT, COMPLETIONS, PARROT, PATIENCE_SECONDS, launch

SHORT = {"prompt": "a", "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 8000}
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module")
def small(parrot_folder):
    """It has three places."""
    flags = "--max-num-seqs 2 --max-queued-requests 1 --max-queued-bytes 1M"
    with launch(PARROT, parrot_folder, *flags.split(), "--hf-overrides.step_seconds=0.02") as each:
        yield each.wait_until_ready()
        assert "Traceback" not in each.log()


@pytest.fixture(scope="module")
def impatient(parrot_folder):
    with launch(PARROT, parrot_folder, "--client-timeout=0.3", "--max-model-len=1000000") as each:
        yield each.wait_until_ready()
        assert "Traceback" not in each.log()


def raw(server, data):
    address = urlsplit(server.url)
    link = socket.create_connection((address.hostname, address.port), PATIENCE_SECONDS)
    link.sendall(data)
    return link


def test_a_full_server_refuses_before_it_reads_a_body(small):
    before = small.wait_for(num_requests_admitted=0)
    with ExitStack() as links:
        links.enter_context(closing(small.send(COMPLETIONS, ENDLESS | {"n": 2})))
        links.enter_context(raw(small, HEAD + b"Content-Length: 9\r\n\r\n{"))  # is being read
        small.wait_for(num_requests_admitted=3)
        kinds = {CHAT: "ServiceUnavailableError", "/v1/messages": "overloaded_error"}
        for path, kind in kinds.items():
            with closing(small.send(path, b"", headers={"Content-Length": "999"})) as link:
                reply = link.getresponse()
                error = json.load(reply)["error"]
            assert (reply.status, reply.headers["Retry-After"], error["type"]) == (503, "1", kind)
            assert "--max-queued-requests" in error["message"]
        assert small.request(COMPLETIONS, b" " * 2**22)[0] == 503  # and not a broken pipe
        assert small.request("/health")[0] == 200
    after = small.wait_for(num_requests_admitted=0)
    assert after["num_requests_refused_total"] - before["num_requests_refused_total"] == 3
    assert small.request(COMPLETIONS, SHORT)[0] == 200


def test_one_request_may_exceed_both_limits_of_an_idle_server(small):
    small.wait_for(num_requests_admitted=0)
    reply = small.json(COMPLETIONS, SHORT | {"n": 6, "user": "x" * 2**21})
    assert len(reply["choices"]) == 6


@pytest.mark.parametrize("large", [{"user": "x" * 2**20}, {"prompt": "a" * 7000, "n": 2}])
def test_bodies_and_prompts_count_as_memory(small, large):
    small.wait_for(num_requests_admitted=0)
    body = {"user": "x" * 2**19, "prompt": "a", "max_tokens": 1000} | large
    with closing(small.send(COMPLETIONS, body)):
        small.wait_for_load(body.get("n", 1), 0)
        status, data = small.request(COMPLETIONS, SHORT)
    assert status == 503 and b"--max-queued-bytes" in data


def test_requests_that_came_together_cannot_all_grow():
    admission = Admission(max_sequences=4)
    with admission.slot() as first, admission.slot() as second, admission.slot() as third:
        first.take(sequences=4096)
        with pytest.raises(TryLater):
            second.take(sequences=2)
        third.take(sequences=1)  # which it had from the start
        assert admission.num_sequences == 4098
    with pytest.raises(TryLater):
        third.take(sequences=1)
    assert (admission.num_sequences, sum(admission.refusals.values())) == (0, 1)


def test_a_thread_stays_taken_after_its_client_has_left():
    release, ran = threading.Event(), []

    async def scenario():
        pool = ThreadPool(1)
        works = (release.wait, lambda: ran.append("left"), lambda: ran.append("stayed"))
        running, leaving, staying = (asyncio.create_task(pool.run(each)) for each in works)
        await asyncio.sleep(0)
        running.cancel()
        await asyncio.sleep(0.01)
        leaving.cancel()
        await asyncio.wait([leaving])
        assert not ran
        release.set()
        await staying

    asyncio.run(scenario())
    assert ran == ["stayed"]


def test_a_body_that_drips_loses_its_place(impatient):
    with raw(impatient, HEAD + b"Content-Length: 99999\r\n\r\n") as link:
        with suppress(OSError):
            while not select([link], [], [], 0.02)[0]:
                link.sendall(b" ")
        assert link.recv(12) == b"HTTP/1.1 408"
    impatient.wait_for(num_requests_admitted=0)


@pytest.mark.parametrize("sent", [HEAD, b""])
def test_a_head_that_never_ends_is_cut_off(impatient, sent):
    with raw(impatient, sent) as link:
        assert link.recv(1) == b""


def test_running_out_of_files_is_logged(parrot_folder):
    limited = ["sh", "-c", 'ulimit -n 100 && exec "$@"', "sh", *PARROT]
    with launch(limited, parrot_folder) as server, ExitStack() as links:
        server.wait_until_ready()
        for _ in range(50):
            links.enter_context(raw(server, HEAD + b"\r\n")).recv(1)
        assert server.log().count("near the limit of 100 open files") == 1


def test_a_head_has_a_limit(small):
    with raw(small, HEAD + b"X-Long: " + b"a" * (2**20 - len(HEAD))) as link:
        assert link.recv(12) == b"HTTP/1.1 400"


def test_a_reader_that_stalls_is_cut_off_and_its_work_stops(impatient):
    body = {"prompt": "a", "max_tokens": 900000, "logprobs": 5, "stream": True}
    with closing(impatient.send(COMPLETIONS, body | {"request_id": "x" * 500})):
        impatient.wait_for(**{"request_success_total:abort": 1, "num_requests_running": 0})
        impatient.wait_for(num_requests_admitted=0)
    assert "left its reply unread" in impatient.log()


@pytest.mark.slow
def test_a_large_plain_reply_may_be_read_for_longer_than_the_timeout(parrot_folder):
    body = {"prompt": "a" * 8000, "n": 512, "max_tokens": 1, "return_token_ids": True}
    with (
        launch(PARROT, parrot_folder, "--client-timeout=1") as server,
        closing(server.wait_until_ready().send(COMPLETIONS, body | {"echo": True})) as link,
    ):
        reply, data = link.getresponse(), bytearray()
        while piece := reply.read(2**19):
            data += piece
            time.sleep(0.1)
    assert len(json.loads(data)["choices"]) == 512
