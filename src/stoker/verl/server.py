"""The Ray actor that holds one engine, and serves its HTTP routes too."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from typing import Any

import ray
from verl.utils import normalize_token_ids
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import RolloutMode, TokenOutput

from stoker.checkpoint.tensors import Tensor
from stoker.config.server import ServerArgs
from stoker.errors import RequestError
from stoker.llm.async_llm import AsyncLLM, model_of
from stoker.llm.thread_pools import on_own_thread
from stoker.lora.request import LoRARequest
from stoker.outputs import RequestOutput
from stoker.server.http.listener import Listener
from stoker.server.web import WebServer
from stoker.verl import settings
from stoker.verl.rollout import Bucket

_ADAPTER = LoRARequest("verl", 1, "verl")


class StokerServer:
    """The server of one rollout replica, with the methods that verl calls on it."""

    def __init__(self, rollout: Any, model: Any, mode: RolloutMode, replica_rank: int) -> None:
        self._rollout, self._mode, self._replica_rank = rollout, mode, replica_rank
        self._model = omega_conf_to_dataclass(model, dataclass_type=HFModelConfig)
        self._adapter: LoRARequest | None = None
        self._adapter_steps: int | None = None
        self._steps: dict[str | None, int | None] = {}  # the trainer's, by version of the weights
        self._rejects = False
        self._update: asyncio.Task[str] | None = None

    async def launch(self) -> str:
        """Starts the engine and the HTTP routes, and returns their address."""
        is_hybrid = self._mode is RolloutMode.HYBRID  # whose trainer sends weights before a request
        args = settings.engine_args(
            self._rollout, self._model, self._replica_rank, gets_weights=is_hybrid
        )
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        listener = Listener(ServerArgs(host=host, port=0))
        self._llm = await asyncio.to_thread(AsyncLLM, args)
        vocab_size, tokenizer = model_of(self._llm).info.vocab_size, self._model.tokenizer
        self._padding = range(vocab_size if tokenizer is None else len(tokenizer), vocab_size)
        web = WebServer(model_of(self._llm), listener)
        threading.Thread(None, web.run, "stoker-http", [listener.sockets], daemon=True).start()
        return listener.url.removeprefix("http://")

    async def generate(
        self,
        request_id: str,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        image_data: list[Any] | None = None,
        video_data: list[Any] | None = None,
        priority: int = 0,
        **others: Any,
    ) -> TokenOutput:
        if given := [
            k for k, v in {"images": image_data, "video": video_data, **others}.items() if v
        ]:
            raise RequestError(f"Under verl, stoker takes token ids alone, and no {given[0]}.")
        if self._rejects:
            steps = self._steps_of(await self._llm.get_weight_version())
            return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=steps)
        ids = normalize_token_ids(prompt_ids)
        params = settings.sampling_params(sampling_params, self._rollout, len(ids), self._padding)
        adapter_steps = self._adapter and {"global_steps": self._adapter_steps}
        outputs = self._llm.generate(
            {"prompt_token_ids": ids},
            params,
            request_id,
            lora_request=self._adapter,
            priority=priority,
        )
        [result] = [each async for each in outputs]
        [output] = result.outputs
        scores = zip(output.logprobs or (), output.token_ids, strict=False)
        return TokenOutput(
            token_ids=output.token_ids,
            log_probs=None if output.logprobs is None else [at[id].logprob for at, id in scores],
            stop_reason="aborted" if output.finish_reason == "abort" else "completed",
            extra_fields={
                **(adapter_steps or self._steps_of(result.weight_version)),
                **_prompt_scores(result, params.prompt_logprobs or 0),
                "num_cached_tokens": result.num_cached_tokens,
            },
        )

    async def sleep(self) -> None:
        if self._rollout.free_cache_engine and self._mode is not RolloutMode.STANDALONE:
            gets_all = self._mode is RolloutMode.HYBRID and not settings.lora_rank(self._model)
            await self._llm.sleep(2 if gets_all else 1, "wait")

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await self._llm.wake_up(tags)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        self._rejects = reject_request
        await self._llm.pause_generation(mode="abort")

    async def resume_generation(self) -> None:
        self._rejects = False
        await self._llm.resume_generation()

    async def clear_kv_cache(self) -> None:
        await self._llm.reset_prefix_cache()

    async def release_kv_cache(self) -> None:
        if self._rollout.free_cache_engine:
            await on_own_thread(model_of(self._llm).control.sleep, 1, "wait", ["kv_cache"])

    async def resume_kv_cache(self) -> None:
        await self._llm.wake_up(["kv_cache"])

    async def start_profile(self, **_options: Any) -> None:
        logging.getLogger("stoker").warning("verl's profiler has no effect on stoker's rollouts.")

    async def stop_profile(self) -> None:
        """Does nothing, since no profile is ever started."""

    async def set_adapter(
        self, tensors: dict[str, Tensor], config: dict[str, Any], steps: int | None
    ) -> None:
        await asyncio.to_thread(
            model_of(self._llm).adapters.add, _ADAPTER, tensors=tensors, config=config
        )
        self._adapter, self._adapter_steps = _ADAPTER, steps

    async def begin_update(self, steps: int | None) -> None:
        """Begins a weight update, and ends any that a lost trainer has left unfinished."""
        await self.cancel_update()
        self._buckets: asyncio.Queue[Bucket | None] = asyncio.Queue(1)
        version = None if steps is None else str(steps)
        self._steps[version] = steps
        self._update = asyncio.create_task(self._llm.update_weights(self._pairs(), version=version))

    async def add_weights(self, bucket: Bucket | None) -> None:
        """Queues tensors for the update once there is room, or raises what has ended it."""
        assert self._update
        queued = asyncio.create_task(self._buckets.put(bucket))
        await asyncio.wait((queued, self._update), return_when=asyncio.FIRST_COMPLETED)
        queued.cancel()
        if self._update.done():
            self._update.result()

    async def finish_update(self) -> None:
        assert self._update
        await self.add_weights(None)
        await self._update

    async def cancel_update(self) -> None:
        if self._update:
            self._update.cancel()

    async def _pairs(self) -> AsyncIterator[tuple[str, Tensor]]:
        buckets = self._buckets
        while (bucket := await buckets.get()) is not None:
            for pair in bucket:
                yield pair

    def _steps_of(self, version: str | None) -> dict[str, int | None]:
        return {"global_steps": self._steps.get(version)}


def _prompt_scores(result: RequestOutput, num_best: int) -> dict[str, list[Any]]:
    """For distillation: each position's best next tokens or its own, with zeros for the last."""
    if result.prompt_logprobs is None:
        return {}
    rows = []
    for position in filter(None, result.prompt_logprobs):
        entries = [(token, each.logprob) for token, each in position.items()]
        best = sorted(entries, key=lambda entry: position[entry[0]].rank or 0)[:num_best]
        rows.append(best or entries[:1])
    rows.append([(0, 0.0)] * max(num_best, 1))
    return {
        "prompt_ids": [[token for token, _ in row] for row in rows],
        "prompt_logprobs": [[logprob for _, logprob in row] for row in rows],
    }
