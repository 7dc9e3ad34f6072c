"""The flag tables of docs/cli.md. `python -m tests.cli.flag_tables` writes them anew."""

import re
from collections import defaultdict
from pathlib import Path

from stoker.cli.commands import flag_table
from stoker.cli.help import meaning_of, usage_of
from stoker.cli.options import BatchArgs, BenchArgs, ChatArgs, CommonArgs
from stoker.config.engine import EngineArgs
from stoker.config.flags import FieldFlag, NoEffect, Refused, Translated
from stoker.config.server import ServerArgs

PAGE = Path(__file__).parents[2] / "docs" / "cli.md"


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def own_table(command, group):
    flags = [flag for flag in flag_table(command).flags(group) if isinstance(flag, FieldFlag)]
    rows = [[code([usage_of(f).replace(",", ", "), *f.names[1:]]), meaning_of(f)] for f in flags]
    return markdown(["Flag, and its other names", "Meaning"], rows)


def foreign(sort):
    table = flag_table("serve")
    flags = table.flags(EngineArgs) + table.flags(ServerArgs)
    return [flag for flag in flags if isinstance(flag, sort)]


def reasons_table(sort):
    by_reason = defaultdict(list)
    for flag in foreign(sort):
        passing = f"{flag.neutral} {getattr(flag, 'harmless', '')}".split()
        shown = [value for value in passing if value not in ("true", "false")]
        is_about_off = passing == ["true"]
        names = [f"--no-{name[2:]}" for name in flag.names] if is_about_off else flag.names
        by_reason[flag.help].append(code(names) + (f" ({', '.join(shown)})" if shown else ""))
    rows = [["; ".join(names), reason] for reason, names in by_reason.items()]
    return markdown(["Flags", "Why"], rows)


def with_current_tables(page):
    tables = {
        "engine": own_table("serve", EngineArgs),
        "serve": own_table("serve", ServerArgs),
        "general": own_table("serve", CommonArgs),
        "chat": own_table("chat", ChatArgs),
        "run-batch": own_table("run-batch", BatchArgs),
        "bench": own_table("bench", BenchArgs),
        "translated": markdown(
            ["Flag", "Means"], [[code(f.names), code([f.help])] for f in foreign(Translated)]
        ),
        "no effect": reasons_table(NoEffect),
        "refused": reasons_table(Refused),
    }
    for name, table in tables.items():
        marker = f"<!-- flags: {name} -->\n"
        before, after = page.split(marker)
        page = before + marker + table + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
