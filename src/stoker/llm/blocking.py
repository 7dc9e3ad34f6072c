"""Runs prepared requests for a caller who waits for all of them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from queue import SimpleQueue
from typing import TypeVar

from stoker.llm.lora import SomeRequests
from stoker.llm.model import Model
from stoker.llm.pooling.batch import Output, PoolingBatch, PoolingState
from stoker.llm.progress import Progress, UseTqdm
from stoker.llm.request import PreparedRequest
from stoker.llm.request_state import RequestState
from stoker.outputs import RequestOutput

_NO_ID = ""  # to abort by: a blocking call is ended by an interrupt
_Running = TypeVar("_Running", bound=RequestState)


class BlockingCalls:
    """The calls of one `LLM`, which number their requests and count their tokens together."""

    def __init__(self, model: Model) -> None:
        self.tokens = {"prompt_tokens": 0, "generation_tokens": 0}  # of those that have returned
        self._model, self._lock = model, threading.Lock()
        self._request_numbers = itertools.count()

    def named(
        self, prompts: Sequence[PreparedRequest], lora_request: SomeRequests
    ) -> dict[str, PreparedRequest]:
        """The prompts with their adapters, by new request ids."""
        attached = self._model.adapters.attach(prompts, lora_request)
        return {str(next(self._request_numbers)): each for each in attached}

    def generate(
        self, prompts: Mapping[str, PreparedRequest], use_tqdm: UseTqdm
    ) -> list[RequestOutput]:
        states = self._wait_for(RequestState, prompts, use_tqdm)
        self._model.report_failures(states)
        return [each.take() for each in states]

    def pool(
        self, batch: PoolingBatch, lora_request: SomeRequests, use_tqdm: UseTqdm
    ) -> list[Output]:
        if isinstance(lora_request, Sequence) and len(lora_request) == len(batch.readouts):
            given = zip(lora_request, batch.readouts, strict=True)
            lora_request = [each for each, readout in given for _ in range(readout.num_inputs)]
        prompts = self.named(batch.inputs, lora_request)
        return batch.outputs(self._wait_for(PoolingState, prompts, use_tqdm))

    def _wait_for(
        self, kind: type[_Running], prompts: Mapping[str, PreparedRequest], use_tqdm: UseTqdm
    ) -> list[_Running]:
        client = self._model.client
        deliveries: SimpleQueue[Callable[[], None]] = SimpleQueue()
        progress = Progress(len(prompts), use_tqdm)
        states = [kind(x, name, self._model.tokenizer, progress.add) for name, x in prompts.items()]
        with closing(progress), client.running(states, _NO_ID, deliveries.put, blocks=True):
            while not progress.is_complete:
                deliveries.get()()
        if any(each.error is not None for each in states):
            client.check_health()
        with self._lock:
            self.tokens["prompt_tokens"] += sum(len(x.prompt_token_ids) for x in prompts.values())
            self.tokens["generation_tokens"] += sum(x.num_output_tokens for x in states)
        return states
