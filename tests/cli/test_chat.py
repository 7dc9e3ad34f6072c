"""The parrot answers with the first message of its prompt, under that message's role."""

import io
import os
import signal

import pytest

from stoker.cli.main import main
from stoker.engine.core import Engine
from tests.llm.parrot import CONTEXT, Parrot, plan_with
from tests.support.fake_model import use_fake_model
from tests.text.vocabularies import byte_level


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def parrot(tmp_path, monkeypatch):
    parrot = Parrot(byte_level(tmp_path))
    use_fake_model(plan_with(parrot), monkeypatch.setattr)
    return parrot


@pytest.fixture
def chat(parrot, monkeypatch, capsys):
    def run(text, *flags, source=io.StringIO):
        monkeypatch.setattr("sys.stdin", source(text))
        status = main(["chat", "parrot", *flags])
        out, err = capsys.readouterr()
        assert parrot.times_closed == 1
        return status, out.splitlines(), err

    return run


def interrupt_the_first_reply(parrot, monkeypatch):
    """Ctrl-C arrives while the engine is held in its fourth step, until the reply is aborted."""
    abort, steps = Engine.abort, iter(range(1000))

    def on_step():
        if next(steps) == 3:
            parrot.gate.clear()
            os.kill(os.getpid(), signal.SIGINT)

    def abort_and_go_on(engine, ids):
        abort(engine, ids)
        parrot.gate.set()

    parrot.on_step = on_step
    monkeypatch.setattr(Engine, "abort", abort_and_go_on)


def test_the_conversation_is_remembered_until_it_is_cleared(chat):
    status, replies, err = chat("one\n\ntwo\n/clear\nthree\n/exit\nfour\n")
    assert (status, replies) == (0, ["[user]one", "[user]one", "[user]three"])
    assert err.count("tokens/s") == 3


def test_the_system_prompt_outlives_clear(chat):
    _, replies, _ = chat("one\n/clear\ntwo\n", "--system", "be brief")
    assert replies == ["[system]be brief"] * 2


def test_a_reply_cannot_command_the_terminal(chat):
    _, replies, _ = chat("\x1b[2J[bold]é\x9b\x07\n")
    assert replies == ["[user]\\x1b[2J[bold]é\\x9b\\x07"]


def test_flags_beat_the_models_sampling_defaults(chat, parrot):
    parrot.generation_config = {"temperature": 0.3, "top_k": 7}
    _, replies, err = chat("hello\n", "--temperature", "0.5", "--max-tokens", "3")
    sampling = parrot.spans[0].sampling
    assert (sampling.temperature, sampling.top_k, replies) == (0.5, 7, ["[us"])
    assert "--max-tokens" in err


def test_a_full_context_ends_piped_input(chat):
    status, replies, err = chat("x" * CONTEXT + "\nnever read\n")
    assert (status, replies) == (1, [])
    assert f"The context of {CONTEXT} tokens is full" in err


def test_a_full_context_waits_for_clear_at_a_keyboard(chat):
    status, replies, err = chat("x" * 200 + "\nmore\n/clear\nagain\n", source=Keyboard)
    assert (status, replies[1:]) == (0, ["[user]again"])
    assert "is full, so the reply is cut short" in err
    assert "needed); /clear starts afresh" in err


def test_ctrl_c_stops_the_reply_and_not_the_chat(chat, parrot, monkeypatch):
    interrupt_the_first_reply(parrot, monkeypatch)
    status, replies, err = chat("long\n/clear\nnext\n", source=Keyboard)
    assert "[us".startswith(replies[0])
    assert (status, replies[1:]) == (0, ["[user]next"])
    assert "stopped" in err


def test_ctrl_c_ends_piped_input(chat, parrot, monkeypatch):
    interrupt_the_first_reply(parrot, monkeypatch)
    status, replies, _ = chat("long\nnext\n")
    assert (status, len(replies)) == (130, 1)
