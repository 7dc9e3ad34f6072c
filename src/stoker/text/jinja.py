"""The sandboxed Jinja dialect that chat templates are written in. Slow to import."""

from __future__ import annotations

import json
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


@dataclass(frozen=True)
class CompiledTemplate:
    template: Template
    reads_parts: bool  # it loops over a message's content, so it knows the list form


@lru_cache(maxsize=16)
def compile_template(source: str) -> CompiledTemplate:
    tree = _ENVIRONMENT.parse(source)
    reads_parts = any(_is_content(loop.iter) for loop in tree.find_all(nodes.For))
    return CompiledTemplate(_ENVIRONMENT.from_string(tree), reads_parts)


def _is_content(node: nodes.Node | None) -> bool:
    match node:
        case nodes.Filter(node=inner):
            return _is_content(inner)
        case (
            nodes.Name(name="content")
            | nodes.Getattr(attr="content")
            | nodes.Getitem(arg=nodes.Const(value="content"))
        ):
            return True
    return False


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for trainers. Here it only renders them."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        parser.stream.skip()
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return encoder.encode(value)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
