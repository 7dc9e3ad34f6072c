"""The tensors that the ops take and give."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from stoker.checkpoint.quantized import Quantization

Plan = TypeVar("Plan")

NO_SLOT = -1
NO_MASK = -1
BLOCK_INPUTS = 128  # of a quantised matrix, whose codes are shuffled together
LOGIT_BOUND = 1e35  # keeps an extreme penalty finite, even at the lowest temperature


@dataclass(frozen=True)
class Packed:
    """A `Quantized` on the device. A stack of experts has one more axis, first, but for `table`.

    Kernels take a whole stack that `is_arranged`, as `empty_packed` makes it. Its scales, zeros and
    offsets have their outputs adjacent. Its rows of `codes` and `high` are padded to whole blocks,
    and below 8 bits, a block's four runs of 32 inputs take turns: 0, 32, 64, 96, 1, 33 and so on.
    Eight codes in a row are then four pairs that tensor cores give to one thread, on any GPU.
    """

    quantization: Quantization
    num_inputs: int
    codes: Tensor  # uint8 [out, row bytes], with contiguous rows
    scales: Tensor  # [out, groups] of `scale_dtype`; uint8 for e8m0 and e4m3
    zeros: Tensor | None = None  # uint8 [out, groups]
    order: Tensor | None = None  # [in]: column `i` multiplies input `order[i]`
    table: Tensor | None = None  # float32: `quantization.table`, for codes below 8 bits
    high: Tensor | None = None  # uint8 [out, high bytes], with contiguous rows
    offsets: Tensor | None = None  # like `scales`
    super_scales: Tensor | None = None  # [out, superblocks] of `super_dtype`
    super_offsets: Tensor | None = None
    is_arranged: bool = False

    def by_output(self) -> dict[str, Tensor]:
        """The fields that have a row for each output, by name."""
        names = "codes", "high", "scales", "zeros", "offsets", "super_scales", "super_offsets"
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def __getitem__(self, index: tuple[int | slice, slice]) -> Packed:
        """Some experts of a stack, and some outputs of each, as a tensor would give them."""
        parts: dict[str, Any] = {name: array[index] for name, array in self.by_output().items()}
        return replace(self, order=None if self.order is None else self.order[index[0]], **parts)


class Choice(NamedTuple):
    """A route's result. Both are contiguous [rows, k], the best expert first."""

    experts: Tensor
    weights: Tensor  # float32


class Groups(NamedTuple):
    """The pairs of a row and a choice, numbered `row * k + choice`, in a stable sort by expert."""

    pairs: Tensor  # [rows * k]; those with a negative expert come last
    starts: Tensor  # [experts + 1]: expert `e` has `pairs[starts[e] : starts[e + 1]]`
    k: int


class Cache(NamedTuple):
    """One layer's keys and values. Slots that no row of a sequence may see can hold even NaN.

    The last axis is contiguous. The others are read fastest if laid out as [pages, 2, heads,
    PAGE_TOKENS], with each stride a multiple of 16 entries.

    A latent cache has one side in place of 2, and one head: `[latent | rotary key]`.
    """

    entries: Tensor  # [pages, PAGE_TOKENS, 2, KV heads, head size]; a float type, or fp8
    scales: Tensor | None = None  # float32 [2]: an fp8 cache holds keys and values over these
    rotary_size: int = 0

    @property
    def head_size(self) -> int:
        """Without a rotary part."""
        return self.entries.shape[-1] - self.rotary_size


