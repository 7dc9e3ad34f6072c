"""What the code exports, and its comparison with `pinned.yaml`.

`python -m tests.public.surface` pins what is new. It refuses to forget or narrow anything.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import os
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import is_typeddict
from unittest.mock import patch

import msgspec
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import stoker
from stoker.cli.commands import COMMANDS, flag_table
from stoker.config.flags import FieldFlag, Foreign
from stoker.config.foreign import foreign_flags
from stoker.config.settings import Settings
from stoker.entrypoints.paths import PATHS
from stoker.llm.model_config import ModelConfig
from stoker.server.api.page import PUBLIC_PATHS
from stoker.server.app import ROUTES
from tests.llm.parrot import Parrot, plan_with
from tests.server.harness import PARROT, launch
from tests.server.parrot import write_tokenizer
from tests.support.fake_model import use_fake_model

PINNED = Path(__file__).with_name("pinned.yaml")
HEADER = """\
# What docs/public.md promises. Entries are added by `python -m tests.public.surface`, and one that
# has been released is never removed or narrowed.
"""
SOURCE = Path(stoker.__file__).parent
MODULES = (
    *("stoker", "stoker.lora.request", "stoker.multimodal.utils", "stoker.outputs"),
    *("stoker.config", "stoker.pooling_params", "stoker.sampling_params"),
)
# The pages name these as not public. The engine reads them, so an underscore would not suit.
INTERNAL = {
    "model_config.of",
    *(f"EngineArgs.{name}" for name in ("flags", "compat_flags", "read", "within")),
    *(f"EngineArgs.{name}" for name in ("pooler", "speculation", "structured_outputs")),
    *("EngineArgs.watermarking", "EngineArgs.aux_output"),
}
# Numbers that only size or tune may get better defaults. These two choose what a user gets.
FIXED_NUMBERS = ("--port", "--seed")


def current():
    """Each section maps a name to a signature, or to words that may only become more."""
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ):
        for variable in variables():
            os.environ.pop(variable, None)
        write_tokenizer(folder := Path(name))
        return {
            "python": python_names(folder),
            "commands": commands(),
            "flags": flags(),
            "environment": dict.fromkeys(variables(), ""),
            "routes": routes(),
            "metrics": metrics(folder),
        }


def sources():
    for path in sorted(SOURCE.rglob("*.py")):
        module = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
        yield module.removesuffix(".__init__"), path.read_text()


def python_names(folder):
    names, classes = {"stoker.__version__": ""}, {}
    for module in MODULES:
        exports = importlib.import_module(module)
        for name in sorted(exports.__all__):
            if not inspect.isclass(kind := getattr(exports, name)):
                names[f"{module}.{name}"] = ""
                continue
            names[f"{module}.{name}"] = " ".join(public_bases(kind))
            if module != "stoker.config":  # whose keywords are the keys of their flags
                classes[kind.__name__] = kind
    names |= {f"{module}.{name}": "" for module, held in PATHS.items() for name in held}
    classes |= {"model_config": ModelConfig}
    with ExitStack() as cleanup:
        patches = cleanup.enter_context(pytest.MonkeyPatch.context())
        use_fake_model(plan_with(Parrot(folder)), patches.setattr)
        llm = stoker.AsyncLLM(args := stoker.EngineArgs("parrot"))
        cleanup.callback(llm.shutdown)
        tokenizer = llm.get_tokenizer()
        made = stoker.LLM("parrot"), llm, args, tokenizer, stoker.RequestError("")
        instances = {type(each): each for each in made}
        for name, kind in sorted((classes | {"tokenizer": type(tokenizer)}).items()):
            names |= members(name, kind, instances.get(kind, kind))
    return {name: detail for name, detail in names.items() if name not in INTERNAL}


def public_bases(kind):
    known = {"StokerError", "ValueError", "RuntimeError", "PoolingRequestOutput"}
    return [kind.__name__, *(base.__name__ for base in kind.__mro__[1:] if base.__name__ in known)]


def members(name, kind, instance):
    """Users read results and catch errors, and so the making of those is not pinned."""
    if is_typeddict(kind):
        return {name: " ".join(kind.__annotations__)}
    if issubclass(kind, enum.Enum):
        return {name: " ".join(kind.__members__)}
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    if issubclass(kind, Settings):  # its fields are the engine's flags
        skipped, fields = {each.name for each in dataclasses.fields(kind)}, []
    else:
        skipped = {*dir(Exception), *fields}
    found = {}
    is_made_by_stoker = issubclass(kind, Exception) or kind.__module__ == "stoker.outputs"
    if not is_made_by_stoker and name not in ("tokenizer", "model_config", "LLMEngine"):
        found[f"{name}.__init__"] = signature(kind.__init__)
    for member in sorted(set(dir(instance)) - skipped):
        if not member.startswith("_") or member in ("__call__", "__len__"):
            value = inspect.getattr_static(instance, member)
            value = getattr(value, "__func__", value)
            if inspect.isfunction(value):
                found[f"{name}.{member}"] = signature(value)
            elif f"{name}.{member}" not in INTERNAL:
                fields.append(member)
    return ({name: " ".join(fields)} if fields else {}) | found


class _Written(str):
    """Shows as source code."""

    __repr__ = str.__str__


def signature(function):
    parameters = []
    for each in list(inspect.signature(function).parameters.values())[1:]:
        default = _Written(each.default) if isinstance(each.default, enum.Enum) else each.default
        parameters.append(each.replace(annotation=each.empty, default=default))
    text = str(inspect.Signature(parameters))
    if inspect.isasyncgenfunction(function):
        return f"{text} streams"
    return f"{text} awaited" if inspect.iscoroutinefunction(function) else text


def commands():
    found = {
        f"stoker {name}": " ".join(group.__name__ for group in flag_table(name).groups)
        for name in COMMANDS
    }
    for module, _ in sources():
        if re.fullmatch(r"stoker\.(__main__|launch_server|entrypoints\.\w+\.\w+)", module):
            found[f"python -m {module.removesuffix('.__main__')}"] = ""
    return found


def flags():
    """By the group that `commands` names. A refused flag counts for the values that it lets by."""
    found = {}
    for group in dict.fromkeys(each for name in COMMANDS for each in flag_table(name).groups):
        for flag in [*group.flags(), *foreign_flags(group).values()]:
            takes = re.findall(r"[\w.]+", flag.type.placeholder) or ["switch"]
            if isinstance(flag, Foreign) and flag.is_refused:
                takes = [*(flag.neutral or ["false"]), *flag.harmless]
            elif isinstance(flag, FieldFlag) and has_fixed_default(flag):
                takes.append(f"default={flag.default}")
            found[f"{group.__name__} {flag.names[0]}"] = " ".join([*flag.names[1:], *takes])
    return found


def has_fixed_default(flag):
    is_chosen = isinstance(flag.default, str | bool) or flag.names[0] in FIXED_NUMBERS
    return is_chosen and flag.default is not None


def variables():
    pattern = r'(?<!MARK = )"((?:STOKER|VLLM|SGLANG)_[A-Z_]*[A-Z])"'
    return sorted({name for _, text in sources() for name in re.findall(pattern, text)})


def routes():
    """With the fields of the body, where a route declares one."""
    found = {}
    for route in ROUTES:
        if route.path == "/" or route.path not in PUBLIC_PATHS:  # the page's own files
            schema = getattr(getattr(route.endpoint, "action", None), "schema", None)
            fields = [each.encode_name for each in msgspec.structs.fields(schema)] if schema else []
            for method in route.methods - {"HEAD"}:
                found[f"{method} {route.path_format}"] = " ".join(sorted(fields))
    return dict(sorted(found.items(), key=lambda item: item[0].split()[::-1]))


def metrics(folder):
    with launch(PARROT, folder) as server:
        text = server.wait_until_ready().request("/metrics")[1].decode()
    found = {}
    for family in text_string_to_metric_families(text):
        labels = {label for sample in family.samples for label in sample.labels} - {"le"}
        name = f"{family.name}_total" if family.type == "counter" else family.name
        found[name] = " ".join([family.type, *sorted(labels)])
    return dict(sorted(found.items()))


def pinned():
    return yaml.safe_load(PINNED.read_text())


def breaks(old, new):
    return [
        f"{section}: {name} was {detail!r}, and is {new[section].get(name, 'gone')!r}"
        for section, entries in old.items()
        for name, detail in entries.items()
        if name not in new[section] or not still_holds(detail, new[section][name])
    ]


def additions(old, new):
    return [
        f"{section}: {name} {detail}"
        for section, entries in new.items()
        for name, detail in entries.items()
        if old[section].get(name) != detail
    ]


def still_holds(old, new):
    """Whether all that worked with the old entry works with the new one."""
    if not old.startswith("("):
        return set(old.split()) <= set(new.split())
    if not new.startswith("(") or old.rpartition(")")[2] != new.rpartition(")")[2]:
        return False
    (old_order, old_defaults), (new_order, new_defaults) = parameters(old), parameters(new)
    return (
        new_order[: len(old_order)] == old_order
        and old_defaults.keys() <= new_defaults.keys()
        and all(
            old_defaults[name] in (None, default) if name in old_defaults else default is not None
            for name, default in new_defaults.items()
        )
    )


def parameters(text):
    """The positional names, and each name's default as text. A required one has None."""
    found = ast.parse(f"def f{text.rpartition(')')[0]}): pass").body[0].args
    order = [each.arg for each in found.args]
    defaults = dict.fromkeys(order) | dict(zip(order[::-1], found.defaults[::-1], strict=False))
    defaults |= zip((each.arg for each in found.kwonlyargs), found.kw_defaults, strict=True)
    texts = {name: default and ast.unparse(default) for name, default in defaults.items()}
    return order, texts | ({"**": "{}"} if found.kwarg else {})


def main():
    new = current()
    if broken := breaks(pinned(), new) if PINNED.exists() else []:
        sys.exit("\n".join(["Nothing was written, as these would break users:", *broken]))
    sections = (yaml.safe_dump({name: new[name]}, sort_keys=False, width=90) for name in new)
    PINNED.write_text("\n".join([HEADER, *sections]))


if __name__ == "__main__":
    main()
