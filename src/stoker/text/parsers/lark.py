"""Writing the grammar of tool calls in llguidance's Lark. Slow to import."""

from __future__ import annotations

import json
from collections.abc import Callable, Set

from stoker.text.parsers.cursor import MarkerTokens
from stoker.text.parsers.tools import Schema, StrictToolError, ToolChoice, argument_types
from stoker.text.structured.json_value import WHITE_SPACE
from stoker.text.structured.schema.bare import (
    ANY_TEXT,
    bare_text,
    limited_types,
    nesting_type,
    scalars_terminal,
    texts_of,
)
from stoker.text.structured.schema.clashes import log_clashes, without_clashes
from stoker.text.structured.schema.document import Node
from stoker.text.structured.schema.forms import Form, Forms, Members, Text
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
    """Builds a Lark grammar. Each method returns an expression.

    `SPACE` is JSON's white space, and `GAP` what may stand between tags.
    """

    def __init__(self, marks: MarkerTokens, tools: ToolChoice, budget: Budget) -> None:
        self.marks, self.tools = marks, tools
        self.loosened: dict[str, dict[str, None]] = {}  # by tool, what is not enforced, in order
        self._budget = budget
        self._may_force = True
        self.rules = Rules()
        self.rules.define("SPACE", f"/{WHITE_SPACE}/")
        self.rules.define("GAP", r'SPACE | "\n\n"')
        self.json = Json(self.rules)
        self._json_layout = json_layout(self.rules, WHITE_SPACE, is_closed=False)

    def source(self, start: str) -> str:
        options = "" if self._may_force else '\n%llguidance {"no_forcing": true}'
        return self.rules.source(start) + options

    def each_tool(self, call: Callable[[], str]) -> str:
        """One of the tools. While `call` runs, it is `tool`, and the methods below are about it."""
        options = []
        for name, schema in self.tools.schemas.items():
            mark = self.rules.mark()
            try:
                self._take_up(name, schema, self._budget, is_strict=name in self.tools.strict)
                options.append(call())
            except (ValueError, RecursionError) as error:
                why = "it is nested too deeply" if isinstance(error, RecursionError) else error
                if name in self.tools.strict:
                    raise StrictToolError(name, why) from None
                self.rules.forget_since(mark)
                self._take_up(name, {}, Budget(), is_strict=False)
                options.append(call())
                self.loosened[name] = {f"none of it can be enforced: {why}": None}
        return self.rule(" | ".join(options))

    def rule(self, body: str) -> str:
        return self.rules.rule(body)

    def terminal(self, body: str, *, lazy: bool) -> str:
        """A lazy one ends with its first match."""
        return self.rules.rule(self.rules.terminal(body), "[lazy]" if lazy else "")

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
        return self.rules.terminal(f"{before} {quoted(mark)} {after}")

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
            some = self.rules.in_any_order(listing, comma)
            options.append(f"{some}{'?' * listing.may_be_empty}" if some else '""')
        return self.rule(" | ".join(options))

    def value(self, node: Node, spelling: Spelling, any_text: str) -> str:
        """An argument's value. `any_text` is what it is where it may be any string."""
        writer, forms = self._writer(spelling), self.forms.of(node, closed=True)
        options = (any_text if each == String() else writer.one_of([each]) for each in forms)
        return self.rule(" | ".join(options))

    def bare_key(self, key: Key, syntax: str) -> str:
        """`syntax` is a terminal for the keys that can be read back."""
        if isinstance(key, str):
            return quoted(key)
        return self.rules.terminal(f"{syntax} & {bare_text(key, '')}")

    def bare_text(self, text: Text, end: str) -> str:
        """A terminal for a string that is written with no quotes or escapes, up to `end`."""
        return bare_text(text, end)

    def not_from(self, text: str, start: str) -> str:
        """Such a terminal, less the strings that begin with `start`."""
        return f"({text} & ~({quoted(start)} {ANY_TEXT}))"

    def ended(self, text: str, end: str) -> str:
        """Such a terminal and its end. Where that holds a token, only the token ends it."""
        head, *rest = self.marks.split(self.marks.mark(end))
        if isinstance(head, str) and not rest:
            return self.terminal(f"{text} {quoted(end)}", lazy=True)
        head = head if isinstance(head, str) else ""
        body = self.terminal(f"{text} {self.markup(head)}", lazy=False)
        return f"{body} {self.end(end.removeprefix(head))}"

    def end(self, text: str) -> str:
        """The markup right after a value.

        llguidance panics if it has to force a token while a lexeme that cannot go on is still
        open, as after the 3 of an integer up to 9. So such a grammar forces nothing.
        """
        self._may_force &= not text.startswith(tuple(self.marks.of))
        return self.markup(text)

    def is_any_text(self, text: Text) -> bool:
        return text == String()

    def argument_types(self, key: Key) -> set[str]:
        """Those that a parser of bare values will try."""
        name = key if isinstance(key, str) else None
        return argument_types(self.schema, name, self.budget.spend)

    def bare_value(
        self, node: Node, end: str, read_as: Set[str], constants: Constants, nested: Spelling
    ) -> tuple[str, str]:
        """For a parser that tries the types `read_as`, and a string last.

        Returns a terminal and a rule, of which one may be empty. A lexer never goes back, so all
        that can begin as a string does is in the terminal.
        """
        forms = self.forms.of(node, closed=nested is not self.json)
        if "string" not in read_as:
            values = [x for each in forms if isinstance(each, Values) for x in each.all]
            own = [quoted(x) for each in values for x in bare_spellings(each, constants)]
            return "", self.rule(" | ".join([self._writer(nested).one_of(forms), *own]))
        reserved = {"array", "object"} & set(read_as)
        if String() in forms:
            limited = limited_types(forms, read_as)
            reserved = set(limited) if self._is_strict else set()
            if limited and not self._is_strict:
                self._leave(f"the {limited[0]}", node)
        nesting = [each for each in forms if nesting_type(each) in reserved]
        if nested is self.json:  # the parser looks for the end before it looks at the text
            nested = self._json_without.setdefault(end, Json(self.rules, without=end))
        rule = self.rule(self._writer(nested).one_of(nesting)) if nesting else ""
        return self.scalars(node, forms, end, read_as, reserved, constants), rule

    def scalars(
        self,
        node: Node,
        forms: list[Form],
        end: str,
        read_as: Set[str],
        reserved: Set[str] = frozenset(),
        constants: Constants = lambda value: [json.dumps(value), repr(value)],
    ) -> str:
        """The terminal of `bare_value`."""
        if any(isinstance(each, Number) and not has_terminal(each) for each in forms):
            self._leave("multipleOf", node)
        return scalars_terminal(forms, end, read_as, reserved, constants)

    def strings_and_others(self, node: Node, end: str) -> tuple[str, str]:
        """A terminal for bare strings, and a rule for the JSON of the rest. One may be empty."""
        forms = self.forms.of(node, closed=False)
        values = [x for each in forms if isinstance(each, Values) for x in each.all]
        others: list[Form] = [each for each in forms if not isinstance(each, String | Values)]
        others += [Values.of(rest)] if (rest := [x for x in values if type(x) is not str]) else []
        text = " | ".join(bare_text(each, end) for each in texts_of(forms))
        rule = self.rule(self._writer(self.json).one_of(others)) if others else ""
        return text and f"({text})", rule

    def _leave(self, keyword: str, node: Node) -> None:
        path = node[0].path if node else "#"
        self._normaliser.leave(keyword, path, "it cannot be told from a string in this format")

    def _take_up(self, name: str, schema: Schema, budget: Budget, *, is_strict: bool) -> None:
        def leave(why: str) -> None:
            if is_strict:
                raise ValueError(why)
            self.loosened.setdefault(name, {})[why] = None

        budget.next_schema()
        self.tool, self.schema, self.budget, self._is_strict = name, schema, budget, is_strict
        normaliser = Normaliser(schema, budget, leave)
        self._normaliser = normaliser if is_strict else without_clashes(normaliser)
        self.forms = forms = Forms(self._normaliser)
        if not forms.is_possible(forms.root):
            raise ValueError(f"{forms.dead_end()} cannot be enforced: no arguments satisfy it")
        if is_strict:
            log_clashes(normaliser)
        self._writers: dict[Spelling, Writer] = {}
        self._json_without: dict[str, Json] = {}

    def _writer(self, spelling: Spelling) -> Writer:
        if spelling not in self._writers:
            layout = self._json_layout if isinstance(spelling, Json) else Layout()
            self._writers[spelling] = Writer(self.rules, self.forms, spelling, layout)
        return self._writers[spelling]

    def _objects(self) -> list[Members]:
        """A model that invents an argument helps nobody, so others must be allowed expressly."""
        forms, root = self.forms, self.forms.root
        if found := [each for each in forms.of(root, closed=True) if isinstance(each, Members)]:
            return found
        raise ValueError("type at # cannot be enforced: no arguments satisfy it")
