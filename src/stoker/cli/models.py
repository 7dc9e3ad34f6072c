"""The models that a command line lists: named, in a config file, or found in `--models-dir`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from stoker.checkpoint.gguf.choice import ENDING, SIDECAR
from stoker.cli.flag_table import Flags, Keywords
from stoker.config.engine import EngineArgs
from stoker.config.server import ServerArgs
from stoker.errors import Problems, StartError, each_notice_once
from stoker.llm.listing import Entry

_UNDONE = "a model that is unloaded would lose what they change"


def listed_entries(
    keywords: Keywords, server: ServerArgs, engine_args: Callable[[Flags], EngineArgs]
) -> list[Entry]:
    """Raises one `StartError` with all that is wrong with their flags."""
    problems, entries = Problems(), []
    with each_notice_once():
        for own in keywords.models:
            with problems.gathering():
                args = engine_args(own[EngineArgs])
                names = ServerArgs.read(own[ServerArgs])[0]["served_model_name"]
                entries.append(Entry(names or [args.model], args))
        with problems.gathering():
            for name, path in _found_in(server.models_dir) if server.models_dir else ():
                if not any(Path(each.args.model).resolve() == path.resolve() for each in entries):
                    args = engine_args(keywords[EngineArgs] | {"--model": str(path)})
                    entries.append(Entry([name], args, is_required=False))
    if server.served_model_name and (len(entries) > 1 or server.models_dir):
        problems.append(
            "--served-model-name would name several models: give it to one, under `models` in a "
            "--config file."
        )
    for flag in ("enable_control_routes", "allow_runtime_lora_updating"):
        if getattr(server, flag):
            name = flag.replace("_", "-")
            problems.append(f"--{name} needs a server of one model that stays loaded: {_UNDONE}.")
    if not (entries or problems):
        problems.append("No model was given: name one, or a folder of them with --models-dir.")
    problems.raise_if_any()
    return entries


def _found_in(folder: str) -> Iterator[tuple[str, Path]]:
    """Its GGUF files, and its folders that hold a model, each with the name to serve it by."""
    try:
        paths = sorted(x for x in Path(folder).expanduser().iterdir() if not x.name.startswith("."))
    except OSError as error:
        raise StartError(f"Cannot read --models-dir {folder}: {error.strerror}.") from None
    count = 0
    for path in paths:
        if path.is_dir():
            name = path.name if any(path.glob("config.json")) or any(path.glob("*.gguf")) else None
        else:
            ending = ENDING.search(path.name)
            is_model = ending and int(ending["part"] or 1) == 1 and not SIDECAR.search(path.name)
            name = ENDING.sub("", path.name) if is_model else None
        if name:
            count += 1
            yield name, path.absolute()
    if not count:
        raise StartError(
            f"--models-dir {folder} holds no GGUF file, and no folder with one or with a "
            "config.json. To serve a model's own folder, give it with no flag."
        )
