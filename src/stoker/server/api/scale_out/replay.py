"""Tokens that were generated elsewhere, on the way that the engine's own take to a reply."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from stoker.errors import RequestError
from stoker.llm.deltas import Delta, DeltaReader
from stoker.llm.model import Model
from stoker.llm.prompts import Prompt, TokensPrompt
from stoker.llm.request import ChatPrompt, GenerationRequest, PreparedRequest
from stoker.llm.request_state import RequestState
from stoker.sampling_params import SamplingParams
from stoker.server import footprint
from stoker.server.api.common import Json
from stoker.server.api.common.sampling import MAX_STOP_STRINGS
from stoker.server.api.openai.writer import Writer
from stoker.server.api.scale_out.generated import Exchange, Generated, GeneratedChoice
from stoker.server.choices import joined
from stoker.server.context import RequestContext

_KEPT_BYTES = 2**27  # of one model's unfinished streams
_REPLAY_BYTES = 2**14  # of its objects, before any request or token
_TOKEN_BYTES = 200  # with its text, which the parser may hold back


class ReplayContext(RequestContext, kw_only=True):
    """A context in which a dialect's request is prepared once for each exchange, to be replayed."""

    exchanges: Sequence[Exchange]
    needs_text: bool = False  # the reply repeats the prompt as it was written

    @classmethod
    def of(
        cls, context: RequestContext, exchanges: Sequence[Exchange], *, needs_text: bool = False
    ) -> ReplayContext:
        """With no adapter, whose weights a kept replay would hold after they are unloaded."""
        fields: Json = vars(context) | {"adapter": None}
        return cls(**fields, exchanges=exchanges, needs_text=needs_text)

    def prepare(
        self, request_id: str, requests: Sequence[GenerationRequest], *, with_experts: bool = False
    ) -> list[PreparedRequest]:
        if len(requests) != len(self.exchanges):  # so nothing says which prompt is whose
            requests = [replace(requests[0], prompt="")] * len(self.exchanges)
        return [self._prepared(*each) for each in zip(requests, self.exchanges, strict=True)]

    def _prepared(self, request: GenerationRequest, exchange: Exchange) -> PreparedRequest:
        prompt, ids, generated = request.prompt, exchange.prompt, exchange.generated
        has_own = bool(prompt.messages if isinstance(prompt, ChatPrompt) else prompt)
        if self.needs_text and not (has_own or ids):
            raise RequestError("echo needs the prompt, or prompt_token_ids.", "prompt_token_ids")
        params = _with_stops(request.params, generated)
        if not (is_own := has_own and (self.needs_text or not ids)):
            prompt, params.truncate_prompt_tokens = _as_tokens(prompt, ids or [0]), None
        # A prompt that is only scored compiles no grammar.
        request = replace(request, prompt=prompt, params=params, score_only=True)
        (prepared,) = super().prepare(generated.request_id, [request])
        # Each choice may repeat the prompt.
        size = footprint.of_prompt(prepared) + footprint.of_copy(generated.prompt_logprobs)
        more = max(0, len(generated.choices) - 1)
        self.slot.take(sequences=more, size=more * size, param="choices")
        known = prepared.prompt_token_ids if is_own else ids
        return replace(prepared, prompt_token_ids=known)


def _as_tokens(prompt: Prompt | ChatPrompt, ids: list[int]) -> Prompt | ChatPrompt:
    if not isinstance(prompt, ChatPrompt):
        return ids
    # Only a message that is continued bears on the reply.
    last = prompt.messages[-1:] if prompt.continue_final_message else ()
    tokens: TokensPrompt = {"prompt_token_ids": ids}
    return replace(prompt, messages=last, continue_final_message=bool(last), rendered=tokens)


def _with_stops(params: SamplingParams, generated: Generated) -> SamplingParams:
    """For one sample, and with what has ended the choices, which the request need not repeat."""
    strings, ids = set(params.stop or ()), set(params.stop_token_ids or ())
    for choice in generated.choices:
        if isinstance(choice.stop_reason, str):
            strings.add(choice.stop_reason)
        elif choice.token_ids and choice.stop_reason == choice.token_ids[-1]:
            ids.add(choice.token_ids[-1])
    if len(strings) > MAX_STOP_STRINGS:
        message = f"The choices and the request name over {MAX_STOP_STRINGS} stop strings."
        raise RequestError(message, "stop_reason")
    stops: Json = {"stop": sorted(strings), "stop_token_ids": sorted(ids)}
    return replace(params, n=1, routed_experts_prompt_start=None, **stops)


