"""Chooses a model among GGUF files by their names, as in `owner/repo:Q4_K_M`."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from stoker.errors import StartError

DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # as in llama.cpp
MMPROJ_TAGS = ("BF16", "F16", "F32", "Q8_0")
MAX_LISTED = 40
ENDING = re.compile(r"(-(?P<part>\d{5})-of-(?P<parts>\d{5}))?(?P<suffix>\.gguf)$", re.IGNORECASE)
# Files that go with a model: a vision tower, the quantiser's statistics, and draft heads.
SIDECAR = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^(mtp|dflash|dspark|eagle3)-", re.IGNORECASE)
QUANTISATION = re.compile(r"(UD-)?((I|T)?Q\d|B?FP?(16|32)|(MX|NV)FP4)(_[A-Z\d]+)*", re.IGNORECASE)


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, given any one."""
    ending = ENDING.search(name)
    if not (ending and ending["parts"] and int(ending["parts"])):
        return [name]
    stem, rest = name[: ending.start()], name[ending.end("part") :]
    return [f"{stem}-{part:05}{rest}" for part in range(1, int(ending["parts"]) + 1)]


def choose(names: Collection[str], choice: str, where: str, *, is_one_model: bool) -> str:
    """The file that `choice` names, by its tag or whole. Raises `StartError`, with what there is.

    Without a choice, files that may be of several models have no default.
    """
    if choice in names:
        return choice
    if not (models := _models(names)):
        raise StartError(f"{where} has no GGUF file.")
    if choice:
        found = _matching(models, choice)
        fault = f"has {'several files' if found else 'no file'} for {choice!r}"
    else:
        usual = next(filter(None, (_matching(models, tag) for tag in DEFAULT_TAGS)), {})
        found = usual if usual and (is_one_model or not _are_mixed(models)) else models
        fault = "has several GGUF files"
    if len(found) == 1:
        return next(iter(found))
    offered = found or models
    labels = list(offered.values())
    labels = sorted(labels if len(set(labels)) == len(labels) else offered)
    more = f" and {len(labels) - MAX_LISTED} more" if labels[MAX_LISTED:] else ""
    raise StartError(
        f"{where} {fault}: give {where}:TAG, where TAG is one of "
        f"{', '.join(labels[:MAX_LISTED])}{more}."
    )


def choose_mmproj(names: Collection[str], model: str, *, is_one_model: bool) -> str | None:
    """The most exact tower beside a model's file, unless it may well be another model's."""
    folders = PurePosixPath(model).parent, PurePosixPath()
    names = [name for name in names if PurePosixPath(name).parent in folders]
    towers = [x for x in names if "mmproj" in _base(x).lower() and ENDING.search(x)]
    towers = [name for name in towers if not _base(name).startswith(".")]
    kinds = {QUANTISATION.sub("", name.lower()) for name in towers}
    if not is_one_model and (len(kinds) > 1 or _are_mixed(_models(names))):
        return None
    by_tag = (_matching(dict.fromkeys(towers, ""), tag) for tag in MMPROJ_TAGS)
    return min(next(filter(None, by_tag), towers), default=None)


def _are_mixed(models: dict[str, str]) -> bool:
    return len({QUANTISATION.sub("", each.lower()) for each in models.values()}) > 1


def _models(names: Collection[str]) -> dict[str, str]:
    """A file of each model, with its label: what is left of its name without what all share."""
    files = [name for name in names if ENDING.search(name) and not _base(name).startswith(".")]
    files = [name for name in files if not SIDECAR.search(_base(name))] or files
    # A whole file comes before the parts of a copy of it.
    first: dict[str, str] = {}
    for name in sorted(files, key=lambda name: (len(name), name)):
        first.setdefault(ENDING.sub("", name), name)
    shared = os.path.commonprefix([_base(stem) for stem in first])  # noqa: RUF071
    start = max(shared.rfind("-"), shared.rfind(".")) + 1
    return {name: _base(stem)[start:] or name for stem, name in first.items()}


def _matching(models: dict[str, str], tag: str) -> dict[str, str]:
    """The models with this word in their path. `Q4_K_M` is not `UD-Q4_K_M` if there are both."""
    before = "/" if ENDING.search(tag) else "[-./_]"  # a file's name must be whole
    word = re.compile(rf"(^|{before}){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    exact = {name: label for name, label in models.items() if label.lower() == tag.lower()}
    return exact or {name: label for name, label in models.items() if word.search(name)}


def _base(name: str) -> str:
    return PurePosixPath(name).name
