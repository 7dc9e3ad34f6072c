"""Media, adapters and prompts that are pooled."""

from stoker.contracts.batch import POOLED, Sample
from stoker.contracts.cache import FULL, CacheLayout
from stoker.contracts.runner import StepLimits
from stoker.engine.scheduler import Scheduler
from stoker.engine.stepper import Stepper
from tests.engine.fake_model import FakeAdapter, FakeItem
from tests.engine.rig import Rig, request, text


def test_a_block_is_never_cut():
    picture = FakeItem(50, 90, b"a", is_bidirectional=True)
    assert Rig().run(request(0, text(0, 100), media=[picture])) == [{0: (0, 50)}, {0: (50, 100)}]


def test_encoding_is_paid_from_the_budget():
    tiles = [FakeItem(10 * n, 10 * n + 8, bytes([n]), cost=20) for n in range(4)]
    assert Rig().run(request(0, text(0, 40), media=tiles)) == [{0: (0, 20)}, {0: (20, 40)}]


def test_a_dear_medium_is_encoded_between_steps_and_streams_go_on():
    rig = Rig()
    rig.add(request(0, [1], 9, priority=1))
    rig.step()
    steps = rig.run(request(1, text(1, 12), media=[FakeItem(2, 10, b"a", cost=3 * 63)]))
    assert [step.get(1) for step in steps[:5]] == [(0, 2), None, None, None, (2, 12)]
    assert [step[0] for step in steps[:5]] == [(n, n + 1) for n in range(1, 6)]


def test_a_fault_in_the_tower_ends_only_its_request():
    rig = Rig()
    rig.add(request(0, [1], 9), request(1, text(1, 12), media=[FakeItem(2, 10, b"a", cost=999)]))
    rig.runner.encode = lambda item, tokens: 1 / 0
    stepper = Stepper(rig.runner, rig.scheduler)
    while rig.scheduler.has_work:
        stepper.advance()
    ends = {each.id: each for each in rig.scheduler.report().updates}
    assert ends[0].finish_reason == "length"
    assert "in the vision tower: ZeroDivisionError" in ends[1].error


def test_the_cache_tells_pictures_and_adapters_apart():
    rig, cached = Rig(), []
    kinds = [(b"a", None), (b"a", None), (b"b", None), *[(b"a", FakeAdapter(b"x"))] * 2]
    for id, (key, adapter) in enumerate(kinds):
        rig.run(request(id, text(0, 50), media=[FakeItem(20, 40, key)], adapter=adapter))
        cached.append(rig.cached(id))
    assert cached == [0, 48, 16, 0, 48]


def test_an_adapter_waits_for_a_slot():
    adapters = [FakeAdapter(b"x"), None, FakeAdapter(b"y"), FakeAdapter(b"x"), FakeAdapter(b"z")]
    steps = Rig().run(*(request(id, [1], adapter=each) for id, each in enumerate(adapters)))
    assert [sorted(step) for step in steps] == [[0, 1, 2, 3], [4]]


def test_encoder_inputs_are_packed_whole_and_never_cached():
    limits = StepLimits(64, 8, 8, 64)
    scheduler = Scheduler(CacheLayout(99, (FULL,)), limits, prefix_caching=True, by_priority=False)
    lengths = [40, 20, 30, 34]
    scheduler.add(
        request(id, text(0, length), 0, pools=True, is_bidirectional=True)
        for id, length in enumerate(lengths)
    )
    for expected in (lengths[:2], lengths[2:]):
        batch = scheduler.schedule()
        shapes = [
            (span.start, span.first_output + 1, span.end, span.bidirectional_ranges)
            for span in batch
        ]
        assert shapes == [(0, n, n, [(0, n)]) for n in expected]
        scheduler.complete([Sample(0, None, {POOLED: [span.end]}) for span in batch])
    ends = [(update.vector, update.finish_reason) for update in scheduler.report().updates]
    assert ends == [([n], "stop") for n in lengths]
