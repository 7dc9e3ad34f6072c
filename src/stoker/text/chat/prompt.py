"""Rendering a request's conversation as a prompt that omits none of it, and trusts none of it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from stoker.errors import RequestError, warn_once
from stoker.records import Record
from stoker.sampling_params import checked_text
from stoker.text.chat.markup import AssistantMarkup
from stoker.text.chat.repair import Chat, render_complete, with_known_roles
from stoker.text.chat.tool_prompt import (
    holds_calls,
    with_calls_as_text,
    with_tools_described,
    with_tools_under,
    without_system,
)
from stoker.text.templates.control_tokens import ChatText, map_texts
from stoker.text.templates.messages import (
    Message,
    Placeholder,
    normalise_messages,
    text_of,
    texts_of,
)
from stoker.text.templates.rendering import render_chat

Tools = Sequence[Mapping[str, Any]] | None


class PromptWriter(Record, kw_only=True):
    """Renders one request's messages and tools with a chat template."""

    template: str | Callable[..., str]  # or a function that takes what one does, and knows tools
    shows_tools: bool  # if not, they are described in the system message
    is_native: bool = False  # the template is of the family whose format the calls have
    miswrites: Callable[[str], bool] = lambda _: False  # a template that is to get calls as text
    markup: AssistantMarkup
    defaults: Mapping[str, Any]  # the variables of the model and the operator, which are trusted
    variables: Mapping[str, Any]
    options: Mapping[str, bool]

    def write(self, messages: object, tools: Tools) -> ChatText:
        """The prompt. Raises `RequestError`."""
        _check_unmarked("tools", tools)
        _check_unmarked("chat_template_kwargs", self.variables)
        try:
            text = self._with_tools(self._conversation(messages), tools)
        except RecursionError:
            raise RequestError("messages is nested too deeply.", "messages") from None
        return ChatText(text, self.markup.controls)

    def _conversation(self, messages: object) -> list[Message]:
        """The messages, checked and normalised, with trusted control tokens marked."""

        def checked(text: str) -> str:
            if isinstance(text, Placeholder):
                return Placeholder(text.kind, self.markup.controls.mark(text))
            return checked_text("messages", text)

        conversation = normalise_messages(map_texts(checked, messages), keep_parts=True)
        conversation = with_known_roles(conversation, self._render)
        conversation = [self.markup.marked(self._flatten_system(each)) for each in conversation]
        return normalise_messages(conversation, keep_parts=True)

    def _flatten_system(self, message: Message) -> Message:
        """Joins a system message's parts: Gemma 3 and Mistral read only the first."""
        knows_developer = not isinstance(self.template, str) or "developer" in self.template
        if message["role"] == "developer" and not knows_developer:
            message = message | {"role": "system"}
        if message["role"] != "system":
            return message
        has_media = any(isinstance(each, Placeholder) for each in texts_of(message))
        return message if has_media else message | {"content": text_of(message)}

    def _with_tools(self, conversation: list[Message], tools: Tools) -> str:
        if not isinstance(self.template, str):
            return self._render_complete(conversation, tools)
        if tools and not self.shows_tools:
            if self.is_native:
                with suppress(RequestError):
                    return self._with_tools_in_system(conversation, tools)
            return self._with_tools_as_text(conversation, tools)
        miswrites = holds_calls(conversation) and self.miswrites(self.template)
        if "tool_calls" in self.template and not miswrites:
            shown = self.markup.calls.adapt_messages(conversation)
        else:
            keeps = self.markup.calls.has_tool_role or miswrites
            shown = with_calls_as_text(conversation, self.markup, keeps_results=keeps)
        try:
            return self._render_complete(shown, tools and [self._declared(each) for each in tools])
        except RequestError as error:  # templates trip over many a valid schema or history
            if error.param != "messages" or not (tools or holds_calls(shown)):
                raise
            text = self._with_tools_as_text(conversation, tools)
            warn_once(f"Tools and calls are shown to the model as text instead. {error!r:.300}")
            return text

    def _with_tools_in_system(
        self, conversation: list[Message], tools: Sequence[Mapping[str, Any]]
    ) -> str:
        """For a template that knows calls or results, but takes no variable `tools`."""
        calls = self.markup.calls
        plain = with_calls_as_text(conversation, self.markup, keeps_results=calls.has_tool_role)
        if key := calls.tools_key:
            declared = with_tools_under(key, plain, tools)
            if declared[0][key] in (text := self._render_complete(declared)):
                return text
        return self._render_complete(with_tools_described(plain, tools, self.markup))

    def _with_tools_as_text(self, conversation: list[Message], tools: Tools) -> str:
        plain = with_calls_as_text(conversation, self.markup)
        if not tools:
            return self._render_complete(plain)
        described = with_tools_described(plain, tools, self.markup)
        try:
            return self._render_complete(described)
        except RequestError:  # some templates know no system message either
            return self._render_complete(without_system(described))

    def _declared(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        match tool:
            case {"function": {"parameters": dict(schema)} as function}:
                adapted = self.markup.calls.adapt_schema(schema)
                return {**tool, "function": {**function, "parameters": adapted}}
        return tool

    def _render_complete(self, messages: list[Message], tools: Tools = None) -> str:
        return render_complete(Chat(messages, tools, self.variables.get("documents")), self._render)

    def _render(self, chat: Chat) -> str:
        controls = self.markup.controls
        variables = {**map_texts(controls.mark, self.defaults), **self.variables}
        if isinstance(self.template, str):
            variables = _with_own_switch(self.template, variables, self.variables)
        if "documents" in self.variables:
            variables["documents"] = chat.documents

        def render(tools: Tools) -> str:
            return render_chat(
                self.template,
                chat.messages,
                tools=tools,
                variables=variables,
                controls=controls,
                **self.options,
            )

        try:
            text = render(chat.tools)
        except RequestError as error:
            if chat.tools is not None or error.param != "messages":
                raise
            text = render([])  # some templates loop over the tools without asking if there are any
        return self.markup.calls.fix_prompt(text, controls.mark)


def _with_own_switch(
    template: str, variables: dict[str, Any], asked: Mapping[str, Any]
) -> dict[str, Any]:
    """The variables, with `enable_thinking` also under the name that a template has for it."""
    thinks = variables.get("enable_thinking")
    if not isinstance(thinks, bool) or "enable_thinking" in template:
        return variables
    own = {"thinking": thinks, "thinking_mode": "enabled" if thinks else "disabled"}
    return {**variables, **own, **asked} if "enable_thinking" in asked else own | variables


def _check_unmarked(name: str, value: object) -> None:
    """Refuses a value that could pass for marked text: a mark is a lone surrogate."""
    try:
        text = json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)
    except (RecursionError, ValueError):  # the latter if it holds itself
        raise RequestError(f"{name} is nested too deeply.", name) from None
    checked_text(name, text)
