"""What a backend does before there is a runner: say what a graph will cost, then load it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from stoker.checkpoint.tensors import TensorSource
from stoker.graph.ops import Graph
from stoker.graph.pages import PageLayout
from stoker.graph.runner import Runner, StepLimits
from stoker.machine import Memory

Progress = Callable[[int], object]  # called with each further number of parameters loaded


@dataclass(frozen=True)
class Job:
    graph: Graph
    dtype: str  # of the weights in memory and of the KV cache
    limits: StepLimits
    logprobs_mode: str = "raw_logprobs"


class Executable(Protocol):
    """A graph with a kernel for every node. It has taken no memory yet."""

    weight_bytes: int
    workspace_bytes: int
    pages: PageLayout

    def load(self, tensors: TensorSource, num_pages: int, progress: Progress) -> Runner: ...


class Backend(Protocol):
    description: str
    step_tokens: int  # the token budget of a step, unless the user sets one

    def memory(self) -> Memory: ...

    def compile(self, job: Job) -> Executable:
        """Raises `StartError` if a node has no kernel."""
