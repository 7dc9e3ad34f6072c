"""The items of the Responses API, as a conversation."""

from __future__ import annotations

from typing import Any

from stoker.server.api.common import Json
from stoker.server.api.common.tools import full_name
from stoker.server.api.common.transcript import Transcript, as_text, fields_of, file_parts, heading
from stoker.server.api.openai.responses.tools import client_tools, update_tools
from stoker.text.templates.messages import joined

_CIPHER = "gAAAAA"  # how a Fernet token begins, which is what OpenAI's servers encrypt to
# The fields of an item that say nothing of what happened.
_BOOKKEEPING = (
    *("type", "id", "call_id", "approval_request_id", "agent", "caller", "execution"),
    *("fingerprint", "encrypted_content", "internal_chat_message_metadata_passthrough"),
)
# OpenAI's own tools are not served, but a conversation that began there has their items.
_CALLS = (
    *("computer_call", "local_shell_call", "shell_call", "apply_patch_call", "clock_call"),
    *("multi_agent_call", "video_metadata_call", "video_read_call"),
    *("program", "mcp_approval_request"),
)
_OUTPUTS = (*(f"{each}_output" for each in _CALLS[:-1]), "mcp_approval_response")
# These hold their own result, in the fields of `_OUTCOME`.
_RUNS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools"),
)
_OUTCOME = ("status", "results", "output", "outputs", "tools", "error")


