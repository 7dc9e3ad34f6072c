"""From one job to a job for each rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stoker.errors import StartError
from stoker.graph.cache_layout import lay_out_pages
from stoker.graph.ops import Attention, Graph
from stoker.graph.pipeline_parallel import possible_cuts, split_stages
from stoker.graph.spec import ModelSpec
from stoker.graph.tensor_parallel import Indivisible, split_tensors


@dataclass(frozen=True)
class Layout:
    """Rank `stage * tensor + i` is tensor rank `i` of that stage."""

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


def check_layout(job: ModelSpec, layout: Layout) -> None:
    """Raises a `StartError` that names the sizes which work."""
    problems = []
    if layout.tensor > 1 and (lack := _lack(job, layout)):
        most = min(layer.num_heads for layer in job.graph.of_type(Attention))
        sizes = range(min(most, layout.tensor - 1), 1, -1)
        most = next((size for size in sizes if not _lack(job, replace(layout, tensor=size))), 1)
        problems.append(
            f"--tensor-parallel-size {layout.tensor} is too many for this model, which has "
            f"{lack}: {_choices(most)}, and use --pipeline-parallel-size for more ranks."
        )
    if layout.stages > 1 and layout.stages > (most := len(possible_cuts(job.graph)) + 1):
        layers = f"{len(job.graph.mixers)} layers"
        if most < len(job.graph.mixers):
            layers += ", some of which share a KV cache"
        problems.append(
            f"--pipeline-parallel-size {layout.stages} is too many for this model, which has "
            f"{layers}: {_choices(most)}."
        )
    if problems:
        raise StartError(*problems)


def shard(job: ModelSpec, layout: Layout, ranks: Sequence[int]) -> list[ModelSpec]:
    """The jobs of these ranks, in a layout that has been checked."""
    if layout.ranks == 1:
        return [job]
    # The engine has one page table for each group, whichever ranks hold the group's layers.
    pages = lay_out_pages(job.graph, lambda layer: layer.cached_values())
    stages = split_stages(replace(job.graph, page_groups=pages.groups), layout.stages)

    def job_of(rank: int) -> ModelSpec:
        stage, index = divmod(rank, layout.tensor)
        graph = _tensor_rank(stages[stage], job, layout, index)
        wholes = {
            weight: weight.share.whole if weight.share else weight for weight in graph.weights
        }
        forms = {w: form for w, whole in wholes.items() if (form := job.quantizations.get(whole))}
        return replace(job, graph=graph, quantizations=forms)

    return [job_of(rank) for rank in ranks]


def _tensor_rank(graph: Graph, job: ModelSpec, layout: Layout, index: int) -> Graph:
    if layout.tensor == 1:
        return graph
    return split_tensors(graph, job.quantizations, index, layout.tensor, by_expert=layout.by_expert)


def _lack(job: ModelSpec, layout: Layout) -> str | None:
    try:
        _tensor_rank(job.graph, job, layout, 0)
    except Indivisible as error:
        return str(error)
    return None


def _choices(most: int) -> str:
    return f"choose from 1 to {most}" if most > 1 else "leave it at 1"
