"""Which head a checkpoint means, if its config ties the head and its files hold one as well.

As in transformers, a stored head that differs from the table of tokens wins over the config.
Merged fine-tunes have those. Far more checkpoints hold a mere copy, which is never loaded.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from stoker.checkpoint.base import StoredWeights
from stoker.checkpoint.copies import is_copy
from stoker.checkpoint.tensors import FLOAT_BYTES
from stoker.graph.ops import Graph
from stoker.graph.roles import tied_table
from stoker.loader.model import ModelSource
from stoker.weights.ties import stored_tie, tied_to_head, untied


class Judged(NamedTuple):
    """The graph with the head that the checkpoint means."""

    graph: Graph
    is_guess: bool = False  # the head is taken for a copy, since it is not downloaded yet


def judge_head(
    graph: Graph, weights: StoredWeights, source: ModelSource, *, may_download: bool
) -> Judged:
    """Tie or untie the graph's head. It may have to compare the two stored tensors."""
    tensors = weights.tensors or {}
    table, head = stored_tie(graph, tensors)
    if head is None:
        return Judged(graph)
    if table is None:
        return Judged(tied_to_head(graph))
    if source.hf_overrides.get("tie_word_embeddings") is True:
        return Judged(graph)
    matrix = tied_table(graph)
    assert matrix is not None
    ends = tensors[table], tensors[head]
    if all(end.dtype in FLOAT_BYTES and end.shape == matrix.shape for end in ends):
        if weights.problems:
            return Judged(graph)
        if weights.download_bytes and not may_download:
            return Judged(graph, is_guess=True)
        if is_copy(weights.open(), head, table, remember=bool(source.weight_cache_bytes)):
            return Judged(graph)
    notice = (
        f"config.json sets tie_word_embeddings, but the stored {head} differs from the embeddings, "
        "so it is used, as in transformers."
    )
    return Judged(replace(untied(graph), notices=(*graph.notices, notice)))
