"""From a structural tag to Lark."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from stoker.sampling_params import StructuredOutputsParams
from stoker.text.structured.gbnf import from_gbnf
from stoker.text.structured.json_value import json_writer
from stoker.text.structured.schema.bare import ANY_TEXT, nesting_type
from stoker.text.structured.schema.inline import check_inline_schemas
from stoker.text.structured.schema.limits import Budget
from stoker.text.structured.schema.numerals import has_terminal
from stoker.text.structured.schema.rules import Rules
from stoker.text.structured.schema.shapes import Number
from stoker.text.structured.schema.strings import first_bytes, quoted
from stoker.text.structured.tags import formats as f
from stoker.text.structured.tags.lexemes import EMPTY, Lexemes, Part, Ways
from stoker.text.tokenizer import Tokenizer

_MAX_DEPTH = 32
_MANY_ISLANDS = 16
_STEPS_FOR_A_FORMAT = 50
_STEPS_FOR_A_LEAF = 200
_CHARACTERS_IN_A_STEP = 100
_OPENERS = {"array": '"["', "object": '"{"', None: "/[-0-9]/"}

Leaf = f.JsonSchema | f.Regex | f.Gbnf


def tag_source(
    given: Any, structure: StructuredOutputsParams, tokenizer: Tokenizer, budget: Budget
) -> str:
    """The grammar of a structural tag. Raises `ValueError`."""
    return _Writer(structure, tokenizer, budget).source(f.read_format(given))


class _Writer:
    """Each method takes what comes `after` its format, and returns the ways from its start.

    `ends` are those of the nearest tag around it, which its free text may not hold.
    """

    def __init__(
        self, structure: StructuredOutputsParams, tokenizer: Tokenizer, budget: Budget
    ) -> None:
        self._structure, self._budget = structure, budget
        self._rules = Rules()
        self._lexemes = Lexemes(self._rules, budget)
        self._added = tokenizer.added_tokens
        self._spellings = frozenset(self._added.values())
        self._special = {self._added[each]: each for each in tokenizer.special_ids}
        spellings = sorted(filter(None, self._special), key=len, reverse=True)
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        self._leaves: dict[int, list[tuple[str, str]]] = {}
        self._depth = 0
        self._has_tokens = False

    def source(self, whole: f.Format) -> str:
        lark = self._lexemes.source(self._format(whole, (), self._lexemes.end))
        # llguidance panics if it has to force a token while a lexeme is still open.
        return lark + '\n%llguidance {"no_forcing": true}' * self._has_tokens

    def _format(self, form: f.Format, ends: Sequence[str], after: Ways) -> Ways:
        self._budget.spend(_STEPS_FOR_A_FORMAT)
        if self._depth == _MAX_DEPTH:
            raise ValueError(f"its formats are nested more than {_MAX_DEPTH} deep")
        self._depth += 1
        ways = self._ways(form, ends, after)
        self._depth -= 1
        return ways

    def _ways(self, form: f.Format, ends: Sequence[str], after: Ways) -> Ways:
        lexemes = self._lexemes

        def part(inner: f.Format) -> Part:
            return partial(self._format, inner, ends)

        match form:
            case f.AnyText(max_tokens=int()) | f.AnyTokens(max_tokens=int()):
                raise ValueError("max_tokens of a format cannot be enforced; use max_chars")
            case f.ConstString():
                return self._literal(form.value, after)
            case f.Token():
                return self._literal(self._spelling(form.token), after)
            case f.AnyText():
                return lexemes.text(self._free([*form.excludes, *ends], form.max_chars), after)
            case f.AnyTokens():
                excludes = map(self._spelling, form.exclude_tokens)
                return lexemes.text(self._free([*excludes, *ends]), after)
            case f.JsonSchema() | f.Regex() | f.Gbnf():
                return lexemes.either(
                    lexemes.island(each, opener, after) if opener else lexemes.text(each, after)
                    for each, opener in self._leaf(form)
                )
            case f.Series():
                for element in reversed(form.elements):
                    after = part(element)(after)
                return after
            case f.Or():
                return lexemes.either(part(element)(after) for element in form.elements)
            case f.Maybe():
                return lexemes.either([part(form.content)(after), after])
            case f.Plus() | f.Star():
                least = int(isinstance(form, f.Plus))
                return lexemes.repeated(part(form.content), least, None, after)
            case f.Repeat():
                if 0 <= form.max < form.min:
                    raise ValueError(f"a repeat has a min of {form.min}, above its max")
                most = None if form.max == -1 else form.max
                return lexemes.repeated(part(form.content), form.min, most, after)
            case f.Tag():
                return self._literal(self._marker(form.begin), self._body(form, after))
            case f.TagsWithSeparator():
                return self._separated(form, after)
            case f.TriggeredTags():
                return self._triggered(form, form.triggers, [*form.excludes, *ends], after)
            case f.TokenTriggeredTags():
                triggers = [*map(self._spelling, form.trigger_tokens)]
                stops = [*map(self._spelling, form.exclude_tokens), *ends]
                return self._triggered(form, triggers, stops, after)
            case f.Dispatch():
                branches = [(trigger, "", part(inner)) for trigger, inner in form.rules]
                return self._dispatch(branches, form.excludes, form.loop, after)
            case f.TokenDispatch():
                branches = [(self._spelling(token), "", part(inner)) for token, inner in form.rules]
                stops = [*map(self._spelling, form.exclude_tokens)]
                return self._dispatch(branches, stops, form.loop, after)

    def _body(self, tag: f.Tag, after: Ways) -> Ways:
        """All of a tag but its `begin`."""
        ends = tag.end if isinstance(tag.end, list) else [self._marker(tag.end)]
        after = self._lexemes.either(self._literal(end, after) for end in ends)
        return self._format(tag.content, [*filter(None, ends)], after)

    def _separated(self, form: f.TagsWithSeparator, after: Ways) -> Ways:
        one, more = partial(self._format, f.Or([*form.tags]), ()), after
        if not form.stop_after_first:
            more = self._lexemes.repeated(
                lambda rest: self._literal(form.separator, one(rest)), 0, None, after
            )
        return self._lexemes.either([one(more), {} if form.at_least_one else after])

    def _triggered(
        self,
        form: f.TriggeredTags | f.TokenTriggeredTags,
        triggers: Sequence[str],
        excludes: Sequence[str],
        after: Ways,
    ) -> Ways:
        branches: list[tuple[str, str, Part]] = []
        for tag in form.tags:
            self._budget.spend(len(triggers))
            begin = self._marker(tag.begin)
            if not (trigger := min(filter(begin.startswith, triggers), key=len, default="")):
                raise ValueError(f"no trigger is a beginning of {begin!r:.80}")
            for token in self._special_pattern.finditer(begin):
                if token.start() < len(trigger) < token.end():  # which cannot be written in parts
                    trigger = begin[: token.end()]
            branches.append((trigger, begin.removeprefix(trigger), partial(self._body, tag)))
        if not (form.at_least_one and form.stop_after_first):
            loops = not form.stop_after_first
            after = self._dispatch(branches, [*triggers, *excludes], loops, after)
        return self._format(f.Or([*form.tags]), (), after) if form.at_least_one else after

    def _dispatch(
        self,
        branches: Sequence[tuple[str, str, Part]],
        excludes: Sequence[str],
        loops: bool,
        after: Ways,
    ) -> Ways:
        """Free text, in which each trigger opens its branch: a literal, and then a part."""
        lexemes, triggers = self._lexemes, dict.fromkeys(trigger for trigger, *_ in branches)
        stops = [*(triggers | dict.fromkeys(excludes))]
        free = self._free(stops)
        leads = {trigger: self._lead(free, stops, trigger) for trigger in triggers}

        def opened(trigger: str, options: list[Ways]) -> Ways:
            ways = lexemes.either(options)
            if len(ways) > _MANY_ISLANDS:  # or each would have a copy of the free text to follow
                ways = lexemes.island(EMPTY, "/(?s:.)/", ways)
            return lexemes.text(leads[trigger], self._literal(trigger, ways))

        def one(rest: Ways) -> Ways:
            found: dict[str, list[Ways]] = {trigger: [] for trigger in triggers}
            for trigger, literal, part in branches:
                found[trigger].append(self._literal(literal, part(rest)))
            return lexemes.either(opened(*each) for each in found.items())

        last = lexemes.text(free, after)
        return lexemes.repeated(one, 0, None, last) if loops else lexemes.either([one(after), last])

    def _lead(self, free: str, stops: Sequence[str], trigger: str) -> str:
        """The free text before a trigger. No stop begins in it and ends within the trigger."""
        self._budget.spend(len(stops))
        starts: list[str] = []
        for stop in (each for each in stops if each.find(trigger[0], 1) > 0):
            self._budget.spend(len(stop) + len(stop) ** 2 // _CHARACTERS_IN_A_STEP)
            starts += (stop[:x] for x in range(1, len(stop)) if trigger.startswith(stop[x:], 0, -1))
        endings = " | ".join(map(quoted, starts))
        return self._rules.terminal(f"{free} & ~({ANY_TEXT} ({endings}))") if starts else free

    def _free(self, excludes: Iterable[str], most: int | None = None) -> str:
        text = ANY_TEXT if most is None else f"/(?s:.{{0,{most}}})/"
        stops = " | ".join(map(quoted, dict.fromkeys(excludes)))
        self._budget.spend(len(stops) // 4)
        return self._rules.terminal(text + (stops and f" & ~({ANY_TEXT} ({stops}) {ANY_TEXT})"))

    def _literal(self, text: str, after: Ways) -> Ways:
        """Where it spells a special token, it is that token."""
        for piece in reversed(self._special_pattern.split(text)):
            self._budget.spend(1 + len(piece) // _CHARACTERS_IN_A_STEP)
            if piece in self._special:
                self._has_tokens = True
                after = self._lexemes.island(f"<[{self._special[piece]}]>", "", after)
            elif piece:
                after = self._lexemes.text(quoted(piece), after)
        return after

    def _marker(self, marker: str | f.Token) -> str:
        return marker if isinstance(marker, str) else self._spelling(marker.token)

    def _spelling(self, token: f.TokenName) -> str:
        self._budget.spend()
        spelling = self._added.get(token) if isinstance(token, int) else token
        if not spelling or spelling not in self._spellings:
            raise ValueError(f"the token {token!r:.80} is not an added one; give it as a string")
        return spelling

    def _leaf(self, form: Leaf) -> list[tuple[str, str]]:
        """Its options: terminals, and rules with their openers. A repeat asks more than once."""
        if id(form) not in self._leaves:
            self._budget.spend(_STEPS_FOR_A_LEAF)
            match form:
                case f.JsonSchema():
                    options = self._json(form)
                case f.Regex():
                    options = [(self._regex(form.pattern), "")]
                case f.Gbnf():
                    options = [self._gbnf(form)]
            self._leaves[id(form)] = options
        return self._leaves[id(form)]

    def _json(self, form: f.JsonSchema) -> list[tuple[str, str]]:
        if form.style != "json":
            raise ValueError(f"the style {form.style!r:.80} cannot be enforced; send tools instead")
        if form.excludes:
            raise ValueError("excludes of a json_schema cannot be enforced; use a pattern")
        options = self._structure
        if (most := form.max_whitespace_cnt) is not None:
            options = replace(options, whitespace_pattern=rf"[ \n\t]{{0,{most}}}")
        writer = json_writer(
            form.json_schema, options, self._rules, self._budget, keeps_order=not form.any_order
        )
        found, is_closed = [], options.disable_additional_properties
        for each in writer.forms.of(writer.forms.root, closed=bool(is_closed)):
            if nesting_type(each) or (isinstance(each, Number) and not has_terminal(each)):
                found.append(
                    (self._rules.rule(writer.one_of([each])), _OPENERS[nesting_type(each)])
                )
            else:
                found.append((self._rules.terminal(writer.one_of([each])), ""))
        return found

    def _regex(self, pattern: str) -> str:
        if not pattern:
            return EMPTY
        if problem := LLMatcher.validate_grammar(LLMatcher.grammar_from_regex(pattern)):
            raise ValueError(f"{problem:.400}")
        return self._rules.terminal(f"/{regex_to_lark(pattern, 'dw')}/")

    def _gbnf(self, form: f.Gbnf) -> tuple[str, str]:
        self._budget.spend(len(form.grammar))
        root, definitions = from_gbnf(form.grammar, f"{self._rules.new_name()}g")
        check_inline_schemas(definitions, self._budget)
        self._rules.define(*definitions.strip().split(":", 1))
        if root.isupper():
            return root, ""
        firsts = first_bytes(f"start: {root}\n{definitions}")
        codes = [rf"\x{x:02x}" if x < 0x80 else r"\x80-\x{10ffff}" for x in firsts]
        return root, rf"/[{''.join(dict.fromkeys(codes))}[^\s\S]]/"
