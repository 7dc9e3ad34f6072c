"""What an adapter needs of the checkpoint's weights: DoRA's norms, and the layers it repeats."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from stoker.checkpoint.tensors import Tensor
from stoker.errors import StartError
from stoker.graph.lora import scales_inputs
from stoker.graph.ops import Embed, Linear, Share, Weight
from stoker.graph.roles import own_head, tied_table
from stoker.loader.lora.factors import Floats, Pairs, rounded
from stoker.loader.lora.peft import MERGE, StoredAdapter
from stoker.loader.model import CheckedModel
from stoker.weights.dequantize import dequantize

CHUNK_ROWS = 1024  # a multiple of any format's blocks
# A row that is further from a quantised one, against that one's norm, was not only rounded.
MAX_QUANTIZATION_ERROR = 0.5


class BaseWeights:
    """The checkpoint's matrices in float32, a few rows at a time. Raises `StartError`."""

    def __init__(self, model: CheckedModel) -> None:
        assert model.weights is not None
        graph, table = model.graph, tied_table(model.graph)
        self._origins = model.binding.origins
        self._source = model.binding.source(model.weights.open())
        self._tied = {own_head(table): table} if table else {}
        self._tables = {node.table for node in graph.of_type(Embed)}
        self._biases = {node.weight: node.bias for node in graph.of_type(Linear)}

    def scaling(self, matrix: Weight, magnitudes: Floats, pairs: Pairs) -> tuple[Floats, Floats]:
        """The gain that gives the adapted matrix's rows these norms, and the shift of its bias."""
        squares = [self._squares(matrix, head, pairs) for head in range(matrix.experts or 1)]
        with np.errstate(all="ignore"):
            gain = (magnitudes / np.sqrt(np.concatenate(squares))).astype(np.float32)
        if not np.isfinite(gain).all():
            raise StartError(f"DoRA cannot scale {matrix.name}, of which a row is zero: {MERGE}.")
        bias = self._biases.get(self._tied.get(matrix, matrix))
        if bias is None or matrix in self._tables:
            return gain, np.zeros_like(gain)
        return gain, (1 - gain) * self._read(bias, 0)

    def check_copy(self, matrix: Weight, files: StoredAdapter, name: str) -> None:
        """Refuses a whole layer that is not the checkpoint's, saved in any type."""
        saved, is_frozen = files.read(name), ".base_layer." in name
        is_quantized = self._origins[self._tied.get(matrix, matrix)].quantization is not None
        for rows, ours in self._chunks(matrix):
            theirs = Tensor(saved.dtype, saved.array[rows]).float32()
            if is_quantized and is_frozen:
                error, size = (np.linalg.norm(each, axis=1) for each in (theirs - ours, ours))
                is_same = bool((error <= MAX_QUANTIZATION_ERROR * size + 1e-4).all())
            else:
                is_same = np.array_equal(theirs, rounded(ours, saved.dtype).float32())
            if not is_same:
                raise StartError(
                    f"It holds {name!r:.200}, which differs from the model's, and a slot has no "
                    f"room for a whole layer: {MERGE}."
                )

    def _squares(self, matrix: Weight, head: int, pairs: Pairs) -> Floats:
        """The sums of the adapted matrix's squares, along the axis that DoRA does not scale."""
        down, up = (each.float32() for each in pairs[matrix, head])
        down, up = (up.T, down) if matrix in self._tables else (down, up)
        by_column = matrix in self._tables or scales_inputs(matrix)
        sums = []
        for rows, ours in self._chunks(matrix, head):
            adapted = ours + up[rows] @ down
            sums.append(np.square(adapted, out=adapted).sum(0 if by_column else 1))
        return np.sum(sums, 0, np.float32) if by_column else np.concatenate(sums)

    def _chunks(self, matrix: Weight, head: int = 0) -> Iterator[tuple[slice, Floats]]:
        whole = self._tied.get(matrix, matrix)
        height, width = whole.shape
        for start in range(0, height, CHUNK_ROWS):
            count = min(CHUNK_ROWS, height - start)
            part = Weight(whole.name, (count, width), share=Share(whole, start))
            yield slice(start, start + count), self._read(part, head)
        self._source.release()

    def _read(self, weight: Weight, head: int) -> Floats:
        found = self._source.read(weight, head)
        if isinstance(found, Tensor):
            return found.float32()
        form = self._origins[weight.whole].quantization
        assert form is not None
        return dequantize(found, form, weight.shape[1])
