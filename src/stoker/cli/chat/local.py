"""`stoker chat MODEL`: the model runs in this process."""

from __future__ import annotations

import asyncio
import signal
import time
from contextlib import aclosing, closing
from functools import partial

from stoker.cli.chat.conversation import Conversation, Messages, Reply
from stoker.cli.options import ChatArgs
from stoker.config.engine import EngineArgs
from stoker.errors import RequestError
from stoker.llm.model import Model
from stoker.llm.request import ChatPrompt, GenerationRequest
from stoker.sampling_params import SamplingParams


def chat_with_model(engine_args: EngineArgs, args: ChatArgs, started_at: float) -> None:
    with closing(Model(engine_args)) as model:
        fields = {"max_tokens": None, **model.info.default_sampling, **args.sampling}
        speak = partial(_speak, model, SamplingParams(**fields))
        # A missing or broken chat template should not wait for the user.
        opening = [] if args.system is None else [{"role": "system", "content": args.system}]
        _prompt(model, [*opening, {"role": "user", "content": "Hello"}])
        greeting = f"{engine_args.model} is ready after {time.monotonic() - started_at:.1f} s."
        Conversation(speak, args.system).run(greeting, args.quick)


def _speak(model: Model, params: SamplingParams, messages: Messages, reply: Reply) -> None:
    prompt = _prompt(model, messages)
    request = GenerationRequest(prompt, params, clamp_max_tokens=True)
    with closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(_stream(model, request, reply))
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        try:
            loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
    if len(prompt) + reply.tokens >= model.info.max_model_len:
        reply.if_cut = f"{_full(model)}, so the reply is cut short; /clear starts afresh."


def _prompt(model: Model, messages: Messages) -> list[int]:
    token_ids = model.tokenize(ChatPrompt(messages=messages), add_special_tokens=False)
    if len(token_ids) >= model.info.max_model_len:
        fix = "/clear starts afresh" if messages[2:] else "say less, or raise --max-model-len"
        raise RequestError(f"{_full(model)} ({len(token_ids)} needed); {fix}.")
    return token_ids


def _full(model: Model) -> str:
    return f"The context of {model.info.max_model_len} tokens is full"


async def _stream(model: Model, request: GenerationRequest, reply: Reply) -> None:
    async with aclosing(model.stream(model.prepare(request), "chat")) as ready:
        async for deltas in ready:
            for delta in deltas:
                reply.show(delta.text, len(delta.token_ids))
                reply.finish_reason = delta.finish_reason
