"""Starting, failing and ending."""

import errno
import json
import signal
import socket
from contextlib import closing

import pytest

from stoker.config.server import ServerArgs
from stoker.errors import StartError
from stoker.server.http.listener import Listener, listen
from tests.server.harness import (
    COMPLETIONS,
    PARROT,
    PATIENCE_SECONDS,
    STOKER,
    events,
    launch,
    until,
)

SIGNALS = [signal.SIGINT, signal.SIGTERM]


def parrot_with(folder, *flags, **overrides):
    own = ["--disable-log-stats", "--hf-overrides", json.dumps(overrides)]
    return launch(PARROT, folder, *own, *flags)


def test_the_start_prints_the_plan_the_address_and_the_time(server):
    labels = "stoker model kernels memory context commit address access chat time"
    assert " ".join(server.banner) == labels
    assert server.url.startswith("http://127.0.0.1:")


def test_a_busy_port_is_reported_along_with_the_models_problems(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with launch(STOKER, tmp_path, "--port", port) as started:
            assert started.process.wait(PATIENCE_SECONDS) == 1
            about_port, about_model = started.log().splitlines()
    assert f"Port {port} on 127.0.0.1 is already in use" in about_port
    assert "has no config.json" in about_model


def test_a_malformed_host_is_a_sentence():
    with pytest.raises(StartError, match="is not an address of this machine"):
        listen("a..b", 0)


@pytest.mark.parametrize(
    ("code", "words"),
    [(errno.EACCES, "may not listen on port 80"), (errno.EADDRNOTAVAIL, "is not an address")],
)
def test_a_refused_bind_is_a_sentence(monkeypatch, code, words):
    def refuse(*_, **__):
        raise OSError(code, "refused")

    monkeypatch.setattr(socket, "create_server", refuse)
    with pytest.raises(StartError, match=words):
        listen("127.0.0.1", 80)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="IPv6 is off")
@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_an_ipv6_host(host):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("the loopback interface has no IPv6 address")
    with closing(Listener(ServerArgs(host=host, port=0))) as listener:
        (bound,) = listener.sockets
        port = bound.getsockname()[1]
        assert listener.url == f"http://[::1]:{port}"
        socket.create_connection(("::1", port)).close()


@pytest.mark.parametrize("ending", SIGNALS)
def test_a_signal_during_the_load_ends_quietly(parrot_folder, ending):
    with parrot_with(parrot_folder, load_seconds=1000) as started:
        assert started.process.stdout.readline() == "loading\n"
        started.process.send_signal(ending)
        assert (started.process.wait(PATIENCE_SECONDS), started.log()) == (0, "")


@pytest.mark.parametrize(
    ("ending", "seconds", "log"),
    [
        (signal.SIGINT, 1000, ""),
        (signal.SIGTERM, 0.1, "--shutdown-timeout is over, which ends 3 request(s).\n"),
    ],
)
def test_a_signal_tells_the_clients_that_it_cuts_short(parrot_folder, ending, seconds, log):
    body = {"prompt": "a", "max_tokens": 8000}
    with parrot_with(parrot_folder, f"--shutdown-timeout={seconds}", step_seconds=0.02) as started:
        started.wait_until_ready()
        with (
            closing(started.send(COMPLETIONS, b"{", headers={"Content-Length": "9"})),  # stuck
            closing(started.send(COMPLETIONS, body)) as plain,
            closing(started.send(COMPLETIONS, body | {"stream": True})) as streamed,
        ):
            started.wait_for_load(2, 0)
            started.process.send_signal(ending)
            assert plain.getresponse().status == 503
            assert events(streamed.getresponse().read())[-1]["error"]["code"] == 503
            assert (started.process.wait(PATIENCE_SECONDS), started.log()) == (0, log)


@pytest.mark.parametrize("is_repeated", [False, True])
def test_sigterm_lets_requests_finish_unless_it_is_repeated(parrot_folder, is_repeated):
    body = json.dumps({"prompt": [97], "max_tokens": 20}).encode()
    with parrot_with(parrot_folder, "--shutdown-timeout=1000", step_seconds=0.01) as started:
        length = {"Content-Length": str(len(body))}
        with closing(started.wait_until_ready().send(COMPLETIONS, b"", headers=length)) as link:
            started.wait_for(num_requests_admitted=1)
            started.process.terminate()
            until(lambda: started.request("/health")[0] == 503)
            with closing(started.send(COMPLETIONS, body)) as late:
                refusal = late.getresponse()
                assert (refusal.status, refusal.headers["Connection"]) == (503, "close")
                assert b"shutting down" in refusal.read()
            if is_repeated:
                started.process.terminate()
            else:
                link.send(body)
                assert json.load(link.getresponse())["choices"][0]["text"] == "a" * 20
            assert (started.process.wait(PATIENCE_SECONDS), started.log()) == (0, "")


def test_a_dead_engine_fails_its_streams_and_the_health_check(parrot_folder):
    with parrot_with(parrot_folder, poison=ord("!")) as started:
        started.wait_until_ready()
        assert started.request("/health") == (200, b"")
        assert started.metrics()["num_replicas_working"] == 1
        last = started.stream(COMPLETIONS, {"prompt": ["abc!", "d"], "max_tokens": 8000})[-1]
        assert (last["error"]["code"], last["error"]["type"]) == (500, "InternalServerError")
        assert started.request("/health")[0] == 503
        assert started.request(COMPLETIONS, {"prompt": "a", "stream": True})[0] == 503
        assert started.metrics()["request_success_total:error"] >= 1
        assert started.metrics()["num_replicas_working"] == 0


def test_an_exception_in_the_model_fails_one_request(parrot_folder):
    with parrot_with(parrot_folder, mine=ord("!")) as started:
        started.wait_until_ready()
        status, reply = started.request(COMPLETIONS, {"prompt": "abc!"})
        assert status == 500 and b"a mine" in reply
        assert started.request("/health")[0] == 200
        assert started.json(COMPLETIONS, {"prompt": "abc"})["choices"][0]["text"][:3] == "abc"
