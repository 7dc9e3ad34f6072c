"""Every fenced example of the manual is run, or is listed in `unrun.py` with the reason."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from stoker.cli.commands import COMMANDS, flag_table
from stoker.cli.parsing import parse
from tests.docs.pages import MANUAL, examples
from tests.docs.reader import LANGUAGES, Reader, outside_urls
from tests.docs.stand_ins import fetch_models, furnish
from tests.docs.unrun import UNRUN, is_unrun
from tests.server.harness import MODEL, STOKER, launch

EXAMPLES = [example for page in MANUAL for example in examples(page)]
TO_RUN = [example for example in EXAMPLES if not is_unrun(example)]
BENCHMARKS = [example for example in TO_RUN if example.text.startswith("stoker bench ")]
_PROGRAMS = re.compile(r"(\.venv/bin/)?(stoker|curl|cat|echo) ")


def can_run(example):
    known = example.language != "sh" or _PROGRAMS.match(example.text)
    return example.language in LANGUAGES and known and not outside_urls(example.text)


def test_an_example_that_cannot_run_is_listed():
    stray = [str(example) for example in TO_RUN if not can_run(example)]
    assert not stray, "give each a line, with the reason, in tests/docs/unrun.py"


def test_the_list_names_only_examples_that_exist():
    for page, reasons in UNRUN.items():
        for piece in reasons:
            assert any(piece in example.text for example in examples(page)), (page, piece)


def command_lines(text):
    """Each use of stoker in a shell command, also within one of its quoted words."""
    words = shlex.split(text, comments=True)
    for index, word in enumerate(words):
        rest = words[index + 1 :]
        if re.search(r"(^|[/=])stoker(:\w+)?$", word) and rest and rest[0] in COMMANDS:
            yield rest[: next((n for n, each in enumerate(rest) if each in (">", "|")), None)]
        elif re.search(r"stoker (serve|run-batch) ", word):
            yield from command_lines(word.replace("{port}", "0"))


def test_the_flags_of_every_command_line_are_valid():
    shell = (each for each in EXAMPLES if each.language == "sh" and "<<" not in each.text)
    lines = [line for example in shell for line in command_lines(example.text)]
    assert any("ray" in line for line in lines)
    for command, *words in lines:
        if words and f"{command} {words[0]}" in COMMANDS:
            command = f"{command} {words.pop(0)}"
        for group, keywords in parse(flag_table(command), words).items():
            if keywords:
                group(**keywords)


@pytest.fixture(scope="module")
def usual_server(tmp_path_factory):
    """Also moves to a folder that has the reader's files, and puts the hub out of reach."""
    folder = tmp_path_factory.mktemp("reader")
    furnish(folder, fetch_models()[MODEL])
    (folder / ".curlrc").write_text("fail\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("CURL_HOME", str(folder))
        patch.setenv("STOKER_CACHE_DIR", str(folder / "cache"))  # an example clears it
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("no_proxy", "*")
        with launch(STOKER, MODEL, "--enable-control-routes") as server:
            server.wait_until_ready()
            for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):  # for a client that names none
                patch.setenv(name, server.url)
            yield server


@pytest.mark.slow
@pytest.mark.parametrize("page", dict.fromkeys(example.page for example in TO_RUN))
def test_a_reader_can_follow(page, usual_server):
    with Reader(usual_server) as reader:
        for example in TO_RUN:
            if example.page == page and example not in BENCHMARKS:
                assert can_run(example), example
                reader.follow(example)


@pytest.mark.full
@pytest.mark.parametrize("example", BENCHMARKS, ids=str)
def test_a_reader_can_benchmark(example, usual_server):
    """Each takes about a minute. CI has the same commands on a tiny model, in tests/cli."""
    with Reader(usual_server) as reader:
        assert can_run(example), example
        reader.follow(example)
