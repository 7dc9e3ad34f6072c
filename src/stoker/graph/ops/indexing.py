"""The ops that let attention read a small part of a long context.

Tokens form groups of a fixed size, from position 0. `Compress` pools each group into one row,
`Entries` caches a row for each group, and an `Indexer` scores those and chooses among the groups.
Whatever they keep is in pages and depends on the tokens alone, so it can be written again, shared
and given back just as keys and values are.
"""

from __future__ import annotations

from stoker.contracts.cache import FULL, PAGE_TOKENS, CacheSpec, attention_cache
from stoker.graph.ops.node import Node, padded
from stoker.graph.ops.weights import Weight


class Rotate(Node):
    """RoPE as an op of its own. In each head, `rope.width` columns from `start` on turn.

    Among those, `i` pairs with `i + rope.width / 2`, or with `adjacent` `2i` with `2i + 1`. Pair
    `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`, in the same places.
    """

    x: Node
    rope: Node  # rows like those of a `RopeTable`
    head_size: int
    start: int = 0
    adjacent: bool = False
    backwards: bool = False  # the sines change sign


class Compress(Node):
    """Pools each group of tokens. The group's last token gets the result, and the others zeros.

    Each column is pooled by itself: to its mean, or with `gates` to its sum by the softmax over the
    group of `gates + bias[position % group]`.

    If groups overlap, all three are twice as wide as the result. One softmax then runs over the
    first halves of the group before, if there is one, and the second halves of this group.

    The result is followed by the `carried` row of the group's first token, such as its RoPE.

    The cache has `[x | gates | carried]` of the latest tokens, and all are read from there.
    """

    mixes_tokens = True

    x: Node
    group: int
    gates: Node | None = None
    bias: Weight | None = None  # [group * x.width], place after place
    overlaps: bool = False
    carried: Node | None = None

    def _width(self) -> int:
        return self.pooled_width + (self.carried.width if self.carried else 0)

    @property
    def pooled_width(self) -> int:
        return self.x.width // (1 + self.overlaps)

    @property
    def cache(self) -> CacheSpec:
        return attention_cache(self.group * (1 + self.overlaps))

    def cached_values(self, head_multiple: int = 1) -> int:
        return PAGE_TOKENS * sum(padded(x.width, head_multiple) for x in self.inputs)


class Entries(Node):
    """Caches the row of each group's last token. It has no result: its readers read the cache.

    The token at `p` can see the first `(p + 1) // group` entries. An entry is in the page of its
    last token, at `t`, in place `t % PAGE_TOKENS // group`.
    """

    mixes_tokens = True

    x: Node
    group: int = 1

    @property
    def cache(self) -> CacheSpec:
        return FULL

    @property
    def per_page(self) -> int:
        return -(-PAGE_TOKENS // self.group)

    def cached_values(self, head_multiple: int = 1) -> int:
        return self.per_page * padded(self.width, head_multiple)


class Indexer(Node):
    """Chooses the `count` groups with the best scores, for `Attention` to read.

    A list has the numbers of the chosen groups in rising order, and then -1 to its end. Of equal
    scores the earlier group wins, and NaN counts as minus infinity. Scores are float32.
    """

    mixes_tokens = True

    queries: Node  # heads as wide as a key
    keys: Entries
    count: int

    @property
    def num_heads(self) -> int:
        return self.queries.width // self.keys.width

    @property
    def flops_per_key(self) -> int:
        """The arithmetic for one token and one entry."""
        return 2 * self.queries.width


class SumIndexer(Indexer):
    """One list, by the score `sum over heads of head_weights[head] * relu(query[head] · key)`.

    Only complete groups have a key. The token's own group, if it is unfinished, is added to the
    list beyond `count`.
    """

    head_weights: Node | None = None  # ones by default

    def _width(self) -> int:
        return self.count + (self.group > 1)

    @property
    def group(self) -> int:
        return self.keys.group


class MaxIndexer(Indexer):
    """A list for each head, side by side. There is a key for each token.

    A group's score is the largest `query[head] · key` among its tokens, up to the query's own. But
    the last `local` groups, the query's own among them, score infinity.
    """

    group: int
    local: int

    def _width(self) -> int:
        return self.num_heads * self.count


Indexing = Compress | Entries | Indexer  # the ops that mix tokens only to serve a layer's attention