class Replay:
    """One choice of a writer's reply, with the tokens that it has read."""

    def __init__(self, writer: Writer, number: int, index: int) -> None:
        """`number` is that of its prompt."""
        prepared, choices = writer.choices.prompts[number], writer.choices
        self.writer = writer
        self.state = RequestState(prepared, choices.id, writer.tokenizer, lambda _: None)
        self.token_ids: list[int] = []
        self.num_reasoning_tokens = 0
        self._index = index
        self._reader = DeltaReader(prepared, by_token=choices.may_reason)

    @property
    def num_bytes(self) -> int:
        first_bytes = self.writer.choices.context.slot.num_bytes  # of the call that made it
        return _REPLAY_BYTES + first_bytes + _TOKEN_BYTES * len(self.token_ids)

    def score_prompt(self, generated: Generated) -> None:
        """Take the prompt's logprobs, which an echo lays beside its tokens."""
        scores = self.state.prompt_logprobs = generated.prompt_scores(self.writer.tokenizer)
        ids, params = self.state.prepared.prompt_token_ids, self.state.prepared.params
        if not self.writer.body.echo or (scores is None and params.prompt_logprobs is None):
            return
        pairs = zip(ids, scores or (), strict=False)
        if len(scores or ()) != len(ids) or any(each and key not in each for key, each in pairs):
            message = "With echo, prompt_logprobs must score each of the prompt's tokens."
            raise RequestError(message, "prompt_logprobs")

    def read(self, choice: GeneratedChoice) -> Delta | None:
        """One delta for all of these tokens, or None if a stop string has ended the text before."""
        self.token_ids += choice.token_ids
        self.state.supply(choice.token_ids, choice.finish_reason)
        if not (deltas := self._reader.take(self.state)):
            return None
        self.num_reasoning_tokens += sum(len(x.token_ids) for x in deltas if x.is_reasoning)
        delta = joined(deltas)
        delta.index = self._index
        if not isinstance(delta.stop_reason, str):
            delta.stop_reason = choice.stop_reason
        scored = choice.scored[: len(delta.token_ids)]
        delta.logprobs = [each.position for each in scored] if choice.logprobs else None
        if not (delta.token_ids or delta.finish_reason):
            delta.start = max(delta.start, 1)  # so that the reply opens once, at its first token
        return delta


class KeptReplays:
    """The replays of unfinished streams, so that a chunk need not read all before it again.

    The client holds the state, and this only saves time. Safe on any thread.
    """

    def __init__(self, max_bytes: int = _KEPT_BYTES) -> None:
        self._max_bytes = max_bytes
        # Both by tenant. Of one's entries, the least recently used comes first.
        self._entries: dict[int | None, dict[bytes, tuple[Replay, int]]] = defaultdict(dict)
        self._sizes: Counter[int | None] = Counter()
        self._lock = threading.Lock()

    def take(self, tenant: int | None, key: bytes, token_ids: list[int]) -> Replay | None:
        """The stream's replay, if it has read these tokens or a start of them."""
        with self._lock:
            found = self._drop(tenant, key)
        return found if found and token_ids[: len(found.token_ids)] == found.token_ids else None

    def put(self, tenant: int | None, key: bytes, replay: Replay) -> None:
        """The tenant that holds the most makes room, so that none pushes out the others."""
        if (size := replay.num_bytes) > self._max_bytes:
            return
        with self._lock:
            self._drop(tenant, key)
            self._entries[tenant][key] = replay, size
            self._sizes[tenant] += size
            while self._sizes.total() > self._max_bytes:
                [(largest, _)] = self._sizes.most_common(1)
                self._drop(largest, next(iter(self._entries[largest])))

    def _drop(self, tenant: int | None, key: bytes) -> Replay | None:
        replay, size = self._entries[tenant].pop(key, (None, 0))
        self._sizes[tenant] -= size
        return replay


_kept: WeakKeyDictionary[Model, KeptReplays] = WeakKeyDictionary()


def kept_replays(model: Model) -> KeptReplays:
    """They go when the model is unloaded."""
    return _kept.setdefault(model, KeptReplays())
