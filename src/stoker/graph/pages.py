"""Deals a graph's attention layers into groups that can share one pool of equal pages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from stoker.graph.ops import Attention, Graph

TOLERATED_WASTE = 1.05


class Place(NamedTuple):
    group: int
    offset: int  # in bytes, within each of the group's pages


@dataclass(frozen=True)
class PageLayout:
    page_bytes: int
    windows: tuple[int | None, ...]  # of each group
    places: dict[Attention, Place]  # of the layers that own a cache


def lay_out_pages(graph: Graph, bytes_per_page: Callable[[Attention], int]) -> PageLayout:
    """Layers of one window and size are a kind, and a group holds one kind.

    Every group costs each sequence a page table, so this takes the fewest groups that waste little.
    A model with one kind of layer has one group and wastes nothing.
    """
    if graph.whole_spans:
        places = dict.fromkeys(graph.attentions, Place(0, 0))
        return PageLayout(max(map(bytes_per_page, places), default=1), (None,), places)
    if graph.page_groups:
        return _fill_groups(graph, bytes_per_page)
    kinds: defaultdict[tuple[int | None, int], list[Attention]] = defaultdict(list)
    for layer in graph.attentions:
        if not layer.borrows:
            kinds[layer.window, bytes_per_page(layer)].append(layer)
    needed = sum(size * len(layers) for (_, size), layers in kinds.items())

    def num_groups(page_bytes: int) -> int:
        return sum(-(-len(layers) // (page_bytes // size)) for (_, size), layers in kinds.items())

    def cost(page_bytes: int) -> tuple[float, int, int]:
        waste = num_groups(page_bytes) * page_bytes / needed
        return max(waste, TOLERATED_WASTE), num_groups(page_bytes), page_bytes

    sizes = {size * (n + 1) for (_, size), layers in kinds.items() for n in range(len(layers))}
    largest_layer = max(size for _, size in kinds)
    page_bytes = min((size for size in sizes if size >= largest_layer), key=cost)

    windows: list[int | None] = []
    places = {}
    for (window, size), layers in kinds.items():
        for number, layer in enumerate(layers):
            slot = number % (page_bytes // size)
            if slot == 0:
                windows.append(window)
            places[layer] = Place(len(windows) - 1, slot * size)
    return PageLayout(page_bytes, tuple(windows), places)


def _fill_groups(graph: Graph, bytes_per_page: Callable[[Attention], int]) -> PageLayout:
    """The groups are given. Each layer goes to the emptiest one of its window."""
    sizes, places = [0] * len(graph.page_groups), {}
    for layer in graph.attentions:
        if not layer.borrows:
            fitting = (n for n, window in enumerate(graph.page_groups) if window == layer.window)
            group = min(fitting, key=sizes.__getitem__)
            places[layer] = Place(group, sizes[group])
            sizes[group] += bytes_per_page(layer)
    return PageLayout(max(sizes), graph.page_groups, places)
