"""Two replicas behind one port, each in a process of its own."""

import json
import os
import signal
import sys
from contextlib import closing

import pytest

from stoker.distributed.mp import ProcessWorkers
from stoker.errors import StartError
from tests.distributed.test_faults import ENDLESS, eventually, is_alive, serving
from tests.server.harness import COMPLETIONS
from tests.support.running import start

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def test_a_replica_that_cannot_load_stops_the_others_at_once(checkpoint, monkeypatch):
    pids, begin = [], ProcessWorkers.__init__

    def spoiled(workers, shared, cpus, first_gpu):
        begin(workers, shared, cpus, first_gpu)
        pids.append(pid := int(workers.location(0).split()[1]))
        os.kill(pid, signal.SIGTERM if first_gpu else signal.SIGSTOP)

    monkeypatch.setattr(ProcessWorkers, "__init__", spoiled)
    with pytest.raises(StartError, match="signal 15"):
        start(checkpoint("gpt-oss"), data_parallel_size=2, threads=1)
    assert len(pids) == 2 and not any(map(is_alive, pids))


def test_prompts_find_their_cache_and_one_replica_outlives_the_other(checkpoint):
    with serving(checkpoint("gpt-oss"), "-dp=2", "--enable-cache-report") as (server, processes):

        def ask(token):
            body = {"prompt": [token] * 65, "max_tokens": 5, "seed": 1, "return_token_ids": True}
            status, reply = server.request(COMPLETIONS, body)
            assert status == 200
            reply = json.loads(reply)
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            return reply["choices"][0]["token_ids"], cached

        first = {token: ask(token)[0] for token in (5, 6)}
        assert [ask(token) for token in (6, 6, 5)] == [(first[token], 64) for token in (6, 6, 5)]

        with closing(server.send(COMPLETIONS, ENDLESS)), closing(server.send(COMPLETIONS, ENDLESS)):
            server.wait_for_load(2, 0)
            os.kill(processes[0], signal.SIGKILL)
            server.wait_for_load(1, 0)
        assert server.request("/health")[0] == 200
        again = [ask(token) for token in first]
        assert [tokens for tokens, _ in again] == list(first.values())
        assert sorted(cached for _, cached in again) == [0, 64]

        os.kill(processes[1], signal.SIGKILL)
        eventually(lambda: server.request("/health")[0] == 503)
        assert b"Replica 1: " in server.request("/health")[1]
