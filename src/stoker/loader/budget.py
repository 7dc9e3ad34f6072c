"""How models that take turns on a device divide its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

HOST = "host"

_BUDGET_SHARE = 0.9  # of what is available; tokenizers and requests take memory too
_HOST_CACHE_SHARE = 0.5  # of what is spare, as for a model on its own


class Needs(NamedTuple):
    """What a plan takes of each of its devices, were it alone there."""

    devices: tuple[str, ...]
    available_bytes: int  # when it was planned
    fixed_bytes: int  # weights and workspace
    least_cache_bytes: int  # for one full context, or what the flags fix
    cache_bytes: int

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + self.least_cache_bytes


def device_budgets(models: Sequence[Needs], limit: int | None) -> dict[str, int]:
    """The bytes that loaded models may hold on each device. Any one of them fits."""
    budgets: dict[str, int] = {}
    for needs in models:
        usual = int(_BUDGET_SHARE * needs.available_bytes)
        if limit and limit <= needs.available_bytes:
            usual = limit
        for device in needs.devices:
            budgets[device] = max(budgets.get(device, 0), usual, needs.least_bytes)
    return budgets


def cache_sizes(models: Sequence[Needs], budgets: Mapping[str, int]) -> list[int]:
    """Each model's cache: its least, and a share of what is spare once all are loaded.

    So a cache never keeps another model out, and is the same whichever others are loaded.
    """
    spare = dict(budgets)
    for needs in models:
        for device in needs.devices:
            spare[device] -= needs.least_bytes
    spare = {
        device: int(max(0, left) * (_HOST_CACHE_SHARE if device == HOST else 1))
        for device, left in spare.items()
    }
    takers = Counter(device for needs in models for device in needs.devices)
    wishes = [needs.cache_bytes - needs.least_cache_bytes for needs in models]
    sizes = [needs.least_cache_bytes for needs in models]
    for wish, number in sorted(zip(wishes, range(len(models)), strict=True)):
        devices = models[number].devices
        more = min(wish, *(spare[device] // takers[device] for device in devices))
        sizes[number] += more
        for device in devices:
            spare[device] -= more
            takers[device] -= 1
    return sizes
