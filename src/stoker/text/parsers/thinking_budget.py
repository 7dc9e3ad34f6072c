"""A limit on the tokens of a reply's reasoning, kept by forcing the marker that closes it."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from itertools import takewhile

from stoker.engine.messages import Constraint
from stoker.text.detokenizer import Detokenizer
from stoker.text.parsers.parser import ParserConfig, Phase, ReplyParser
from stoker.text.tokenizer import Tokenizer


class ThinkingBudget:
    """A `Constraint` that ends reasoning at a budget. It wraps the reply's grammar, if any.

    The tokens between the opener and the closer count. A grammar leaves those free and binds only
    after the closer, so the two never disagree.
    """

    def __init__(
        self,
        num_tokens: int,
        config: ParserConfig,
        tokenizer: Tokenizer,
        vocab_size: int,
        grammar: Callable[[], Constraint] | None,
    ) -> None:
        assert config.reasoning is not None
        self._num_left = num_tokens
        self._reasoning = config.reasoning
        self._marks = config.marks.by_token
        self._opens = config.marks.mark(config.reasoning.opener)[-1]
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._grammar = grammar() if grammar else None
        self._parser = ReplyParser(config)
        self._detokenizer = Detokenizer(tokenizer, marks=self._marks)
        self._ending = config.reasoning.closer
        self._forced: list[int] = []  # the tokens that must come next
        self._close_if_spent()

    @property
    def mask(self) -> array[int] | None:
        if not self._forced:
            return self._grammar.mask if self._grammar else None
        mask = array("I", [0]) * -(-self._vocab_size // 32)
        word, bit = divmod(self._forced[0], 32)
        mask[word] = 1 << bit
        return mask

    @property
    def must_end(self) -> bool:
        return self._grammar is not None and self._grammar.must_end

    def advance(self, token_ids: Sequence[int]) -> None:
        if self._grammar:
            self._grammar.advance(token_ids)
        for token_id in token_ids:
            if self._forced:
                del self._forced[0]
            elif self._parser.phase is Phase.THINKING:
                self._num_left -= 1
            self._parser.push(self._detokenizer.push(token_id))
        self._close_if_spent()

    def look_ahead(self, token_ids: Sequence[int]) -> list[array[int]]:
        if self._forced:
            return []
        if self._parser.phase is Phase.THINKING:
            token_ids = token_ids[: self._num_left - 1]  # one more is sampled after the last
        else:
            token_ids = list(takewhile(self._cannot_open, token_ids))
        if self._grammar:
            return self._grammar.look_ahead(token_ids)
        return [array("I")] * len(token_ids)

    def _cannot_open(self, token_id: int) -> bool:
        return self._opens not in (
            self._marks.get(token_id) or self._tokenizer.token_text(token_id)
        )

    def _close_if_spent(self) -> None:
        if self._parser.phase is not Phase.THINKING or self._num_left or self._forced:
            return
        self._forced = self._tokenizer.encode(self._ending, add_special_tokens=False)
        # gpt-oss may then choose a call or an answer. If it thinks again instead, it must answer.
        reasoning = self._reasoning
        self._ending = reasoning.closer + reasoning.next_turn + reasoning.answer_header
