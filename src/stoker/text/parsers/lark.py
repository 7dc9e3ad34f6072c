"""Writing the grammar of tool calls in llguidance's Lark. Slow to import."""

from __future__ import annotations

from collections.abc import Callable, Set

from stoker.text.parsers.cursor import MarkerTokens
from stoker.text.parsers.tools import Schema, StrictToolError, ToolChoice, argument_types
from stoker.text.structured.grammar_source import WHITE_SPACE
from stoker.text.structured.schema.bare import (
    bare_text,
    limited_types,
    nesting_type,
    scalars_terminal,
)
from stoker.text.structured.schema.clashes import log_clashes, without_clashes
from stoker.text.structured.schema.document import Node
from stoker.text.structured.schema.forms import Forms, Members, Text
from stoker.text.structured.schema.limits import Budget
from stoker.text.structured.schema.normalise import Normaliser
from stoker.text.structured.schema.numerals import has_terminal
from stoker.text.structured.schema.rules import NUM_BITS, Rules
from stoker.text.structured.schema.shapes import Number, String, Values
from stoker.text.structured.schema.strings import quoted
from stoker.text.structured.schema.writer import (
    Constants,
    Json,
    Key,
    Layout,
    Spelling,
    Writer,
    bare_spellings,
    json_layout,
    members_of,
)


