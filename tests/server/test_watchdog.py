"""Busy, or stuck."""

import gc
import signal
import time
import weakref
from contextlib import closing

import pytest

from stoker.server.watchdog import Watchdog
from tests.server.harness import COMPLETIONS, PARROT, PATIENCE_SECONDS, launch, until


class Clockwork:
    """An engine with the given start of its step, and processor time, at each second."""

    def __init__(self, began, used):
        self._began, self._used = began, used

    def at(self, now):
        self.step_began, self.processor_seconds = self._began(now), lambda: self._used(now)
        return self


@pytest.mark.parametrize(
    ("timeout", "computes_here", "began", "used", "stuck_from"),
    [
        pytest.param(10, True, lambda _: None, lambda _: 0, None, id="idle"),
        pytest.param(10, True, lambda now: now // 9 * 9, lambda _: 0, None, id="slow steps"),
        pytest.param(10, True, lambda now: now // 90 * 90, lambda now: now, None, id="long steps"),
        pytest.param(10, True, lambda _: 0, lambda now: min(now, 30), 41, id="deadlock"),
        pytest.param(10, True, lambda _: 0, lambda now: now / 1000, 11, id="polling"),
        pytest.param(10, True, lambda _: 0, lambda now: now, 101, id="endless loop"),
        pytest.param(10, False, lambda _: 0, lambda now: now, 11, id="hung GPU"),
        pytest.param(0, True, lambda _: 0, lambda _: 0, None, id="off"),
    ],
)
def test_the_verdict(timeout, computes_here, began, used, stuck_from):
    watchdog, engine = Watchdog(timeout, computes_here=computes_here), Clockwork(began, used)
    for now in range(200):
        watchdog.look([engine.at(now)], now)
        assert bool(watchdog.complaint) == (stuck_from is not None and now >= stuck_from), now


def test_a_replica_that_works_does_not_hide_one_that_is_stuck():
    watchdog = Watchdog(10, computes_here=True)
    working, stuck = (
        Clockwork(lambda now: now, lambda now: now),
        Clockwork(lambda _: 0, lambda _: 0),
    )
    for now in range(20):
        watchdog.look([working.at(now), stuck.at(now)], now)
        assert bool(watchdog.complaint) == (now > 10)


@pytest.mark.parametrize("has_failed", [False, True])
def test_only_an_engine_that_lives_is_said_to_move_again(has_failed, caplog):
    watchdog = Watchdog(10, computes_here=True)
    engine = Clockwork(lambda now: 0 if now < 15 else now, lambda _: 0)
    for now in range(20):
        watchdog.look([] if has_failed and now >= 15 else [engine.at(now)], now)
    assert caplog.text.count("is stuck") == 1
    assert caplog.text.count("moving again") == (not has_failed)


def test_a_pause_is_healthy_although_requests_stand_still(parrot_folder):
    flags = "--watchdog-timeout=0.01 --enable-control-routes"
    with launch(PARROT, parrot_folder, *flags.split()) as server:
        server.wait_until_ready().json("/pause?mode=keep&clear_cache=false", b"")
        with closing(server.send(COMPLETIONS, {"prompt": "a"})) as link:
            server.wait_for_load(0, 1)
            time.sleep(0.3)  # three looks of the watchdog
            assert server.request("/health")[0] == server.request("/health_generate")[0] == 200
            assert server.request("/pause_generation", b" " * (2**16 + 1))[0] == 413
            server.json("/resume", b"")
            assert link.getresponse().status == 200


def test_a_stuck_step_fails_the_health_check_and_cannot_hold_up_the_end(parrot_folder):
    flags = "--watchdog-timeout=0.2 --shutdown-timeout=0 --hf-overrides.step_seconds=1000"
    with launch(PARROT, parrot_folder, *flags.split()) as server:
        assert server.wait_until_ready().request("/health")[0] == 200
        with closing(server.send(COMPLETIONS, {"prompt": "a"})):
            until(lambda: server.request("/health")[0] == 503)
            status, data = server.request("/health_generate")
            assert status == 503 and b"no progress for 0.2 s" in data
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(PATIENCE_SECONDS) == 1
        assert server.log().count("The engine is stuck") == 1


def test_it_keeps_no_engine_that_has_gone():
    watchdog, engine = Watchdog(10, computes_here=True), Clockwork(lambda _: 0, lambda _: 0).at(0)
    watchdog.look([engine], 0)
    watchdog.look([], 1)
    reference = weakref.ref(engine)
    del engine
    gc.collect()
    assert reference() is None
