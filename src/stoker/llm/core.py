"""A started model: the parts that `LLM`, `AsyncLLM` and the server share."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from stoker.config.engine import EngineArgs
from stoker.engine.messages import EngineStats
from stoker.errors import RequestError
from stoker.llm.grammars import named_reasoning_parser
from stoker.llm.input_processor import InputProcessor
from stoker.llm.lora.store import Adapters
from stoker.llm.output_processor import OutputProcessor
from stoker.llm.pooling.pooler import Pooler
from stoker.llm.prompts import TextPrompt
from stoker.loader.defaults import read_defaults
from stoker.loader.plan import PlannedModel, plan_model
from stoker.loader.replicas import Replica, load_replicas
from stoker.sampling_params import invalid
from stoker.text.chat.template import read_template_flag
from stoker.text.parsers.model_formats import ModelFormats
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.llm.vision.prompts import MediaPrompts

# Parsing a tokenizer holds the GIL throughout. This lets the weights get to work that needs none.
_HEAD_START_SECONDS = 0.04


class Core:
    """Creating one starts the engine; closing it, or dropping the last reference, stops it."""

    def __init__(self, args: EngineArgs) -> None:
        self.args = args
        self.planned = plan_model(args)
        template = None if args.chat_template is None else read_template_flag(args.chat_template)
        defaults = read_defaults(args, self.planned)
        self.default_sampling = defaults.sampling
        replicas, self.tokenizer = _load(args, self.planned)
        # The engine's thread refers to the dispatcher, which must never refer back to this object.
        self.dispatcher = OutputProcessor(replicas, self.planned, args)
        self.close = weakref.finalize(self, self.dispatcher.close)
        if template is not None:
            self.tokenizer.chat_template = template
        self.formats = ModelFormats(
            self.tokenizer,
            args.tool_call_parser,
            named_reasoning_parser(args),
            template_is_given=template is not None,
            variables=args.default_chat_template_kwargs,
        )
        self.adapters = Adapters(self.planned.slots, args.max_cpu_loras)
        self.media = _media_prompts(args, self.planned, self.tokenizer)
        maker = InputProcessor(
            args, self.planned, self.tokenizer, defaults, self.formats, self.media
        )
        task, context = self.planned.task, self.planned.limits.max_context
        self._pooler = Pooler(task, context, self.tokenizer, maker.prepare) if task else None
        self.prepare = self._pooler.refuse_to_generate if self._pooler else maker.prepare
        self.planned.follow_up()

    @property
    def pooler(self) -> Pooler:
        if self._pooler is None:
            raise RequestError(
                "This model generates text, and gives no embeddings or scores: start one that "
                "does, or this one with --runner pooling.",
                "model",
            )
        return self._pooler

    @property
    def stats(self) -> EngineStats:
        return self.dispatcher.stats

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        chat_template: str | None = None,  # text, or the name of one of the model's; never a path
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        reads_calls: bool = True,  # or else the caller gets the reply's raw text
    ) -> str | TextPrompt:
        """The text is a `ChatText`: prepare it as it is, with `add_special_tokens=False`."""
        if self._pooler:
            self._pooler.refuse_to_generate()
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise invalid("chat_template_kwargs", "a map", chat_template_kwargs)
        marked, media = self.media.take(messages) if self.media else (messages, {})
        text = self.formats.prompt(
            marked,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            reads_calls=reads_calls,
            variables=chat_template_kwargs or {},
        )
        if not media:
            return text
        options = mm_processor_kwargs or {}
        return {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": options}


def _media_prompts(
    args: EngineArgs, planned: PlannedModel, tokenizer: Tokenizer
) -> MediaPrompts | None:
    if planned.tower is None:
        for name in ("mm_processor_kwargs", "allowed_local_media_path", "allowed_media_domains"):
            if getattr(args, name):
                flag = f"--{name.replace('_', '-')}"
                logging.getLogger("stoker").warning(f"{flag} has no effect: only text is served.")
        return None
    from stoker.llm.vision.prompts import MediaPrompts

    return MediaPrompts(args, planned.tower, tokenizer, planned.limits.max_context)


def _load(args: EngineArgs, planned: PlannedModel) -> tuple[list[Replica], Tokenizer]:
    """Read the weights and the tokenizer side by side."""
    weights_are_in = threading.Event()

    def read_tokenizer() -> Tokenizer:
        weights_are_in.wait(_HEAD_START_SECONDS)
        trusts = args.trust_request_special_tokens
        return Tokenizer(planned.tokenizer_folder, trusts_requests=trusts)

    with ThreadPoolExecutor(1, "stoker-tokenizer") as pool, ExitStack() as on_failure:
        tokenizer = pool.submit(read_tokenizer)
        replicas = load_replicas(args, planned, on_failure)
        weights_are_in.set()
        loaded = replicas, tokenizer.result()
        on_failure.pop_all()
        return loaded
