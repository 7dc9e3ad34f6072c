"""Compiles the grammars of structured output and tool calls, and keeps the recent ones."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from stoker.engine.constraint import Constraint
from stoker.errors import RequestError
from stoker.sampling_params import StructuredOutputsParams
from stoker.settings.engine import EngineArgs
from stoker.settings.structured_outputs import StructuredOutputs
from stoker.text.reply import Phase, ReplyForm
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.text.grammar import Grammar, Vocabulary

_NUM_KEPT = 32
_NUM_AT_ONCE = 4  # the worst grammars take hundreds of megabytes to compile
_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_UNSET = (None, False)  # a request's own options come first
# llguidance recurses along a chain of rules or `$ref`s, and a full stack would end the process.
# The deepest grammars that were tried take 800 bytes for each character.
_STACK_PER_CHARACTER = 2048
_stack_size_lock = threading.Lock()

Result = TypeVar("Result")


def named_reasoning_parser(args: EngineArgs) -> str:
    """Two flags can name it."""
    named = args.reasoning_parser
    return args.structured_outputs.reasoning_parser if named == "auto" else named


class GrammarCompiler:
    """Safe on any thread. It imports and builds nothing until the first grammar."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        end_token_ids: Collection[int],
        options: StructuredOutputs,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_token_ids = end_token_ids
        self._options = options
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(_NUM_AT_ONCE)
        self._vocabulary: Vocabulary | None = None
        self._kept: dict[bytes, Future[Grammar]] = {}  # the least recently used comes first

    def constrain(
        self,
        structure: StructuredOutputsParams | None,
        form: ReplyForm | None,
        stop_token_ids: Collection[int],
    ) -> Callable[[], Constraint] | None:
        """What a request gives the engine. Raises `RequestError`."""
        if form is not None and form.tools.required:
            structure = None  # the reply has no content
        if form is None or not (form.tools.schemas or form.phase is not Phase.ANSWER):
            if structure is None:
                return None
            return partial(self.compile(structure).follow, stop_token_ids)
        if not (form.is_bound or form.tools.schemas):
            return None
        from stoker.text.reply_grammar import ReplyFollower

        return partial(ReplyFollower, self.compile(structure, form), form, stop_token_ids)

    def compile(
        self, structure: StructuredOutputsParams | None, form: ReplyForm | None = None
    ) -> Grammar:
        """Requests that bring one grammar at once compile it once. Raises `RequestError`."""
        if structure is not None:
            unset = [name for name in _OPTIONS if getattr(structure, name) in _UNSET]
            structure = replace(structure, **{name: getattr(self._options, name) for name in unset})
        described = repr(structure and asdict(structure))
        framed = repr(form and (form.tools, form.phase is Phase.ANSWER, form.thinks_first))
        key = hashlib.sha256((described + framed).encode()).digest()
        with self._lock:
            grammar = self._kept.pop(key, None) or self._start(structure, form, len(described))
            self._kept[key] = grammar
            if len(self._kept) > _NUM_KEPT:
                del self._kept[next(iter(self._kept))]
        if isinstance(error := grammar.exception(), ValueError | RecursionError):
            error.__traceback__ = None  # its frames hold the half-made grammar, in a cycle
            why = "it is nested too deeply" if isinstance(error, RecursionError) else error
            raise _refusal(f"cannot be compiled: {why}")
        return grammar.result()

    def _start(
        self, structure: StructuredOutputsParams | None, form: ReplyForm | None, size: int
    ) -> Future[Grammar]:
        from stoker.text.grammar import Grammar, Vocabulary
        from stoker.text.grammar_source import MAX_CHARACTERS, grammar_source
        from stoker.text.reply_grammar import reply_grammar

        if size > MAX_CHARACTERS:
            raise _refusal(f"is described in more than {MAX_CHARACTERS:,} characters; simplify it")
        if not self._end_token_ids:
            raise _refusal(
                "needs an end token, and this model names none; "
                "give its eos_token_id in --override-generation-config"
            )
        if self._vocabulary is None:
            self._vocabulary = Vocabulary(self._tokenizer, self._vocab_size, self._end_token_ids)
        vocabulary = self._vocabulary
        special = {self._tokenizer.added_tokens[each] for each in self._tokenizer.special_ids}

        def work() -> Grammar:
            with self._turns:
                source = None if structure is None else grammar_source(structure, special)
                if form is not None:
                    return reply_grammar(vocabulary, form, source)
                assert source is not None
                return Grammar(vocabulary, source)

        if form is not None and form.tools.schemas:
            size += min(len(repr(form.tools)), MAX_CHARACTERS)
        return _run_with_stack(work, stack_mib=16 + (size * _STACK_PER_CHARACTER >> 20))


def _refusal(predicate: str) -> RequestError:
    return RequestError(f"The structure of the output {predicate}.", "structured_outputs")


def _run_with_stack(work: Callable[[], Result], stack_mib: int) -> Future[Result]:
    """On a thread of its own. The stack is only address space until it is used."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # a panic in Rust is not an `Exception`
            future.set_exception(error if isinstance(error, Exception) else ValueError(error))

    with _stack_size_lock:
        usual = threading.stack_size(stack_mib << 20)
        try:
            threading.Thread(target=run, name="stoker-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return future
