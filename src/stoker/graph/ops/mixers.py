"""The ops that mix tokens, and keep a cache or a state to do so: attention and recurrences."""

from __future__ import annotations

import math
from dataclasses import replace

from stoker.contracts.cache import PAGE_TOKENS, RECURRENT, CacheSpec, attention_cache
from stoker.graph.ops.indexing import Entries, MaxIndexer, SumIndexer
from stoker.graph.ops.node import Node, padded
from stoker.graph.ops.rows import Activation, IntInput
from stoker.graph.ops.weights import Weight
from stoker.records import Record


class PositionScale(Record):
    """A factor that grows in steps: `1 + beta * ln(1 + (position + offset) // period)`."""

    beta: float
    period: int
    offset: int = 0


class Attention(Node):
    """Causal attention over the sequence's cached keys and values, this step's included.

    Each query and key head is first normalised, if it has a norm, and then rotated: dimension `i`
    pairs with `i + head_size / 2`. If `rope` is narrower than a head, only so many of its first
    dimensions turn, and pair among themselves. An 8-bit cache holds `key / key_scale` and
    `value / value_scale`.

    A score is `query · key * scale`, times the `position_scale` of the query's position. Then
    comes `cap * tanh(score / cap)`, and then the mask. A sink is neither scaled nor capped.

    With keys and no values it is latent attention, in its absorbed form. There is one key head,
    whose cached keys, after their norm, are the values too. Heads may then have a second part,
    `rotary_queries` and `rotary_keys`, which has no norm, which alone turns, and which adds its
    product to the score. The cache holds `[key | rotary key]`, and in 8 bits both by `key_scale`.

    With a `choice`, which is an `Indexer`'s result and may be an earlier layer's, a query sees only
    those of its keys whose `position // choice_group` is in the list. There is then no window.

    A latent layer with no rotary part may also have `entries`. They are further keys and values in
    the same softmax, and are neither normalised nor turned. A query sees all that are complete, or
    those of them that are in its `choice`, which then leaves the layer's own keys alone.

    After `select_queries`, the queries and the result may have rows for the outputs alone.
    """

    mixes_tokens = True

    queries: Node
    keys: Node | None  # None, like the values, in a layer that reads the cache of `borrows`
    values: Node | None
    rope: Node | None  # rows like those of a `RopeTable`
    head_size: int  # without a rotary part
    scale: float
    window: int | None = None
    query_norm: Weight | None = None
    key_norm: Weight | None = None
    normalise_values: bool = False  # each head, with no weight
    eps: float = 0.0
    sinks: Weight | None = None  # for each head, one more logit, which has no value
    key_scale: Weight | None = None
    value_scale: Weight | None = None
    borrows: Attention | None = None  # an earlier layer with the same window and head size
    bidirectional: bool = False  # within each of `Span.bidirectional_ranges`
    rope_parts: int = 1  # a head turns as so many heads, each by its part of `rope`
    chunked: bool = False  # the window does not slide: it starts at `position // window * window`
    cap: float = 0.0  # 0 for none
    position_scale: PositionScale | None = None  # by the position in the cache, not by `rope`
    rotary_queries: Node | None = None  # [heads * rotary_size], with rows like the queries'
    rotary_keys: Node | None = None  # [rotary_size]
    entries: Entries | None = None
    choice: Node | None = None  # with rows like the queries'. See `choosing`.
    choice_group: int = 1
    choice_by_head: bool = False  # each KV head has a list of its own
    two_way_window: bool = False  # a bidirectional layer sees as far ahead as behind, and no more
    # Added to the scores after the cap. For each head, an odd number of values by the key's
    # position less the query's, with 0 in the middle. The 16 at each end are equal, and go on.
    distance_bias: Weight | None = None
    # Both or neither: the positions that each token sees, in place of any other rule. They include
    # its own, and do not fall from one token to the next.
    first_key: IntInput | None = None
    last_key: IntInput | None = None

    def choosing(self, indexer: SumIndexer | MaxIndexer | None) -> Attention:
        """The same layer, reading only what the indexer chooses."""
        if indexer is None:
            return self
        by_head = isinstance(indexer, MaxIndexer)
        return replace(self, choice=indexer, choice_group=indexer.group, choice_by_head=by_head)

    @property
    def cache(self) -> CacheSpec | None:
        return None if self.borrows else attention_cache(self.window)

    def cached_values(self, head_multiple: int = 1) -> int:
        head = padded(self.head_size, head_multiple)
        if self.is_latent:
            return PAGE_TOKENS * (head + padded(self.rotary_size, head_multiple))
        return PAGE_TOKENS * 2 * self.num_kv_heads * head

    @property
    def owner(self) -> Attention:
        """The layer that writes the cache which this one reads."""
        return self.borrows or self

    @property
    def is_latent(self) -> bool:
        return self.owner.values is None

    @property
    def num_heads(self) -> int:
        return self.queries.width // self.head_size

    @property
    def num_kv_heads(self) -> int:
        assert self.owner.keys is not None
        return self.owner.keys.width // self.head_size

    @property
    def rotary_size(self) -> int:
        return self.rotary_queries.width // self.num_heads if self.rotary_queries else 0

    @property
    def flops_per_key(self) -> int:
        """The arithmetic of both products, for one token and one key that it sees."""
        return 2 * self.num_heads * (2 * self.head_size + self.rotary_size)


