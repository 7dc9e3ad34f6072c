"""The text of `--help`."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterable

from stoker.settings.flags import Own

_COLUMN = 34


def section(title: str, rows: Iterable[tuple[str, str]], column: int = _COLUMN) -> str:
    width = max(70, min(shutil.get_terminal_size().columns, 110))
    lines = [f"{title}:"]
    for name, text in rows:
        head = f"  {name}  "
        if len(head) > column:
            lines.append(head.rstrip())
            head = ""
        lines += textwrap.wrap(
            text,
            width,
            initial_indent=head.ljust(column),
            subsequent_indent=" " * column,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def flag_section(title: str, flags: Iterable[Own]) -> str:
    return section(title, map(_row, flags))


def _row(flag: Own) -> tuple[str, str]:
    if flag.kind.words == "none":
        name = f"--[no-]{flag.names[0][2:]}" if flag.default else flag.names[0]
        return name, flag.help + (" Default: on." if flag.default else "")
    has_default = flag.default not in (None, [], {})
    default = f" Default: {flag.default}." if has_default else ""
    return f"{flag.names[0]} {flag.kind.placeholder}", flag.help + default
