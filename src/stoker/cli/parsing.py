"""Reads a command line by vLLM's rules of spelling.

argparse would need each word rewritten first (underscores, dotted keys, -O3, prefixes shared by
two spellings of one flag), which is all of the work that there is.
"""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Sequence

from stoker.cli.flag_table import Assignment, FlagTable, Keywords, Spelling, json_or_text
from stoker.config.types import TRUTH
from stoker.errors import Problems, StartError


def parse(table: FlagTable, words: Sequence[str], defaults: Sequence[str] = ()) -> Keywords:
    """Reads a command line. Its error has every problem, those of the other values too."""
    problems = Problems()
    keywords = _keywords(table, words, defaults, problems)
    if problems:
        _drop_unsound(keywords, problems)
    problems.raise_if_any()
    return keywords


def parse_leniently(
    table: FlagTable, words: Sequence[str], defaults: Sequence[str] = ()
) -> tuple[Keywords, Problems]:
    """The flags that are sound, and what is wrong with the others."""
    problems = Problems()
    keywords = _keywords(table, words, defaults, problems)
    _drop_unsound(keywords, problems)
    return keywords, problems


def _keywords(
    table: FlagTable, words: Sequence[str], defaults: Sequence[str], problems: Problems
) -> Keywords:
    typed = _assignments(table, deque(words), problems)
    saved: list[Assignment] = []
    for assignment in typed:
        if (flag := assignment.spelling.flag).names == ["--config"]:
            from stoker.cli.config_file import read_config

            with problems.gathering():
                saved += read_config(table, flag.type.read("--config", assignment.value), problems)
    implied = _assignments(table, deque(defaults), problems)
    listed = [each for each in saved if each.own is not None]
    sources = [implied, [each for each in saved if each.own is None], typed]
    keywords = table.keywords(sources, problems)
    if table.has_list:
        named = _bare(table, typed) or _bare(table, sources[1])[-1:]
        unlisted = {x.value: x for x in named if x.value not in [each.value for each in listed]}
        keywords.models = [
            table.keywords([*sources, [model, *(model.own or ())]], problems)
            for model in (*unlisted.values(), *listed)
        ]
        has_folder = any("--models-dir" in flags for flags in keywords.values())
        if len(keywords.models) == 1 and not has_folder:  # whose models take the common flags
            keywords.update(keywords.models[0])
    return keywords


def _bare(table: FlagTable, assignments: Sequence[Assignment]) -> list[Assignment]:
    return [each for each in assignments if each.spelling.flag.names[0] == table.bare]


def _drop_unsound(keywords: Keywords, problems: Problems) -> None:
    for group, given in keywords.items():
        keywords[group] = {}
        for name, value in given.items():
            with problems.gathering():
                group.read({name: value})
                keywords[group][name] = value


def _assignments(table: FlagTable, words: deque[str], problems: Problems) -> list[Assignment]:
    assignments: list[Assignment] = []
    skipped: list[str] = []  # these may be the values of an unknown flag
    while words:
        try:
            assignments.append(_assignment(table, words))
        except StartError as error:
            problems += error.problems
            while words and not _is_flag(words[0]):
                skipped.append(words.popleft())
    bare = [each.value for each in _bare(table, assignments)]
    if not table.has_list and (others := [value for value in bare if value != bare[0]]):
        problems.append(f"Expected one {table.bare[2:]}, but got {bare[0]!r} and {others[0]!r}.")
    if not bare and table.bare == "--model" and skipped and _is_model(skipped[-1]):
        assignments.append(_assignment(table, deque(skipped[-1:])))  # that flag was a switch
    return assignments


def _assignment(table: FlagTable, words: deque[str]) -> Assignment:
    word = words.popleft()
    if not _is_flag(word):
        word = f"{table.bare}={word}"
    name, equals, attached = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
    spelling, keys = table.find(name)
    value = _value(spelling, [attached] if equals else [], words)
    assignment = Assignment(spelling, keys, json_or_text(str(value)) if keys else value)
    assignment.check_guard(spelling.name)
    return assignment


def _value(spelling: Spelling, found: list[str], words: deque[str]) -> str | list[str]:
    """Takes from `words` what belongs to a flag. `found` holds the text after its `=`, if any."""
    takes = spelling.flag.type.words
    if takes == "none":
        # Older scripts say `--enable-chunked-prefill False`.
        spelled_out = not found and words and words[0].lower() in TRUTH
        return words.popleft() if spelled_out else found[0] if found else "true"
    if not found:
        while words and not _is_flag(words[0]) and (takes == "many" or not found):
            found.append(words.popleft())
    if not (found := found or spelling.flag.type.if_alone.split()):
        raise StartError(f"{spelling.name} needs a value.")
    return found if takes == "many" else found[0]


def _is_model(word: str) -> bool:
    """Whether a word names a model: a folder with a config, a GGUF file or a hub name."""
    is_name = re.fullmatch(r"(hf\.co/)?\w[\w.-]*/[\w.-]+(:[\w.-]+)?|.+\.gguf", word) is not None
    return is_name or os.access(f"{word}/config.json", os.F_OK)


def _is_flag(word: str) -> bool:
    """Whether a word is a flag. Negative numbers are not, nor is prose that starts with a dash."""
    return re.match(r"--|-[A-Za-z][^\s=]*(=|$)", word) is not None
