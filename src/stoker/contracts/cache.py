"""The kinds of state that layers keep between steps, and how a model's are laid out."""

from __future__ import annotations

from typing import Literal, NamedTuple

from stoker.records import Record

PAGE_TOKENS = 16
NO_PAGE = -1  # in a page table, a page that has left the attention window
NO_SLOT = -1  # read in place of the recurrent state before a sequence's first token
SLOTS_TO_RUN = 2  # a span reads its sequence's state from one slot, and writes it to another


class CacheSpec(NamedTuple):
    """What a layer keeps of a sequence's earlier tokens.

    full       an entry for each token, in pages
    window     the same, of which the token at `p` reads only `p - window + 1` to `p`
    recurrent  one state of a fixed size, in a slot
    """

    kind: Literal["full", "window", "recurrent"]
    window: int = 0

    @property
    def is_paged(self) -> bool:
        return self.kind != "recurrent"

    def first_page_read(self, position: int) -> int:
        """The first page that the token at `position` reads."""
        return max(0, position - self.window + 1) // PAGE_TOKENS if self.window else 0

    def max_pages(self, num_tokens: int, max_step_tokens: int) -> int:
        """The most pages that one sequence of this length holds at any moment, in one group."""
        whole = pages_for(num_tokens)
        if not self.window:
            return whole
        return min(whole, pages_for(self.window - 1 + max_step_tokens) + 1)


FULL, RECURRENT = CacheSpec("full"), CacheSpec("recurrent")


def attention_cache(window: int | None) -> CacheSpec:
    return FULL if window is None else CacheSpec("window", window)


class CacheLayout(Record):
    """A model's pool of equal pages, and its pool of state slots. Both are numbered from 0.

    Layers with paged caches are divided into groups of one spec. A page holds `PAGE_TOKENS` tokens
    for all the layers of one group, so a sequence has one page table for each group. A slot holds
    the state of all the recurrent layers. Memory is taken when it is first written.
    """

    num_pages: int
    groups: tuple[CacheSpec, ...]
    # 0 with no recurrent layer. Otherwise no more sequences run than have `SLOTS_TO_RUN` each, so
    # that none ever waits for one. The rest keep snapshots, and the states after draft tokens.
    num_slots: int = 0

    def pages_needed(self, num_tokens: int, max_step_tokens: int) -> int:
        """The most pages that one sequence of this length holds at any moment."""
        return sum(spec.max_pages(num_tokens, max_step_tokens) for spec in self.groups)


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_TOKENS)
