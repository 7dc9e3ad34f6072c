import gc
import sys
import threading
import time
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import pytest

from stoker.contracts.runner import StepLimits
from stoker.engine.core import Engine
from stoker.errors import EngineError
from tests.engine.fake_model import FakeRunner, answer_alone, layout
from tests.engine.rig import answer_of, request, text

CACHE = layout(40, (None, 24))
LIMITS = StepLimits(max_tokens=32, max_sequences=4, max_outputs=8, max_context=400)
PATIENCE_S = 30


class GatedRunner(FakeRunner):
    """Each step waits until the test hands it something to do first."""

    def __init__(self):
        super().__init__(CACHE, LIMITS)
        self.entered = threading.Semaphore(0)
        self.gate = SimpleQueue()

    def collect(self):
        self.entered.release()
        self.gate.get(timeout=PATIENCE_S)()
        return super().collect()

    def wait_for_step(self):
        assert self.entered.acquire(timeout=PATIENCE_S)


class Client:
    def __init__(self, runner=None, on_report=None):
        self.runner = runner or FakeRunner(CACHE, LIMITS)
        self.reports = SimpleQueue()
        self.updates = defaultdict(list)
        self.stats = None
        self.engine = Engine(
            self.runner,
            CACHE,
            LIMITS,
            prefix_caching=True,
            by_priority=False,
            on_report=on_report or self.reports.put,
        )

    def last_updates(self, ids):
        while not all(self.updates[id] and self.updates[id][-1].finish_reason for id in ids):
            report = self.reports.get(timeout=PATIENCE_S)
            self.stats = report.stats
            for update in report.updates:
                self.updates[update.id].append(update)
        return [self.updates[id][-1] for id in ids]

    def reasons(self, ids):
        return [update.finish_reason for update in self.last_updates(ids)]


@pytest.fixture
def connect():
    clients = []

    def connect(*arguments, **keywords):
        clients.append(Client(*arguments, **keywords))
        return clients[-1]

    yield connect
    for client in clients:
        client.engine.close()
        assert client.runner.num_closes == 1


def fail(*_):
    raise OSError("out of luck")


def test_requests_from_many_threads_get_their_answers(connect):
    client = connect()
    requests = [request(id, text(id % 3, 20 + id), 12) for id in range(24)]
    before = time.monotonic()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(client.engine.add, ([one] for one in requests)))
    for one, last in zip(requests, client.last_updates(range(24)), strict=True):
        assert answer_of(client.updates[one.id]) == answer_alone(one, CACHE)
        assert before <= last.scheduled_at <= time.monotonic()
    assert client.stats.num_running == client.stats.kv_cache_usage == 0


def test_a_reset_applies_to_the_requests_after_it(connect):
    client = connect()
    hits = []
    for id in range(3):
        if id == 2:
            client.engine.reset_prefix_cache()
        client.engine.add([request(id, text(0, 20))])
        hits += [update.num_cached_tokens for update in client.last_updates([id])]
    assert hits == [0, 16, 0]


def test_a_request_that_needs_no_step_is_answered(connect):
    client = connect()
    client.engine.add([request(0, [1], 0)])
    assert client.reasons([0]) == ["length"]


def test_an_abort_is_reported_before_the_next_step_ends(connect):
    client = connect(GatedRunner())
    client.engine.add([request(0, [1], 100), request(1, [2], 2)])
    client.runner.wait_for_step()
    client.engine.abort([0, 77])
    client.runner.gate.put(int)
    assert client.reasons([0]) == ["abort"]
    assert client.stats.num_running == 1
    client.runner.gate.put(int)
    assert client.reasons([1]) == ["length"]


def test_a_runner_error_fails_every_request_and_is_logged(connect, caplog):
    client = connect(GatedRunner())
    client.engine.add([request(id, [1], 9) for id in range(6)])
    client.runner.wait_for_step()
    client.engine.add([request(6, [1])])  # is still in the inbox when the step fails
    client.runner.gate.put(fail)
    for update in client.last_updates(range(7)):
        assert update.finish_reason == "error"
        assert "out of luck" in update.error
    assert isinstance(client.engine.failure, OSError)
    assert client.stats.num_running == client.stats.num_waiting == 0
    assert "Traceback" in caplog.text
    with pytest.raises(EngineError, match="out of luck"):
        client.engine.add([request(7, [1])])


@pytest.mark.parametrize("surplus", [-1, 1])
def test_a_wrong_number_of_samples_reaches_no_request(connect, surplus):
    class Miscounting(FakeRunner):
        def collect(self):
            return (super().collect() * 2)[: 2 + surplus]

    client = connect(Miscounting(CACHE, LIMITS))
    client.engine.add([request(0, [1], 5), request(1, [2], 5)])
    assert client.reasons([0, 1]) == ["error", "error"]
    assert not any(update.token_ids for id in (0, 1) for update in client.updates[id])


def test_a_request_larger_than_the_cache_is_an_error_and_not_a_hang(connect):
    client = connect()
    client.engine.add([request(0, text(0, 1000))])
    assert "more pages" in client.last_updates([0])[0].error


def test_a_failing_callback_stops_the_engine(connect):
    client = connect(on_report=fail)
    client.engine.add([request(0, [1], 9)])
    client.engine._thread.join(PATIENCE_S)
    assert isinstance(client.engine.failure, OSError)


def test_close_on_the_engines_own_thread_aborts_the_rest(connect):
    client = connect(GatedRunner())
    client.engine.add([request(id, [1], 9) for id in range(6)])
    client.runner.gate.put(client.engine.close)
    assert client.reasons(range(6)) == ["abort"] * 6
    assert client.engine.failure is None
    client.engine.abort([0])
    with pytest.raises(EngineError, match="shut down"):
        client.engine.add([request(9, [1])])


def test_dropping_the_owner_frees_the_thread_and_the_runner():
    owner = Client()
    weakref.finalize(owner, owner.engine.close)
    owner.engine.add([request(0, [1], 300)])
    thread, runner = owner.engine._thread, weakref.ref(owner.runner)
    gc.disable()  # so that only the absence of cycles can free them
    try:
        del owner
        assert not thread.is_alive()
        assert runner() is None
    finally:
        gc.enable()


def test_a_request_that_races_with_close_is_either_refused_or_ended(connect):
    def add_until_refused(engine, accepted, started):
        with suppress(EngineError):
            while True:
                engine.add([request(len(accepted), [1], 5)])
                accepted.append(len(accepted))
                started.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(20):
            client, accepted, started = connect(), [], threading.Event()
            with ThreadPoolExecutor(1) as threads:
                adding = threads.submit(add_until_refused, client.engine, accepted, started)
                started.wait(PATIENCE_S)
                client.engine.close()
            adding.result()
            client.last_updates(accepted)
            assert client.reports.empty()
            assert sorted(client.updates) == accepted
    finally:
        sys.setswitchinterval(interval)
