"""Compiles the grammars of structured output and tool calls, and keeps the recent ones."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING

from stoker.config.engine import EngineArgs
from stoker.config.nested import StructuredOutputsConfig
from stoker.engine.messages import Constraint
from stoker.errors import RequestError
from stoker.llm.cancellation import has_caller_left
from stoker.sampling_params import StructuredOutputsParams
from stoker.text.parsers.parser import ParserConfig, Phase
from stoker.text.parsers.tools import StrictToolError
from stoker.text.structured.deep_stack import run_with_stack
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.text.structured.grammar import Grammar, Vocabulary

_NUM_KEPT = 32
_NUM_AT_ONCE = 4  # the worst grammars take hundreds of megabytes to compile
_NUM_WITH_ABANDONED = 12  # llguidance cannot be stopped, but nobody should wait behind those
_POLL_SECONDS = 0.05
_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_UNSET = (None, False)  # a request's own options come first


def named_reasoning_parser(args: EngineArgs) -> str:
    """The reasoning parser, which either of two flags may name."""
    named = args.reasoning_parser
    return args.structured_outputs.reasoning_parser if named == "auto" else named


class _Compilation:
    """One grammar, compiled or not yet, with the number of requests that wait for it."""

    def __init__(self) -> None:
        self.grammar: Future[Grammar]
        self.num_waiting = 0
        self.is_abandoned = False


class _Turns:
    """Limits how many grammars compile at once."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: set[_Compilation] = set()

    @contextmanager
    def taken(self, compilation: _Compilation) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: compilation.is_abandoned or self._has_room())
            self._running.add(compilation)
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(compilation)
                self._changed.notify_all()

    def abandon(self, compilation: _Compilation) -> None:
        with self._changed:
            compilation.is_abandoned = True
            self._changed.notify_all()

    def _has_room(self) -> bool:
        num_wanted = sum(not each.is_abandoned for each in self._running)
        return num_wanted < _NUM_AT_ONCE and len(self._running) < _NUM_WITH_ABANDONED


class GrammarCompiler:
    """Compiles grammars, and keeps the recent ones.

    Safe on any thread. It imports and builds nothing until the first grammar.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        end_token_ids: Collection[int],
        options: StructuredOutputsConfig,
        share: Callable[[object], None] = lambda _: None,  # as in `LoadedModel`
    ) -> None:
        self._share = share
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_token_ids = end_token_ids
        self._options = options
        self._lock = threading.Lock()
        self._turns = _Turns()
        self._vocabulary: Vocabulary | None = None
        self._kept: dict[bytes, _Compilation] = {}  # the least recently used comes first

    def constrain(
        self,
        structure: StructuredOutputsParams | None,
        parsing: ParserConfig | None,
        stop_token_ids: Collection[int],
    ) -> Callable[[], Constraint] | None:
        """What makes the constraint of each sample, if there is one. Raises `RequestError`."""
        if parsing is not None and parsing.tools.required:
            structure = None  # the reply has no content
        if parsing is None or not (parsing.tools.schemas or parsing.phase is not Phase.ANSWER):
            if structure is None:
                return None
            return partial(self.compile(structure).follow, stop_token_ids)
        if not (parsing.is_bound or parsing.tools.schemas):
            return None
        from stoker.text.parsers.reply_grammar import ReplyConstraint

        return partial(ReplyConstraint, self.compile(structure, parsing), parsing, stop_token_ids)

    def compile(
        self, structure: StructuredOutputsParams | None, parsing: ParserConfig | None = None
    ) -> Grammar:
        """The grammar, compiled once for all who bring it at once. Raises `RequestError`."""
        if structure is not None:
            unset = [name for name in _OPTIONS if getattr(structure, name) in _UNSET]
            structure = replace(structure, **{name: getattr(self._options, name) for name in unset})
        described = repr(structure and asdict(structure))
        framed = repr(
            parsing and (parsing.tools, parsing.phase is Phase.ANSWER, parsing.thinks_first)
        )
        key = hashlib.sha256((described + framed).encode()).digest()
        with self._lock:
            found = self._kept.pop(key, None) or self._start(structure, parsing, len(described))
            self._kept[key] = found
            found.num_waiting += 1
            if len(self._kept) > _NUM_KEPT:
                del self._kept[next(iter(self._kept))]
        self._wait(key, found)
        if isinstance(error := found.grammar.exception(), ValueError | RecursionError):
            # Their frames hold the half-made grammar, in a cycle.
            error.__traceback__ = error.__context__ = None
            if isinstance(error, StrictToolError):
                raise RequestError(str(error), "tools")
            why = "it is nested too deeply" if isinstance(error, RecursionError) else error
            if structure is None:
                raise RequestError(f"The strict tools cannot be compiled: {why}.", "tools")
            raise _refusal(f"cannot be compiled: {why}")
        return found.grammar.result()

    def _wait(self, key: bytes, compilation: _Compilation) -> None:
        """Wait for a compilation. The last request to leave it abandons it."""
        while not wait([compilation.grammar], _POLL_SECONDS).done:
            if has_caller_left():
                with self._lock:
                    compilation.num_waiting -= 1
                    if not compilation.num_waiting:
                        self._turns.abandon(compilation)
                        if self._kept.get(key) is compilation:
                            del self._kept[key]
                raise RequestError("The request was given up before its grammar was compiled.")

    def _start(
        self, structure: StructuredOutputsParams | None, parsing: ParserConfig | None, size: int
    ) -> _Compilation:
        from stoker.text.parsers.reply_grammar import reply_grammar
        from stoker.text.structured.grammar import Grammar, Vocabulary
        from stoker.text.structured.grammar_source import MAX_CHARACTERS, grammar_source
        from stoker.text.structured.schema.limits import Budget

        if size > MAX_CHARACTERS:
            raise _refusal(f"is described in more than {MAX_CHARACTERS:,} characters; simplify it")
        if not self._end_token_ids:
            raise _refusal(
                "needs an end token, and this model names none; "
                "give its eos_token_id in --override-generation-config"
            )
        if self._vocabulary is None:
            self._vocabulary = Vocabulary(self._tokenizer, self._vocab_size, self._end_token_ids)
        vocabulary, tokenizer = self._vocabulary, self._tokenizer

        compilation = _Compilation()
        budget = Budget(lambda: compilation.is_abandoned)

        def work() -> Grammar:
            with self._turns.taken(compilation):
                budget.spend()  # which ends the work if it was abandoned while it waited
                source = grammar_source(structure, tokenizer, budget) if structure else None
                if parsing is not None:
                    grammar = reply_grammar(vocabulary, parsing, source, budget)
                else:
                    assert source is not None
                    grammar = Grammar(vocabulary, source)
                self._share(vocabulary)
                self._share(grammar)
                return grammar

        if parsing is not None and parsing.tools.schemas:
            size += min(len(repr(parsing.tools)), MAX_CHARACTERS)
        compilation.grammar = run_with_stack(work, size)
        return compilation


def _refusal(predicate: str) -> RequestError:
    return RequestError(f"The structure of the output {predicate}.", "structured_outputs")
