"""What platforms and proxies ask of a server: SageMaker's routes, the load, ids and sockets."""

import json
import re
import socket
from contextlib import closing

import httpx
import pytest

from stoker.config.server import ServerArgs
from stoker.errors import StartError
from stoker.server.http.listener import Listener
from tests.server.harness import CHAT, COMPLETIONS, PARROT, PATIENCE_SECONDS, launch, until
from tests.server.parrot import TEMPLATE

ASK = {"prompt": "ab", "max_tokens": 2}
HELLO = [{"role": "user", "content": "Hello"}]
KEY = {"x-api-key": "key"}


@pytest.fixture(scope="module")
def hosted(parrot_folder, tmp_path_factory):
    """A client of a server on a Unix socket."""
    path = str(tmp_path_factory.mktemp("uds") / "s")
    flags = "--api-key key --enable-request-id-headers --enable-tokenizer-info-endpoint"
    flags += ' --max-tokenize-tokens 9 --reasoning-effort-map {"minimal":"none"}'
    with launch(PARROT, parrot_folder, "--uds", path, *flags.split()) as server:
        assert server.wait_until_ready().url == f"unix:{path}"
        transport = httpx.HTTPTransport(uds=path, verify=False)
        with httpx.Client(transport=transport, base_url="http://host", headers=KEY) as client:
            client.timeout = PATIENCE_SECONDS
            yield client


def test_an_invocation_is_answered_by_the_route_of_its_fields(parrot):
    for path, body in ((COMPLETIONS, ASK), (CHAT, {"messages": HELLO, "max_tokens": 2})):
        assert parrot.json("/invocations", body)["choices"] == parrot.json(path, body)["choices"]
        assert len(parrot.stream("/invocations", body)) == len(parrot.stream(path, body))
        wrong = body | {"temperature": "hot"}
        assert parrot.request("/invocations", wrong) == parrot.request(path, wrong)
    status, data = parrot.request("/invocations", {"input": "a"})
    assert (status, b"one of messages, prompt" in data) == (400, True)


def test_a_session_is_opened_and_closed(hosted):
    opened = hosted.post("/invocations", json={"requestType": "NEW_SESSION"})
    name, expiry = opened.headers["X-Amzn-SageMaker-New-Session-Id"].split("; ")
    assert re.fullmatch(r"Expires=[\d-]{10}T[\d:]{8}Z", expiry)
    close, named = {"requestType": "CLOSE"}, {"X-Amzn-SageMaker-Session-Id": name}
    assert hosted.post("/invocations", json=ASK, headers=named).status_code == 200
    closed = hosted.post("/invocations", json=close, headers=named)
    assert closed.headers["X-Amzn-SageMaker-Closed-Session-Id"] == name
    assert hosted.post("/invocations", json=close).status_code == 424


def test_only_the_ping_needs_no_key(hosted):
    stranger = {"x-api-key": "other"}
    assert hosted.post("/ping", headers=stranger).status_code == 200
    refused = hosted.post("/invocations", json=ASK, headers=stranger | {"x-request-id": "mine"})
    assert (refused.status_code, refused.headers["x-request-id"]) == (401, "mine")


def test_a_reply_has_its_requests_id(hosted, parrot):
    for headers in ({}, {"x-request-id": "mine"}):
        reply = hosted.post(COMPLETIONS, json=ASK, headers=headers)
        assert reply.json()["id"] == f"cmpl-{reply.headers['x-request-id']}"
    assert reply.headers["x-request-id"] == "mine"
    assert hosted.post(COMPLETIONS, json=ASK | {"request_id": "own"}).json()["id"] == "cmpl-own"
    too_long = hosted.get("/health", headers={"x-request-id": "x" * 513})
    assert len(too_long.headers["x-request-id"]) == 32
    with closing(parrot.send("/health")) as link:
        assert link.getresponse().getheader("x-request-id") is None


def test_the_load_is_reported(parrot_folder):
    def report(form):
        with closing(
            server.send("/health", headers={"endpoint-load-metrics-format": form})
        ) as link:
            return link.getresponse().getheader("endpoint-load-metrics")

    flags = "--max-num-seqs", "1", "--hf-overrides", '{"step_seconds": 0.01}'
    with launch(PARROT, parrot_folder, *flags) as server:
        assert server.wait_until_ready().json("/load") == {"server_load": 0}
        with closing(server.send(COMPLETIONS, ASK | {"n": 3, "max_tokens": 8000})):
            server.wait_for_load(1, 2)
            assert server.json("/load") == {"server_load": 1}
            load = json.loads(report("JSON").removeprefix("JSON "))["named_metrics"]
            assert load["num_requests_waiting"] == 2 and load["kv_cache_usage_perc"] > 0
            assert re.fullmatch(r"TEXT named_metrics\.\S+=\S+, \S+waiting=2\.0", report("text"))
            assert report("BIN") is None
        until(lambda: server.json("/load") == {"server_load": 0})


def test_the_tokenizer_is_described_only_with_its_flag(hosted, parrot):
    info = hosted.get("/tokenizer_info").json()
    assert (info["chat_template"], info["eos_token"]) == (TEMPLATE, "</s>")
    assert info["added_tokens_decoder"] == {"256": "<s>", "257": "</s>"}
    assert parrot.request("/tokenizer_info")[0] == 404


def test_counting_tokens_has_a_bound(hosted):
    assert hosted.post("/tokenize", json={"prompt": "12345678"}).json()["count"] == 9
    for path, body in (
        ("/tokenize", {"prompt": "123456789"}),
        ("/detokenize", {"tokens": [1] * 10}),
        ("/v1/messages/count_tokens", {"messages": HELLO}),
        ("/v1/responses/input_tokens", {"input": HELLO}),
    ):
        assert "--max-tokenize-tokens" in hosted.post(path, json=body).text


def test_an_effort_is_renamed(hosted):
    for effort, shown in (("minimal", b"(False)"), ("low", b"(True)")):
        ask = {"messages": HELLO, "reasoning_effort": effort, "return_token_ids": True}
        reply = hosted.post(CHAT, json=ask | {"max_tokens": 1}).json()
        assert shown in bytes(reply["prompt_token_ids"])


def test_a_unix_socket_replaces_only_a_dead_one(tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    args = ServerArgs(uds=str(path))
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with closing(Listener(args)):
        with pytest.raises(StartError, match="already in use"):
            Listener(args)
        assert path.is_socket()
    path.write_text("precious")
    with pytest.raises(StartError, match="--uds"):
        Listener(args)
    assert path.read_text() == "precious"


def test_a_server_that_is_ending_leaves_the_next_one_s_socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    args = ServerArgs(uds=str(path))
    old = Listener(args)
    old.sockets[0].close()  # as uvicorn does, before the last clients have gone
    with closing(Listener(args)):
        old.close()
        assert path.is_socket()
    assert not path.exists()
