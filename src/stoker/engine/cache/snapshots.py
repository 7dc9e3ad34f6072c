"""The prefix cache of recurrent state: which states are kept as snapshots, and which give way.

A snapshot is a slot that holds the state at the end of a page, under that page's digest. A sequence
leaves one at each of its marks, and a *rolling* one at the last page that it has filled, which is
where it resumes after a preemption and where its conversation's next turn does.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from stoker.contracts.cache import PAGE_TOKENS
from stoker.engine.cache.marks import SHORTEST_INTERVAL, Marks, Worth, add_mark, prompt_marks
from stoker.engine.cache.pool import PageKey, PagePool
from stoker.engine.messages import Markers
from stoker.engine.sequence import SequenceState

GROUP = 0  # a slot holds all the recurrent layers
_UNPINNED_SHARE = 0.25  # of the slots that no sequence holds: for drafts and spare snapshots
_PINS_PER_TURN = 4  # at most: the first message, the oldest reasoning, the prompt and the reply
_NEAR_ENOUGH = 2  # pages, by which a snapshot may lie before the place that it serves
# At either end of a prompt, a message gets a snapshot for so many free slots.
_LEAST_MESSAGES, _SLOTS_PER_MESSAGE = 3, 4


def key_at(sequence: SequenceState, page: int) -> PageKey:
    """The key of the state after so many pages of its tokens."""
    return GROUP, sequence.page_digests[page - 1]


class SlotPool(PagePool):
    """A pool that itself holds the snapshots worth most, so that only the spare ones are free.

    Drafts and spare snapshots take what is free. A running sequence, or a snapshot that is to be
    pinned, may also take the place of the pin that has gone unused for longest.
    """

    def __init__(self, num_slots: int) -> None:
        super().__init__(num_slots)
        self.pins: OrderedDict[PageKey, Worth] = OrderedDict()  # the next to go comes first
        self.clock = 0  # counts the sequences that have begun
        self._used_at: dict[PageKey, int] = {}  # of each pin
        # For a slot, the keys of all the snapshots that one request left together with it.
        self._turn_of: dict[int, list[PageKey]] = {}

    @property
    def num_snapshots(self) -> int:
        return len(self._page_of)

    def keep(self, key: PageKey, worth: Worth) -> None:
        """Count a snapshot, if it is still there, as just used and as worth at least this."""
        if key in self.pins:
            self.pins[key] = max(worth, self.pins.pop(key))
        elif self.has(key):
            slot = self.share(key)
            if worth:
                self.pins[key] = worth
            else:
                self.release(slot)
        if key in self.pins:
            self._used_at[key] = self.clock

    def unpin(self, key: PageKey) -> None:
        """Make a snapshot the newest of the spare ones."""
        if self.pins.pop(key, None) is not None:
            del self._used_at[key]
            self._turn_of.pop(self._page_of[key], None)
            self.release(self._page_of[key])

    def leave_turn(self, keys: list[PageKey]) -> None:
        """A request has ended, and its conversation may go on from any one of these."""
        for key in filter(self.has, keys):
            if self.pins.get(key) is not Worth.SHARED:
                self._turn_of[self._page_of[key]] = keys

    def take_turn(self, key: PageKey) -> bool:
        """Its conversation goes on from this one, so the others have served their time.

        Returns whether it was left by a turn that nothing had gone on from.
        """
        turn = self._turn_of.pop(self._page_of[key], [])
        if key not in turn:  # if there is one, the slot has been reused since
            return False
        for each in turn:
            if self.pins.get(each) is Worth.TURN:
                self.unpin(each)
        return True

    def make_free(self, count: int, least_age: int = 0) -> bool:
        """Unpin those of that age until so many slots are free. Returns whether they are."""
        while self.num_free < count and self.pins:
            if self.clock - self._used_at[oldest := next(iter(self.pins))] < least_age:
                break
            self.unpin(oldest)
        return self.num_free >= count

    def forget(self, key: PageKey) -> None:
        self.unpin(key)
        super().forget(key)

    def forget_keys(self) -> None:
        self.make_free(self.num_pages)
        super().forget_keys()

    def check(self, held: Iterable[int]) -> None:
        super().check([*held, *(self._page_of[key] for key in self.pins)])


@dataclass(slots=True)
class _Trail:
    """The snapshots of one running sequence. Each place is a number of pages."""

    resumed: int
    marks: Marks  # those still to be written
    pinned: list[int] = field(default_factory=list)  # which stay fresh for as long as it runs
    spare: list[int] = field(default_factory=list)
    rolling: int = 0
    before_rolling: int = 0  # for a reply whose last tokens are cut, as by a stop string
    interval: int = 0  # the last that was kept of its reply


class Snapshots:
    """Chooses the snapshots that each step writes, and publishes them once it has.

    The spans of prompts are `plan`ned one by one. They get their snapshots' slots from `allocate`,
    after all of the step's spans have the slot that they cannot do without.
    """

    def __init__(self, num_slots: int, *, prefix_caching: bool) -> None:
        self.pool = SlotPool(num_slots)
        # With no prefix cache, only a prompt's further samples want a snapshot, and at once.
        self._unpinned_share = _UNPINNED_SHARE if prefix_caching else 1.0
        # Conversations that take turns must outlast one round, and as many fit as this says.
        self._least_age = num_slots // _PINS_PER_TURN if prefix_caching else 0
        self.promised: dict[PageKey, int] = {}  # the places that the step being scheduled writes
        self.num_missed_tokens = 0  # whose pages were found, and computed again for want of a state
        self._planned: list[tuple[SequenceState, int, Worth]] = []
        self._trails: dict[SequenceState, _Trail] = {}

    def has_begun(self, sequence: SequenceState) -> bool:
        return sequence in self._trails

    def begin(self, sequence: SequenceState, num_paged: int) -> None:
        """Mark a sequence that has just resumed, though its pages went on to `num_paged`."""
        pool, num_hit = self.pool, sequence.num_computed // PAGE_TOKENS
        pool.clock += 1
        prompt = sequence.tokens[: sequence.num_prompt_tokens]
        num_messages = max(_LEAST_MESSAGES, pool.num_free // _SLOTS_PER_MESSAGE)
        # A search's first round has marked its prompt, so later ones look only near the end.
        markers = Markers() if sequence.num_trunk_pages else sequence.request.markers
        pages = range(max(1, min(sequence.num_trunk_pages - 2, num_hit)), num_hit + 1)
        marks = prompt_marks(prompt, markers, num_hit, num_messages)
        if num_paged > num_hit + _NEAR_ENOUGH:
            add_mark(marks, num_paged, Worth.SHARED)
            self.num_missed_tokens += (num_paged - num_hit) * PAGE_TOKENS

        # It takes over from the turns that it has passed, and keeps only those that it marks too.
        passed = [page for page in pages if pool.has(key_at(sequence, page))]
        trail = self._trails[sequence] = _Trail(num_hit, {})
        for page in reversed(passed):
            if pool.pins.get(key := key_at(sequence, page)) is Worth.TURN:
                if page == num_hit:
                    pool.take_turn(key)
                pool.unpin(key)
            elif page == num_hit:
                is_edit = key not in pool.pins and pool.take_turn(key)
                self._keep(sequence, page, Worth.TURN if is_edit else Worth.SHARED)
        for page, worth in marks.items():
            if not num_hit or page > num_hit + 1:
                trail.marks[page] = worth
            elif number := bisect_right(passed, page):
                self._keep(sequence, passed[number - 1], worth)

    def mark_fork(self, sequence: SequenceState, page: int) -> None:
        """A waiting sequence has this many pages in common with it."""
        trail = self._trails[sequence]
        if page > trail.resumed + 1:
            add_mark(trail.marks, page, Worth.SHARED)

    def plan(self, sequence: SequenceState, end: int) -> None:
        """Note the snapshots that its span up to `end` is to write."""
        first, last = sequence.num_computed // PAGE_TOKENS, end // PAGE_TOKENS
        trail = self._trails[sequence]
        trail.marks = {page: worth for page, worth in trail.marks.items() if page > first}
        for page, worth in ({last: Worth.TURN} | trail.marks).items():
            if not first < page <= last:
                continue
            if not self.pool.has(key := key_at(sequence, page)):
                self.promised[key] = page
                self._planned.append((sequence, page * PAGE_TOKENS, worth))
            elif page in trail.marks:
                self._keep(sequence, page, worth)

    def allocate(self) -> None:
        """Add the planned snapshots to their spans' writes, the best first, while slots last."""
        pool = self.pool
        for sequence, position, worth in sorted(self._planned, key=lambda each: -each[2]):
            writes = sequence.state_writes  # empty if the span has found no pages after all
            if not writes or position == writes[-1][0]:
                continue
            if pool.make_free(1) if worth else pool.num_free:
                writes.insert(bisect_right(writes, (position,)), (position, pool.allocate()))
        self._planned.clear()
        self.promised.clear()
        unpinned = int(self._unpinned_share * (pool.num_free + len(pool.pins)))
        pool.make_free(unpinned, self._least_age)

    def publish(self, sequence: SequenceState, page: int, slot: int) -> None:
        """This slot has been written with its state after so many pages."""
        if (trail := self._trails.get(sequence)) is None:
            return
        if is_new := not self.pool.has(key := key_at(sequence, page)):
            self.pool.publish(slot, key)
        if page in trail.marks:
            self._keep(sequence, page, trail.marks.pop(page))
        elif is_new:
            self._roll(sequence, trail, page)

    def lasting(self, sequence: SequenceState) -> list[int]:
        """The places of its snapshots that are worth most."""
        trail = self._trails.get(sequence)
        return [trail.rolling, *trail.pinned] if trail else []

    def end(self, sequence: SequenceState) -> None:
        if trail := self._trails.pop(sequence, None):
            pages = filter(None, [trail.rolling, *trail.pinned, *trail.spare])
            self.pool.leave_turn([key_at(sequence, page) for page in pages])

    def _keep(self, sequence: SequenceState, page: int, worth: Worth) -> None:
        self.pool.keep(key_at(sequence, page), worth)
        trail = self._trails[sequence]
        (trail.pinned if worth else trail.spare).append(page)

    def _roll(self, sequence: SequenceState, trail: _Trail, page: int) -> None:
        """The rolling snapshot moves on. The last one becomes spare, and the one before it goes."""
        pool, last, dropped = self.pool, trail.rolling, trail.before_rolling
        if dropped and key_at(sequence, dropped) not in pool.pins:
            pool.forget(key_at(sequence, dropped))
        if last and pool.pins.get(key_at(sequence, last)) is Worth.TURN:
            pool.unpin(key_at(sequence, last))
        if _stays(sequence, trail, page):
            trail.interval, last = last, 0
        trail.rolling, trail.before_rolling = page, last
        for each in (page, *trail.pinned):
            pool.keep(key_at(sequence, each), Worth.TURN)


def _stays(sequence: SequenceState, trail: _Trail, page: int) -> bool:
    """Whether the rolling snapshot that `page` replaces is worth keeping as a spare one.

    A reply may come back with other tokens from some point on: its text is tokenised anew, and its
    tool calls are written anew. So snapshots stay at growing intervals, and after its reasoning.
    """
    last, reply = trail.rolling, sequence.num_prompt_tokens // PAGE_TOKENS
    if last <= reply:
        return False
    reasoning = sequence.request.markers.reasoning
    if reasoning and reasoning[1] in sequence.tokens[last * PAGE_TOKENS : page * PAGE_TOKENS]:
        return True
    return last - max(reply, trail.interval) >= max(SHORTEST_INTERVAL, (last - reply) // 3)
