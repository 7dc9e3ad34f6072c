"""What chat templates expect beyond plain Jinja, and how one is run. Slow to import."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from stoker.text.templates.control_tokens import NONE, ControlTokens
from stoker.text.templates.jinja.budget import CURRENT, Budget
from stoker.text.templates.jinja.literals import Literals
from stoker.text.templates.jinja.sandbox import Sandbox, metered

_MAX_DATE_PATTERN = 1024  # each character can ask for a kilobyte of padding
_LONE_ESCAPE = re.compile(r"\\\\|\\u(d[89ab]..)(?!\\ud[c-f])")  # the first case skips a backslash


@dataclass(frozen=True)
class CompiledTemplate:
    """A chat template that is ready to render within a budget."""

    template: Template
    literals: Literals
    reads_parts: bool  # it knows the list form of a message's content

    def render(self, variables: Mapping[str, Any], **others: Any) -> str:
        """The rendered text. Raises `OverBudget`, or whatever the template runs into."""
        given = {**variables, **others}
        token = CURRENT.set(Budget(given))
        try:
            return self.literals.settle(self.template.render(given))
        finally:
            CURRENT.reset(token)


@lru_cache(maxsize=16)
def compile_template(source: str, controls: ControlTokens = NONE) -> CompiledTemplate:
    """Compiles a template. It will mark those of the `controls` that it writes itself."""
    tree = _ENVIRONMENT.parse(source)
    reads_parts = _reads_parts(tree)
    literals = Literals(tree, controls)
    template = _ENVIRONMENT.from_string(metered(tree, _ENVIRONMENT))
    return CompiledTemplate(template, literals, reads_parts)


def _reads_parts(tree: nodes.Template) -> bool:
    """Whether it loops over a content, or takes a part's text with no test for a string."""
    if any(_is_content(loop.iter) for loop in tree.find_all(nodes.For)):
        return True
    if any(_is_content(test.node) for test in tree.find_all(nodes.Test)):
        return False
    return any(map(_is_text_of_part, tree.find_all((nodes.Getattr, nodes.Getitem))))


def _is_text_of_part(node: nodes.Node) -> bool:
    match node:
        case (
            nodes.Getattr(node=nodes.Getitem(node=whole), attr="text")
            | nodes.Getitem(node=nodes.Getitem(node=whole), arg=nodes.Const(value="text"))
        ):
            return _is_content(whole)
    return False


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
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. Jinja's own escapes HTML and sorts keys, unlike any training data."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    is_spaced = indent or separators is not None
    text = _spaced_json(encoder, value, indent) if is_spaced else encoder.encode(value)
    if ensure_ascii:  # a marked token stays one
        return _LONE_ESCAPE.sub(lambda x: chr(int(x[1], 16)) if x[1] else x[0], text)
    return text


def _spaced_json(encoder: json.JSONEncoder, value: object, indent: int | str | None) -> str:
    budget, length, pieces = CURRENT.get(), 0, []
    budget.allow(indent if isinstance(indent, int) else 0)
    for piece in encoder.iterencode(value):  # its spacing is written once for each item and level
        budget.allow(length := length + len(piece))
        pieces.append(piece)
    return "".join(pieces)


def _now(pattern: str) -> str:
    if len(pattern) > _MAX_DATE_PATTERN:
        _refuse("the pattern of strftime_now is too long")
    return datetime.now().strftime(pattern)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


_ENVIRONMENT = Sandbox(
    {"tojson": _to_json},
    trim_blocks=True,
    lstrip_blocks=True,
    extensions=[loopcontrols, _GenerationTag],
)
_ENVIRONMENT.globals |= {"raise_exception": _refuse, "strftime_now": _now}
