"""What the pages point at exists: other pages, headings, files, flags and messages."""

import ast
import os
import re
from collections import Counter
from functools import cache

import pytest

from stoker.cli.commands import COMMANDS, flag_table
from stoker.errors import StartError
from tests.docs.pages import MANUAL, PAGES, ROOT, code_spans, examples, prose

_SOURCES = (".py", ".h", ".cpp", ".js", ".md")
_TOP_FOLDERS = ("src/", "tests/", "benchmarks/", "examples/", "docs/", ".ci/", ".github/")
# Named in the pages, and yet not part of this tree.
NOT_HERE = {
    "encoding/encoding_dsv32.py",
    "encoding/encoding_dsv4.py",
    "benchmarks/NAME.py",
    "weights/",
    "stoker/",
}


def links(page):
    targets = re.findall(r'\]\(([^)\s]+)\)|\bsrc(?:set)?="([^"]+)"', prose(page))
    return [target for each in targets if ":" not in (target := "".join(each))]


def anchors(path):
    """As GitHub makes them."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ (.+)", prose(path)):
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{slug}-{seen[slug]}" if seen[slug] else slug
        seen[slug] += 1


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(link)
    assert not broken


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {link.partition("#")[0] for link in links("README.md")} == {"README.md"}


@cache
def tree():
    """A folder ends in a slash."""
    paths = [f"/{each.name}" for each in ROOT.iterdir()]
    for top in _TOP_FOLDERS:
        for folder, _, names in os.walk(ROOT / top):
            paths += [f"{folder.removeprefix(str(ROOT))}/{name}" for name in ("", *names)]
    return paths


def named_paths(page):
    commands = [each.text for each in examples(page) if each.language == "sh"]
    for word in " ".join([*code_spans(page), *commands]).split():
        if re.fullmatch(r"tests(\.\w+)+", word):
            word = word.replace(".", "/")
            yield word if (ROOT / word).is_dir() else f"{word}.py"
        elif re.fullmatch(r"\.?\w[\w./-]*", word) and (
            word.startswith(_TOP_FOLDERS) or word.endswith((*_SOURCES, "/"))
        ):
            yield word


@pytest.mark.parametrize("page", PAGES)
def test_named_files_exist(page):
    """A page may leave out the start of a path."""
    missing = [
        name
        for name in set(named_paths(page)) - NOT_HERE
        if not any(path.endswith((f"/{name}", f"/{name}/")) for path in tree())
    ]
    assert not missing


@cache
def other_programs():
    return "".join(path.read_text() for path in (ROOT / "benchmarks").rglob("*.py"))


def is_a_flag(name):
    for table in tables():
        try:
            return bool(table.find(name))
        except StartError:
            continue
    return f'"{name}"' in other_programs()


@cache
def tables():
    return [flag_table(command) for command in COMMANDS]


@pytest.mark.parametrize("page", MANUAL)
def test_named_flags_exist(page):
    starts = (re.match(r"--[a-z][\w-]+", span) for span in code_spans(page))
    assert not [found[0] for found in starts if found and not is_a_flag(found[0])]


def source_strings():
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_the_symptoms_quote_messages_that_exist():
    cells = re.findall(r"(?m)^\|([^|]+)\|", prose("docs/troubleshooting.md"))
    quotes = [quote for quote in re.findall(r"`([^`]+)`", "".join(cells)) if " " in quote]
    messages = "\n".join(source_strings())
    assert quotes
    assert not [each for quote in quotes for each in quote.split("…") if each not in messages]
