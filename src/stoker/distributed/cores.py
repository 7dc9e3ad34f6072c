"""Which processors each rank of a host runs on."""

from __future__ import annotations

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from stoker.machine import ROOT


def deal_cpus(ranks: int, threads: int, root: Path = ROOT) -> list[set[int] | None]:
    """Cores are dealt in runs, node after node, so that a rank's memory is near its threads.

    Ranks that use all the cores are pinned to their own. Those that leave some may have other
    programs beside them, and are pinned only to their nodes. None is no pinning.
    """
    if not hasattr(os, "sched_getaffinity"):
        return [None] * ranks
    cores: defaultdict[tuple[int, str], set[int]] = defaultdict(set)  # by node and siblings
    for cpu in sorted(os.sched_getaffinity(0)):
        folder, siblings = root / f"sys/devices/system/cpu/cpu{cpu}", str(cpu)
        node = next((int(path.name[4:]) for path in folder.glob("node[0-9]*")), 0)
        with suppress(OSError):
            siblings = (folder / "topology/thread_siblings_list").read_text()
        cores[node, siblings].add(cpu)
    order = sorted(cores, key=lambda core: core[0])
    if ranks * threads > len(order):
        return [None] * ranks

    def cpus_of(rank: int) -> set[int] | None:
        own = order[len(order) * rank // ranks : len(order) * (rank + 1) // ranks]
        if threads < len(order) // ranks:
            nodes = {node for node, _ in own}
            own = [core for core in order if core[0] in nodes]
        return {cpu for core in own for cpu in cores[core]} if own != order else None

    return [cpus_of(rank) for rank in range(ranks)]
