"""The prefix cache on disk: whatever it holds or loses, each request gets its own answer."""

import os
import pickle
import random

import pytest

from stoker.checkpoint import kv_folder
from stoker.checkpoint.kv_folder import KvFolder
from stoker.contracts.cache import PAGE_TOKENS
from stoker.contracts.runner import StepLimits
from stoker.engine.core import Engine
from stoker.errors import StartError
from tests.engine.fake_model import POISON, FakeRunner, answer_alone, layout
from tests.engine.rig import answer_of, request, text
from tests.engine.test_core import Client
from tests.engine.test_random_workloads import OVERLAPS, WINDOWS, random_request
from tests.server.harness import until
from tests.support.tiers import seeds

ABOUT = {"model": "toy", "format": "integers"}


class CopyingRunner(FakeRunner):
    def read_cache(self, blocks):
        assert not self._results
        return [pickle.dumps(self._contents(block)) for block in blocks]

    def write_cache(self, contents):
        assert not self._results
        for (is_slot, number), content in contents.items():
            if is_slot:
                self.states[number] = pickle.loads(content)
            else:
                self.slots |= {(number, at): kv for at, kv in enumerate(pickle.loads(content))}

    def _contents(self, block):
        if block.is_slot:
            return self.states[block.number]
        return [self.slots[block.number, at] for at in range(PAGE_TOKENS)]


