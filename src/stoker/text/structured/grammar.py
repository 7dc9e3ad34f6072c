"""Grammars over a tokenizer's tokens, by llguidance. Imported when the first one is needed."""

from __future__ import annotations

import time
from array import array
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from itertools import takewhile

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from stoker.errors import RequestError
from stoker.text.structured.deep_stack import run_with_stack
from stoker.text.tokenizer import Tokenizer

# Each optional property that may come next is an item of the parser, and a pattern with a few
# look-aheads takes several times the usual fuel.
_LIMITS = LLParserLimits(
    verbose_errors=False, max_items_in_row=20_000, step_max_items=200_000, step_lexer_fuel=2_000_000
)
_MAX_ERROR_LENGTH = 400

# Masks take their time from the steps that all requests share. A usual one takes a millisecond or
# less, and llguidance's own limits do not stop every grammar that takes a thousand times that.
_SECONDS_AT_FIRST = 1.0
_SECONDS_PER_TOKEN = 0.05


class Vocabulary:
    """The tokens of a model, spelt as the detokenizer spells them. Safe on any thread."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_token_ids: Collection[int]) -> None:
        self.tokenizer, self.size = tokenizer, size
        self.end_token_ids = sorted(end_token_ids)
        self.num_words = -(-size // 32)
        speller = _Speller(tokenizer, size, self.end_token_ids[0])
        self.native = LLTokenizer(TokenizerWrapper(speller), eos_token=self.end_token_ids)
        self.only_ends = _with_tokens(array("I", [0]) * self.num_words, self.end_token_ids)
        others = (1 << size) - 1 - sum(1 << each for each in self.end_token_ids)
        self.all_but_ends = array("I", others.to_bytes(4 * self.num_words, "little"))

    def __reduce__(self) -> tuple[object, ...]:
        return Vocabulary, (self.tokenizer, self.size, self.end_token_ids)

    def spell(self, text: str) -> list[int]:
        """Some ordinary tokens for the text."""
        return self.native.greedy_tokenize(text)

    def next_mask(self, matcher: LLMatcher) -> array[int]:
        return array("I", matcher.compute_bitmask()[: 4 * self.num_words])


class Grammar:
    """A compiled grammar, shared by any number of sequences. Creating it may raise `ValueError`.

    It compiles mostly without the GIL.
    """

    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        self.vocabulary, self._source = vocabulary, source
        make = partial(LLMatcher, vocabulary.native, source, log_level=0, limits=_LIMITS)
        self.start = run_with_stack(make, len(source)).result()  # to copy
        self.first_mask = vocabulary.next_mask(self.start)
        if self.start.is_error():
            raise ValueError(_complaint(self.start))

    def __reduce__(self) -> tuple[object, ...]:
        """An engine in another process compiles it again."""
        return Grammar, (self.vocabulary, self._source)

    def follow(self, stop_token_ids: Collection[int]) -> GrammarConstraint:
        return GrammarConstraint(self, stop_token_ids)


class GrammarConstraint:
    """The `Constraint` that holds one sequence to a grammar."""

    def __init__(self, grammar: Grammar, stop_token_ids: Collection[int]) -> None:
        self._grammar = grammar
        self._vocabulary = grammar.vocabulary
        self._stop_token_ids = stop_token_ids
        self._output = array("i")
        self._can_look_ahead = True
        self._is_past_end = False
        self._seconds_left = _SECONDS_AT_FIRST
        self._set_mask(grammar.first_mask)

    def accepts(self, token_ids: list[int]) -> bool:
        return self._matcher.validate_tokens(token_ids) == len(token_ids)

    def advance(self, token_ids: Sequence[int]) -> None:
        if self.must_end:  # and yet the sequence goes on, by `ignore_eos`
            self._is_past_end = True
            return
        began = time.thread_time()
        self._output.extend(token_ids)
        self._matcher.consume_tokens(list(token_ids))
        mask = self._vocabulary.next_mask(self._matcher)
        if self._matcher.is_error():
            reason = _complaint(self._matcher)
            raise RequestError(f"The output cannot follow its grammar: {reason}.")
        self._seconds_left += _SECONDS_PER_TOKEN * len(token_ids) - (time.thread_time() - began)
        if self._seconds_left < 0:
            raise RequestError("The output's grammar takes too long for each token; simplify it.")
        self._set_mask(mask)

    def look_ahead(self, token_ids: Sequence[int]) -> list[array[int]]:
        if self._is_past_end:  # where the mask never changes
            return [self.mask for _ in takewhile(partial(_allows, self.mask), token_ids)]
        if self.must_end or not self._can_look_ahead:
            return []
        matcher, vocabulary, began = self._matcher, self._vocabulary, time.thread_time()
        masks, mask, depth = [], self.mask, 0
        for token_id in token_ids:
            is_end = token_id in self._stop_token_ids or token_id in vocabulary.end_token_ids
            if is_end or not _allows(mask, token_id):
                break
            matcher.consume_token(token_id)
            depth += 1
            if (mask := vocabulary.next_mask(matcher)) == vocabulary.only_ends:
                break
            masks.append(self._with_stops(mask))
        self._can_look_ahead = time.thread_time() - began < _SECONDS_PER_TOKEN * (depth + 1)
        if depth and not matcher.rollback(depth):
            # Not every grammar can go back, and a mere guess must not fail the request.
            self._can_look_ahead = False
            del self._matcher
            self._matcher.consume_tokens(self._output.tolist())
            return []
        return masks

    @cached_property
    def _matcher(self) -> LLMatcher:
        """llguidance's state, made late so that a waiting sequence costs no memory."""
        return self._grammar.start.deep_copy()

    def _set_mask(self, mask: array[int]) -> None:
        self.must_end = mask == self._vocabulary.only_ends
        self.mask = self._with_stops(mask)

    def _with_stops(self, mask: array[int]) -> array[int]:
        """Where the output may end, the request's own stop tokens may end it too."""
        if self._stop_token_ids and _allows(mask, self._vocabulary.end_token_ids[0]):
            return _with_tokens(mask, self._stop_token_ids)
        return mask


