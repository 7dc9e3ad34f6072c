"""Writes the ctypes module for the kernels' `abi.h`, as part of the build."""

from __future__ import annotations

import ctypes
import re
import runpy
from pathlib import Path
from typing import Any

SCALARS = {"int64_t": "c_int64", "uint64_t": "c_uint64", "double": "c_double"}
POINTER = "c_uint64"  # Python passes addresses as integers
SOURCES_MODULE = Path(__file__).parent / "src/stoker/backends/cpu/sources.py"

_DEFINITION = re.compile(
    r"struct (?P<struct>\w+) \{(?P<fields>[^}]*)\};"
    r"|enum class (?P<enum>\w+) : int64_t \{(?P<names>[^}]*)\};"
    r"|constexpr int64_t (?P<constants>[^;]*);"
)
_FIELDS = re.compile(r"(?:const )?(\w+)([\s*]+(?:const\W+)?)(.*)", re.DOTALL)


def python_source(header: str) -> str:
    """A class for each struct, a dict for each enum, and the constants, as `SLOT_FLOATS`."""
    lines = ['"""Written by the build from `kernels/abi.h`, which says what these mean."""', ""]
    lines += ["from ctypes import Structure, c_double, c_int64, c_uint64", ""]
    types = dict(SCALARS)
    for found in _DEFINITION.finditer(re.sub("//.*", "", header)):
        if name := found["struct"]:
            fields = (each for line in found["fields"].split(";") for each in _fields(line, types))
            lines += [f"class {name}(Structure):", f"    _fields_ = [{', '.join(fields)}]"]
            types[name] = name
        elif name := found["enum"]:
            numbers = {each: n for n, each in enumerate(re.findall(r"\w+", found["names"]))}
            lines.append(f"{_shouted(name)} = {numbers}")
            types[name] = SCALARS["int64_t"]
        else:
            constants = re.sub(r"\bk([A-Z]\w*)", lambda k: _shouted(k[1]), found["constants"])
            lines += map(str.strip, constants.split(","))
    kinds = (f"{name}: KIND[{_shouted(name[:-2]).lower()!r}]" for name in types if _is_op(name))
    return "\n".join([*lines, f"KIND_OF = {{{', '.join(kinds)}}}", ""])


def layout_checks(source: str) -> str:
    """C++ that compiles only if every struct is laid out as that module has it.

    It also defines the checksum of the sources, by which a checkout knows its own library.
    """
    module: dict[str, Any] = {}
    exec(source, module)
    lines = ["#include <stddef.h>", '#include "abi.h"', "using namespace stoker;"]
    for name, struct in module.items():
        if fields := getattr(struct, "_fields_", None):
            lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});")
            offsets = {field: getattr(struct, field).offset for field, _ in fields}
            lines += (f"static_assert(offsetof({name}, {f}) == {at});" for f, at in offsets.items())
    checksum = runpy.run_path(str(SOURCES_MODULE))["checksum"]()
    exported = 'extern "C" __attribute__((visibility("default")))'
    return "\n".join([*lines, f"{exported} const uint64_t stoker_checksum = {checksum};", ""])


def _fields(declaration: str, types: dict[str, str]) -> list[str]:
    """Of one declaration, such as `const float *weight, *bias`: all pointers, or none."""
    if not (found := _FIELDS.fullmatch(declaration.strip())):
        return []
    kind = POINTER if "*" in found[2] else types[found[1]]
    return [f"({name!r}, {kind})" for name in re.findall(r"\w+", found[3])]


def _is_op(name: str) -> bool:
    return name.endswith("Op") and name != "Op"


def _shouted(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).upper()
