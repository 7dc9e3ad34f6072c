"""`stoker chat --url` and `stoker complete`, against a server whose replies are scripted."""

import io
import json
import threading
from http.server import ThreadingHTTPServer

import pytest

from stoker.cli.main import main
from tests.cli.test_bench import Peer, delta, line, piece, usage
from tests.cli.test_chat import Keyboard

HELLO = delta(role="assistant", content="") + delta(content="Hi\x07") + delta("stop") + usage(9, 5)


class Scripted(Peer):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        self.answer(*self.server.replies.pop(0))


@pytest.fixture
def talk(monkeypatch, capsys):
    def run(words, replies, text="", source=io.StringIO):
        server.seen, server.replies = [], replies
        monkeypatch.setattr("sys.stdin", source(text))
        status = main([*words.split(), "--url", f"http://127.0.0.1:{server.server_port}/v1"])
        return status, *capsys.readouterr(), server.seen

    monkeypatch.setenv("OPENAI_API_KEY", "inherited")
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield run
        server.shutdown()


def test_a_chat_sends_its_history_without_the_reasoning(talk):
    replies = [(200, delta(reasoning="hm") + HELLO), (200, HELLO)]
    status, out, err, seen = talk("chat --system-prompt s --top-k 3 --stats", replies, "a\nb\n")
    assert (status, out) == (0, "<think>\nhm\n</think>\nHi\\x07\nHi\\x07\n")
    path, key, body = seen[-1]
    assert (path, key) == ("/v1/chat/completions", "Bearer inherited")
    assert (body["model"], body["top_k"], "temperature" in body) == ("peer-model", 3, False)
    assert [each["content"] for each in body["messages"]] == ["s", "a", "Hi\x07", "b"]
    assert err.count("5 tokens,") == 2 and "no effect" not in err


@pytest.mark.parametrize("command", ["chat", "complete"])
def test_one_quick_question(talk, command):
    replies = [(200, piece("x") + piece("y", "length"))]
    status, out, err, [(_, key, body)] = talk(f"{command} m -q hey --api-key k", replies, "unread")
    assert (status, out, key, body["model"]) == (0, "xy\n", "Bearer k", "m")
    assert (body.get("prompt") or body["messages"][0]["content"]) == "hey"
    assert "cut short" in err


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((400, b'{"error": {"message": "too long"}}'), "HTTP 400: too long"),
        ((200, piece()), "ended early"),
        ((200, line({"error": "oom"})), "error in the stream: oom"),
        ((200, b"data: [1]"), "not in OpenAI's format"),
    ],
)
def test_a_failure_ends_a_pipe_but_only_a_turn_at_a_keyboard(talk, reply, cause):
    status, _, err, seen = talk("chat", [reply], "a\nb\n")
    assert (status, len(seen)) == (1, 1) and cause in err
    status, _, err, seen = talk("chat", [reply, (200, HELLO)], "a\nb\n", Keyboard)
    assert (status, seen[-1][2]["messages"]) == (0, [{"role": "user", "content": "b"}])


def test_a_server_takes_no_engine_flags(talk):
    status, _, err, _ = talk("chat --dtype half", [])
    assert (status, err) == (1, "stoker: --dtype needs a model to start, and no --url.\n")
