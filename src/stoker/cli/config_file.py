"""Reads `--config FILE`: a YAML map from flag names to values."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

import yaml

from stoker.cli.flag_table import Assignment, FlagTable
from stoker.config.engine import EngineArgs
from stoker.config.types import FlagType
from stoker.errors import Problems, StartError


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON and YAML 1.2 do."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


class _TextLoader(_Loader):
    """Leaves every scalar but null as it is written."""


for _type in ("bool", "int", "float", "timestamp"):
    yaml.add_constructor(f"tag:yaml.org,2002:{_type}", lambda _, node: node.value, _TextLoader)


def read_config(table: FlagTable, path: str, problems: Problems) -> list[Assignment]:
    """The lines that are sound; the others go to `problems`. Raises if there are no lines."""
    try:
        root = yaml.compose(Path(path).read_bytes(), _Loader)
    except OSError as error:
        raise StartError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line, text = (f", line {mark.line + 1}", mark.buffer or "") if mark else ("", "")
        hint = " It has no-break spaces: retype them." * ("\xa0" in text)
        raise StartError(f"{path}{line}: not valid YAML ({_problem(error)}).{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise StartError(f"{path} is not YAML text in UTF-8 or UTF-16.") from None
    if root is None:
        logging.getLogger("stoker").warning("The config file %s holds no flags.", path)
        return []
    if not isinstance(root, yaml.MappingNode):
        raise StartError(f"{path} must hold lines of the form `flag: value`.")
    return _assignments(table, path, root, problems)


def _assignments(
    table: FlagTable, path: str, lines: yaml.MappingNode, problems: Problems, *, is_top: bool = True
) -> list[Assignment]:
    assignments: dict[object, Assignment] = {}
    models: list[Assignment] = []
    written = [key for key, _ in lines.value]
    try:
        _Loader("").flatten_mapping(lines)  # puts the lines of each `<<` before those
    except (yaml.YAMLError, RecursionError):
        line = lines.start_mark.line + 1
        raise StartError(
            f"{path}, from line {line}: `<<` takes a map, or a list of maps."
        ) from None
    own: set[object] = set()  # the flags that are not merged in
    for key, node in lines.value:
        try:
            if is_top and str(key.value).strip() == "models":
                models += _models(table, path, node, problems)
                continue
            if key.value == "model" and isinstance(node, yaml.SequenceNode) and table.has_list:
                raise StartError("model takes one name: list several under `models`.")
            assignment = _assignment(table, str(key.value).strip(), node)
            if not (is_top or _is_of_one_model(assignment)):
                raise StartError(f"{key.value} is for the whole server: move it out of `models`.")
            target = assignment.spelling.flag, assignment.keys
            if target in own and assignments[target].value != assignment.value:
                raise StartError(f"{key.value} is set twice.")
            assignments[target] = assignment
            if key in written:
                own.add(target)
        except StartError as error:
            problems.append(f"{path}, line {key.start_mark.line + 1}: {error}")
    return [each for each in assignments.values() if each.value is not None] + models


def _models(table: FlagTable, path: str, node: yaml.Node, problems: Problems) -> list[Assignment]:
    """The list under `models`. An item is a model, or lines of flags of which `model` is one."""
    if not table.has_list:
        raise StartError(f"`{table.command}` takes one model, and no list of models.")
    if not isinstance(node, yaml.SequenceNode):
        raise StartError("models must be a list, whose items each begin with `- model: NAME`.")
    models = []
    for item in node.value:
        count = len(problems)
        if isinstance(item, yaml.MappingNode):
            own = _assignments(table, path, item, problems, is_top=False)
        else:
            own = [_assignment(table, "model", item)]
        named = [x for x in own if x.spelling.flag.names[0] == table.bare and x.value is not None]
        if named:
            models.append(named[0]._replace(own=own))
        elif len(problems) == count:
            problems.append(f"{path}, line {item.start_mark.line + 1}: this item has no `model`.")
    return models


def _is_of_one_model(assignment: Assignment) -> bool:
    spelling = assignment.spelling
    return spelling.group is EngineArgs or spelling.flag.names[0] == "--served-model-name"


def _assignment(table: FlagTable, key: str, node: yaml.Node) -> Assignment:
    spelling, keys = table.find(key)
    if spelling.name == "--config":
        raise StartError("one config file cannot name another; repeat --config instead.")
    value = _construct(node) if keys else _value(spelling.flag.type, node)
    assignment = Assignment(spelling, keys, value)
    assignment.check_guard(key, " A value that begins with # needs quotes." * (value is None))
    if value is not None and not keys:
        spelling.flag.type.read(key, value)  # a wrong value is reported with its line
    return assignment


def _value(flag_type: FlagType, node: yaml.Node) -> Any:
    """The value of one flag. Scalars stay text: YAML would turn the revision 1.10 into 1.1."""
    is_text = flag_type.words == "many" or (
        flag_type.words == "one" and isinstance(node, yaml.ScalarNode)
    )
    return _construct(node, _TextLoader if is_text else _Loader)


def _construct(node: yaml.Node, loader: type[_Loader] = _Loader) -> Any:
    try:
        return loader("").construct_document(node)
    except (yaml.YAMLError, ValueError) as error:
        raise StartError(f"not a plain value ({_problem(error)}).") from None


def _problem(error: Exception) -> str:
    """YAML's complaint, less any alias or tag that it quotes, which may be an API key."""
    problem = str(getattr(error, "problem", error))
    return re.sub(r"(alias|tag|handle) '.*", r"\1; put the value in quotes", problem)
