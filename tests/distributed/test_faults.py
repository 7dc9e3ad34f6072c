"""Ranks that die or hang, and a server that is killed. Processes are found through /proc."""

import json
import os
import signal
import sys
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from stoker.backends.cpu.backend import CpuBackend
from stoker.backends.cpu.exchanges import Mailboxes, new_mailboxes
from stoker.contracts.batch import LOGITS, Sampling, Span
from stoker.contracts.cache import FULL
from stoker.contracts.runner import StepLimits
from stoker.distributed.executor import Executor
from stoker.distributed.mp import ProcessWorkers
from stoker.distributed.worker import TIMEOUT_SECONDS
from stoker.errors import EngineError, RequestError, StartError
from stoker.graph.ops import Embed, Graph, Linear, Norm, Receive, Select, Send, Weight
from stoker.graph.shard import ParallelLayout
from stoker.graph.spec import ModelSpec
from stoker.weights.dummy import DummySource
from tests.distributed.scripted import FakeLoader, Scripted, batch_of
from tests.engine.fake_model import FakeGrammar
from tests.engine.rig import Oracle, Rig, request, text
from tests.server import harness
from tests.server.harness import COMPLETIONS, STOKER, launch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

ENDLESS = {"prompt": [5, 6, 7], "max_tokens": 100_000, "ignore_eos": True}


