"""Holding a reply to a grammar where it must be held: not while it thinks, or before a call."""

from __future__ import annotations

import json
import logging
from array import array
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from stoker.text.detokenizer import Detokenizer
from stoker.text.parsers.lark import Lark
from stoker.text.parsers.parser import (
    ParserConfig,
    Phase,
    PhaseChange,
    ReasoningFormat,
    ReplyParser,
)
from stoker.text.parsers.tools import StrictToolError
from stoker.text.structured.grammar import Grammar, GrammarConstraint, Vocabulary
from stoker.text.structured.schema.limits import Budget

logger = logging.getLogger("stoker")


def reply_grammar(
    vocabulary: Vocabulary, config: ParserConfig, structure: str | None, budget: Budget
) -> Grammar:
    """Compiles the grammar of a reply's calls and content. Raises `ValueError`.

    `structure` is the source of the content's grammar.

    An agent cannot fix the schemas of its tools, so unless a tool is strict, what cannot be
    enforced of it is only logged.
    """
    lark, tools = Lark(config.marks, config.tools, budget), config.tools
    try:
        grammar = Grammar(vocabulary, _source(lark, config, structure))
    except StrictToolError:
        raise
    except ValueError as error:  # llguidance does not say whose fault it is
        if tools.schemas.keys() <= tools.strict:
            raise
        problem = str(error)
    else:
        for name, causes in lark.loosened.items():
            why = "; ".join(causes)
            logger.warning("Calls of %r are held to only part of its schema: %.2000r", name, why)
        return grammar
    schemas = {name: each if name in tools.strict else {} for name, each in tools.schemas.items()}
    config = replace(config, tools=replace(tools, schemas=schemas))
    lark = Lark(config.marks, config.tools, Budget())
    grammar = Grammar(vocabulary, _source(lark, config, structure))
    logger.warning("Calls are held to their tools' names, but not their schemas: %.200r", problem)
    return grammar


def _source(lark: Lark, config: ParserConfig, structure: str | None) -> str:
    """The grammar's source. Reasoning is empty in it, as the grammar never sees its text."""
    reasoning = config.reasoning if config.phase is not Phase.ANSWER else None
    answers = []
    if config.tools.schemas:
        lead = "GAP?" if config.tools.required and not config.calls.framing else ""
        answers.append(f"{lead} {config.calls.syntax.grammar(lark)}")
    if structure is not None:
        answers.append(f"{_answer_header(lark, reasoning) if reasoning else ''} @structure")
    start = lark.rule(" | ".join(answers))
    if reasoning is not None and config.is_bound and config.thinks_first:
        start = f"({_empty_reasoning(lark, reasoning)})? {start}"
    grammars = [{"lark_grammar": lark.source(start)}]
    if structure is not None:
        is_lark = not structure.startswith("{")
        first, *rest = (
            [{"lark_grammar": structure}] if is_lark else json.loads(structure)["grammars"]
        )
        grammars += [first | {"name": "structure"}, *rest]
    return json.dumps({"grammars": grammars})


def _empty_reasoning(lark: Lark, reasoning: ReasoningFormat) -> str:
    if reasoning.next_turn:
        return lark.markup(reasoning.frame + reasoning.next_turn)
    opener, closer = map(lark.markup, (reasoning.opener, reasoning.closer))
    return rf'("\n"? {opener})? {closer} "\n"? "\n"?'


def _answer_header(lark: Lark, reasoning: ReasoningFormat) -> str:
    wrappers = " | ".join(lark.markup(opener) for opener, _ in reasoning.wrappers)
    return f"({wrappers})?" if wrappers else lark.markup(reasoning.answer_header)


class ReplyConstraint:
    """A `Constraint` that parses the reply as it is sampled, to know when its grammar applies."""

    def __init__(
        self, grammar: Grammar, config: ParserConfig, stop_token_ids: Collection[int]
    ) -> None:
        self._grammar = grammar
        self._vocabulary = grammar.vocabulary
        self._config = config
        self._stop_token_ids = stop_token_ids
        # A parser is a reference cycle. If it led back here, the matcher's memory, which the
        # collector does not count, would outlive the request until a full collection.
        self._changes: list[PhaseChange] = []
        self._parser = ReplyParser(config, on_phase_change=self._changes.append)
        self._detokenizer = Detokenizer(self._vocabulary.tokenizer, marks=config.marks.by_token)
        binds_now = config.is_bound and config.phase is not Phase.THINKING
        self._constraint = grammar.follow(stop_token_ids) if binds_now else None
        markers = [*config.openers]
        if config.reasoning is not None and config.is_bound:
            markers += (config.reasoning.opener, config.reasoning.closer)
        self._last_characters = {config.marks.mark(each)[-1] for each in markers}

    @property
    def mask(self) -> array[int] | None:
        if self._constraint is not None:
            return self._constraint.mask
        return self._vocabulary.all_but_ends if self._config.is_bound else None  # an answer is due

    @property
    def must_end(self) -> bool:
        return self._constraint is not None and self._constraint.must_end

    def advance(self, token_ids: Sequence[int]) -> None:
        if self._constraint is not None:
            self._constraint.advance(token_ids)
        if self._may_change_phase:  # by `look_ahead`, only with the last of the tokens
            self._parser.push("".join(map(self._detokenizer.push, token_ids)))
            for change in self._changes:
                self._take(*change)
            self._changes.clear()

    def look_ahead(self, token_ids: Sequence[int]) -> list[array[int]]:
        token_ids = list(takewhile(self._may_draft, token_ids))
        if self._constraint is not None:
            return self._constraint.look_ahead(token_ids)
        return [self._vocabulary.all_but_ends] * len(token_ids)

    @property
    def _may_change_phase(self) -> bool:
        return self._constraint is None or self._parser.phase is Phase.START

    def _may_draft(self, token_id: int) -> bool:
        """Whether a draft may have this token.

        A marker's token is never drafted, as llguidance cannot go back over one that is not
        special.
        """
        if token_id in self._config.marks.by_token:
            return False
        if not self._may_change_phase:
            return True
        text = self._vocabulary.tokenizer.token_text(token_id)
        return self._parser.cursor.record is None and self._last_characters.isdisjoint(text)

    def _take(self, phase: Phase, markup: str, rest: str) -> None:
        if phase is Phase.THINKING:
            if self._config.thinks_first:
                self._constraint = None
        elif self._constraint is None and (self._config.is_bound or phase is Phase.CALLS):
            # A marker that is spelt out may end inside a token. If the rest of that token
            # cannot begin a call, the marker was only mentioned.
            self._constraint = self._after(markup + rest)
            if self._constraint is None and self._config.is_bound:
                self._constraint = self._after(markup) or self._after("")

    def _after(self, text: str) -> GrammarConstraint | None:
        token_ids: list[int] = []
        for part in self._config.marks.split(text):
            token_ids += [part] if isinstance(part, int) else self._vocabulary.spell(part)
        constraint = self._grammar.follow(self._stop_token_ids)
        if not constraint.accepts(token_ids):
            return None
        constraint.advance(token_ids)
        return constraint
