"""Triton kernels. Each computes what the function of its name in `ops.py` does."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from stoker.graph import ops

# Every kernel, and the module that has it. This imports neither torch nor Triton.
MODULES = {
    "norm": "norm",
    "activate": "activate",
    "linear": "matmul",
    "routed_linear": "matmul",
    "route": "routing",
    "group": "routing",
    "combine": "routing",
    "rope_table": "rotary",
    "rotate_and_cache": "rotary",
    "attend": "attention",
    "sample": "sampling",
    "group_norm": "norm",
    "scored_route": "routing",
    "convolve": "convolution",
    "delta_rule": "scan",
    "selective_scan": "scan",
    "cache_latents": "rotary",
    "attend_latents": "attention",
    "delta_rule_by_key": "scan",
    "read_streams": "streams",
    "write_streams": "streams",
    **dict.fromkeys(["rotate", "cache_rows", "compress"], "entries"),
    **dict.fromkeys(["choose", "choose_by_head"], "choosing"),
    "attend_chosen": "chosen",
}


def gathers_keys(node: ops.Node) -> bool:
    """Whether this is a layer for `attend_chosen`. See `cache_latents` for the last case."""
    return isinstance(node, ops.Attention) and bool(
        node.choice or (node.is_latent and not node.rotary_size)
    )


# The kernels that few models use, each with a test for the nodes that do.
RARE: dict[str, Callable[[ops.Node], bool]] = {
    "group_norm": lambda node: isinstance(node, ops.GroupNorm),
    "scored_route": lambda node: isinstance(node, ops.Route) and node.scoring != "softmax",
    "convolve": lambda node: isinstance(node, ops.Convolution),
    "delta_rule": lambda node: isinstance(node, ops.DeltaRule) and not node.decays_by_key,
    "selective_scan": lambda node: isinstance(node, ops.SelectiveScan),
    "cache_latents": lambda node: isinstance(node, ops.Attention) and node.is_latent,
    "attend_latents": lambda node: (
        isinstance(node, ops.Attention) and node.is_latent and not gathers_keys(node)
    ),
    "delta_rule_by_key": lambda node: isinstance(node, ops.DeltaRule) and node.decays_by_key,
    "read_streams": lambda node: isinstance(node, ops.ReadStreams),
    "write_streams": lambda node: isinstance(node, ops.WriteStreams),
    "rotate": lambda node: isinstance(node, ops.Rotate),
    "cache_rows": lambda node: isinstance(node, ops.Entries | ops.Compress),
    "compress": lambda node: isinstance(node, ops.Compress),
    "choose": lambda node: isinstance(node, ops.SumIndexer),
    "choose_by_head": lambda node: isinstance(node, ops.MaxIndexer),
    "attend_chosen": gathers_keys,
}


def kernels_to_try(graphs: Iterable[ops.Graph]) -> list[str]:
    """All but the rare ones that none of these graphs uses."""
    nodes = [node for graph in graphs for node in graph.nodes]
    return [name for name in MODULES if name not in RARE or any(map(RARE[name], nodes))]