@contextmanager
def serving(folder, *flags):
    with launch(STOKER, folder, "--threads", "1", "--backend", "cpu", *flags) as server:
        server.wait_until_ready()
        lists = Path(f"/proc/{server.process.pid}/task").glob("*/children")
        ranks = sorted(int(pid) for each in lists for pid in each.read_text().split())
        assert len(ranks) == 2
        try:
            yield server, ranks
        finally:
            for pid in filter(is_alive, ranks):
                os.kill(pid, signal.SIGKILL)


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def eventually(holds):
    deadline = time.monotonic() + harness.PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("layout", "blow", "cause"),
    [
        ("-tp=2", signal.SIGKILL, "was killed"),
        pytest.param("-pp=2", signal.SIGSTOP, "no sign of life", marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_fails_its_requests_by_name(layout, blow, cause, checkpoint):
    with serving(checkpoint("gpt-oss"), layout) as (server, ranks):
        with closing(server.send(COMPLETIONS, ENDLESS)) as link:
            server.wait_for_load(1, 0)
            os.kill(ranks[1], blow)
            reply = link.getresponse()
            message = json.loads(reply.read())["error"]["message"]
        assert reply.status >= 500
        assert f"(process {ranks[1]})" in message and "Rank " in message and cause in message
        assert server.request("/health")[0] == 503
        eventually(lambda: not any(map(is_alive, ranks)))


def test_a_rank_that_dies_while_idle_is_noticed(checkpoint):
    with serving(checkpoint("gpt-oss"), "-pp=2") as (server, ranks):
        os.kill(ranks[0], signal.SIGTERM)
        eventually(lambda: server.request("/health")[0] == 503)
        status, body = server.request(COMPLETIONS, ENDLESS)
        assert status >= 500 and b"signal 15" in body


def test_nothing_outlives_a_server_that_is_killed_in_a_step(checkpoint):
    with (
        serving(checkpoint("gpt-oss"), "-tp=2") as (server, ranks),
        closing(server.send(COMPLETIONS, ENDLESS)),
    ):
        server.wait_for_load(1, 0)
        maps = Path(f"/proc/{ranks[0]}/maps").read_text().splitlines()
        [shared] = [line for line in maps if line.split()[1] == "rw-s"]
        assert shared.endswith("(deleted)")  # so it goes with the last process that has it
        os.kill(ranks[1], signal.SIGSTOP)  # so that it cannot end by itself
        server.process.kill()
        eventually(lambda: not any(map(is_alive, ranks)))


@contextmanager
def scripted_ranks(async_scheduling=False):
    with new_mailboxes(0) as shared:
        workers = ProcessWorkers(shared, [None, None], 0)
    with closing(
        Executor(workers, ParallelLayout(2), Scripted(), print, async_scheduling=async_scheduling)
    ) as group:
        yield group


def test_a_start_tells_of_a_frozen_rank_and_can_be_abandoned(caplog, monkeypatch):
    monkeypatch.setattr("stoker.distributed.executor.LOADING_SILENCE_SECONDS", 0)
    with new_mailboxes(0) as shared:
        workers = ProcessWorkers(shared, [None], 0)
    os.kill(pid := int(workers.location(0).split()[1]), signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        options = {"async_scheduling": False, "abandoned": (abandoned := threading.Event())}
        start = pool.submit(Executor, workers, ParallelLayout(), Scripted(), print, **options)
        try:
            eventually(lambda: f"Rank 0 (process {pid}) has given no sign" in caplog.text)
        finally:
            abandoned.set()
    assert isinstance(start.exception(), StartError) and not is_alive(pid)


def test_a_stage_that_waits_for_another_is_seen_to_be_alive():
    """That goes by the processor time of the thread that submits, and not of its pool."""
    table = Weight("table", (64, 64))
    source = DummySource(Graph({LOGITS: Linear(Norm(Embed(table), None, 1e-6), table)}, 8), {}, 0)
    span = Span(array("i", [1]), 1, 0, 1, 0, [], Sampling())

    def load(rank, graph, threads):
        job = ModelSpec(replace(graph, page_groups=(FULL,)), "float32", StepLimits(8, 8, 8, 8))
        executable = CpuBackend("auto", "float32", threads).compile(job)
        return closing(executable.load(source, 1, int, link=Mailboxes(file.fileno(), rank, 1)))

    def step(runner):
        runner.submit([span])
        runner.collect()

    with (
        new_mailboxes(2) as file,
        load(0, Graph({"sent": Send(Embed(table))}, 8), 1) as first,
        load(1, Graph({LOGITS: Linear(Select(Receive(64)), table)}, 8), 12) as last,
        ThreadPoolExecutor(1) as pool,
    ):
        clock = time.pthread_getcpuclockid(pool.submit(threading.get_ident).result())
        waiting = pool.submit(step, last)
        try:
            for _ in range(5):
                before = time.clock_gettime(clock)
                eventually(lambda before=before: time.clock_gettime(clock) > before)
        finally:
            step(first)
        waiting.result()


def test_a_refusal_leaves_the_ranks_running_and_a_bug_does_not():
    with scripted_ranks(async_scheduling=True) as group:
        with pytest.raises(RequestError, match="No, says rank 0"):
            group.call("refuse")
        for order in ("first", "second"):
            group.submit(batch_of(order))
        assert [group.collect(), group.collect()] == [["first"], ["second"]]

        heard = threading.Event()
        group.watch(lambda error: heard.set())
        group.submit(batch_of("raise"))
        assert heard.wait(harness.PATIENCE_SECONDS)
        with pytest.raises(EngineError, match=r"Rank 1 .* has failed \(ZeroDivisionError"):
            group.collect()


@pytest.mark.slow
def test_a_step_that_outlasts_its_links_patience_fails():
    with scripted_ranks() as group:
        group.submit(batch_of("spin"))
        group.collect()
        with pytest.raises(EngineError, match=r"Rank 1 .* has waited 1 seconds for its GPU"):
            group.call("refuse", False)


def test_a_rank_takes_steps_in_halves():
    rig = Rig(async_scheduling=True, drafter=Oracle((None,), 0.3))
    with new_mailboxes(0) as shared:
        workers = ProcessWorkers(shared, [None], 0)
    loader = FakeLoader(rig.cache, rig.runner.limits)
    with closing(Executor(workers, ParallelLayout(), loader, print, async_scheduling=True)) as rank:
        rank.media, rank.num_steps, rank.num_computed = {}, 0, 0  # which the rig looks at
        rig.runner = rank
        rig.run(*(request(n, text(n, 9), 40, constrain=partial(FakeGrammar, n)) for n in (1, 2, 3)))
    assert 0 < rig.stats.num_accepted_tokens < rig.stats.num_draft_tokens


@pytest.mark.slow
def test_a_long_step_is_not_a_hang_but_a_deadlock_is():
    with scripted_ranks() as group:
        group.submit(batch_of("work"))
        assert group.collect() == ["work"]
        group.call("refuse", False)  # which waits for the slow rank
        group.submit(batch_of("deadlock"))
        group.collect()
        with pytest.raises(EngineError, match=f"Rank 1 .* stood still .* {TIMEOUT_SECONDS} sec"):
            group.call("refuse", False)
