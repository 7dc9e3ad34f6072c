"""Splits a model into a `ModelSpec` for each tensor- and pipeline-parallel rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from stoker.errors import StartError
from stoker.graph.cache_layout import lay_out_pages
from stoker.graph.ops import Graph, Recurrence
from stoker.graph.pipeline_parallel import layer_mixers, possible_cuts, split_stages
from stoker.graph.spec import ModelSpec
from stoker.graph.tensor_parallel import Indivisible, heads_of, split_tensors
from stoker.records import Record


class ParallelLayout(Record):
    """The tensor- and pipeline-parallel sizes.

    Rank `stage * tensor + i` is tensor rank `i` of that stage.
    """

    tensor: int = 1  # ranks in each stage
    stages: int = 1
    by_expert: bool = False  # tensor ranks have some whole experts, not a slice of every one

    @property
    def ranks(self) -> int:
        return self.tensor * self.stages

    def __str__(self) -> str:
        tensor = f"{self.tensor} tensor ranks{' with whole experts' * self.by_expert}"
        parts = [tensor] * (self.tensor > 1) + [f"{self.stages} stages"] * (self.stages > 1)
        return " in each of ".join(parts) or "one rank"


def check_layout(spec: ModelSpec, layout: ParallelLayout) -> None:
    """Checks that the model can be split so, or raises a `StartError` with the sizes that work."""
    problems = []
    if layout.tensor > 1 and (lack := _lack(spec, layout)):
        counts = [heads.count for heads in map(heads_of, spec.graph.mixers) if heads]
        sizes = range(min([*counts, layout.tensor - 1]), 1, -1)
        most = next((size for size in sizes if not _lack(spec, replace(layout, tensor=size))), 1)
        problems.append(
            f"--tensor-parallel-size {layout.tensor} is too many for this model, which has "
            f"{lack}: {_choices(most)}, and use --pipeline-parallel-size for more ranks."
        )
    if layout.stages > 1 and layout.stages > (most := len(possible_cuts(spec.graph)) + 1):
        count = len(layer_mixers(spec.graph))
        layers = f"{count} layers"
        if spec.graph.of_type(Recurrence):  # such a model may have others, of an MLP alone
            layers += " with attention or a recurrent state"
        if most < count:
            layers += ", some of which share a KV cache"
        problems.append(
            f"--pipeline-parallel-size {layout.stages} is too many for this model, which has "
            f"{layers}: {_choices(most)}."
        )
    if problems:
        raise StartError(*problems)


def shard(spec: ModelSpec, layout: ParallelLayout, ranks: Sequence[int]) -> list[ModelSpec]:
    """The specs of these ranks, in a layout that has been checked."""
    if layout.ranks == 1:
        return [spec]
    # The engine has one page table for each group, whichever ranks hold the group's layers.
    pages = lay_out_pages(spec.graph, spec.page_bytes_of)
    stages = split_stages(replace(spec.graph, page_groups=pages.groups), layout.stages)

    def spec_of(rank: int) -> ModelSpec:
        stage, index = divmod(rank, layout.tensor)
        graph = _tensor_rank(stages[stage], spec, layout, index)
        forms = {w: form for w in graph.weights if (form := spec.quantizations.get(w.whole))}
        return replace(spec, graph=graph, quantizations=forms)

    return [spec_of(rank) for rank in ranks]


def _tensor_rank(graph: Graph, spec: ModelSpec, layout: ParallelLayout, index: int) -> Graph:
    if layout.tensor == 1:
        return graph
    return split_tensors(
        graph, spec.quantizations, index, layout.tensor, by_expert=layout.by_expert
    )


def _lack(spec: ModelSpec, layout: ParallelLayout) -> str | None:
    try:
        _tensor_rank(spec.graph, spec, layout, 0)
    except Indivisible as error:
        return str(error)
    return None


def _choices(most: int) -> str:
    return f"choose from 1 to {most}" if most > 1 else "leave it at 1"
