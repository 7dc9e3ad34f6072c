"""The ops that compute a token's row from that token alone, and those that choose among rows."""

from __future__ import annotations

from typing import Literal

from stoker.graph.ops.node import Node
from stoker.graph.ops.weights import Weight
from stoker.records import Record


class Activation(Record):
    """An activation function.

    `relu2` is the square of `relu`.
    `clamped` is for a GLU only: `g * sigmoid(alpha * g) * (u + 1)`, where `g` is the gate, at most
    `limit`, and `u` is the other input, within `limit` of zero. `clamped_silu` is `silu(g) * u`.
    """

    kind: Literal[
        "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "tanh", "clamped", "clamped_silu"
    ]
    alpha: float = 0.0
    limit: float = 0.0


class IntInput(Record):
    """An integer for each token: its value in `Span.inputs[name]`, or else the default.

    `shifted` is the position plus `Span.rope_shift`.
    """

    name: str | None
    otherwise: Literal["zero", "token", "position", "shifted"] = "zero"


TOKEN_IDS, POSITIONS = IntInput(None, "token"), IntInput(None, "position")


class Input(Node):
    """The rows of `Span.inputs[name]`. A token with none has its row of `otherwise`, or zeros."""

    name: str
    columns: int
    otherwise: Node | None = None

    def _width(self) -> int:
        return self.columns


class Embed(Node):
    """For each token, the row of a table that its integer picks."""

    table: Weight
    ids: IntInput = TOKEN_IDS
    held: range | None = None  # the only ids that the table has, from row 0; others give zeros

    def _width(self) -> int:
        return self.table.shape[1]


class AdapterSlot(Node):
    """Each token's LoRA slot, `Span.adapter_slot`, as a one-hot row. See `adapter_route`."""

    num_slots: int

    def _width(self) -> int:
        return self.num_slots


class Norm(Node):
    """RMSNorm, or with `centered` LayerNorm: `x / sqrt(mean(x²) + eps) * weight + bias`."""

    x: Node
    weight: Weight | None
    eps: float
    bias: Weight | None = None
    centered: bool = False


class GroupNorm(Node):
    """RMSNorm of each run of `group_size` columns, such as a head."""

    x: Node
    group_size: int
    weight: Weight | None  # for one group, which all then share, or for every column
    eps: float


class Route(Node):
    """Chooses each token's `k` best experts, ties to the lowest, and weighs them.

    An expert's score is a softmax of the logits, or a function of its own logit. The weights are
    the chosen ones' scores, which `renormalise` divides by `eps` plus their sum, times `scale`.

    Experts are chosen by score plus `choice_bias`. Where they form `num_groups` consecutive groups,
    a group is rated by the sum of its best two, and only the `top_groups` best take part. With a
    `table`, a token's id alone decides, and its experts are summed in the table's order.

    With `held`, the matrices on this route have only those experts, numbered from 0, and `Combine`
    leaves out a token's other choices.
    """

    logits: Node
    k: int
    renormalise: bool
    expert_scale: Weight | None = None  # multiplies the weights
    held: range | None = None
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    scale: float = 1.0
    # The rest are not for a softmax.
    eps: float = 0.0
    choice_bias: Weight | None = None
    num_groups: int = 1
    top_groups: int = 1
    table: Weight | None = None  # [vocabulary, k], which is kept in float32


def adapter_route(num_adapters: int) -> Route:
    """The route that sends each token to its LoRA adapter.

    Slot `n` has expert `n - 1`, at a weight of 1. Slot 0 has none, and combines to zeros.
    """
    slots = range(1, num_adapters + 1)
    return Route(AdapterSlot(slots.stop), k=1, renormalise=True, held=slots)


class Linear(Node):
    """`x @ weight.T + bias`

    With a route, each token goes through its `k` experts' matrices and has `k` rows of result. Its
    input may then have a row for each token, or already `k`.
    """

    x: Node
    weight: Weight  # [width, x.width]
    bias: Weight | None = None
    route: Route | None = None

    def _width(self) -> int:
        return self.weight.shape[0]


class HeadLinear(Node):
    """A matrix for each head: run `h` of the columns of `x`, times `weight[h].T`, is run `h`."""

    x: Node
    weight: Weight  # `per_head`, with an expert for each head

    @property
    def num_heads(self) -> int:
        return self.weight.experts

    def _width(self) -> int:
        return self.num_heads * self.weight.shape[0]


class Chosen(Node):
    """The numbers of each token's experts, in the order of its route, which holds them all."""

    route: Route

    def _width(self) -> int:
        return self.route.k


class Combine(Node):
    """The sum of each token's `k` rows, by the route's weights.

    Where `k` is 1, any `x` with a row for each token will do.
    """

    x: Node
    route: Route


class Activate(Node):
    """`activation(x)`"""

    is_columnwise = True

    x: Node
    activation: Activation


class Glu(Node):
    """`activation(gate) * up`"""

    is_columnwise = True

    gate: Node
    up: Node
    activation: Activation


class Add(Node):
    """`left + right`"""

    is_columnwise = True

    left: Node
    right: Node


class Multiply(Node):
    """`x * factors`. With fewer factors than columns, each is for a run of columns, as a head."""

    x: Node
    factors: Node


class Scale(Node):
    """`x * factor * weight + bias`"""

    is_columnwise = True

    x: Node
    factor: float = 1.0
    weight: Weight | None = None  # a further factor: one value, or one for each column
    bias: Weight | None = None  # added last


class Clamp(Node):
    """`x`, held between two learned bounds."""

    x: Node
    low: Weight  # one value, like the next
    high: Weight


class SoftCap(Node):
    """`cap * tanh(x / cap)`"""

    is_columnwise = True

    x: Node
    cap: float


class Slice(Node):
    """The columns `x[:, start:stop]`."""

    x: Node
    start: int
    stop: int

    def _width(self) -> int:
        return self.stop - self.start


class Concat(Node):
    """The columns of `left`, then those of `right`."""

    left: Node
    right: Node

    def _width(self) -> int:
        return self.left.width + self.right.width


class RopeTable(Node):
    """RoPE's cosines of `position * frequencies`, then its sines, all times `magnitude`."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0
    positions: IntInput = POSITIONS  # these turn the heads, and do not move a token in the cache

    def _width(self) -> int:
        return 2 * len(self.frequencies)


class Select(Node):
    """Keeps only the rows of the tokens that a step wants logits for."""

    x: Node


class Pool(Node):
    """Deals a span's rows evenly to its outputs, in order, and makes one row of each share.

    Every span has an output.
    """

    x: Node
    kind: Literal["mean", "first", "max", "joined"]
    rows: int = 1  # in each share, if they are joined side by side

    def _width(self) -> int:
        return self.rows * self.x.width
