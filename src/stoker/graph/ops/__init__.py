"""The ops that a model is made of.

A node is an op and also its result: a matrix with one row for each token and `width` columns.
Nodes hold their inputs and name the weights they expect, so building one reads no tensor.

A graph reads each token's id and position, and any named inputs: an `Input` for a row, an
`IntInput` for an integer. It ends in named outputs.
"""

from stoker.graph.ops.adapters import AdapterEmbed, AdapterHeadLinear, AdapterRoute, AdapterScale
from stoker.graph.ops.exchanges import AllGather, AllReduce, Exchange, Receive, Send
from stoker.graph.ops.graph import Graph
from stoker.graph.ops.indexing import (
    Compress,
    Entries,
    Indexer,
    Indexing,
    MaxIndexer,
    Rotate,
    SumIndexer,
)
from stoker.graph.ops.mixers import (
    Attention,
    Convolution,
    DeltaRule,
    PositionScale,
    Recurrence,
    SelectiveScan,
)
from stoker.graph.ops.node import Node, ancestry
from stoker.graph.ops.rows import (
    POSITIONS,
    TOKEN_IDS,
    Activate,
    Activation,
    AdapterSlot,
    Add,
    Chosen,
    Clamp,
    Combine,
    Concat,
    Embed,
    Glu,
    GroupNorm,
    HeadLinear,
    Input,
    IntInput,
    Linear,
    Multiply,
    Norm,
    Pool,
    RopeTable,
    Route,
    Scale,
    Select,
    Slice,
    SoftCap,
    adapter_route,
)
from stoker.graph.ops.streams import MAX_STREAMS, ReadStreams, WriteStreams
from stoker.graph.ops.weights import Fused, Share, Weight

__all__ = [
    "MAX_STREAMS",
    "POSITIONS",
    "TOKEN_IDS",
    "Activate",
    "Activation",
    "AdapterEmbed",
    "AdapterHeadLinear",
    "AdapterRoute",
    "AdapterScale",
    "AdapterSlot",
    "Add",
    "AllGather",
    "AllReduce",
    "Attention",
    "Chosen",
    "Clamp",
    "Combine",
    "Compress",
    "Concat",
    "Convolution",
    "DeltaRule",
    "Embed",
    "Entries",
    "Exchange",
    "Fused",
    "Glu",
    "Graph",
    "GroupNorm",
    "HeadLinear",
    "Indexer",
    "Indexing",
    "Input",
    "IntInput",
    "Linear",
    "MaxIndexer",
    "Multiply",
    "Node",
    "Norm",
    "Pool",
    "PositionScale",
    "ReadStreams",
    "Receive",
    "Recurrence",
    "RopeTable",
    "Rotate",
    "Route",
    "Scale",
    "Select",
    "SelectiveScan",
    "Send",
    "Share",
    "Slice",
    "SoftCap",
    "SumIndexer",
    "Weight",
    "WriteStreams",
    "adapter_route",
    "ancestry",
]
