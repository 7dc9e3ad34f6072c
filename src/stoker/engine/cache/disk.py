"""The prefix cache's second tier, on disk. It only ever fills the first, which is all that runs.

Between steps, the engine's thread copies what has been published to a writer, and copies what a
reader has brought into free pages, where it lies idle like any cached prefix. A sequence whose
prompt may be on disk waits for the reader, and lets later ones go by.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Protocol

from stoker.contracts.cache import PAGE_TOKENS, CacheLayout
from stoker.contracts.runner import Block, Runner
from stoker.engine.cache.pool import PageKey, PagePool
from stoker.engine.cache.snapshots import GROUP, SlotPool
from stoker.engine.sequence import SequenceState

STATE = -1  # in place of a key's group, for a snapshot
LEAST_GAIN = 2  # pages; fewer are computed sooner than they are read
LEAST_SNAPSHOT = 16  # pages before a state that is worth its size on disk

_BATCH_BYTES = 16 << 20
_BATCHES_AHEAD = 4  # that the reader may hold
_BYTES_BEHIND = 128 << 20  # and the writer
_DUE_BLOCKS = 256  # that are worth draining overlapped steps for
_PATIENCE_SECONDS = 10.0  # with a disk that does not answer
_POLL_SECONDS = 0.005
_FRESH_SECONDS = 60.0  # for which a file's date is recent enough


class BlockStore(Protocol):
    """Named contents of pages and slots. It is used from three threads, and never raises."""

    def has(self, name: str) -> bool: ...
    def read(self, name: str) -> memoryview | None: ...
    def write(self, blocks: Mapping[str, bytes]) -> None: ...
    def delete(self, names: Iterable[str]) -> None: ...
    def clear(self) -> None: ...


@dataclass(eq=False)
class _Restore:
    """The reading of one sequence's prefix."""

    sequence: SequenceState
    digests: Sequence[bytes]  # of all the pages that it could skip
    num_hit: int  # of those, in memory
    is_over: bool = False


class _Jobs:
    """A thread that does jobs in order. The end of the process does not wait for it."""

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], object], int] | None] = SimpleQueue()
        self._given = self._done = 0  # each is changed by one thread
        threading.Thread(target=self._run, name=name, daemon=True).start()

    @property
    def backlog(self) -> int:
        """The size of the jobs that are not done."""
        return self._given - self._done

    def put(self, job: Callable[[], object], size: int = 1) -> None:
        self._given += size
        self._queue.put((job, size))

    def end(self) -> None:
        self._queue.put(None)

    def _run(self) -> None:
        for job, size in iter(self._queue.get, None):
            job()
            del job  # and the bytes that it holds
            self._done += size


