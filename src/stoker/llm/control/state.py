"""Whether the replicas may run, where their memory is, and which weights they have."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, cached_property, partial
from numbers import Integral
from operator import methodcaller
from os import PathLike
from typing import TYPE_CHECKING, Any, get_args

from stoker.contracts.runner import Tag
from stoker.engine.core import PauseMode
from stoker.engine.messages import Request
from stoker.engine.replicas import EngineHandle, Replicas
from stoker.errors import EngineError, RequestError
from stoker.loader.checked_plan import Plan
from stoker.sampling_params import invalid
from stoker.weights.source import WeightValues

if TYPE_CHECKING:
    from stoker.weights.updates import TensorIndex

Weights = Iterable[tuple[str, Any]] | Mapping[str, Any] | str | PathLike[str]

FIRST_VERSION = "default"
MAX_VERSION_LENGTH = 256
TAGS: tuple[Tag, ...] = get_args(Tag)
_SCHEDULING = "scheduling"  # all that sleeps at level 0
_RELOAD_ARGUMENTS = ("weights_iterator", "weights_path", "is_checkpoint_format")
_SEND_WEIGHTS = "send all the weights with update_weights."
# The turns that this code runs within. An update's stream inherits them on any thread or loop.
_own_turns: ContextVar[tuple[object, ...]] = ContextVar("turns", default=())


class Control:
    """Pauses the engines, puts them to sleep, and replaces their weights.

    Any thread may call any method. Those that change something take turns, and block.

    Requests wait while the engine is paused, asleep or being updated. Otherwise they run, unless
    the weights are not whole. No request is part-way through when the weights change.
    """

    def __init__(self, replicas: Replicas, plan: Plan, check_health: Callable[[], None]) -> None:
        self._replicas, self._plan, self._check_health = replicas, plan, check_health
        self.version = FIRST_VERSION
        self.is_paused = False
        self.asleep: frozenset[str] = frozenset()
        self._refusal: str | None = None  # why the weights are not whole
        self._is_updating = False
        self._highest_number = 0  # among the versions so far
        self._reloaded: object = None  # the last folder that a reload was given
        self._turn = threading.Lock()
        self._present_turn: object = None
        self._admitting = threading.Lock()

    @property
    def is_stopped(self) -> bool:
        return self.is_paused or bool(self.asleep)

    @property
    def has_weights(self) -> bool:
        return self._refusal is None

    def check(self, *, blocks: bool = False) -> None:
        """Raises if a request would fail, or if it `blocks` a caller who may be the one to wake."""
        if blocks and self.asleep:
            raise EngineError("The engine is asleep: call wake_up first.")
        if blocks and self.is_paused:
            raise EngineError("The engine is paused: call resume_generation first.")
        self._refuse_reentry()
        if (refusal := self._refusal) and not (self.is_stopped or self._is_updating):
            raise EngineError(refusal)

    def admit(self, requests: Sequence[Request], *, blocks: bool) -> None:
        with self._admitting:
            self.check(blocks=blocks)
            self._replicas.add(requests)

    def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        _check_choice("mode", mode, get_args(PauseMode))
        with self._taking_turn():
            mode = self._without_memory(mode)
            self.is_paused = True
            self._stop(mode)
            if clear_cache:
                self._drop_cache()

    def resume(self) -> None:
        with self._taking_turn():
            self.is_paused = False

    def sleep(self, level: int, mode: PauseMode, tags: Collection[Tag] = TAGS) -> None:
        _check_choice("level", level, (0, 1, 2))
        _check_choice("mode", mode, get_args(PauseMode))
        if level == 2 and (obstacle := self._obstacle_to_updates):
            raise RequestError(f"{obstacle[0]}, so it could not wake from level 2: use 1.", "level")
        if level == 2 and mode == "keep":
            raise RequestError("No request can be kept over a sleep at level 2: use 1.", "mode")
        with self._taking_turn():
            mode = self._without_memory(mode)
            self.asleep = self.asleep.union(tags if level else [_SCHEDULING])
            self._stop("abort" if level == 2 and mode == "keep" else mode)
            if level:
                self._drop_cache()
                if level == 2 and "weights" in tags:
                    self._forget_weights("sleeping at level 2 has dropped its weights")
                self._on_each(lambda engine: engine.sleep(tags))

    def wake(self, tags: Collection[str] | None) -> None:
        given = [tags] if isinstance(tags, str) else list(tags or TAGS)
        for tag in given:
            _check_choice("tags", tag, (*TAGS, _SCHEDULING))
        with self._taking_turn():
            self._wake([tag for tag in TAGS if tag in given])
            self.asleep -= {_SCHEDULING}

    def update(self, weights: Any, version: str | int | None, mode: PauseMode) -> str:
        from stoker.llm.control.sources import feed

        self._check_updatable()
        _check_choice("mode", mode, ("wait", "abort"))
        is_named = isinstance(version, str | Integral) and not isinstance(version, bool)
        is_named = is_named and 0 < len(str(version)) <= MAX_VERSION_LENGTH
        if not (version is None or (is_named and str(version).isprintable())):
            raise invalid("version", f"a line of 1 to {MAX_VERSION_LENGTH} characters", version)

        def write(values: WeightValues) -> None:
            if not self._is_updating:  # so an update that is refused at once changes nothing
                self._is_updating = True
                self._stop("abort" if self.is_stopped else mode)
                self._drop_cache()
                self._forget_weights("an update of its weights failed part-way")
                self._wake(["weights"])
            self._on_runners("write", values)

        with self._taking_turn():
            feed(weights, self._tensor_index, write, self._is_in_reach)
            self.version = str(self._highest_number + 1 if version is None else version)
            if self.version.isdecimal():
                self._highest_number = max(self._highest_number, int(self.version))
            self._refusal = None
            return self.version

    def call(self, method: object, args: object, kwargs: object) -> list[None]:
        """vLLM's `collective_rpc`, with a result for each rank. Its one method is an update."""
        if method != "reload_weights":
            raise RequestError(
                f"collective_rpc has no method {method!r:.100}: workers run no code of a caller's, "
                "and the only method is reload_weights.",
                "method",
            )
        if not isinstance(args, list | tuple) or len(args) > len(_RELOAD_ARGUMENTS):
            raise invalid("args", f"a list of at most {', '.join(_RELOAD_ARGUMENTS)}", args)
        names = _RELOAD_ARGUMENTS[len(args) :]
        if not isinstance(kwargs, Mapping | None) or set(kwargs or ()).difference(names):
            raise RequestError(
                f"kwargs must be a map of {', '.join(names) or 'nothing'}.", "kwargs"
            )
        self._reload(*args, **kwargs or {})
        ranks = self._plan.args.tensor_parallel_size * self._plan.args.pipeline_parallel_size
        return [None] * ranks

    def _reload(
        self,
        weights_iterator: object = None,
        weights_path: object = None,
        is_checkpoint_format: object = True,
    ) -> None:
        if is_checkpoint_format is not True:
            raise invalid("is_checkpoint_format", "true", is_checkpoint_format)
        if not isinstance(weights_path, str | PathLike | None) or weights_path == "":
            raise invalid("weights_path", "a folder", weights_path)
        if weights_iterator is not None and weights_path is not None:
            raise RequestError("Give weights_iterator or weights_path, not both.", "kwargs")
        files = self._plan.checked.decoder.files
        own = files if files.commit else files.name  # a folder is opened anew, as it may change
        sources = (weights_iterator, weights_path, self._reloaded, own)
        self.update(next(each for each in sources if each is not None), None, "wait")
        self._reloaded = weights_path or self._reloaded

    def reset_encoder_cache(self) -> None:
        """Forget the vision tower's outputs, in whichever process they are."""
        self._refuse_reentry()
        self._on_runners("reset_encoder_cache")

    def reset_mm_cache(self) -> None:
        """Forget those, and the media that are kept by their uuids."""
        if vision := self._plan.vision:
            vision.named.clear()
        self.reset_encoder_cache()

    def checksums(self) -> dict[str, str]:
        """Of each rank's weights, under vLLM's keys. A replica that has failed has none."""
        self._check_updatable()
        with self._taking_turn():
            self._check_awake()
            found: dict[str, str] = {}
            for engine, ranks in self._on_runners("checksums"):
                replica = self._replicas.engines.index(engine)
                for rank, own in enumerate(ranks):
                    stage, share = divmod(rank, self._plan.args.tensor_parallel_size)
                    place = f"dp{replica}:pp{stage}:pcp0:tp{share}"
                    found |= {f"{place}:{name}": digest for name, digest in own.items()}
            return found

    def zero_weights(self) -> None:
        """Requests end first, as for an update, and later ones fail until there has been one."""
        self._check_updatable()
        with self._taking_turn():
            self._check_awake()
            self._stop("abort" if self.is_stopped else "wait")
            self._drop_cache()
            self._forget_weights("its weights were reset")

    def _check_updatable(self) -> None:
        if obstacle := self._obstacle_to_updates:
            raise RequestError(": ".join(obstacle))

    def _check_awake(self) -> None:
        if "weights" in self.asleep:
            raise RequestError("The weights are asleep: wake them first.")

    @property
    def _obstacle_to_updates(self) -> tuple[str, str] | None:
        """Why the model takes no new weights, and the fix."""
        if self._plan.is_gguf:
            fix = "start from safetensors, with any --quantization."
            return "A model from a GGUF file takes no new weights", fix
        if self._plan.has_offload:
            fix = "start it where all its weights fit in memory."
            return "A model whose experts stay on disk takes no new weights", fix
        if self._plan.limits.has_dora:  # whose norms are those of the checkpoint's files
            return "A model with slots for DoRA takes no new weights", "start it without them."
        return None

    @cached_property
    def _is_in_reach(self) -> Callable[[int], bool]:
        from stoker.llm.control.sources import is_in_reach

        return cache(partial(is_in_reach, self._plan.args))

    @cached_property
    def _tensor_index(self) -> TensorIndex:
        from stoker.weights.updates import TensorIndex

        if self._plan.checked.decoder.draft_head:
            logging.getLogger("stoker").warning(
                "An update leaves the draft head with the weights that it started with, so fewer "
                "drafts may be accepted, and almost none after a start with --load-format dummy."
            )
        return TensorIndex(self._plan.bindings)

    @contextmanager
    def _taking_turn(self) -> Iterator[None]:
        """However the block ends, the engines then go on if nothing stops them."""
        self._refuse_reentry()
        self._check_health()
        with self._turn:
            self._present_turn = object()
            outside = _own_turns.set((*_own_turns.get(), self._present_turn))
            try:
                yield
            finally:
                _own_turns.reset(outside)
                self._present_turn, self._is_updating = None, False
                if not self.is_stopped:
                    with suppress(EngineError):  # one that has stopped says so to its requests
                        self._on_each(lambda engine: engine.resume(self._refusal))

    def _refuse_reentry(self) -> None:
        if self._present_turn in _own_turns.get():
            raise EngineError("The stream of an update cannot use the engine that it updates.")

    def _without_memory(self, mode: PauseMode) -> PauseMode:
        """Requests that were kept cannot run to their end while the engine sleeps."""
        return "keep" if mode == "wait" and self.asleep else mode

    def _stop(self, mode: PauseMode) -> None:
        with self._admitting:
            pass  # whoever was let in before the state changed has been queued by now
        self._on_each(lambda engine: engine.pause(mode))

    def _wake(self, tags: Collection[Tag]) -> None:
        if tags := [tag for tag in tags if tag in self.asleep]:
            self._on_each(lambda engine: engine.wake(tags))
            self.asleep = self.asleep.difference(tags)

    def _drop_cache(self) -> None:
        self._replicas.reset_prefix_cache()
        self._on_each(lambda engine: engine.drop_cache())

    def _forget_weights(self, cause: str) -> None:
        self._refusal = f"The engine cannot generate, as {cause}: {_SEND_WEIGHTS}"
        self._on_runners("forget_weights")

    def _on_runners(self, method: str, *arguments: object) -> list[tuple[EngineHandle, Any]]:
        return self._on_each(lambda engine: engine.call(methodcaller(method, *arguments)))

    def _on_each(
        self, ask: Callable[[EngineHandle], Future[Any]]
    ) -> list[tuple[EngineHandle, Any]]:
        """Side by side. A replica that fails meanwhile is left behind, as it serves no more."""
        asked = [(engine, ask(engine)) for engine in self._replicas.working]
        errors = [(engine, future.exception()) for engine, future in asked]
        self._check_health()
        for engine, error in errors:
            if error and engine.failure is None:
                raise error
        return [(engine, future.result()) for engine, future in asked if not future.exception()]


def is_for_lack_of_weights(error: EngineError) -> bool:
    """Whether the engine had no whole weights. It passes on only the text of such a refusal."""
    return str(error).endswith(_SEND_WEIGHTS)


def _check_choice(name: str, given: object, choices: Sequence[object]) -> None:
    if not any(type(given) is type(each) and given == each for each in choices):
        *others, last = map(repr, choices)
        raise invalid(name, f"{', '.join(others)} or {last}", given)
