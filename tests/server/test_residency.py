"""Loading and eviction, over made-up models and seeded traffic."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from stoker.errors import StartError
from stoker.llm.listing import Listing
from stoker.loader.budget import HOST, Needs, cache_sizes, device_budgets
from stoker.server import residency
from stoker.server.errors import HttpError
from stoker.server.residency import Residency


class Toy:
    """A served model, its listing and its loaded self in one."""

    devices = (HOST,)

    def __init__(self, house, name, num_bytes):
        self.house, self.names, self.num_bytes = house, [name], num_bytes
        self.state, self.loaded, self.engines = "unloaded", None, ["one"]
        self.users = self.loads = 0
        self.is_broken = False

    def load(self):
        self.loads += 1
        if self.is_broken:
            raise StartError(f"{self.names[0]}: Its file is gone.")
        self.engines = ["one"]
        self.house.held.add(self)
        self.house.peak = max(self.house.peak, sum(each.num_bytes for each in self.house.held))
        return self

    def close(self):
        self.house.busy_evictions += self.users
        self.house.held.remove(self)

    def attach(self, model):
        self.loaded = self.model = model


class House:
    def __init__(self, sizes, budget, idle_timeout=None):
        self.held, self.peak, self.busy_evictions = set(), 0, 0
        self.toys = [Toy(self, f"m{number}", size) for number, size in enumerate(sizes)]
        self.residency = Residency(self.toys, Listing(self.toys, {HOST: budget}), idle_timeout)

    async def ask(self, number, turns=1, until=None):
        toy = self.toys[number]
        async with self.residency.using(toy):
            assert toy in self.held
            toy.users += 1
            try:
                await (until.wait() if until else pause(turns))
            finally:
                toy.users -= 1

    @property
    def loaded(self):
        return [number for number, toy in enumerate(self.toys) if toy in self.held]


async def pause(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def without_threads(monkeypatch):
    """A load takes some turns of the loop, so that a seed decides all."""

    async def in_turns(work):
        await pause(3)
        return work()

    monkeypatch.setattr(residency, "on_daemon_thread", in_turns)
    monkeypatch.setattr(residency, "trim_heap", lambda: None)


@pytest.mark.parametrize("seed", range(40))
def test_any_traffic_is_answered_within_the_budget(seed):
    rng = random.Random(seed)
    sizes = [rng.randint(1, 10) for _ in range(rng.randint(2, 6))]
    budget = rng.randint(max(sizes), sum(sizes))

    async def run():
        house, tasks = House(sizes, budget), []
        for _ in range(150):
            asking = house.ask(rng.randrange(len(sizes)), rng.randint(0, 30))
            tasks.append(asyncio.create_task(asking))
            await pause(rng.randint(1, 4))
            if rng.random() < 0.1:
                rng.choice(tasks[-5:]).cancel()
        for _ in range(5000):
            house.residency.advance()  # as the server's clock does
            await pause(5)
            if all(task.done() for task in tasks):
                break
        assert all(task.cancelled() or task.result() is None for task in tasks)
        assert (house.busy_evictions, house.peak <= budget) == (0, True)
        assert not any(each.num_users for each in house.residency.residents.values())

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(10))
def test_models_that_are_never_idle_starve_no_other(seed):
    async def run():
        rng, house = random.Random(seed), House([3, 3, 3, 6], 9)

        async def keep_busy(number):
            while True:
                await house.ask(number, rng.randint(5, 20))

        others = [asyncio.create_task(keep_busy(number % 3)) for number in range(12)]
        await pause(50)
        late = asyncio.create_task(house.ask(3))
        await pause(60)
        assert late.done()
        for task in others:
            task.cancel()

    asyncio.run(run())


def test_only_the_least_recent_of_those_that_must_go_are_evicted():
    async def run():
        house = House([1, 4, 4, 4], 9)
        for number in (0, 1, 2, 3):
            await house.ask(number)
        assert house.loaded == [0, 2, 3]  # the oldest is too small to be worth it

    asyncio.run(run())


def test_a_long_stream_holds_up_only_the_model_that_needs_its_memory():
    async def run():
        house, ends = House([8, 8, 1], 9), asyncio.Event()
        stream = asyncio.create_task(house.ask(0, until=ends))
        await pause(10)
        waiting = [asyncio.create_task(house.ask(number)) for number in (1, 0, 1, 0, 1)]
        await house.ask(2)
        assert not any(task.done() for task in waiting)
        ends.set()
        await asyncio.gather(stream, *waiting)
        assert [toy.loads for toy in house.toys] == [2, 1, 1]

    asyncio.run(run())


def test_a_failed_load_fails_its_own_requests_and_is_tried_again_later(monkeypatch):
    async def run():
        house = House([5, 5], 5)
        house.toys[1].is_broken = True
        answers = await asyncio.gather(*map(house.ask, (1, 0, 1)), return_exceptions=True)
        assert [str(each) for each in answers[::2]] == ["Cannot load m1: Its file is gone."] * 2
        assert answers[1] is None
        with pytest.raises(HttpError):
            await house.ask(1)
        assert (house.loaded, house.toys[1].loads) == ([0], 1)
        house.toys[1].is_broken = False
        monkeypatch.setattr(residency, "RETRY_SECONDS", 0)
        await house.ask(1)

    asyncio.run(run())


def test_a_model_goes_when_idle_for_long_or_when_its_engine_fails(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(residency, "time", clock)

    async def run():
        house, ends = House([1, 1], 9, idle_timeout=60), asyncio.Event()
        await house.ask(0)
        house.toys[0].engines = []
        await house.ask(0)
        assert house.toys[0].loads == 2
        stream = asyncio.create_task(house.ask(1, until=ends))
        for now, loaded in ((59, [0, 1]), (61, [1]), (1000, [1])):
            clock.monotonic = lambda now=now: now
            house.residency.advance()
            await pause(20)
            assert house.loaded == loaded
        ends.set()
        await stream

    asyncio.run(run())


@pytest.mark.parametrize("seed", range(20))
def test_a_cache_grows_only_into_memory_that_no_model_needs(seed):
    rng, models = random.Random(seed), []
    for _ in range(rng.randint(1, 5)):
        devices = tuple(rng.sample([HOST, "cuda:0", "cuda:1"], rng.randint(1, 2)))
        least = rng.randint(0, 200)
        models.append(Needs(devices, 1000, rng.randint(1, 700), least, least + rng.randint(0, 99)))
    budgets = device_budgets(models, rng.choice([None, 1000]))
    sizes = dict(zip(map(id, models), cache_sizes(models, budgets), strict=True))
    for device, budget in budgets.items():
        here = [each for each in models if device in each.devices]
        assert max(each.least_bytes for each in here) <= budget <= 1000
        assert all(x.least_cache_bytes <= sizes[id(x)] <= x.cache_bytes for x in here)
        taken = sum(each.fixed_bytes + sizes[id(each)] for each in here)
        assert taken <= max(budget, sum(each.least_bytes for each in here))
