"""A started model: the parts that `LLM`, `AsyncLLM` and the server share."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from stoker.config.engine import EngineArgs
from stoker.engine.messages import EngineStats
from stoker.errors import RequestError
from stoker.llm.grammars import named_reasoning_parser
from stoker.llm.input_processor import InputProcessor
from stoker.llm.lora import Adapters
from stoker.llm.output_processor import OutputProcessor
from stoker.llm.pooling.pooler import Pooler
from stoker.llm.prompts import TextPrompt
from stoker.loader.plan import ModelPlan
from stoker.loader.start import start_model
from stoker.sampling_params import invalid
from stoker.text.parsers.model_formats import ModelFormats
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.llm.multimodal import MediaPrompts


class Core:
    """Creating one starts the engine; closing it, or dropping the last reference, stops it."""

    def __init__(self, args: EngineArgs) -> None:
        self.args = args
        self.planned, defaults, self.tokenizer, replicas = start_model(args)
        self.default_sampling = defaults.sampling
        # The engine's thread refers to the dispatcher, which must never refer back to this object.
        self.dispatcher = OutputProcessor(replicas, self.planned, args)
        self.close = weakref.finalize(self, self.dispatcher.close)
        self.formats = ModelFormats(
            self.tokenizer,
            args.tool_call_parser,
            named_reasoning_parser(args),
            template_is_given=args.chat_template is not None,
            variables=args.default_chat_template_kwargs,
        )
        self.adapters = Adapters(self.planned.lora, args.max_cpu_loras)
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
    args: EngineArgs, planned: ModelPlan, tokenizer: Tokenizer
) -> MediaPrompts | None:
    if planned.vision is None:
        return None
    from stoker.llm.multimodal import MediaPrompts

    return MediaPrompts(args, planned.vision, tokenizer, planned.limits.max_context)
