"""Choosing a chat template, and rendering a conversation with it."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.checkpoint.reading import read_json, read_template
from stoker.checkpoint.tokenizer import Templates
from stoker.checkpoint.tokenizer_folder import checked_templates
from stoker.errors import RequestError, StartError
from stoker.sampling_params import checked_text, invalid
from stoker.text.templates.control_tokens import NONE, ControlTokens
from stoker.text.templates.jinja.budget import OverBudget
from stoker.text.templates.messages import Message, normalise_messages, with_media_parts

if TYPE_CHECKING:
    from stoker.text.templates.jinja.dialect import CompiledTemplate

_MAX_CHARACTERS = 2**18  # of a template; those of the large families have up to 20,000
_END_MARK = "STOKER_FINAL_MESSAGE_ENDS_HERE"
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


def read_template_flag(value: str) -> str:
    """The template that `--chat-template` gives as a file or as text, once it has compiled."""
    path = os.path.expanduser(value)  # noqa: PTH111 (pathlib raises on text that is no path)
    if os.path.exists(path):  # noqa: PTH110
        source = _read_template_file(Path(path))
    elif "{{" in value or "{%" in value:
        source = value
    else:
        raise StartError(f"--chat-template {value!r} is neither a file nor a Jinja template.")
    if not source.strip():
        raise StartError(f"--chat-template {value!r} holds no template.")
    try:
        _compile(source)
    except RequestError as error:
        raise StartError(f"--chat-template: {error}") from None
    return source


def warn_if_broken(templates: Templates) -> None:
    """Warns if a model's own template does not compile. Plain prompts need none."""
    for source in [templates] if isinstance(templates, str) else (templates or {}).values():
        try:
            _compile(source, NONE)
        except RequestError as error:
            logging.getLogger("stoker").warning(
                "Chat requests will fail until --chat-template replaces the model's own. %s", error
            )


def _read_template_file(path: Path) -> str:
    if path.suffix.lower() != ".json":
        return read_template(path)
    stored = checked_templates(read_json(path).get("chat_template"), path) or ""
    return stored if isinstance(stored, str) else stored.get("default", "")


def choose_template(templates: Templates, asked: str | None, *, with_tools: bool) -> str:
    """The source of the template for one request."""
    named = {"default": templates} if isinstance(templates, str) else templates or {}
    if asked is not None:
        source = named.get(checked_text("chat_template", asked), asked)
        if "{{" not in source and "{%" not in source:
            raise invalid("chat_template", "the text of a Jinja template", asked)
        return source
    name = "tool_use" if with_tools and "tool_use" in named else "default"
    if not named.get(name):
        raise RequestError(
            "This model has no default chat template; give one with --chat-template, "
            "or send a plain prompt.",
            "messages",
        )
    return named[name]


def render_chat(
    source: str | Callable[..., str],  # a template, or a function that takes what one does
    messages: object,
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    tools: object,
    variables: Mapping[str, Any],
    controls: ControlTokens = NONE,
) -> str:
    """Renders messages with a template. The `controls` that it spells come out marked."""
    if add_generation_prompt and continue_final_message:
        raise RequestError(
            "continue_final_message needs add_generation_prompt to be false.",
            "continue_final_message",
        )
    for name in _OWN_VARIABLES:
        if name in variables:
            message = f"{name} is an option of its own, not one of chat_template_kwargs."
            raise RequestError(message, "chat_template_kwargs")
    render, reads_parts = source, False
    if isinstance(render, str):
        compiled = _compile(render, controls)
        render, reads_parts = compiled.render, compiled.reads_parts
    conversation = normalise_messages(messages, keep_parts=reads_parts)
    if continue_final_message:
        _mark_end(conversation[-1])
    try:
        text = render(
            {"documents": None, **variables},
            messages=[with_media_parts(each) for each in conversation],
            tools=tools,
            add_generation_prompt=add_generation_prompt,
        )
    except RequestError:
        raise
    except OverBudget as error:
        raise RequestError(
            f"The chat template {error}; send fewer messages, or give the server another template "
            "with --chat-template.",
            "chat_template",
        ) from None
    except Exception as error:  # a template is a program, and can fail in any way
        reason = controls.spell(str(error)[:500]).encode(errors="replace").decode()
        raise RequestError(
            f"The chat template refused the messages: {reason}", "messages"
        ) from None
    checked_text("messages", controls.spell(text))
    return _cut_at_mark(text) if continue_final_message else text


def _compile(source: str, controls: ControlTokens = NONE) -> CompiledTemplate:
    from stoker.text.templates.jinja.dialect import compile_template

    if len(source) > _MAX_CHARACTERS:
        message = f"The chat template has more than {_MAX_CHARACTERS:,} characters."
        raise RequestError(message, "chat_template")
    try:
        return compile_template(source, controls)
    except Exception as error:  # Jinja's own, or Python's on the code that Jinja writes
        line = f" (line {error.lineno})" if hasattr(error, "lineno") else ""
        reason = str(getattr(error, "message", error))[:500].encode(errors="replace").decode()
        message = f"The chat template is not valid Jinja{line}: {reason}"
        raise RequestError(message, "chat_template") from None


def _mark_end(message: Message) -> None:
    """The space after the mark shows whether the template trims what it is given."""
    if isinstance(message["content"], list) and message["content"]:
        message["content"][-1]["text"] += f"{_END_MARK} "
    else:
        message["content"] = f"{message['content'] or ''}{_END_MARK} "


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise RequestError(
            "The chat template drops or rewrites the final message, so it cannot be continued.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()
