"""Generation for programs that add requests and poll for their outputs in a loop."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace
from typing import Any

from stoker.config.engine import EngineArgs
from stoker.llm.metrics import describe
from stoker.llm.model import EngineStats, Model
from stoker.llm.model_config import ModelConfig, vllm_config
from stoker.llm.prompts import Prompt
from stoker.llm.request_state import RequestState
from stoker.llm.tokenization import Tokenization
from stoker.lora.request import LoRARequest
from stoker.outputs import RequestOutput
from stoker.sampling_params import SamplingParams
from stoker.text.public_tokenizer import PublicTokenizer


class LLMEngine:
    """A model in this process, for one thread at a time. It computes between the calls too."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._deliveries: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._unfinished: dict[RequestState, ExitStack] = {}  # closing one stops its request
        self._changed: dict[RequestState, None] = {}  # an ordered set
        self._logged = EngineStats()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> LLMEngine:
        return cls(Model(engine_args, is_offline=True))

    @property
    def model_config(self) -> ModelConfig:
        return self._model.config

    @property
    def vllm_config(self) -> SimpleNamespace:
        return vllm_config(self._model.plan, self.model_config)

    @property
    def tokenizer(self) -> PublicTokenizer:
        return self.get_tokenizer()

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Check a request and start it. Returns its id."""
        model, running = self._model, ExitStack()
        request = Tokenization.of(tokenization_kwargs).request(prompt, params, priority)
        [prepared] = model.adapters.attach([model.prepare(request)], lora_request)
        state = RequestState(prepared, request_id, model.tokenizer, self._changed.setdefault)
        running.enter_context(model.client.running([state], request_id, self._deliveries.put))
        self._unfinished[state] = running
        return request_id

    def step(self) -> list[RequestOutput]:
        """Wait until some requests have news, and give an output for each of those."""
        while not self._deliveries.empty() or (self._unfinished and not self._changed):
            if self._deliveries.empty():
                self._model.control.check(blocks=True)
            self._deliveries.get()()
        changed = list(self._changed)
        self._changed.clear()
        for state in changed:
            if state.finished:
                self._unfinished.pop(state).close()
        self._model.report_failures(changed)
        return [each.take() for each in changed]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Stop the requests with these ids. They give no further output."""
        ids = {request_ids} if isinstance(request_ids, str) else set(request_ids)
        for state in [each for each in self._unfinished if each.request_id in ids]:
            state.end("abort")  # so that what is on its way is dropped
            self._changed.pop(state)
            self._unfinished.pop(state).close()

    def get_num_unfinished_requests(self) -> int:
        """Those whose last output `step` has yet to give."""
        return len(self._unfinished)

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def reset_prefix_cache(self) -> bool:
        self._model.reset_prefix_cache()
        return True

    def reset_encoder_cache(self) -> None:
        """Forget the vision tower's outputs."""
        self._model.control.reset_encoder_cache()

    def reset_mm_cache(self) -> None:
        """Forget those, and the media that are kept by their uuids."""
        self._model.control.reset_mm_cache()

    def do_log_stats(self) -> None:
        """Log the queue and the caches at the level INFO. Shares count from the last call."""
        before, self._logged = self._logged, replace(self._model.stats)
        line = describe(self._logged, before, has_state=self._model.info.num_slots > 0)
        logging.getLogger("stoker").info("Engine: %s", line)

    def get_tokenizer(self) -> PublicTokenizer:
        return PublicTokenizer(self._model.tokenizer)
