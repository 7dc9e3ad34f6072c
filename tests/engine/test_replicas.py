from collections import Counter
from functools import partial
from queue import SimpleQueue

import pytest

from stoker.engine.core import Engine
from stoker.engine.replicas import Replicas, Router
from stoker.errors import EngineError
from tests.engine.fake_model import FakeRunner
from tests.engine.rig import request, text
from tests.engine.test_core import CACHE, LIMITS, PATIENCE_S


def test_a_conversation_goes_back_to_its_replica_though_that_is_busier():
    router = Router(3, 10_000)
    homes = [router.choose(request(0, text(n, 200)), dict.fromkeys(range(3), 0)) for n in range(3)]
    assert homes == [0, 1, 2]
    later = request(0, text(1, 200) + text(9, 100))
    assert router.choose(later, {0: 0, 1: 2, 2: 0}) == 1
    assert router.choose(later, {0: 1, 1: 9, 2: 0}) == 2


def test_one_system_prompt_does_not_leave_a_replica_idle():
    router, loads = Router(2, 10_000), Counter({0: 0, 1: 0})
    for n in range(20):
        loads[router.choose(request(0, text(0, 500) + text(n + 1, 20)), loads)] += 1
    assert loads == {0: 10, 1: 10}


def test_the_router_forgets_what_a_cache_cannot_hold():
    router = Router(2, 256)
    for n in range(3):
        router.choose(request(0, text(n, 128)), {0: 0})
    chosen = [router.choose(request(0, text(n, 128)), {0: 1, 1: 0}) for n in range(3)]
    assert chosen == [1, 0, 0]


@pytest.fixture
def pair():
    runners, ends = [FakeRunner(CACHE, LIMITS) for _ in range(2)], SimpleQueue()
    start = partial(Engine, cache=CACHE, limits=LIMITS, prefix_caching=True, by_priority=False)
    replicas = Replicas(
        [partial(start, runner) for runner in runners],
        640,
        lambda updates: [ends.put(each) for each in updates if each.finish_reason],
    )

    def run(*requests):
        replicas.add(requests)
        return sorted((ends.get(timeout=PATIENCE_S) for _ in requests), key=lambda end: end.id)

    yield replicas, runners, run
    replicas.close()


def test_the_samples_of_a_prompt_stay_together(pair):
    replicas, runners, run = pair
    run(*(request(id, text(0, 33), parent_id=0) for id in range(3)), request(3, text(1, 5)))
    assert [runner.num_computed for runner in runners] == [35, 5]
    assert replicas.stats.prefix_cache_queries == 3 * 33 + 5


def test_a_request_may_name_its_replica_unless_that_has_failed(pair):
    replicas, runners, run = pair
    run(*(request(id, text(id, 5), replica=1) for id in range(3)))
    assert [runner.num_computed for runner in runners] == [0, 15]
    runners[1].submit = lambda _: 1 / 0
    run(request(3, [1], replica=1))
    with pytest.raises(EngineError, match="Replica 1: "):
        replicas.add([request(4, [1], replica=1)])


def test_the_others_carry_on_when_a_replica_fails(pair):
    replicas, runners, run = pair
    runners[1].submit = lambda _: 1 / 0
    first, second = run(request(0, [1]), request(1, [2]))
    assert first.finish_reason == "length"
    assert second.error.startswith("Replica 1: ") and replicas.failures == [second.error]
    assert [end.finish_reason for end in run(request(2, [1]), request(3, [2]))] == ["length"] * 2

    runners[0].submit = lambda _: 1 / 0
    run(request(4, [1]))
    with pytest.raises(EngineError, match=r"Replica 0: .* Replica 1: "):
        replicas.add([request(5, [1])])
