"""What each matrix of a graph is for, and whether the head is tied to the embeddings."""

from __future__ import annotations

from typing import Literal

from stoker.graph.ops import (
    DeltaRule,
    Embed,
    Graph,
    HeadLinear,
    Linear,
    Multiply,
    Node,
    ReadStreams,
    Route,
    SelectiveScan,
    SumIndexer,
    Weight,
    WriteStreams,
)

Role = Literal["embedding", "head", "router", "expert", "linear"]


def matrix_roles(graph: Graph) -> dict[Weight, Role]:
    """The role of each matrix.

    A tied head counts as an embedding, and what weighs whole residual streams as a router.
    """
    roles: dict[Weight, Role] = {}
    for node in graph.nodes:
        if isinstance(node, Linear):
            roles[node.weight] = "expert" if node.route else "linear"
        elif isinstance(node, HeadLinear):
            roles[node.weight] = "linear"
        elif isinstance(node, Route) and (router := _last_matrix(node)):
            roles[router] = "router"
        elif isinstance(node, ReadStreams | WriteStreams) and node.gates.width < node.streams.width:
            roles |= {router: "router"} if (router := _last_matrix(node.gates)) else {}
    roles |= {head: "head" for x in graph.outputs.values() if (head := _last_matrix(x))}
    return roles | {node.table: "embedding" for node in graph.of_type(Embed)}


def gate_matrices(graph: Graph) -> set[Weight]:
    """The narrow matrices, each of whose outputs scales a whole head or a shared expert."""
    gates: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, DeltaRule):
            gates += node.dt, node.beta
        elif isinstance(node, SelectiveScan):
            gates.append(node.dt)
        elif isinstance(node, SumIndexer) and node.head_weights:
            gates.append(node.head_weights)
        elif isinstance(node, Multiply) and node.factors.width < node.width:
            gates.append(node.factors)
    return {matrix for matrix in map(_last_matrix, gates) if matrix}


def _last_matrix(node: Node) -> Weight | None:
    """The matrix that alone leads to this node, if there is one."""
    while not isinstance(node, Linear):
        if len(node.inputs) != 1:
            return None
        [node] = node.inputs
    return node.weight


def own_head(table: Weight) -> Weight:
    """The head of a model that does not tie it to this table of embeddings."""
    nested = Weight("language_model.lm_head.weight", table.shape)
    return Weight("lm_head.weight", table.shape, alternative=nested)


def tied_table(graph: Graph) -> Weight | None:
    """The table of embeddings that is also the head, if there is one."""
    tables = {node.table for node in graph.of_type(Embed)}
    matrices = (node.weight for node in reversed(graph.nodes) if isinstance(node, Linear))
    return head if (head := next(matrices, None)) in tables else None
