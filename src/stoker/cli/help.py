"""The text of `--help`."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterable, Mapping

from stoker.cli.flag_table import FlagTable
from stoker.config.engine import EngineArgs
from stoker.config.flags import FieldFlag

_TITLES = {
    "ServerArgs": "Server",
    "BatchArgs": "Files",
    "ServiceArgs": "Requests",
    "EngineArgs": "Model and engine",
    "CommonArgs": "General",
}


def overview(summaries: Mapping[str, str]) -> str:
    return (
        "Usage: stoker COMMAND [FLAGS]\n\nAn LLM inference engine and server.\n\n"
        f"{_section('Commands', summaries.items(), column=20)}\n\n"
        "`stoker COMMAND --help` lists the flags. `stoker --version` prints the version."
    )


def command_help(table: FlagTable, usage: str, summary: str) -> str:
    parts = [f"Usage: stoker {table.command} {usage} [FLAGS]", summary]
    for group in table.groups:
        title = _TITLES.get(group.__name__, table.command.capitalize())
        own = [flag for flag in table.flags(group) if isinstance(flag, FieldFlag)]
        parts.append(_section(title, [(usage_of(flag), meaning_of(flag)) for flag in own], 34))
    if EngineArgs in table.groups:
        parts.append(
            "The flags of vLLM and SGLang are known too. Each one works, says that it has\n"
            "no effect here, or is refused by name."
        )
    return "\n\n".join(parts)


def usage_of(flag: FieldFlag) -> str:
    if flag.default is True:
        return f"--[no-]{flag.names[0][2:]}"
    return f"{flag.names[0]} {flag.type.placeholder}".rstrip()


def meaning_of(flag: FieldFlag) -> str:
    if flag.default is False or flag.default in (None, [], {}):
        return flag.help
    default = "on" if flag.default is True else flag.default
    if flag.type.placeholder == "BYTES" and flag.default % 2**30 == 0:
        default = f"{flag.default >> 30}G"
    elif flag.type.placeholder == "BYTES" and flag.default % 2**20 == 0:
        default = f"{flag.default >> 20}M"
    return f"{flag.help} Default: {default}."


def _section(title: str, rows: Iterable[tuple[str, str]], column: int) -> str:
    width = max(70, min(shutil.get_terminal_size().columns, 110))
    lines = [f"{title}:"]
    for name, text in rows:
        head = f"  {name}  "
        if len(head) > column:
            lines += textwrap.wrap(head, width, subsequent_indent=" " * 6, break_on_hyphens=False)
            head = ""
        lines += textwrap.wrap(
            text,
            width,
            initial_indent=head.ljust(column),
            subsequent_indent=" " * column,
            break_on_hyphens=False,
        )
    return "\n".join(lines)
