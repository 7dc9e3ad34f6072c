"""The messages, blocks and tools of Anthropic's API, as a conversation."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from stoker.server.api.common import Json
from stoker.server.api.common.tools import ClientTool, client_tool, full_name
from stoker.server.api.common.transcript import Transcript, as_text, heading, text_part
from stoker.text.templates.messages import joined

# Claude Code opens its system prompt with a line that changes every time, and would keep all the
# rest out of the prefix cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header.*\s*")
# What means something only to Anthropic's servers.
_OPAQUE = ("encrypted_content", "encrypted_stdout", "cache_control", "citations")
_STATES = {"failed": "Error:", "running": "Still running:"}


class TurnConfig(msgspec.Struct):
    """The settings that a message may change for the turns after it."""

    effort: str | None = None


class InputMessage(msgspec.Struct):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.output_config is None:
            raise ValueError("it has no content")

    @property
    def blocks(self) -> list[Json]:
        if isinstance(self.content, list):
            return self.content
        return [text_part(self.content)] if self.content else []


class BlockReader(Transcript):
    """Reads a request's system prompt, tools and messages into a transcript."""

    def read_tools(self, tools: list[Any]) -> None:
        self.toolset.define(self._tools(tools))

    def read_system(self, system: str | list[Json]) -> None:
        """Add the system prompt, less a billing line that a proxy may have joined to it."""
        parts = self.content([system] if isinstance(system, str) else system, "system", self._parts)
        texts = (
            x | {"text": _BILLING.sub("", x["text"])} if x["type"] == "text" else x for x in parts
        )
        if kept := [each for each in texts if each.get("text") != ""]:
            self.say("system", kept)

    def read_messages(self, messages: list[InputMessage]) -> None:
        last_user = max((i for i, each in enumerate(messages) if each.role == "user"), default=0)
        for index, message in enumerate(messages):
            role = "assistant" if message.role == "assistant" else "user"
            is_cleared = message.clear_at == "next_user_message" and index < last_user
            blocks, latest = list(enumerate(message.blocks)), self.messages[-1:]
            if role == "user":  # results must follow their calls at once
                blocks.sort(key=lambda each: each[1].get("type") != "tool_result")
            for number, block in blocks:
                if not (is_cleared and block.get("type") == "text"):
                    self._block(role, block, f"messages[{index}].content[{number}]")
            is_silent = not self.messages or (latest and self.messages[-1] is latest[0])
            if is_silent and (role == "assistant" or (message.role == "user" and not blocks)):
                self.say(role, "")
            if message.output_config is not None:
                self.effort = message.output_config.effort or self.effort

    def _block(self, role: str, block: Json, where: str) -> None:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                self.think(text)
            case {"type": "redacted_thinking" | "fallback" | "mcp_tool_listing"}:
                pass  # another model's encrypted thoughts, and records for its server
            case {
                "type": "tool_use" | "server_tool_use" | "mcp_tool_use",
                "id": str(key),
                "name": str(name),
            }:
                name = full_name(name, block.get("toolset_name") or block.get("server_name"))
                self.call(key, name, block.get("input") or {}, where)
            case {"type": "tool_result" | "mcp_tool_result", "tool_use_id": str(key)}:
                given = block.get("content") or []
                given = [given] if isinstance(given, str) else given
                state = "failed" if block.get("is_error") else str(block.get("status"))
                content = self.content(given, f"{where}.content", self._parts)
                self.result(key, joined(_STATES.get(state), content))
            case {"type": str(kind), "tool_use_id": str(key)} if kind.endswith("_tool_result"):
                self.result(key, self._hosted_result(block.get("content"), f"{where}.content"))
            case {"type": "tool_addition" | "tool_removal"}:
                self._change_tools(block, where)
            case {"type": "compaction"}:
                self._compact(block, where)
            case _:
                self.say(role, self._parts(block, where, by_user=role == "user"))

    def _parts(self, block: Any, where: str, *, by_user: bool = True) -> list[Any]:
        match block:
            case {"type": "image", "transformations": {"oversized_image": "error"}}:
                raise self.error(where, "may be resized for the model; leave transformations out")
            case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
                return [self.picture(f"data:{kind};base64,{data}", where)]
            case {"type": "image", "source": {"url": str(url)}}:
                return [self.picture(url, where)]
            case {"type": "document" | "search_result", "citations": {"enabled": True}} if by_user:
                raise self.error(
                    where, "asks for citations, which no reply here has; turn them off"
                )
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return [*_heading(block), text_part(text)]
            case {"type": "document", "source": {"type": "content", "content": content}}:
                return _heading(block) + self._inner(content, f"{where}.source.content")
            case {"type": "search_result", "content": content}:
                opening = heading(title=block.get("title"), source=block.get("source"))
                return opening + self._inner(content, f"{where}.content")
            case {"type": "document" | "image", "source": _} | {"type": "container_upload"}:
                raise self.error(where, "is a PDF or an uploaded file; send its text or its image")
            case {"type": "tool_reference", "tool_name": str(name)}:
                self.toolset.switch("tool", name, True)
                return [text_part(name)]
            case {"type": "browser_state"}:
                return [text_part(as_text(block, _OPAQUE))]
        return [self.part(block, where)]

    def _inner(self, content: object, where: str) -> list[Any]:
        listed = [content] if isinstance(content, str) else content
        return list(self.content(listed, where, self._parts))

    def _hosted_result(self, content: Any, where: str) -> object:
        """The result of a tool that Anthropic's servers ran, earlier in the conversation."""
        match content:
            case {"type": "web_fetch_result", "content": document}:
                opening = heading(url=content.get("url"), retrieved=content.get("retrieved_at"))
                return opening + self._parts(document, f"{where}.content", by_user=False)
            case {"tool_references": references}:
                return self._inner(references, f"{where}.tool_references") or ""
        return as_text(content, _OPAQUE)

    def _change_tools(self, block: object, where: str) -> None:
        match block:
            case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                self.toolset.define(self._tools([tool]), loads=True)
            case {"type": "tool_addition" | "tool_removal", "tool": {"server_name": str()}}:
                pass  # no MCP server is ever on offer
            case {"type": "tool_addition" | "tool_removal" as kind, "tool": {"name": str(name)}}:
                self.toolset.switch("tool", name, kind == "tool_addition")
            case _:
                raise self.unreadable(block, where)

    def _compact(self, block: Json, where: str) -> None:
        """A summary takes the place of all that came before it. One that failed has no content."""
        summary, changes = block.get("content"), block.get("tool_changes") or []
        if not isinstance(summary, str | None) or not isinstance(changes, list):
            raise self.unreadable(block, where)
        for index, change in enumerate(changes):
            self._change_tools(change, f"{where}.tool_changes[{index}]")
        if summary:
            self.messages[:] = [each for each in self.messages[:1] if each["role"] == "system"]
            self.say("user", f"A summary of the conversation so far:\n{summary}")

    def _tools(self, tools: list[Json]) -> Iterator[ClientTool]:
        for tool in tools:
            if str(tool.get("type")).startswith("tool_search_tool_"):
                self.toolset.defers = False
            elif self.toolset.is_runnable(tool, (None, "custom")):
                yield client_tool("function", tool, tool.get("input_schema"))


def _heading(document: Json) -> list[Json]:
    return heading(title=document.get("title"), context=document.get("context"))
