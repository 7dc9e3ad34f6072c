"""Holding a reply to a grammar where it must be held: not while it thinks, or before a call."""

from __future__ import annotations

import json
import logging
from array import array
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile

from stoker.text.detokenizer import Detokenizer
from stoker.text.parsers.reader import Phase, ReplyForm, ReplyReader, Turn
from stoker.text.parsers.tools import StrictToolError
from stoker.text.structured.grammar import Follower, Grammar, Vocabulary
from stoker.text.structured.lark import Lark
from stoker.text.structured.schema.limits import Budget

logger = logging.getLogger("stoker")


def reply_grammar(
    vocabulary: Vocabulary, form: ReplyForm, structure: str | None, budget: Budget
) -> Grammar:
    """`structure` is the source of the content's grammar. Raises `ValueError`.

    An agent cannot mend the schemas of its tools, so unless a tool is strict, what cannot be
    enforced of it is only logged.
    """
    lark, tools = Lark(form.marks, budget), form.tools
    try:
        grammar = Grammar(vocabulary, _source(lark, form, structure))
    except StrictToolError:
        raise
    except ValueError as error:  # llguidance does not say whose fault it is
        if tools.schemas.keys() <= tools.strict:
            raise
        problem = str(error)
    else:
        for name, why in lark.loosened.items():
            logger.warning("Calls of %r are held to only part of its schema: %r", name, why)
        return grammar
    schemas = {name: each if name in tools.strict else {} for name, each in tools.schemas.items()}
    form = replace(form, tools=replace(tools, schemas=schemas))
    grammar = Grammar(vocabulary, _source(Lark(form.marks, Budget()), form, structure))
    logger.warning("Calls are held to their tools' names, but not their schemas: %.200r", problem)
    return grammar


def _source(lark: Lark, form: ReplyForm, structure: str | None) -> str:
    """The reasoning is empty here, as the grammar never sees its text."""
    reasoning = form.reasoning if form.phase is not Phase.ANSWER else None
    answers = []
    if form.tools.schemas:
        answers.append(form.calls.grammar(lark, form.tools))
    if structure is not None:
        answers.append(f"{lark.markup(reasoning.answer_header) if reasoning else ''} @structure")
    start = lark.rule(" | ".join(answers))
    if reasoning is not None and form.is_bound and form.thinks_first:
        gap = lark.markup(reasoning.next_turn) or r'"\n"? "\n"?'
        start = f"({lark.markup(reasoning.frame)} {gap})? {start}"
    grammars = [{"lark_grammar": lark.source(start)}]
    if structure is not None:
        is_lark = not structure.startswith("{")
        first, *rest = (
            [{"lark_grammar": structure}] if is_lark else json.loads(structure)["grammars"]
        )
        grammars += [first | {"name": "structure"}, *rest]
    return json.dumps({"grammars": grammars})


class ReplyFollower:
    """The engine's `Constraint`. It reads the reply as the server will, to know when to bind it."""

    def __init__(self, grammar: Grammar, form: ReplyForm, stop_token_ids: Collection[int]) -> None:
        self._grammar = grammar
        self._vocabulary = grammar.vocabulary
        self._form = form
        self._stop_token_ids = stop_token_ids
        # A reader is a reference cycle. If it led back here, the matcher's memory, which the
        # collector does not count, would outlive the request until a full collection.
        self._turns: list[Turn] = []
        self._reader = ReplyReader(form, on_turn=self._turns.append)
        self._detokenizer = Detokenizer(self._vocabulary.tokenizer, marks=form.marks.by_token)
        binds_now = form.is_bound and form.phase is not Phase.THINKING
        self._follower = grammar.follow(stop_token_ids) if binds_now else None
        markers = [*form.openers]
        if form.reasoning is not None and form.is_bound:
            markers += (form.reasoning.opener, form.reasoning.closer)
        self._last_characters = {form.marks.mark(each)[-1] for each in markers}

    @property
    def mask(self) -> array[int] | None:
        if self._follower is not None:
            return self._follower.mask
        return self._vocabulary.all_but_ends if self._form.is_bound else None  # an answer is due

    @property
    def must_end(self) -> bool:
        return self._follower is not None and self._follower.must_end

    def advance(self, token_ids: Sequence[int]) -> None:
        if self._follower is not None:
            self._follower.advance(token_ids)
        if self._may_turn:  # by `look_ahead`, only with the last of the tokens
            self._reader.push("".join(map(self._detokenizer.push, token_ids)))
            for turn in self._turns:
                self._take(*turn)
            self._turns.clear()

    def look_ahead(self, token_ids: Sequence[int]) -> list[array[int]]:
        token_ids = list(takewhile(self._may_draft, token_ids))
        if self._follower is not None:
            return self._follower.look_ahead(token_ids)
        return [self._vocabulary.all_but_ends] * len(token_ids)

    @property
    def _may_turn(self) -> bool:
        return self._follower is None or self._reader.phase is Phase.START

    def _may_draft(self, token_id: int) -> bool:
        """Never a marker's token, as llguidance cannot go back over one that is not special."""
        if token_id in self._form.marks.by_token:
            return False
        if not self._may_turn:
            return True
        text = self._vocabulary.tokenizer.token_text(token_id)
        return self._reader.cursor.record is None and self._last_characters.isdisjoint(text)

    def _take(self, phase: Phase, markup: str, rest: str) -> None:
        if phase is Phase.THINKING:
            if self._form.thinks_first:
                self._follower = None
        elif self._follower is None and (self._form.is_bound or phase is Phase.CALLS):
            # A marker that is spelt out may end inside a token. If the rest of that token
            # cannot begin a call, the marker was only mentioned.
            self._follower = self._after(markup + rest)
            if self._follower is None and self._form.is_bound:
                self._follower = self._after(markup) or self._after("")

    def _after(self, text: str) -> Follower | None:
        token_ids: list[int] = []
        for part in self._form.marks.split(text):
            token_ids += [part] if isinstance(part, int) else self._vocabulary.spell(part)
        follower = self._grammar.follow(self._stop_token_ids)
        if not follower.accepts(token_ids):
            return None
        follower.advance(token_ids)
        return follower
