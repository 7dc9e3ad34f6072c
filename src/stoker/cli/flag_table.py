"""Finds the flag that a user means, and gathers the values given to each."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from stoker.config.flags import Flag, keyword_of, suggestion
from stoker.config.foreign import foreign_flags
from stoker.config.settings import Settings
from stoker.errors import Problems, StartError

Flags = dict[str, Any]  # of one group of settings, by name


class Keywords(dict[type[Settings], Flags]):
    """What to create each group of settings from."""

    models: Sequence[Keywords] = ()  # for a command that takes several: each with its own flags


_LLAMA_CPP_FLAGS = {
    name: advice
    for names, advice in {
        "-m -hf --hf-repo": "give the file, or OWNER/REPO:TAG, with no flag before it",
        "-c --ctx-size": "use --max-model-len",
        "-np --parallel": "use --max-num-seqs",
        "-t": "use --threads",
        "--alias": "use --served-model-name",
        "--chat-template-file": "use --chat-template",
        "-ngl --n-gpu-layers --gpu-layers": "drop it, as a whole model runs on one --device",
        "-fa --flash-attn --jinja": "drop it, as that is always on",
    }.items()
    for name in names.split()
}


class Spelling(NamedTuple):
    """One full name of a flag."""

    name: str
    flag: Flag
    group: type[Settings]
    negated: bool = False


class Assignment(NamedTuple):
    """One value given to a flag, or to a dotted key of it."""

    spelling: Spelling
    keys: tuple[str, ...]  # ("a", "b") for --flag.a.b
    value: Any
    own: Sequence[Assignment] | None = None  # of a model that a config file lists: its flags

    def check_guard(self, name: str, hint: str = "") -> None:
        """Refuses a blank value for a flag that protects the server, as from an unset `$KEY`."""
        flag_type = self.spelling.flag.type
        if flag_type.if_blank and (
            self.value in (None, "", [""])
            or (not self.keys and flag_type.read(name, self.value) == [])
        ):
            problem = f"{name} is blank, which would {flag_type.if_blank}"
            raise StartError(f"{problem}: give it a value, or leave it out.{hint}")


class FlagTable:
    """The flags of one command. A name that two groups have belongs to the first."""

    def __init__(
        self, command: str, groups: Sequence[type[Settings]], bare: str, *, has_list: bool = False
    ) -> None:
        self.has_list = has_list  # whether it takes several models
        self.bare = bare  # the flag whose value may stand alone
        self.command = command
        self.groups = groups
        self._spellings = self._spell(lambda group: group.flags())

    @cached_property
    def _foreign(self) -> dict[str, Spelling]:
        """The other engines' flags that do nothing here. They are read only for an unknown name."""
        return self._spell(lambda group: dict.fromkeys(foreign_flags(group).values()))

    def _spell(self, flags_of: Callable[[type[Settings]], Iterable[Flag]]) -> dict[str, Spelling]:
        spellings: dict[str, Spelling] = {}
        for group in self.groups:
            for flag in flags_of(group):
                for name in flag.names:
                    spellings.setdefault(keyword_of(name), Spelling(name, flag, group))
                    if flag.type.words == "none" and name.startswith("--"):
                        negation = Spelling(name, flag, group, negated=True)
                        spellings.setdefault(f"no_{keyword_of(name)}", negation)
        return spellings

    def flags(self, group: type[Settings]) -> list[Flag]:
        owned = (spelling.flag for spelling in self._spellings.values() if spelling.group is group)
        return list(dict.fromkeys(owned))

    def find(self, typed: str) -> tuple[Spelling, tuple[str, ...]]:
        """The flag with this name or this unique prefix, and the dotted keys after it."""
        name, *keys = typed.split(".")
        spelling = self._spellings.get(keyword_of(name)) or self._foreign.get(keyword_of(name))
        # `-ep` is a switch, but `--ep` is short for `--ep-size`.
        if spelling is None or (name.startswith("--") and not spelling.name.startswith("--")):
            spelling = self._complete(name)
        if keys and not spelling.flag.type.has_keys:
            raise StartError(f"{spelling.name} is not a JSON flag, so {typed} means nothing.")
        if not all(keys):
            raise StartError(f"{typed} has an empty key.")
        return spelling, tuple(keys)

    def _complete(self, name: str) -> Spelling:
        """A prefix of a flag that works means that one, however many others it also begins."""
        matches = _beginning_with(name, self._spellings) or _beginning_with(name, self._foreign)
        if len(matches) == 1:
            return matches[0]
        if matches:
            *others, last = sorted(map(_as_typed, matches))
            some = ", ".join(others[:5]) + (", ..." if others[5:] else "")
            raise StartError(f"{name} could mean {some} or {last}.")
        if own := _LLAMA_CPP_FLAGS.get(name):
            raise StartError(f"{name} is a flag of llama.cpp: {own}.")
        known = map(_as_typed, (self._foreign | self._spellings).values())
        raise StartError(f"{name} is not a flag of `{self.command}`{suggestion(name, known)}")

    def keywords(self, sources: Iterable[Iterable[Assignment]], problems: Problems) -> Keywords:
        """What to create each group from. A later source wins, as does a later flag in one."""
        latest: dict[Flag, tuple[Spelling, Any]] = {}
        for source in sources:
            for assignment in sorted(source, key=lambda assignment: bool(assignment.keys)):
                spelling, value = assignment.spelling, assignment.value
                flag = spelling.flag
                _, earlier = latest.pop(flag, (None, {}))
                with problems.gathering():
                    if assignment.keys:
                        earlier = flag.type.read(spelling.name, earlier)
                        value = with_key(earlier, assignment.keys, value)
                    elif spelling.negated:
                        value = not flag.type.read(_as_typed(spelling), value)
                    latest[flag] = spelling, value
        keywords = Keywords({group: {} for group in self.groups})
        for spelling, value in latest.values():
            keywords[spelling.group][spelling.name] = value
        return keywords


def json_or_text(text: str) -> Any:
    """The value of a dotted key."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _beginning_with(name: str, spellings: dict[str, Spelling]) -> list[Spelling]:
    """The first spelling of each flag that `name` is short for."""
    prefix = keyword_of(name)
    may_be_prefix = prefix and (name.startswith("--") or not name.startswith("-"))
    matches = {
        (spelling.flag, spelling.negated): spelling
        for keyword, spelling in reversed(spellings.items())
        if may_be_prefix and keyword.startswith(prefix) and spelling.name.startswith("--")
    }
    return list(matches.values())


def _as_typed(spelling: Spelling) -> str:
    return f"--no-{spelling.name[2:]}" if spelling.negated else spelling.name


def with_key(tree: Any, keys: Sequence[str], value: Any) -> Any:
    if not keys:
        return value
    branches = tree if isinstance(tree, dict) else {}
    return branches | {keys[0]: with_key(branches.get(keys[0]), keys[1:], value)}
