"""Importing this registers `rollout.name=stoker`. verl does so itself, by the entry point."""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry


def _replica_class() -> type:
    from stoker.verl.replica import StokerReplica

    return StokerReplica


_ROLLOUT_REGISTRY["stoker", "async"] = "stoker.verl.rollout.StokerRollout"
RolloutReplicaRegistry.register("stoker", _replica_class)