class Sequences(NamedTuple):
    """Which rows of a step belong to which sequence, and where one cache group has its pages.

    A sequence's rows are adjacent, at consecutive positions. Padding sequences have no rows, and
    padding rows come after `row_starts[-1]`. Only pages that some row can see are looked up.
    Attention leaves the results of padding rows unwritten.
    """

    row_starts: Tensor  # [sequences + 1], from 0
    positions: Tensor  # [rows]
    last_visible: Tensor  # [rows]: the last position that each sees, from its own on; ascending
    page_table: Tensor  # [any]: a sequence's page `n` is at its table start plus `n`
    table_starts: Tensor  # [sequences]
    max_rows: int  # no sequence has more: 1 in a graph that only decodes
    max_context: int  # no sequence is longer
    plans: dict[Any, Any] | None = None  # empty at the start of each step

    def planned(self, key: Hashable, make: Callable[[], Plan]) -> Plan:
        """How a layer divides its work: as an earlier one of this step has, or else anew."""
        plans: dict[Any, Plan] = {} if self.plans is None else self.plans
        if key not in plans:
            plans[key] = make()
        return plans[key]

    def tables_by_row(self) -> Tensor:
        """[rows]: the table start of each one's sequence, or -1 for padding."""
        rows = torch.arange(len(self.positions), device=self.positions.device)
        owners = torch.searchsorted(self.row_starts[1:], rows, right=True)
        return functional.pad(self.table_starts, (0, 1), value=-1).index_select(0, owners)


class PagedRows(NamedTuple):
    """A cache of one row for each group of tokens, laid out as `Entries` says, and its pages."""

    rows: Tensor  # [pages, rows in a page, width], with contiguous rows; a float type
    group: int
    sequences: Sequences


@dataclass(frozen=True)
class Choosing:
    """What an `Indexer` chooses."""

    count: int
    group: int  # tokens
    by_head: bool = False  # it is a `MaxIndexer`
    local: int = 0

    @property
    def width(self) -> int:
        """Of one list."""
        return self.count + (self.group > 1 and not self.by_head)


class StateSlots(NamedTuple):
    """Where the recurrent layers of a step read their states, and where they write them.

    No slot is both read and written, so an op may run again. A slot that is not read can hold even
    NaN. Padding is as in `Sequences`, and a padding row has no earlier rows and no slots.
    """

    row_starts: Tensor
    earlier_rows: Tensor  # [rows]: how many rows of its sequence come before each
    reads: Tensor  # [rows]: the state before its sequence's first row, or NO_SLOT for zeros
    writes: Tensor  # [rows]: the slot that takes the state after it, or NO_SLOT


class SamplerInputs(NamedTuple):
    """How to sample from each row of logits. All are contiguous, and [rows] unless it says so.

    A padding row is greedy, with penalties of 1, 0 and 0, no mask and no biases.
    """

    temperature: Tensor  # float32, like the next five, and as in `Sampling`
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    top_k: Tensor
    noise_keys: Tensor  # int64: the 64 bits that seed and position are scrambled to
    masks: Tensor  # [any, ceil(vocabulary / 32)]: the bits of `Span.mask`
    grammar_masks: Tensor  # a row of `masks`, or NO_MASK
    allowed_masks: Tensor  # likewise, for `allowed_token_ids`
    bias_starts: Tensor  # a row's biases are `[start:end]` of the next two, each token at most once
    bias_ends: Tensor
    bias_tokens: Tensor  # [any]
    bias_values: Tensor  # float32 [any]; a banned token has -inf
    # Penalties count `history[start:end]`, of which `[start:prompt_end]` is the prompt. The range
    # is empty for a row without penalties. Its last token is the one that the row was computed
    # from, which the host may not know yet, so `last_tokens` is read in its place.
    history: Tensor  # [any]
    history_starts: Tensor
    prompt_ends: Tensor
    history_ends: Tensor
    last_tokens: Tensor


class SamplerOutputs(NamedTuple):
    """Each row's token, with the scores and the threshold that it was sampled under."""

    tokens: Tensor  # [rows]; NO_TOKEN where none is possible
    scores: Tensor  # float32 [rows, vocabulary], after masks, biases, penalties and temperature
    # float32 [rows]: min-p, top-k and top-p left the scores that are at least this
    thresholds: Tensor
