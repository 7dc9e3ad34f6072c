"""The tools of the Responses API, and the ways in which a conversation changes them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from stoker.errors import RequestError
from stoker.server.api.common.tools import ClientTool, ToolSet, client_tool, full_name

_SERVED = ("function", "custom")


def client_tools(
    toolset: ToolSet, tools: list[Any], namespace: str | None = None
) -> Iterator[ClientTool]:
    """The tools of a list that the client runs. What else it holds is noted in `toolset`."""
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                toolset.describe(name, tool.get("description"))
                yield from client_tools(toolset, members, name)
            case {"type": "tool_search", "execution": "client"}:
                named = tool | {"name": "tool_search"}
                yield client_tool("tool_search", named, tool.get("parameters"))
            case {"type": "tool_search"}:
                toolset.defers = False
            case {"type": str(kind)} if kind != "namespace":
                if toolset.is_runnable(tool, _SERVED):
                    yield client_tool(tool["type"], tool, tool.get("parameters"), namespace)
            case _:
                raise RequestError("Each of tools needs a type, and beside that a name.", "tools")


def update_tools(toolset: ToolSet, update: object, where: str) -> None:
    """Apply the `tools` of a `configuration_update`."""
    if not isinstance(update, dict) or not all(isinstance(x, list | None) for x in update.values()):
        raise RequestError(f"{where} must hold the lists add and remove, or replace.", "input")
    if update.get("replace") is not None:
        toolset.switch("all", "", False)
    for reference in update.get("remove") or ():
        _switch(toolset, reference, False, where)
    for entry in (*(update.get("replace") or ()), *(update.get("add") or ())):
        match entry:
            case {"definition": dict(tool)}:
                toolset.define(client_tools(toolset, [tool]))
            case {"reference": reference}:
                _switch(toolset, reference, True, where)
            case _:
                raise RequestError(f"{where} needs a definition or a reference for each.", "input")


def _switch(toolset: ToolSet, reference: Any, on: bool, where: str) -> None:
    match reference:
        case {"type": "function" | "custom", "name": str(name)}:
            toolset.switch("tool", full_name(name, reference.get("namespace")), on)
        case {"type": "namespace", "name": str(name)} if name:
            toolset.switch("namespace", name, on)
        case {"type": "tool_search"}:
            toolset.switch("tool", "tool_search", on)
        case {"type": str(kind)} if kind not in (*_SERVED, "namespace"):
            pass  # a hosted tool is never on offer
        case _:
            raise RequestError(f"{where} has a reference that names no tool.", "input")
