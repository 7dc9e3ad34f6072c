"""What `--enable-return-routed-experts` needs of a model, and the arrays that it gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.config.engine import EngineArgs
from stoker.errors import StartError
from stoker.graph.routing import expert_routes, layer_of
from stoker.loader.model import CheckedModel


class RoutingLayout(NamedTuple):
    """How rows of `ROUTED_EXPERTS` become [tokens, layers, k], with zeros for a dense layer."""

    layers: Sequence[int]  # the places of those with experts
    num_layers: int
    k: int
    num_experts: int

    def array(self, rows: Sequence[NDArray[np.float32]]) -> NDArray[np.unsignedinteger]:
        dtype = np.min_scalar_type(self.num_experts - 1)
        experts = np.zeros((len(rows), self.num_layers, self.k), dtype)
        experts[:, self.layers] = np.reshape(rows, (len(rows), len(self.layers), self.k))
        return experts


def routing_layout(args: EngineArgs, model: CheckedModel) -> RoutingLayout:
    """Raises `StartError`."""
    routes = expert_routes(model.graph)
    obstacles = {
        "a model without routed experts": not routes,
        "a pooling model": model.graph.logits is None,
        "a draft head (the methods mtp and eagle3)": model.draft_head is not None,
        "--pipeline-parallel-size": args.pipeline_parallel_size > 1,
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise StartError(
            f"--enable-return-routed-experts does not work with {obstacle}: leave one out."
        )
    route, *_ = routes.values()
    k, num_experts = route.k, route.width
    if args.aux_output.compact_layers:
        return RoutingLayout(list(range(len(routes))), len(routes), k, num_experts)
    num_layers = 1 + max(map(layer_of, model.graph.weights))
    return RoutingLayout(list(routes), num_layers, k, num_experts)
