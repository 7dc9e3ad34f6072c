"""The manual's pages, cut into prose and examples."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
MANUAL = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, "CONTRIBUTING.md"]

_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# A line, with the lines that a here-document, a backslash or single quotes join to it.
_COMMAND = re.compile(r"^.*<<-?'?(\w+)'?.*\n(?:.*\n)*?\1$|^(?:#.*|\\\n|'[^']*'|.)+", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    """A fenced block, or one command of a shell block."""

    page: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page}: {self.text.strip()[:200]}"


def prose(page):
    return _FENCE.sub("", (ROOT / page).read_text())


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def examples(page):
    for indent, language, block in _FENCE.findall((ROOT / page).read_text()):
        text = re.sub(f"(?m)^{indent}", "", block)
        if language == "sh":
            for line in _COMMAND.finditer(text):
                for command in line[0].replace("\\\n", " ").split(" && "):
                    yield Example(page, language, command)
        else:
            yield Example(page, language, text)
