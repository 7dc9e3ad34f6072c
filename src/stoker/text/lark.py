"""Writing the grammar of tool calls in llguidance's Lark. Slow to import."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from stoker.text.grammar_source import MAX_CHARACTERS, WHITE_SPACE, quoted
from stoker.text.marks import Marks
from stoker.text.tools import Schema, ToolUse, branches, properties, self_contained

_NUM_BITS = 64  # of a rule's parameter, which remembers the properties that have been written
_ANY_TEXT = "/(?s:.*)/"
# Keywords that only llguidance's own compiler of JSON could enforce.
_JSON_ONLY = frozenset(
    """allOf not if format uniqueItems contains minItems maxItems prefixItems patternProperties
    propertyNames minProperties maxProperties dependentRequired dependentSchemas""".split()  # noqa: SIM905
)


class Lark:
    """Each method returns an expression. `SPACE` is the white space that JSON may have."""

    def __init__(self, marks: Marks, *, checks_parts: bool = False) -> None:
        """`checks_parts` finds and loosens what would not compile, at thrice the cost."""
        self.marks = marks
        self._checks_parts = checks_parts
        self.loosened: dict[str, str] = {}  # by tool, why its schema is not enforced in full
        self._tool = ""
        self._root: Schema = {}
        self._lines = [f"SPACE: /{WHITE_SPACE}/"]
        self._size = 0
        self._names: dict[object, str] = {}
        self._num_names = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def each_tool(self, tools: ToolUse, call: Callable[[str], str]) -> str:
        """One of the tools. While `call` runs, references are to that tool's schema."""
        options = []
        for name, schema in tools.schemas.items():
            self._tool, self._root = name, schema
            options.append(call(name))
        return self.rule(" | ".join(options))

    def rule(self, body: str, options: str = "") -> str:
        return self._once((body, options), lambda: body, options)

    def recursive(self, schema: object, body: Callable[[], str]) -> str:
        """A rule for a part of the tool's schema, which may come to need itself."""
        return self._once((self._tool, json.dumps(schema), "recursive"), body)

    def markup(self, text: str) -> str:
        parts = self.marks.split(self.marks.mark(text))
        return " ".join(f"<[{each}]>" if isinstance(each, int) else quoted(each) for each in parts)

    def text(self, text: str) -> str:
        return quoted(text)

    def branches(self, schema: object) -> list[Schema]:
        return branches(schema, self._root)

    def objects(self) -> list[Schema]:
        """The alternatives for the tool's arguments."""
        found = [each for each in self.branches(self._root) if each["type"] == "object"]
        return found or [{"type": "object"}]

    def json_arguments(self) -> str:
        """llguidance wants properties in the schema's order, but models have their own."""
        options = []
        for schema in self.objects():
            named, _, others = properties(schema)
            if others is not None or len(named) > _NUM_BITS:
                options.append(self.json(schema))
            else:
                members = self.members(schema, self._json_member, '"," SPACE?')
                options.append(f'"{{" SPACE? {members} SPACE? "}}"')
        return self.rule(" | ".join(options))

    def json(self, schema: object) -> str:
        """As much of the schema as llguidance can enforce."""
        whole = self_contained(schema, self._root)
        return self._once(json.dumps(whole), lambda: self._best_json(whole, schema))

    def members(
        self, schema: Schema, member: Callable[[str | None, Any], str], separator: str = ""
    ) -> str:
        """An object's properties in any order, each once. `member` gets None for any name."""
        named, required, others = properties(schema)
        self.note_unenforced(schema)
        names = list(dict.fromkeys([*required, *named]))
        some, more = self._new_name(), self._new_name()
        options = [
            f"{self.rule(member(name, named[name]))} {more}::"
            + (f"set_bit({bit}) %if bit_clear({bit})" if bit < _NUM_BITS else "_")
            for bit, name in enumerate(names)
        ]
        if others is not None:
            options.append(f"{self.rule(member(None, others))} {more}::_")
        if not options:
            return '""'
        if len(required) > _NUM_BITS:
            self._loosen(f"it requires more than {_NUM_BITS} properties")
        may_end = f" %if is_ones([0:{min(len(required), _NUM_BITS)}])" if required else ""
        can_run_out = others is None and len(names) <= _NUM_BITS
        may_go_on = f" %if not(is_ones([0:{len(names)}]))" if can_run_out else ""
        between = separator and self.rule(separator)
        self._add(f"{some}::_ : " + "\n  | ".join(options))
        self._add(f'{more}::_ : ""{may_end}\n  | {between} {some}::_{may_go_on}')
        return self.rule(f"{some}::0x0") + ("" if required else "?")

    def bare_text(self, schema: Schema, end: str) -> str:
        """A terminal for a string that is written with no quotes or escapes, up to `end`."""
        if "enum" in schema and isinstance(schema["enum"], list):
            return f"({' | '.join(map(quoted, schema['enum']))})"
        self.note_unenforced(schema)
        parts = []
        if schema.keys() & {"minLength", "maxLength"}:
            least, most = schema.get("minLength", 0), schema.get("maxLength", "")
            if isinstance(least, int) and (isinstance(most, int) or most == ""):
                parts.append(f"/(?s:.{{{least},{most}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            before = "" if pattern.startswith("^") else _ANY_TEXT
            after = "" if pattern.endswith("$") else _ANY_TEXT
            inner = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
            parts.append(f"({before} /{inner}/ {after})")
        if not parts:
            return _ANY_TEXT
        terminal = f"({' & '.join(parts)} & ~({_ANY_TEXT} {quoted(end)} {_ANY_TEXT}))"
        return terminal if self._compiles(f"start: TEXT\nTEXT: {terminal}") else _ANY_TEXT

    def terminal(self, body: str, *, lazy: bool) -> str:
        """A lazy one ends with its first match."""
        name = self._new_name().upper()
        if (known := self._names.setdefault((body, "terminal", None), name)) == name:
            self._add(f"{name}: {body}")
        return self.rule(known, "[lazy]" if lazy else "")

    def note_unenforced(self, schema: Schema) -> None:
        if keywords := sorted(schema.keys() & _JSON_ONLY):
            self._loosen(f"{', '.join(keywords)} cannot be enforced there")

    def _json_member(self, name: str | None, schema: object) -> str:
        return f'{quoted(quoted(name or ""))} ":" " "? {self.json(schema)}'

    def _best_json(self, whole: Schema, schema: object) -> str:
        exact = {"whitespace_pattern": WHITE_SPACE}
        lenient = exact | {"lenient": True, "coerce_one_of": True}
        for options in (exact, lenient):
            body = f"%json {json.dumps(whole | {'x-guidance': options})}"
            if len(body) > MAX_CHARACTERS:
                raise ValueError("the schemas are too large")
            if self._compiles(f"start: {body}"):
                return body
        types = list(dict.fromkeys(each["type"] for each in self.branches(schema)))
        return f"%json {json.dumps({'type': types, 'x-guidance': exact})}"

    def _compiles(self, part: str) -> bool:
        if problem := self._checks_parts and LLMatcher.validate_grammar(part):
            self._loosen(problem)
        return not problem

    def _loosen(self, why: str) -> None:
        self.loosened.setdefault(self._tool, why.strip().partition("\n")[0][:200])

    def _once(self, key: object, body: Callable[[], str], options: str = "") -> str:
        if key not in self._names:
            name = self._names[key] = self._new_name()
            self._add(f"{name}{options}: {body()}")
        return self._names[key]

    def _new_name(self) -> str:
        self._num_names += 1
        return f"r{self._num_names}"

    def _add(self, line: str) -> None:
        self._lines.append(line)
        self._size += len(line)
        if self._size > MAX_CHARACTERS:
            raise ValueError("the schemas are too large")
