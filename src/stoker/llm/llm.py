"""Generation for scripts and notebooks."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from os import PathLike
from queue import SimpleQueue
from typing import Any

from stoker.errors import RequestError
from stoker.llm.core import Core
from stoker.llm.generation import Generation
from stoker.llm.jobs import Job, refuse_lora
from stoker.llm.progress import Progress
from stoker.llm.prompts import Prompt
from stoker.outputs import RequestOutput
from stoker.sampling_params import RequestOutputKind, SamplingParams
from stoker.settings.engine import EngineArgs
from stoker.text.tokenizer import Tokenizer, is_conversation_list

Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model in this process. It takes the engine's flags as keywords, and suits any thread."""

    def __init__(self, model: str | PathLike[str], **engine_args: Any) -> None:
        self._core = Core(EngineArgs(model, **engine_args))
        self._request_numbers = itertools.count()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: None = None,
        priority: int | Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or several. The results are a list, in the prompts' order."""
        refuse_lora(lora_request)
        jobs = self._prepare(_prompt_list(prompts), sampling_params, priority, render=None)
        return self._run(jobs, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool | Callable[..., Any] = True,
        lora_request: None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. The results are a list, in their order."""
        refuse_lora(lora_request)

        def render(conversation: Conversation) -> Prompt:
            return self._core.chat_prompt(
                conversation,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )

        conversations = messages if is_conversation_list(messages) else [messages]
        return self._run(self._prepare(conversations, sampling_params, None, render), use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return self._core.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the model's generation config."""
        return SamplingParams(**self._core.default_sampling)

    def reset_prefix_cache(self) -> bool:
        self._core.dispatcher.engine.reset_prefix_cache()
        return True

    def _prepare(
        self,
        inputs: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        priority: int | Sequence[int] | None,
        render: Callable[[Conversation], Prompt] | None,
    ) -> list[Job]:
        if sampling_params is None:
            sampling_params = self.get_default_sampling_params()
        all_params = _one_each("sampling_params", sampling_params, len(inputs))
        priorities = _one_each("priority", 0 if priority is None else priority, len(inputs))
        jobs = []
        for index, given in enumerate(inputs):
            try:
                job = self._core.prepare(
                    given if render is None else render(given),
                    all_params[index],
                    priority=priorities[index],
                    add_special_tokens=render is None,
                    clamp_any_max_tokens=True,
                )
            except RequestError as error:
                where = f" (At index {index}.)" if len(inputs) > 1 else ""
                raise RequestError(f"{error}{where}", error.param) from None
            job.params.output_kind = RequestOutputKind.FINAL_ONLY
            jobs.append(job)
        return jobs

    def _run(self, jobs: list[Job], use_tqdm: bool | Callable[..., Any]) -> list[RequestOutput]:
        dispatcher = self._core.dispatcher
        deliveries: SimpleQueue[Callable[[], None]] = SimpleQueue()
        progress = Progress(len(jobs), use_tqdm)
        generations = [
            Generation(job, str(next(self._request_numbers)), self._core.tokenizer, progress.add)
            for job in jobs
        ]
        try:
            dispatcher.start(generations, deliveries.put)
            while not progress.is_complete:
                deliveries.get()()
        finally:
            dispatcher.cancel(generations)
            progress.close()

        if failed := [each for each in generations if each.error is not None]:
            dispatcher.check_health()
            logging.getLogger("stoker").warning(
                "%d of %d requests failed, and have the finish reason 'error'. The first: %s",
                len(failed),
                len(generations),
                failed[0].error,
            )
        return [each.take() for each in generations]


def _prompt_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def _one_each(name: str, given: object, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"{name} has {len(given)} entries for {count} prompts.", name)
    return given
