"""A step's named inputs on their way from its spans, and its named outputs into its samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.contracts.batch import NO_TOKEN, Batch, Sample


def input_runs(batch: Batch, name: str, width: int | None) -> Iterator[tuple[int, NDArray[Any]]]:
    """Each run of one of `Graph.inputs`, as a contiguous array, with its first row in the step.

    Kernels read as much as the graph says, so a run that does not fit is a `ValueError`.
    """
    dtype, row_shape = (np.int32, ()) if width is None else (np.float32, (width,))
    first_row = 0
    for span in batch:
        for position, given in span.inputs.get(name, ()):
            values = np.ascontiguousarray(given, dtype)
            is_within = span.start <= position <= span.end - len(values)
            if not is_within or values.shape[1:] != row_shape:
                raise ValueError(
                    f"The input {name} has {values.shape} at position {position}, and takes "
                    f"{row_shape} for each of the positions {span.start} to {span.end - 1}."
                )
            yield first_row + position - span.start, values
        first_row += span.end - span.start


def with_outputs(samples: list[Sample], outputs: Mapping[str, NDArray[np.float32]]) -> list[Sample]:
    """Gives each sample a copy of its row of each output. A graph without logits has none yet."""
    if not outputs:
        return samples
    copies = (rows.copy() for rows in outputs.values())
    named = [dict(zip(outputs, rows, strict=True)) for rows in zip(*copies, strict=True)]
    samples = samples or [Sample(NO_TOKEN, None)] * len(named)
    return [each._replace(outputs=own) for each, own in zip(samples, named, strict=True)]
