"""The flag tables of docs/cli.md. `python -m tests.cli.flag_tables` writes them anew."""

import re
from collections import defaultdict
from pathlib import Path

from stoker.cli.bench_options import BenchServeArgs, DatasetArgs, LatencyArgs, ThroughputArgs
from stoker.cli.commands import flag_table
from stoker.cli.help import meaning_of, usage_of
from stoker.cli.options import BatchArgs, BenchArgs, ChatArgs, CommonArgs
from stoker.config.engine import EngineArgs
from stoker.config.flags import FieldFlag, Translated
from stoker.config.foreign import foreign_flags
from stoker.config.server import ServerArgs

PAGE = Path(__file__).parents[2] / "docs" / "cli.md"


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def markdown(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def own_table(command, group, without=None):
    flags = [flag for flag in flag_table(command).flags(group) if isinstance(flag, FieldFlag)]
    shown_apart = [flag.names for flag in without.flags()] if without else []
    return flags_table([flag for flag in flags if flag.names not in shown_apart])


def flags_table(flags):
    rows = [[code([usage_of(f).replace(",", ", "), *f.names[1:]]), meaning_of(f)] for f in flags]
    return markdown(["Flag, and its other names", "Meaning"], rows)


def translated_table():
    flags = [flag for flag in EngineArgs.flags() + ServerArgs.flags() if type(flag) is Translated]
    return markdown(["Flag", "Means"], [[code(flag.names), code([flag.help])] for flag in flags])


def refused_table():
    by_reason = defaultdict(list)
    for flag in dict.fromkeys((foreign_flags(EngineArgs) | foreign_flags(ServerArgs)).values()):
        if flag.is_refused:
            shown = [each for each in flag.neutral + flag.harmless if each not in ("true", "false")]
            names = [f"--no-{flag.names[0][2:]}"] if flag.neutral == ["true"] else flag.names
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
        "datasets": flags_table(DatasetArgs.flags()),
        "bench serve": own_table("bench serve", BenchServeArgs, without=DatasetArgs),
        "bench throughput": own_table("bench throughput", ThroughputArgs, without=DatasetArgs),
        "bench latency": own_table("bench latency", LatencyArgs),
        "translated": translated_table(),
        "refused": refused_table(),
    }
    for name, table in tables.items():
        marker = f"<!-- flags: {name} -->\n"
        before, after = page.split(marker)
        page = before + marker + table + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return page


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text()))
