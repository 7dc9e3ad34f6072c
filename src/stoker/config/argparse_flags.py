"""A class of settings as the arguments of a script's own `argparse` parser."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from functools import partial
from typing import Any

from stoker.config.flags import FieldFlag, Flag, keyword_of
from stoker.errors import StartError

_SCRIPTS_NAMES = ("backend", "task")  # no flags of vLLM's, and in wide use for other things


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Iterable[Flag]) -> None:
    """A script's own arguments win, whether it adds them earlier or later.

    stoker has names that vLLM leaves to scripts, such as --backend.
    """
    for container in (parser, *parser._action_groups):  # argparse has no public way to do either
        container.conflict_handler = "resolve"
    taken = set(parser._option_string_actions)
    group = parser.add_argument_group(title)
    for flag in flags:
        if flag.names[0] not in taken:
            group.add_argument(*(x for x in flag.names if x not in taken), **_arguments(flag))


def read_flags(args: argparse.Namespace, flags: Iterable[Flag]) -> dict[str, Any]:
    """The keywords among parsed arguments. `--backend vllm` can only be the script's own."""
    by_keyword = {keyword_of(flag.names[0]): flag for flag in flags}
    keywords = {name: getattr(args, name, None) for name in by_keyword}
    for name in _SCRIPTS_NAMES:
        try:
            by_keyword[name].type.read(name, keywords[name])
        except StartError:
            del keywords[name]
    return keywords


def _arguments(flag: Flag) -> dict[str, Any]:
    found: dict[str, Any] = {"dest": keyword_of(flag.names[0]), "help": argparse.SUPPRESS}
    if isinstance(flag, FieldFlag):
        found |= {"default": flag.default, "help": flag.help.replace("%", "%%")}
    if flag.type.words == "none":
        return found | {"action": argparse.BooleanOptionalAction}
    found["metavar"] = flag.type.placeholder.removesuffix("...")
    if flag.type.words == "many":  # whose words are checked together, as the settings are made
        return found | {"nargs": "+"}
    if flag.type.if_alone:
        found |= {"nargs": "?", "const": flag.type.if_alone}
    return found | {"type": partial(_read, flag)}


def _read(flag: Flag, text: str) -> Any:
    try:
        return flag.type.read(flag.names[0], text)
    except StartError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