class _Speller:
    """A tokenizer as llguidance wants it, to spell the text that a grammar forces."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_id: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token_id
        self.tokens = [tokenizer.token_bytes(token_id) for token_id in range(size)]
        self.special_token_ids = [each for each in tokenizer.special_ids if each < size]

    def __call__(self, text: bytes) -> list[int]:
        """Ordinary tokens for exactly these bytes, in the usual spelling if there is one."""
        tokenizer = self._tokenizer
        for lead in ("", "\n"):  # the second takes the space that sentencepiece adds to a text
            ids = tokenizer.encode(lead + text.decode(), add_special_tokens=False)
            ids = ids[len(tokenizer.encode(lead, add_special_tokens=False)) :]
            spelt = b"".join(self.tokens[each] for each in ids if each < len(self.tokens))
            if spelt == text and tokenizer.special_ids.isdisjoint(ids):
                return ids
        return [self._byte_tokens[byte] for byte in text if byte in self._byte_tokens]

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        return {each[0]: token_id for token_id, each in enumerate(self.tokens) if len(each) == 1}


def _allows(mask: array[int], token_id: int) -> bool:
    return bool(mask[token_id // 32] >> token_id % 32 & 1)


def _with_tokens(mask: array[int], token_ids: Collection[int]) -> array[int]:
    mask = mask[:]
    for token_id in token_ids:
        mask[token_id // 32] |= 1 << token_id % 32
    return mask


def _complaint(matcher: LLMatcher) -> str:
    text = matcher.get_error().removesuffix("<non-verbose/>").strip()
    if text == "NoExtensionBias":
        return "no text can satisfy it"
    if "grammar.symbols.len()" in text:  # it numbers them in 16 bits
        return "its grammar is too large; simplify it"
    return text if len(text) <= _MAX_ERROR_LENGTH else text[:_MAX_ERROR_LENGTH] + "..."
