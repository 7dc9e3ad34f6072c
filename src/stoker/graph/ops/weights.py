"""A weight as an op uses it, and the ways in which checkpoints store one."""

from __future__ import annotations

from stoker.records import Record


class Weight(Record):
    """A vector or an [out, in] matrix as an op uses it, and how a checkpoint stores it."""

    name: str  # with `{expert}` where each expert has a tensor of its own
    shape: tuple[int, ...]  # of one expert
    experts: int = 0  # if the name has no `{expert}`, they are stacked along a first axis
    transposed: bool = False  # stored as [in, out]; if quantised, only in a stack of 8 bits
    within: Fused | None = None  # set if the tensor holds other weights' outputs too
    # In each run of so many outputs, RoPE's pair `i` and `i + half` is stored side by side.
    adjacent_pairs: int = 0
    stored_as: tuple[int, ...] | None = None  # the same values in other axes, as a convolution's
    # A vector that is looked up in a table, `stored_as`: for each column in turn, these rows of it.
    picked_rows: tuple[int, ...] = ()
    offset: float = 0.0  # added to a vector on loading, in float32
    factor: float = 1.0  # which then multiplies it
    below: int = 0  # if set, it is stored as whole numbers, from 0 and below this
    default: float | None = None  # fills a vector that the checkpoint does not have
    alternative: Weight | None = None  # another way in which checkpoints store the same thing
    share: Share | None = None  # set if this is one rank's part of a larger weight
    per_head: bool = False  # its `experts` are heads, and are stored as one matrix: see `joined`

    @property
    def whole(self) -> Weight:
        """The weight as the model has it, before any split."""
        return self.share.whole if self.share else self

    @property
    def joined(self) -> Weight:
        """The stored matrix of a weight `per_head`, in which the heads' rows follow one another.

        If the weight is `transposed`, each head's rows are. Scales would then run the wrong way, so
        a quantised one is decoded on loading.
        """
        rows, columns = self.shape[:: -1 if self.transposed else 1]
        return Weight(self.name, (self.experts * rows, columns), within=self.within)


class Fused(Record):
    """A weight's place in a fused tensor: `size` outputs from `start` on, in every `period`.

    The second of two matrices of `n` outputs is `Fused(n, n, 2 * n)` if it follows the first, and
    `Fused(1, 1, 2)` if they are interleaved.
    """

    start: int
    size: int
    period: int


class Share(Record):
    """A rank's part of a weight: from these indices of the whole, as far as its shape goes."""

    whole: Weight
    first_output: int = 0
    first_input: int = 0
    first_expert: int = 0
