"""Starts a server beside the trainer's workers, on their node and their GPUs."""

from __future__ import annotations

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.device import get_resource_name, get_visible_devices_keyword
from verl.workers.rollout.replica import RolloutReplica

from stoker.errors import StartError
from stoker.verl.server import StokerServer
from stoker.verl.settings import server_name


class StokerReplica(RolloutReplica):  # type: ignore[misc]
    """One rollout replica, as verl's manager sees it."""

    async def launch_servers(self) -> None:
        workers = await asyncio.gather(
            *(each.__ray_call__.remote(_node_and_gpus) for each in self.workers)
        )
        if len({node for node, _ in workers}) > 1:
            raise StartError(
                "Under verl, one of stoker's replicas must fit one node: lower "
                "rollout.tensor_model_parallel_size or rollout.data_parallel_size."
            )
        environment = dict.fromkeys(get_platform().ray_noset_envvars(), "1")
        if gpus := [str(gpu) for _, own in workers for gpu in own]:
            environment[get_visible_devices_keyword()] = ",".join(gpus)
        role = "_reward" * self.is_reward_model + "_teacher" * self.is_teacher_model
        actor: Any = ray.remote(StokerServer)
        server = actor.options(
            name=server_name(self.replica_rank, role and role + self.name_suffix),
            scheduling_strategy=NodeAffinitySchedulingStrategy(workers[0][0], soft=False),
            runtime_env={"env_vars": environment},
            max_concurrency=self.max_concurrency,
        ).remote(self.config, self.model_config, self.rollout_mode, self.replica_rank)
        self.servers, self._server_handle = [server], server
        self._server_address = await server.launch.remote()


def _node_and_gpus(_worker: object) -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids().get(get_resource_name(), [])
