"""The fields by which every chat dialect steers the template."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

from stoker.errors import RequestError
from stoker.server.api.openai import GenerationBody, Json
from stoker.server.conversation import Conversation, Toolbox
from stoker.server.service import Service


class TemplateBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **{
            k: v for k, v in GenerationBody.unsupported.items() if k not in ("tools", "tool_choice")
        },
        **dict.fromkeys(("separate_reasoning", "stream_reasoning"), (True,)),
    }
    keeps_nulls: ClassVar[frozenset[str]] = GenerationBody.keeps_nulls | {"tools"}

    tools: list[dict[str, Any]] = []  # noqa: RUF012 (msgspec copies it)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    mm_processor_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None

    @property
    def compiles(self) -> bool:
        return bool(self.tools or self.chat_template) or super().compiles

    def converse(
        self,
        service: Service,
        messages: list[Json],
        toolbox: Toolbox,
        *,
        effort: str | None = None,
        thinks: bool | None = None,
        continues: bool = False,
    ) -> Conversation:
        """The keywords are what the dialect's own fields say."""
        if self.chat_template is not None and not service.args.trust_request_chat_template:
            raise RequestError(
                "chat_template needs a server started with --trust-request-chat-template.",
                "chat_template",
            )
        variables: Json = {} if self.documents is None else {"documents": self.documents}
        if (effort := effort or self.reasoning_effort) is not None:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if thinks is not None:
            variables["enable_thinking"] = thinks
        continues = continues or self.continue_final_message
        opens_turn = self.add_generation_prompt
        return Conversation(
            messages=messages,
            toolbox=toolbox,
            variables=variables | self.chat_template_kwargs,
            chat_template=self.chat_template,
            add_generation_prompt=not continues if opens_turn is None else opens_turn,
            continue_final_message=continues,
            mm_processor_kwargs=self.mm_processor_kwargs,
        )
