"""Pausing an engine, working on its runner between steps, and failures between steps."""

from queue import SimpleQueue
from threading import Event

import pytest

from stoker.errors import EngineError
from tests.engine.fake_model import FakeRunner, answer_alone
from tests.engine.rig import answer_of, request, text
from tests.engine.test_core import CACHE, LIMITS, PATIENCE_S, Client, GatedRunner


@pytest.fixture
def stepping():
    """A client whose engine is in the first step of request 0."""
    client = Client(GatedRunner())
    client.request = request(0, text(0, 20), 30)
    client.engine.add([client.request])
    client.runner.wait_for_step()
    yield client
    open_gate(client)
    client.engine.close()


def open_gate(client):
    for _ in range(200):
        client.runner.gate.put(lambda: None)


def steps_so_far(client):
    return client.engine.call(lambda runner: runner.num_steps).result(PATIENCE_S)


@pytest.mark.parametrize(
    ("mode", "steps", "reason"),
    [("abort", 1, "abort"), ("wait", 30, "length"), ("keep", 1, "length")],
)
def test_nothing_runs_during_a_pause(stepping, mode, steps, reason):
    paused = stepping.engine.pause(mode)
    stepping.engine.add([request(1, [1], 2), request(2, [2], 2)])
    open_gate(stepping)
    paused.result(PATIENCE_S)
    stepping.engine.abort([2])
    assert stepping.reasons([2]) == ["abort"]
    assert stepping.stats.num_waiting == 1
    assert steps_so_far(stepping) == steps_so_far(stepping) == steps
    stepping.engine.resume().result(PATIENCE_S)
    assert stepping.reasons([0, 1]) == [reason, "length"]


def test_a_request_outlives_its_cache(stepping):
    stepping.engine.pause("keep")
    stepping.engine.drop_cache()
    stepping.engine.call(lambda runner: runner.slots.clear())
    stepping.engine.resume()
    open_gate(stepping)
    stepping.last_updates([0])
    assert answer_of(stepping.updates[0]) == answer_alone(stepping.request, CACHE)


def test_work_that_fails_stops_nothing(stepping):
    future = stepping.engine.call(lambda _: 1 / 0)
    open_gate(stepping)
    assert isinstance(future.exception(PATIENCE_S), ZeroDivisionError)
    assert stepping.reasons([0]) == ["length"]


def test_a_failure_answers_everyone_who_waits(stepping):
    futures = [stepping.engine.pause("wait")]
    stepping.engine.add([request(1, [1])])
    stepping.runner.gate.put(lambda: None)
    stepping.runner.wait_for_step()
    futures.append(stepping.engine.call(print))
    stepping.runner.gate.put(lambda: 1 / 0)
    assert stepping.reasons([0, 1]) == ["error", "error"]
    for future in [*futures, stepping.engine.resume()]:
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            future.result(PATIENCE_S)


class Mortal(FakeRunner):
    def watch(self, on_failure):
        self.die = on_failure


def test_whoever_hears_of_a_runners_death_finds_the_engine_failed():
    """So that an update leaves that replica behind, and goes on with the others."""
    client, asked, failures = Client(Mortal(CACHE, LIMITS)), Event(), SimpleQueue()

    def work(runner):
        asked.wait(PATIENCE_S)
        runner.die(error := EngineError("PriorityKey 1 has died."))
        raise error

    future = client.engine.call(work)
    future.add_done_callback(lambda _: failures.put(client.engine.failure))
    asked.set()
    assert failures.get(timeout=PATIENCE_S) is future.exception()


def test_a_runner_may_fail_while_idle():
    client = Client(Mortal(CACHE, LIMITS))
    client.runner.die(EngineError("PriorityKey 1 has died."))
    client.engine._thread.join(PATIENCE_S)
    assert client.engine.why_stopped() == "PriorityKey 1 has died."
    assert client.runner.num_closes == 1
