"""Divides a graph's paged caches into groups that can share one pool of equal pages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import field, replace
from typing import NamedTuple

from stoker.contracts.cache import FULL, RECURRENT, CacheSpec
from stoker.graph.ops import Graph, Node
from stoker.records import Record

TOLERATED_WASTE = 1.05
STATE_ALIGNMENT = 256  # bytes

# For each spec its layers, with the bytes that they take of a page, the largest first.
Sizes = dict[CacheSpec, dict[Node, int]]


class Location(NamedTuple):
    """Where a layer's cache is."""

    group: int
    offset: int  # in bytes, within each of the group's pages


class PageLayout(Record):
    """What is in a page of each group, and in a slot of recurrent state."""

    page_bytes: int
    groups: tuple[CacheSpec, ...]
    locations: dict[Node, Location]  # of the layers that own a paged cache
    slot_bytes: int = 0
    slot_offsets: dict[Node, int] = field(default_factory=dict)  # in bytes


def lay_out_pages(graph: Graph, bytes_per_page: Callable[[Node], int]) -> PageLayout:
    """Divides the layers into cache groups, and gives each its place in a page.

    A group holds layers of one spec.

    Every group costs each sequence a page table, so this takes the fewest groups that waste little.
    A model with one kind of layer has one group and wastes nothing.
    """
    specs = {node: node.cache for node in graph.nodes if node.cache and node.cache.is_paged}
    if graph.whole_spans:
        locations = dict.fromkeys(specs, Location(0, 0))
        return PageLayout(max(map(bytes_per_page, specs), default=1), (FULL,), locations)
    if graph.page_groups:
        return _fill_groups(graph.page_groups, specs, bytes_per_page)
    sizes: Sizes = {spec: {} for spec in specs.values()}
    for layer in sorted(specs, key=bytes_per_page, reverse=True):
        sizes[specs[layer]][layer] = bytes_per_page(layer)
    return _fit(sizes, _best_page_bytes(sizes) if sizes else 0)


def with_states(pages: PageLayout, graph: Graph, head_multiple: int = 1) -> PageLayout:
    """Gives each recurrent layer its place in a slot."""
    offsets, size = {}, 0
    for node in graph.nodes:
        if node.cache == RECURRENT:
            offsets[node] = size
            size += -(-4 * node.cached_values(head_multiple) // STATE_ALIGNMENT) * STATE_ALIGNMENT
    return replace(pages, slot_bytes=size, slot_offsets=offsets)


def _fit(sizes: Sizes, page_bytes: int) -> PageLayout:
    """Each layer goes to the first group of its spec that has room."""
    groups: list[CacheSpec] = []
    locations = {}
    for spec, layers in sizes.items():
        used: list[int] = []
        for layer, size in layers.items():
            index = next((n for n, each in enumerate(used) if each + size <= page_bytes), len(used))
            used += [0] * (index == len(used))
            locations[layer] = Location(len(groups) + index, used[index])
            used[index] += size
        groups += [spec] * len(used)
    return PageLayout(page_bytes, tuple(groups), locations)


def _best_page_bytes(sizes: Sizes) -> int:
    needed = {spec: sum(layers.values()) for spec, layers in sizes.items()}

    def cost(page_bytes: int) -> tuple[float, int, int]:
        groups = _fit(sizes, page_bytes).groups
        waste = len(groups) * page_bytes / sum(needed.values())
        # A long context is nearly all full pages, however large the windows' layers are.
        of_full = groups.count(FULL) * page_bytes / needed.get(FULL, 1)
        return max(waste, of_full, TOLERATED_WASTE), len(groups), page_bytes

    # Those that let some spec deal its layers of each size evenly to a number of groups.
    counts = [Counter(layers.values()) for layers in sizes.values()]
    candidates = {
        sum(size * -(-count // num_groups) for size, count in each.items())
        for each in counts
        for num_groups in range(1, max(each.values()) + 1)
    }
    largest_layer = max(map(max, counts))
    return min((size for size in candidates if size >= largest_layer), key=cost)


def _fill_groups(
    groups: tuple[CacheSpec, ...],
    specs: dict[Node, CacheSpec],
    bytes_per_page: Callable[[Node], int],
) -> PageLayout:
    """The groups are given. Each layer goes to the emptiest one of its spec."""
    sizes, locations = [0] * len(groups), {}
    for layer, spec in specs.items():
        group = min((n for n, each in enumerate(groups) if each == spec), key=sizes.__getitem__)
        locations[layer] = Location(group, sizes[group])
        sizes[group] += bytes_per_page(layer)
    return PageLayout(max(sizes), groups, locations)
