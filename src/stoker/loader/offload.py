"""Plans a model whose experts do not all fit in the host's memory.

They stay in the file of packed weights, and the system's file cache holds those last used.
"""

from __future__ import annotations

from stoker.checkpoint import weight_cache
from stoker.machine import describe_bytes
from stoker.records import Record

# Of the memory beside the other weights, unless the KV cache was asked to be larger than the rest.
USUAL_SHARE = 0.8
# Below this, experts that are read ahead would push one another out before they are used.
LEAST_RESIDENT_BYTES = 1 << 30
LEAST_RESIDENT_SHARE = 1 / 8  # of the experts, where that is less


class Offload(Record):
    """How much of a model's experts there is room for, over all its ranks on a host."""

    expert_bytes: int
    resident_bytes: int

    @property
    def disk_bytes(self) -> int:
        return self.expert_bytes - self.resident_bytes

    def description(self, woken_share: float) -> str:
        """A token chooses `woken_share` of the experts."""
        return (
            f"{describe_bytes(self.resident_bytes)} of {describe_bytes(self.expert_bytes)} fit in "
            f"memory, and the rest is read from disk as it is chosen: "
            f"{describe_bytes(round(woken_share * self.disk_bytes))} for a token if all are chosen "
            f"equally often, and up to {describe_bytes(self.expert_bytes)} for a step of a prompt"
        )


def plan_offload(expert_bytes: int, room: int, cache_bytes: int) -> Offload | None:
    """Share `room` between the experts and a KV cache of at least `cache_bytes`, if that can be."""
    resident = min(int(USUAL_SHARE * room), room - cache_bytes, expert_bytes)
    least = min(LEAST_RESIDENT_BYTES, LEAST_RESIDENT_SHARE * expert_bytes)
    return Offload(expert_bytes, resident) if least <= resident < expert_bytes else None


def lack_of_disk(weight_bytes: int) -> str | None:
    """Why the packed weights could not be written, if the disk is known to be too small."""
    folder, room = weight_cache.room_on_disk()
    if weight_bytes <= room:
        return None
    return (
        f"The experts do not fit in memory, and reading them from disk needs "
        f"{describe_bytes(weight_bytes)} in {folder}, which has {describe_bytes(room)} on a disk: "
        "set STOKER_CACHE_DIR to a larger disk, or use a smaller or quantised model."
    )
