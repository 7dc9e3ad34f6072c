"""What the doctor has found, as text or as JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from stoker.cli.terminal import one_line
from stoker.errors import Problems


@dataclass
class Report:
    """The doctor's findings."""

    problems: Problems = field(default_factory=Problems)
    facts: dict[str, Any] = field(default_factory=dict)  # for programs
    rows: dict[str, str] = field(default_factory=dict)  # for people
    all_clear: str = "No problem was found."

    def show(self, as_json: bool) -> None:
        if as_json:
            verdict = {"ok": not self.problems, "problems": self.problems}
            print(json.dumps(verdict | self.facts, indent=2))
            return
        width = max(map(len, self.rows), default=0) + 2
        for label, text in self.rows.items():
            print(f"{label:<{width}}{one_line(text)}")
        if self.rows:
            print()
        count = len(self.problems)
        print(f"{count} problem{'s' * (count > 1)}:" if count else self.all_clear)
        for problem in self.problems:
            print(f"- {one_line(problem)}")