class Lark:
    """Builds a Lark grammar. Each method returns an expression; `SPACE` is JSON's white space."""

    def __init__(self, marks: MarkerTokens, budget: Budget) -> None:
        self.marks = marks
        self.loosened: dict[str, dict[str, None]] = {}  # by tool, what is not enforced, in order
        self._budget = budget
        self._rules = Rules()
        self._rules.define("SPACE", f"/{WHITE_SPACE}/")
        self.json = Json(self._rules)
        self._json_layout = json_layout(self._rules, WHITE_SPACE, is_closed=False)

    def source(self, start: str) -> str:
        return self._rules.source(start)

    def each_tool(self, tools: ToolChoice, call: Callable[[str], str]) -> str:
        """One of the tools. While `call` runs, the methods below are about that tool's schema."""
        options = []
        for name, schema in tools.schemas.items():
            mark = self._rules.mark()
            try:
                self._take_up(name, schema, self._budget, is_strict=name in tools.strict)
                options.append(call(name))
            except (ValueError, RecursionError) as error:
                why = "it is nested too deeply" if isinstance(error, RecursionError) else error
                if name in tools.strict:
                    raise StrictToolError(name, why) from None
                self._rules.forget_since(mark)
                self._take_up(name, {}, Budget(), is_strict=False)
                options.append(call(name))
                self.loosened[name] = {f"none of it can be enforced: {why}": None}
        return self.rule(" | ".join(options))

    def rule(self, body: str) -> str:
        return self._rules.rule(body)

    def terminal(self, body: str, *, lazy: bool) -> str:
        """A lazy one ends with its first match."""
        return self._rules.rule(self._rules.terminal(body), "[lazy]" if lazy else "")

    def markup(self, text: str) -> str:
        parts = self.marks.split(self.marks.mark(text))
        return " ".join(f"<[{each}]>" if isinstance(each, int) else quoted(each) for each in parts)

    def text(self, text: str) -> str:
        return quoted(text)

    def punctuation(self, mark: str) -> str:
        """One of JSON's, with its white space.

        A lexer takes the longest terminal, so a call that may begin as a structured answer does
        must be cut into the same ones.
        """
        before, after = "" if mark in "{[" else "SPACE?", "" if mark in "}]" else "SPACE?"
        return self._rules.terminal(f"{before} {quoted(mark)} {after}")

    def json_arguments(self) -> str:
        """Models have an order of their own for arguments, so any is allowed if it can be."""
        writer = self._writer(self.json)
        options = (writer.object(x, keeps_order=len(x.named) > NUM_BITS) for x in self._objects())
        return self.rule(" | ".join(options))

    def arguments(self, spelling: Spelling) -> str:
        """As one object, in a notation of the format's own."""
        return self.rule(self._writer(spelling).one_of(self._objects()))

    def each_argument(self, member: Callable[[Key, Node], str], comma: str = "") -> str:
        """In any order, with nothing around them."""
        options = []
        for each in self._objects():
            listing = members_of(each, member)
            some = self._rules.in_any_order(listing, comma)
            options.append(f"{some}{'?' * listing.may_be_empty}" if some else '""')
        return self.rule(" | ".join(options))

    def value(self, node: Node, spelling: Spelling, any_text: str) -> str:
        """An argument's value. `any_text` is what it is where it may be any string."""
        writer, forms = self._writer(spelling), self._forms.of(node, closed=True)
        options = (any_text if each == String() else writer.one_of([each]) for each in forms)
        return self.rule(" | ".join(options))

    def bare_key(self, key: Key, syntax: str) -> str:
        """`syntax` is a terminal for the keys that can be read back."""
        if isinstance(key, str):
            return quoted(key)
        return self._rules.terminal(f"{syntax} & {bare_text(key, '')}")

    def bare_text(self, text: Text, end: str) -> str:
        """A terminal for a string that is written with no quotes or escapes, up to `end`."""
        return bare_text(text, end)

    def is_any_text(self, text: Text) -> bool:
        return text == String()

    def argument_types(self, key: Key) -> set[str]:
        """Those that a parser of bare values will try."""
        name = key if isinstance(key, str) else None
        return argument_types(self._schema, name, self._normaliser.budget.spend)

    def bare_value(
        self, node: Node, end: str, read_as: Set[str], constants: Constants, nested: Spelling
    ) -> tuple[str, str]:
        """For a parser that tries the types `read_as`, and a string last.

        Returns a terminal and a rule, of which one may be empty. A lexer never goes back, so all
        that can begin as a string does is in the terminal.
        """
        forms = self._forms.of(node, closed=nested is not self.json)
        if "string" not in read_as:
            values = [x for each in forms if isinstance(each, Values) for x in each.all]
            own = [quoted(x) for each in values for x in bare_spellings(each, constants)]
            return "", self.rule(" | ".join([self._writer(nested).one_of(forms), *own]))
        path, why = node[0].path if node else "#", "it cannot be told from a string in this format"
        if any(isinstance(each, Number) and not has_terminal(each) for each in forms):
            self._normaliser.leave("multipleOf", path, why)
        reserved = {"array", "object"} & set(read_as)
        if String() in forms:
            limited = limited_types(forms, read_as)
            reserved = set(limited) if self._is_strict else set()
            if limited and not self._is_strict:
                self._normaliser.leave(f"the {limited[0]}", path, why)
        nesting = [each for each in forms if nesting_type(each) in reserved]
        rule = self.rule(self._writer(nested).one_of(nesting)) if nesting else ""
        return scalars_terminal(forms, end, read_as, reserved, constants), rule

    def _take_up(self, name: str, schema: Schema, budget: Budget, *, is_strict: bool) -> None:
        def leave(why: str) -> None:
            if is_strict:
                raise ValueError(why)
            self.loosened.setdefault(name, {})[why] = None

        budget.next_schema()
        self._schema, self._is_strict = schema, is_strict
        normaliser = Normaliser(schema, budget, leave)
        self._normaliser = normaliser if is_strict else without_clashes(normaliser)
        self._forms = forms = Forms(self._normaliser)
        if not forms.is_possible(forms.root):
            raise ValueError(f"{forms.dead_end()} cannot be enforced: no arguments satisfy it")
        if is_strict:
            log_clashes(normaliser)
        self._writers: dict[Spelling, Writer] = {}

    def _writer(self, spelling: Spelling) -> Writer:
        if spelling not in self._writers:
            layout = self._json_layout if spelling is self.json else Layout()
            self._writers[spelling] = Writer(self._rules, self._forms, spelling, layout)
        return self._writers[spelling]

    def _objects(self) -> list[Members]:
        """A model that invents an argument helps nobody, so others must be allowed expressly."""
        forms, root = self._forms, self._forms.root
        if found := [each for each in forms.of(root, closed=True) if isinstance(each, Members)]:
            return found
        raise ValueError("type at # cannot be enforced: no arguments satisfy it")