class Recurrence(Node):
    """An op whose memory of a sequence is one state, which starts as zeros.

    It takes tokens one by one, in a prompt too, so no result depends on where a span begins.
    """

    mixes_tokens = True

    @property
    def cache(self) -> CacheSpec:
        return RECURRENT


class Convolution(Recurrence):
    """A causal, depthwise convolution: `activation(sum of weight[:, j] * x[t-K+1+j] + bias)`.

    Its state is the last `K - 1` rows of `x`.
    """

    x: Node
    weight: Weight  # [width, K], which is kept in float32 and never quantised
    bias: Weight | None = None
    activation: Activation | None = None

    def cached_values(self, head_multiple: int = 1) -> int:
        return (self.weight.shape[1] - 1) * padded(self.width, head_multiple)


class DeltaRule(Recurrence):
    """The gated delta rule of Gated DeltaNet. Each value head has a state S, [key, value].

    Heads of queries and keys are divided by `sqrt(sum(x²) + 1e-6)`, and queries also by
    `sqrt(key_size)`. Consecutive value heads share one of them. Then for each token:

        S = S * exp(-exp(a_log) * softplus(dt + dt_bias))
        S = S + outer(k, sigmoid(beta) * (v - k @ S))
        result = q @ S

    In Kimi's delta attention each row of S has a decay of its own: `dt` and `dt_bias` then have
    `key_size` columns for each value head. With a `log_decay_bound`, which is negative, the decay
    is `exp(log_decay_bound * sigmoid(exp(a_log) * (dt + dt_bias)))`.
    """

    values: Node
    queries: Node
    keys: Node
    key_size: int
    dt: Node
    beta: Node  # one column for each value head, like `a_log`
    a_log: Weight
    dt_bias: Weight
    log_decay_bound: float = 0.0

    @property
    def num_heads(self) -> int:
        return self.beta.width

    @property
    def decays_by_key(self) -> bool:
        return self.dt.width > self.num_heads

    def cached_values(self, head_multiple: int = 1) -> int:
        value_size = padded(self.width // self.num_heads, head_multiple)
        return self.num_heads * self.key_size * value_size


class SelectiveScan(Recurrence):
    """Mamba-2's state space model. Each head of `x` has a state S, [state_size, head size].

    `b` and `c` have `state_size` columns for each group of consecutive heads. For each token:

        step = clamp(softplus(dt + dt_bias), *dt_limits)
        S = S * exp(-exp(a_log) * step) + outer(b, step * x)
        result = c @ S + d * x
    """

    x: Node
    b: Node
    c: Node
    state_size: int
    dt: Node  # one column for each head, like the weights
    a_log: Weight
    dt_bias: Weight
    d: Weight
    dt_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def num_heads(self) -> int:
        return self.dt.width

    def cached_values(self, head_multiple: int = 1) -> int:
        head_size = padded(self.width // self.num_heads, head_multiple)
        return self.num_heads * self.state_size * head_size