class DiskCache:
    """Saves and restores the pages and snapshots of one engine. The reader only looks at pools."""

    def __init__(
        self, store: BlockStore, layout: CacheLayout, pages: PagePool, slots: SlotPool | None
    ) -> None:
        self.num_restored_tokens = 0
        self._store, self._groups, self._pages, self._slots = store, layout.groups, pages, slots
        self._unsaved: dict[PageKey, None] = {}
        self._fresh: set[PageKey] = set()  # known to be on disk, with a recent date
        self._fresh_since = self._moved_at = time.monotonic()
        self._restores: dict[SequenceState, _Restore] = {}
        self._reader, self._writer = _Jobs("stoker-kv-read"), _Jobs("stoker-kv-write")
        self._read: SimpleQueue[Callable[[Runner], None]] = SimpleQueue()  # for the engine to do
        self._room_to_read = threading.Semaphore(_BATCHES_AHEAD)
        self._is_cleared = threading.Event()
        self._is_cleared.set()
        self._page_bytes = 0  # once it is known

    @property
    def has_work(self) -> bool:
        return bool(self._unsaved or self._reader.backlog) or not self._read.empty()

    @property
    def is_due(self) -> bool:
        """Whether `exchange` should not wait for a moment with no step in flight."""
        can_save = len(self._unsaved) >= _DUE_BLOCKS and not self._writer.backlog
        return can_save or not self._read.empty()

    @property
    def is_restoring(self) -> bool:
        return any(not each.is_over for each in self._restores.values())

    def awaits(self, sequence: SequenceState, find_hit: Callable[[], int]) -> bool:
        """Whether a sequence that is about to start had better wait. It is looked up only once."""
        if (restore := self._restores.get(sequence)) is None:
            num_hit, limit = find_hit(), sequence.next_output // PAGE_TOKENS
            restore = _Restore(sequence, sequence.page_digests[:limit], num_hit, is_over=True)
            self._restores[sequence] = restore
            self._refresh(self._page_keys(restore.digests[:num_hit]))
            if self._may_hold(restore):
                self._moved_at = self._moved_at if self.is_restoring else time.monotonic()
                restore.is_over = False
                self._reader.put(partial(self._restore, restore))
        if not restore.is_over and time.monotonic() > self._moved_at + _PATIENCE_SECONDS:
            restore.is_over = True
        return not restore.is_over

    def leave(self, sequence: SequenceState) -> None:
        """It has ended, or has been preempted and may be looked up again."""
        if restore := self._restores.pop(sequence, None):
            restore.is_over = True

    def save_pages(self, digests: Sequence[bytes]) -> None:
        self._save(self._page_keys(digests))

    def save_snapshots(self, sequence: SequenceState, places: Iterable[int]) -> None:
        digests = sequence.page_digests
        self._save((STATE, digests[page - 1]) for page in places if page >= LEAST_SNAPSHOT)

    def forget(self, digests: Sequence[bytes]) -> None:
        keys = [*self._page_keys(digests), *((STATE, digest) for digest in digests)]
        self._fresh.difference_update(keys)
        self._writer.put(partial(self._store.delete, list(map(_name, keys))))

    def clear(self) -> None:
        for restore in self._restores.values():
            restore.is_over = True
        self._unsaved, self._fresh, self._is_cleared = {}, set(), threading.Event()
        self._writer.put(self._store.clear)
        self._writer.put(self._is_cleared.set)

    def exchange(self, runner: Runner, *, waits: bool) -> None:
        """Copies both ways, with no step in flight. If it `waits`, it is for a moment at most."""
        has_saved = False
        while self._unsaved and self._writer.backlog < _BYTES_BEHIND:
            has_saved = True
            self._save_batch(runner)
        if waits and not has_saved:
            with suppress(Empty):
                self._read.get(timeout=_POLL_SECONDS)(runner)
        for _ in range(self._read.qsize()):
            self._read.get()(runner)

    def close(self, runner: Runner | None) -> None:
        """With a runner that works, it first saves what it can within a few seconds."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for restore in self._restores.values():
            restore.is_over = True
        try:
            while runner and (self._unsaved or self._writer.backlog):
                if time.monotonic() > deadline:
                    break
                self.exchange(runner, waits=True)
        finally:
            self._room_to_read.release()
            self._reader.end()
            self._writer.end()

    def _page_keys(self, digests: Sequence[bytes]) -> Iterator[PageKey]:
        return ((group, digest) for digest in digests for group in range(len(self._groups)))

    def _place(self, key: PageKey) -> tuple[PagePool, PageKey]:
        """A key's pool, and its key there."""
        if key[0] == STATE and self._slots:
            return self._slots, (GROUP, key[1])
        return self._pages, key

    def _is_in_memory(self, key: PageKey) -> bool:
        pool, own = self._place(key)
        return pool.has(own)

    def _save(self, keys: Iterable[PageKey]) -> None:
        self._unsaved.update(dict.fromkeys(key for key in keys if key not in self._fresh))
        if len(self._unsaved) > 2 * (self._pages.num_pages + _DUE_BLOCKS):  # the disk is behind
            self._unsaved = dict.fromkeys(filter(self._is_in_memory, self._unsaved))

    def _save_batch(self, runner: Runner) -> None:
        """Some pages, or one snapshot. What has been evicted meanwhile is lost."""
        count = max(1, _BATCH_BYTES // self._page_bytes) if self._page_bytes else 1
        blocks: dict[PageKey, Block] = {}
        for key in list(islice(self._unsaved, count)):
            del self._unsaved[key]
            pool, own = self._place(key)
            if pool.has(own):
                blocks[key] = Block(key[0] == STATE, pool.find(own))
                if key[0] == STATE:
                    break
        if blocks:
            contents = runner.read_cache(list(blocks.values()))
            if next(iter(blocks))[0] != STATE:
                self._page_bytes = len(contents[0])
            self._fresh.update(blocks)
            named = dict(zip(map(_name, blocks), contents, strict=True))
            self._writer.put(partial(self._store.write, named), sum(map(len, contents)))

    def _refresh(self, keys: Iterable[PageKey]) -> None:
        """A prefix that is always found in memory must not grow old on disk, or stay lost."""
        if time.monotonic() > self._fresh_since + _FRESH_SECONDS:
            self._fresh, self._fresh_since = set(), time.monotonic()

        def touch() -> None:
            if lost := [key for key in stale if not self._store.has(_name(key))]:
                self._read.put(lambda _: self._unsaved.update(dict.fromkeys(lost)))

        if stale := [key for key in keys if key not in self._fresh and key not in self._unsaved]:
            self._fresh.update(stale)
            self._reader.put(touch)

    def _may_hold(self, restore: _Restore) -> bool:
        """One look at the disk, so that a new prompt waits for no thread."""
        probe = restore.digests[restore.num_hit + LEAST_GAIN - 1 :][:1]
        if not (probe and self._is_cleared.is_set()):
            return False
        if not self._groups:
            return len(restore.digests) >= LEAST_SNAPSHOT
        return self._store.has(_name((0, probe[0])))

    def _restore(self, restore: _Restore) -> None:
        """On the reader's thread."""
        batch: dict[PageKey, memoryview] = {}
        size, has_gap = 0, False
        for key in self._keys_to_read(restore):
            if restore.is_over:
                break
            if self._is_in_memory(key):
                continue
            # What follows a gap is of no use. It is read only so that the store drops any other
            # damaged file, which the writer would take for sound.
            if (content := self._store.read(_name(key))) is None or has_gap:
                has_gap = True
                continue
            batch[key], size = content, size + len(content)
            if size >= _BATCH_BYTES:
                self._hand_over(restore, batch)
                batch, size = {}, 0
        if batch and not restore.is_over:
            self._hand_over(restore, batch)
        self._read.put(lambda _: setattr(restore, "is_over", True))

    def _keys_to_read(self, restore: _Restore) -> list[PageKey]:
        """Those of the longest prefix from which every kind of state can resume."""
        digests = restore.digests

        def has(key: PageKey) -> bool:
            return self._is_in_memory(key) or self._store.has(_name(key))

        def keys_of(num_hit: int) -> Iterator[tuple[int, PageKey]]:
            firsts = [spec.first_page_read(num_hit * PAGE_TOKENS) for spec in self._groups]
            for index in range(min(firsts, default=num_hit), num_hit):
                groups = (group for group, first in enumerate(firsts) if first <= index)
                yield from ((index, (group, digests[index])) for group in groups)

        num_hit = len(digests)
        while num_hit > restore.num_hit and not restore.is_over:
            limit = num_hit
            num_hit = next((index for index, key in keys_of(limit) if not has(key)), limit)
            while self._slots and num_hit and not has((STATE, digests[num_hit - 1])):
                num_hit -= 1
            if num_hit == limit:
                state = [(STATE, digests[num_hit - 1])] if self._slots else []
                return [key for _, key in keys_of(num_hit)] + state
        return []

    def _hand_over(self, restore: _Restore, batch: Mapping[PageKey, memoryview]) -> None:
        self._room_to_read.acquire()
        self._read.put(partial(self._install, restore, batch))

    def _install(
        self, restore: _Restore, batch: Mapping[PageKey, memoryview], runner: Runner
    ) -> None:
        self._room_to_read.release()
        self._moved_at = time.monotonic()
        taken: dict[PageKey, Block] = {}
        for key in batch:
            pool, own = self._place(key)
            if restore.is_over or pool.has(own):
                continue
            if isinstance(pool, SlotPool):
                pool.make_free(1)
            if not pool.num_free:
                restore.is_over = True
                break
            taken[key] = Block(key[0] == STATE, pool.allocate())
        if taken:
            runner.write_cache({block: batch[key] for key, block in taken.items()})
        for key, block in taken.items():
            pool, own = self._place(key)
            pool.publish(block.number, own)
            pool.release(block.number)
        self._fresh.update(taken)
        self.num_restored_tokens += PAGE_TOKENS * sum(group == 0 for group, _ in taken)


def _name(key: PageKey) -> str:
    group, digest = key
    return f"{digest.hex()}.{'state' if group == STATE else group}"
