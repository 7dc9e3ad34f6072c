"""What each of the trainer's ranks holds. The first of a replica's ranks speaks to its server."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Any

import ray
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from stoker.checkpoint.arrays import as_tensor
from stoker.checkpoint.tensors import Tensor
from stoker.errors import RequestError
from stoker.verl.settings import server_name

BUCKET_BYTES = 64 << 20  # through Ray's object store; one is filled while another is packed

Bucket = list[tuple[str, Tensor]]


class StokerRollout(BaseRollout):  # type: ignore[misc]
    """verl's rollout adapter, through which a trainer sends weights and sleeps the engine."""

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        own = self.config
        ranks = own.tensor_model_parallel_size * own.pipeline_model_parallel_size
        number, rank = divmod(int(os.environ["RANK"]), ranks * own.data_parallel_size)
        self.replica_rank = number if replica_rank == -1 else replica_rank
        self.is_leader_rank = rank == 0

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Any,
        global_steps: int | None = None,
        wire_format: str = "named_tensors",
        peft_config: Any = None,
        base_sync_done: bool = False,
    ) -> None:
        if wire_format != "named_tensors":
            raise RequestError(f"stoker takes whole tensors, not {wire_format!r}.")
        pairs = ensure_async_iterator(weights)
        try:
            if self.is_leader_rank and peft_config and base_sync_done:
                tensors = {name: _copy(name, tensor) async for name, tensor in pairs}
                await self._server.set_adapter.remote(tensors, _plain(peft_config), global_steps)
            elif self.is_leader_rank:
                await self._send(pairs, global_steps)
        finally:
            async for _ in pairs:  # making them is a collective, which every rank must go through
                pass

    @cached_property
    def _server(self) -> Any:
        """The replica's server actor, found on first use since it starts after this object."""
        return ray.get_actor(server_name(self.replica_rank))

    async def _send(self, pairs: AsyncIterator[tuple[str, Any]], global_steps: int | None) -> None:
        await self._server.begin_update.remote(global_steps)
        try:
            bucket: Bucket = []
            size = 0
            async for name, tensor in pairs:
                bucket.append((name.replace(".base_layer.", "."), copy := _copy(name, tensor)))
                if (size := size + copy.array.nbytes) >= BUCKET_BYTES:
                    await self._server.add_weights.remote(bucket)
                    bucket, size = [], 0
            await self._server.add_weights.remote(bucket)
        except BaseException:
            await self._server.cancel_update.remote()
            raise
        await self._server.finish_update.remote()


def _copy(name: str, given: Any) -> Tensor:
    """A copy of a tensor, since the trainer may use the same memory for the next one."""
    tensor = as_tensor(name, given)
    return Tensor(tensor.dtype, tensor.array.copy()) if given.is_cpu else tensor


def _plain(config: Any) -> dict[str, Any]:
    """A LoRA config as PEFT would write it to adapter_config.json."""
    fields = config if isinstance(config, dict) else dataclasses.asdict(config)
    return {
        name: sorted(value) if isinstance(value, set) else getattr(value, "value", value)
        for name, value in fields.items()
    }
