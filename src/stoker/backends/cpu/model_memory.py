"""A loaded model's memory, which can be written over and given back without moving."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stoker.backends.cpu import packing
from stoker.backends.cpu.library import ThreadPool
from stoker.backends.cpu.memory import Region
from stoker.backends.cpu.weights import PackedMatrix, PackedWeights, Recipe
from stoker.contracts.runner import Block, Tag
from stoker.graph.cache_layout import PageLayout
from stoker.graph.ops import Weight
from stoker.graph.spec import ModelSpec
from stoker.weights.source import WeightValues
from stoker.weights.writes import Shares, digests, updated_weights


class ModelMemory:
    """A loaded model's weights and working memory, for sleep and updates.

    Compressing moves a matrix's panels, so it waits until every part has been written.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: PackedWeights,
        packed: Region,
        working: Sequence[Region],  # the workspace, the pages and the slots
        pages: PageLayout,
        thread_pool: ThreadPool,
        head_bytes: int = 0,  # at the end of `packed`: a draft head's, which no update brings
    ) -> None:
        self._head_bytes = head_bytes
        self._spec, self._weights, self._thread_pool = spec, weights, thread_pool
        self._packed, self._working, self._pages = packed, working, pages
        self._packer = packing.Packer(thread_pool)
        self._num_written: Counter[PackedMatrix] = Counter()  # of its parts' experts
        self._is_blank = False

    def check(self) -> None:
        """Raises `EngineError` if a cache file has changed under the weights."""
        if self._packed.file:
            self._packed.file.check()

    def write(self, values: WeightValues) -> None:
        self.check()
        writes = self._shares.of(values)
        parts: list[tuple[Recipe, int]] = []
        vectors: list[tuple[Recipe, int]] = []
        finished = []
        for weight, expert in writes.targets:
            for recipe, matrix in self._places[weight]:
                (parts if matrix else vectors).append((recipe, expert))
                if matrix and matrix.compression:
                    self._num_written[matrix] += 1
                    if self._num_written[matrix] == len(matrix.parts) * (weight.experts or 1):
                        finished.append(matrix.compression)
        if self._is_blank:
            self._is_blank = False
            matrices, origin = self._weights.matrices.values(), self._packed.address
            extents = (x.extent(n, origin) for x in matrices for n in range(x.num_experts))
            self._packed.populate(self._thread_pool.size, extents)
        self._packed.make_writable()
        ops = [packing.pack_op(self._weights, self._packed, writes, *part) for part in parts]
        if ops:
            self._packer.run([*ops, *finished])
        for compression in finished:
            self._packed.release(*packing.left_over(self._packed, compression))
        for vector in vectors:
            packing.write_vector(self._packed, writes, *vector)

    def forget_weights(self) -> None:
        head = slice(len(self._packed.bytes) - self._head_bytes, None)
        kept = self._packed.bytes[head].copy()
        self._packed.clear()
        self._packed.bytes[head] = kept
        self._num_written.clear()
        self._is_blank = True
        packing.write_constants(self._weights, self._packed)

    def checksums(self) -> dict[str, str]:
        self.check()
        wanted = updated_weights(self._spec.graph)
        return digests(packing.contents(self._weights, self._packed, wanted))

    def read_cache(self, blocks: Sequence[Block]) -> list[bytes]:
        return [self._bytes_of(block).tobytes() for block in blocks]

    def write_cache(self, contents: Mapping[Block, memoryview | bytes]) -> None:
        for block, content in contents.items():
            self._bytes_of(block)[:] = np.frombuffer(content, np.uint8)

    def _bytes_of(self, block: Block) -> NDArray[np.uint8]:
        _, pool, states = self._working
        size = self._pages.slot_bytes if block.is_slot else self._pages.page_bytes
        return (states if block.is_slot else pool).bytes[block.number * size :][:size]

    def sleep(self, tags: Collection[Tag]) -> None:
        if "kv_cache" in tags:
            for region in self._working:
                region.clear()
        if "weights" in tags:
            self._packer = packing.Packer(self._thread_pool)  # without its scratch
            self._packed.leave_to_file()

    @cached_property
    def _shares(self) -> Shares:
        return Shares(self._spec)

    @cached_property
    def _places(self) -> defaultdict[Weight, list[tuple[Recipe, PackedMatrix | None]]]:
        places: defaultdict[Weight, list[tuple[Recipe, PackedMatrix | None]]] = defaultdict(list)
        for matrix in self._weights.matrices.values():
            for recipe in matrix.parts:
                places[recipe.weight].append((recipe, matrix))
        for recipe in self._weights.vectors:
            places[recipe.weight].append((recipe, None))
        return places