class Start(Client):
    """An engine over a folder, for the length of a `with`."""

    def __init__(self, folder, cache, limit=1 << 30, **overlap):
        super().__init__()
        self.engine.close()
        limits = StepLimits(64, 4, 16, 2048, max_adapters=2, **overlap)
        self.cache, self.runner = cache, CopyingRunner(cache, limits)
        store = KvFolder(str(folder), "toy", ABOUT, limit)
        options = {"prefix_caching": True, "by_priority": True, "on_report": self.reports.put}
        self.engine = Engine(self.runner, cache, limits, store=store, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()
        assert self.engine.failure is None

    def ask(self, *requests):
        """Checks their answers, and gives the tokens that each found cached."""
        self.runner.media |= {id(each.sampling): each.media for each in requests}
        self.engine.add(requests)
        self.last_updates([each.id for each in requests])
        for each in requests:
            assert answer_of(self.updates[each.id]) == answer_alone(each, self.cache)
        return [self.updates[each.id][0].num_cached_tokens for each in requests]


def files(folder):
    return sorted(x for x in kv_folder.root_of(str(folder)).glob("*/*") if x.suffix != ".json")


@pytest.mark.parametrize("overlap", [{}, *OVERLAPS[1:3]])
@pytest.mark.parametrize(
    ("windows", "num_slots"), [((None,), 0), ((None, 40), 0), ((24,), 0), ((None,), 12), ((), 12)]
)
def test_a_prompt_outlasts_a_restart(tmp_path, windows, num_slots, overlap):
    cache, prompt = layout(200, windows, num_slots), text(0, 500)
    with Start(tmp_path, cache, **overlap) as first:
        assert first.ask(request(0, prompt, 3)) == [0]
    with Start(tmp_path, cache, **overlap) as second:
        samples = [request(0, prompt, 3), request(1, prompt, 3)]
        assert second.ask(*samples, request(2, prompt, cache_salt="other")) == [496, 496, 0]


def test_a_prompt_outlasts_its_eviction_and_not_a_flush(tmp_path):
    with Start(tmp_path, layout(40, (None,))) as start:
        for number in range(3):
            start.ask(request(number, text(number, 500)))
        until(lambda: [each.suffix for each in files(tmp_path)] == [".0"] * 3 * 31)
        assert start.ask(request(3, text(0, 500))) == [496]
        assert start.stats.num_restored_tokens == 496
        start.engine.reset_prefix_cache()
        assert start.ask(request(4, text(1, 500))) == [0]
    assert len(files(tmp_path)) == 31


def test_one_request_mends_all_the_damaged_files_of_its_prompt(tmp_path):
    def restart():
        with Start(tmp_path, layout(200, (None,))) as start:
            return start.ask(request(0, text(0, 500), 3))

    restart()
    for path in files(tmp_path):  # as a power cut leaves them
        path.write_bytes(b"")
    assert [restart(), restart()] == [[0], [496]]


def test_pages_that_gave_no_finite_logits_do_not_stay(tmp_path):
    with Start(tmp_path, layout(40, (None,))) as start:
        start.ask(request(0, [POISON, *text(0, 300)]))
    assert not files(tmp_path)


def damage(rng, path, others):
    content = path.read_bytes()
    at = rng.randrange(len(content) or 1)
    flipped = content[:at] + bytes(x ^ 1 for x in content[at : at + 1]) + content[at + 1 :]
    path.write_bytes(rng.choice([content[:at], flipped, b"", rng.choice(others).read_bytes()]))


@pytest.mark.parametrize("seed", seeds(60, quick_every=20))
def test_random_workloads_over_restarts_and_damage(tmp_path, seed):
    rng = random.Random(seed)
    windows, num_slots = rng.choice(WINDOWS), rng.choice([0, 0, 5, 30])
    least = layout(0, windows).pages_needed(400, 64)
    cache = layout(int(least * rng.choice([1, 2, 10])), windows, num_slots)
    stems, limit = [text(0, 400), text(1, 400)], rng.choice([100_000, 1 << 30])
    for _ in range(3):
        with Start(tmp_path, cache, limit, **rng.choice([{}, *OVERLAPS])) as start:
            for first in range(0, 8, 4):
                start.ask(*(random_request(rng, first + n, 400, stems, 16) for n in range(4)))
        found = files(tmp_path)
        assert sum(each.stat().st_blocks * 512 for each in found) <= limit
        for path in rng.sample(found, min(len(found), rng.choice([0, 3]))):
            damage(rng, path, found)


def test_the_oldest_files_make_room_whichever_model_has_them(tmp_path):
    first, second = (KvFolder(str(tmp_path), name, ABOUT, 10 * 4096) for name in "ab")
    for number in range(10):
        first.write({f"{number}": b"x"})
        os.utime(next(x for x in files(tmp_path) if x.name == f"{number}"), (number, number))
    assert first.has("0")
    second.write({"new": b"y"})
    assert sorted(each.name for each in files(tmp_path)) == [*"03456789", "new"]
    assert (bytes(second.read("new")), first.read("new")) == (b"y", None)


def test_clearing_spares_what_else_is_there(tmp_path):
    KvFolder(str(tmp_path), "toy", ABOUT, 1 << 30).write({"a": b"x"})
    (photos := tmp_path / "stoker-kv/photos").mkdir()
    (photos / "cat.jpg").write_bytes(b"x")
    (link := tmp_path / "link").symlink_to(photos.parent)
    assert [each.model for each in kv_folder.holdings(link)] == ["toy"]
    kv_folder.clear(link)
    assert (kv_folder.holdings(link), (photos / "cat.jpg").exists()) == ([], True)


def test_a_folder_that_fails_holds_nothing_and_says_so_once(tmp_path, caplog, monkeypatch):
    store = KvFolder(str(tmp_path), "toy", ABOUT, 1 << 30)
    monkeypatch.setattr(kv_folder, "_SPARE_BYTES", 1 << 60)
    for name in "ab":
        store.write({name: b"x"})
    assert not store.has("a")
    assert caplog.messages == ["--kv-cache-dir takes no more for now (the disk is full)."]


def test_only_its_user_can_open_it(tmp_path):
    store, root = KvFolder(str(tmp_path), "toy", ABOUT, 1 << 30), tmp_path / "stoker-kv"
    store.write({"a": b"x"})
    assert not any(each.stat().st_mode & 0o077 for each in (root, *files(tmp_path)))
    root.chmod(0o770)
    assert store.read("a") is None
    with pytest.raises(StartError, match="only this user"):
        kv_folder.check_folder(str(tmp_path))
    with pytest.raises(StartError, match="no folder to write in"):
        kv_folder.check_folder(str(root / "usage/below"))
