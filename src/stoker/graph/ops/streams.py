"""The ops of hyper-connections, where a token has several residual streams side by side in its row.

A block reads one blend of the streams, and its result goes back into each of them.
"""

from __future__ import annotations

from stoker.graph.ops.node import Node
from stoker.graph.ops.weights import Weight

MAX_STREAMS = 8


class ReadStreams(Node):
    """The sum of `count` streams, each times `sigmoid(gates * scale + bias) + eps`.

    There is a gate for each stream, or for each column of each.
    """

    streams: Node
    gates: Node
    count: int
    scale: Weight | None = None  # one value
    bias: Weight | None = None  # for each stream
    eps: float = 0.0

    def _width(self) -> int:
        return self.streams.width // self.count


class WriteStreams(Node):
    """Adds `2 * sigmoid(gates * scale + bias)` times `branch` to each stream.

    With `rounds`, the streams are first mixed, and stream `j` becomes the sum over `i` of `M[i, j]`
    times stream `i`. The logits of M follow the gates, row by row, with a scale of their own. M is
    their softmax along each row, plus `eps`. Sinkhorn's rounds then divide its rows (but in the
    first round) and its columns by `eps` plus their sums.
    """

    streams: Node
    branch: Node
    gates: Node
    scales: Weight | None = None  # of the gates, and of M's logits
    bias: Weight | None = None  # for each column of `gates`
    rounds: int = 0
    eps: float = 0.0

    @property
    def count(self) -> int:
        return self.width // self.branch.width