class ItemReader(Transcript):
    """Reads a request's tools and input items into a transcript."""

    format: object = None  # of the answer, where the conversation itself sets one

    def read_tools(self, tools: list[Any], *, loads: bool = False) -> list[str]:
        return self.toolset.define(client_tools(self.toolset, tools), loads=loads)

    def read_item(self, item: Json, where: str) -> None:
        """Add one item, which has no null fields."""
        match item:
            case {"type": "additional_tools", "tools": list(tools)}:
                self.read_tools(tools)
            case {"type": "configuration_update"}:
                self._configure(item, where)
            case {
                "role": "user" | "assistant" | "system" | "developer" as role,
                "content": content,
            }:
                self._say(role, self.content(content, f"{where}.content", self._parts))
            case {"type": "agent_message", "content": content}:
                route = heading(**{"from": item.get("author"), "to": item.get("recipient")})
                self.say(
                    "user", joined(route, self.content(content, f"{where}.content", self._parts))
                )
            case {"type": "current_time_reminder", "current_time": str(time)}:
                self._say("developer", f"The time is {time}.")
            case {"type": "reasoning_deadline", "deadline": str(time)}:
                self._say("developer", f"Finish this turn by {time}.")
            case {"type": "reasoning"}:
                self.think(_thought(item))
            case {"type": "compaction" | "compaction_summary" | "context_compaction"}:
                if "encrypted_content" in item:
                    problem = "is a summary that only OpenAI can read; send the messages instead"
                    raise self.error(where, problem)
            case {"type": "compaction_trigger"}:
                raise self.error(where, "asks the server for a summary; ask the model in a message")
            case _:
                self._tool_item(item, where)

    def _say(self, role: str, content: object) -> None:
        """Add a message. A late system message becomes the user's, as templates refuse it."""
        if role in ("system", "developer"):
            is_first = not self.messages or self.messages[-1]["role"] == "system"
            role = "system" if is_first else "user"
        self.say(role, content)

    def _configure(self, item: Json, where: str) -> None:
        reasoning, text = item.get("reasoning", {}), item.get("text", {})
        if not isinstance(reasoning, dict) or not isinstance(text, dict):
            raise self.unreadable(item, where)
        if reasoning.get("experimental") or not isinstance(reasoning.get("effort"), str | None):
            raise self.error(f"{where}.reasoning", "can only name an effort")
        self.effort = reasoning.get("effort") or self.effort
        self.format = text.get("format") or self.format
        if "tools" in item:
            update_tools(self.toolset, item["tools"], f"{where}.tools")

    def _tool_item(self, item: Json, where: str) -> None:
        namespace = item.get("namespace")
        match item:
            case {
                "type": "function_call",
                "call_id": str(key),
                "name": str(name),
                "arguments": text,
            }:
                self.call(key, full_name(name, namespace), text, where)
            case {
                "type": "custom_tool_call",
                "call_id": str(key),
                "name": str(name),
                "input": text,
            }:
                self.call(key, full_name(name, namespace), {"input": text}, where)
            case {"type": "function_call_output" | "custom_tool_call_output"}:
                output = self.content(item.get("output", ""), f"{where}.output", self._parts)
                if isinstance(item.get("call_id"), str):
                    self.result(item["call_id"], output)
                else:  # a tool may speak without being called
                    tool = full_name(str(item.get("name", "unknown")), namespace)
                    self.say("user", joined(heading(tool=tool), output))
            case {"type": "tool_search_call"}:
                key = str(item.get("call_id", "tool_search"))
                self.call(key, "tool_search", item.get("arguments", {}), where)
            case {"type": "tool_search_output", "tools": list(tools)}:
                found = {"loaded_tools": self.read_tools(tools, loads=True)}
                self.result(str(item.get("call_id", "tool_search")), as_text(found))
            case _:
                self._foreign_item(item, where)

    def _foreign_item(self, item: Json, where: str) -> None:
        """Any other tool is shown as a function of its name, with the item's fields as they are."""
        kind, fields = item.get("type"), fields_of(item, _BOOKKEEPING)
        # A `local_shell_call_output` has its call's id as its own.
        key = item.get("call_id") or item.get("id")
        if kind == "mcp_approval_response":
            key = item.get("approval_request_id")
        if kind not in (*_CALLS, *_OUTPUTS, *_RUNS) or not key:
            raise self.unreadable(item, where)
        key, name = str(key), str(kind).removesuffix("_call")
        if kind in _OUTPUTS:
            self.result(key, self._foreign_output(fields, where))
        elif kind in _CALLS:
            self.call(key, name, fields_of(fields, ["status"]), where)
        else:
            self.call(key, name, fields_of(fields, (*_OUTCOME, "result")), where)
            outcome = as_text({each: fields.get(each) for each in _OUTCOME})
            if isinstance(image := fields.get("result"), str) and image:
                picture = self.picture(f"data:image/png;base64,{image}", where)
                self.result(key, [outcome, picture])
            else:
                self.result(key, outcome)

    def _foreign_output(self, fields: Json, where: str) -> object:
        match fields.get("output"):
            case {"type": "computer_screenshot", **source}:
                picture = self._parts({"type": "input_image", **source}, f"{where}.output")
                return [as_text(fields_of(fields, ["output"])), *picture]
            case {"frames": _} | {"audio": _}:
                raise self.error(f"{where}.output", "is a clip; send its frames as images")
        return as_text(fields, ["annotations"])

    def _parts(self, part: Any, where: str) -> list[Any]:
        match part:
            case {"type": "input_image", "uuid": str()}:
                pass  # as it is, to keep that
            case {"type": "input_image", "image_url": str(url)}:
                return [self.picture(url, where)]
            case {"type": "input_image", "file_id": str()}:
                raise self.error(where, "is an uploaded file; send it as image_url")
            case {"type": "input_file"}:
                return file_parts(part, where, "input")
            case {"type": "encrypted_content", "encrypted_content": str(text)}:
                if text.startswith(_CIPHER):
                    raise self.error(where, "is encrypted, so that only OpenAI can read it")
                # Codex sends one agent's words to another under this name, whoever wrote them.
                return [self.part(text, where)]
        return [self.part(part, where)]


def _thought(item: Json) -> str:
    """The text of a reasoning item. What is encrypted is another model's, and is left out."""
    parts = item.get("content") or item.get("summary")
    texts = [x.get("text") for x in parts if isinstance(x, dict)] if type(parts) is list else []
    return "\n".join(each for each in texts if isinstance(each, str))
