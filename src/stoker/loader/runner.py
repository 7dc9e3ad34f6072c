"""The runner that an engine drives: a replica's decoder, with its encoder and its LoRA slots."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, cast

from stoker.contracts.batch import Batch, MultimodalItem, Sample
from stoker.contracts.runner import Block, Drafting, Guessing, Overlapping, Runner, Tag, Watched
from stoker.errors import EngineError
from stoker.weights.source import WeightValues

if TYPE_CHECKING:
    from stoker.loader.lora.slots import SlotTable
    from stoker.multimodal.encoder import Encoder


class ModelRunner:
    """A `Runner` over the loaded components of one replica.

    The engine says which media and which adapter a span has. This turns them into the input
    embeddings and the slot numbers that the decoder's backend reads.
    """

    def __init__(self, decoder: Runner, encoder: Encoder | None, slots: SlotTable | None) -> None:
        self._decoder, self._encoder, self._slots = decoder, encoder, slots
        self._runners = [decoder, encoder.runner] if encoder else [decoder]
        self.on_new_weights: Callable[[], None] = lambda: None
        self._num_in_flight = 0
        self._collected: deque[list[Sample]] = deque()  # early, to make way for an adapter

    def submit(self, batch: Batch) -> None:
        self._translate(batch)
        self._decoder.submit(batch)
        self._num_in_flight += 1

    def begin(self, batch: Batch) -> None:
        self._translate(batch)
        cast(Overlapping, self._decoder).begin(batch)

    def finish(self, batch: Batch) -> None:
        cast(Overlapping, self._decoder).finish(batch)
        self._num_in_flight += 1

    def collect(self) -> list[Sample]:
        return self._collected.popleft() if self._collected else self._collect()

    def draft(self, batch: Batch) -> list[list[int]]:
        """Only for a decoder with a draft head, which reads no media and takes no adapters."""
        return cast(Drafting, self._decoder).draft(batch)

    def guess(self, batch: Batch, counts: Sequence[int]) -> None:
        cast(Guessing, self._decoder).guess(batch, counts)

    def guesses(self) -> list[list[int]]:
        return cast(Guessing, self._decoder).guesses()

    def encode(self, item: MultimodalItem, tokens: int) -> None:
        assert self._encoder is not None
        self._encoder.advance(item, tokens)

    def write(self, values: WeightValues) -> None:
        for runner in self._runners:
            runner.write(values)

    def reset_encoder_cache(self) -> None:
        if self._encoder:
            self._encoder.cache.clear()

    def forget_weights(self) -> None:
        self.on_new_weights()
        if self._encoder:
            self._encoder.forget()
        if self._slots:
            self._slots.clear()
        for runner in self._runners:
            runner.forget_weights()

    def checksums(self) -> list[dict[str, str]]:
        """The encoder's count as the first rank's."""
        ranks = self._decoder.checksums()
        for own in self._encoder.runner.checksums() if self._encoder else ():
            ranks[0] |= own
        return ranks

    def read_cache(self, blocks: Sequence[Block]) -> list[bytes]:
        return self._decoder.read_cache(blocks)

    def write_cache(self, contents: Mapping[Block, memoryview | bytes]) -> None:
        self._decoder.write_cache(contents)

    def sleep(self, tags: Collection[Tag]) -> None:
        if self._encoder:
            self._encoder.forget()
        for runner in self._runners:
            runner.sleep(tags)

    def wake(self, tags: Collection[Tag]) -> None:
        for runner in self._runners:
            runner.wake(tags)

    def watch(self, on_failure: Callable[[EngineError], None]) -> None:
        if isinstance(self._decoder, Watched):
            self._decoder.watch(on_failure)

    def close(self) -> None:
        with ExitStack() as closing:  # each is closed, whichever raises
            for runner in reversed(self._runners):
                closing.callback(runner.close)

    def _translate(self, batch: Batch) -> None:
        if self._encoder:
            self._encoder.embed(batch)
        if self._slots:
            self._slots.assign(batch, self._write_adapter)

    def _collect(self) -> list[Sample]:
        self._num_in_flight -= 1
        return self._decoder.collect()

    def _write_adapter(self, values: WeightValues) -> None:
        """Fill a slot, once no step in flight can still be reading it."""
        while self._num_in_flight:
            self._collected.append(self._collect())
        self._decoder.write(values)
