"""From a tile of codes to a tile of weights, in registers.

A GPU can spend about four instructions on a 4-bit weight before they, and not memory, set the
pace. Tensor cores give each thread pairs of adjacent inputs, so all is done to a pair at once, in
the halves of a word, and `Packed` keeps in one word only pairs that go to one thread. Operations
on bits turn a code into a 16-bit float, and one or two multiply-adds turn that into its weight.

Triton moves the loads, and not the weights, to the tensor cores' layout only if the weights are
made of nothing but loads and constants: no `arange`, argument or value that the loop carries.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stoker.backends.torch import interface
from stoker.backends.torch.triton import fp8
from stoker.backends.torch.triton.ptx import fma, insert, permute
from stoker.checkpoint.quantized import E2M1, INT4, INT5, INT6, UINT4, UINT5, Quantization

INTEGERS = {UINT4, UINT5, INT4, INT5, INT6}
BLOCK = tl.constexpr(interface.BLOCK_INPUTS)
BOTH = tl.constexpr(0x10001)  # puts 16 bits in both halves of a word
# In bfloat16, weights come out this many times too small, so that a scale times `Codes.unit` fits
# the type. That is exact for scales from 2^-86 to 2^34.
SHRUNK = tl.constexpr(2.0**40)


class Codes(NamedTuple):
    """How to make a 16-bit float of a code. Its value is that times `unit`, less `origin`."""

    kind: str | None
    unit: float = 1.0
    origin: float = 0.0
    table: Tensor | None = None


@functools.cache
def codes_of(form: Quantization, dtype: torch.dtype, device: torch.device, ptx: bool) -> Codes:
    is_brain = dtype == torch.bfloat16
    bias = 127 if is_brain else 15

    def whole(kind: str, lowest: float, step: float = 1.0, table: Tensor | None = None) -> Codes:
        """A byte counts up from the float16 1024, or through bfloat16's subnormals from 0."""
        unit, base = (2.0**133, 0) if is_brain else (1.0, 1024)
        return Codes(kind, step * unit, step * (base - lowest), table)

    if form.codes == "e4m3":
        return Codes("e4m3", 2.0 ** (bias - 7))
    if form.table == E2M1:
        return Codes("e2m1", 2.0 ** (bias - 1))
    if form.codes == "int8":
        return whole("int8", -128)
    if form.table in INTEGERS:
        return whole("integers", form.table[0])
    table = torch.tensor(form.table, dtype=torch.float32, device="cpu")
    step = 1 / max(float(value).as_integer_ratio()[1] for value in form.table)
    step = -step if sum(form.table[:8]) > 0 else step
    sizes = torch.cat([-table[:8], table[8:]]) / step
    if ptx and 0 <= sizes.min() <= sizes.max() < 128:
        return whole("sizes", -128, step, _words(sizes.to(torch.uint8), device))
    if ptx and dtype != torch.float32:
        planes = table.to(dtype).view(torch.uint8).view(-1, 2).T.flatten()
        return Codes("halves", table=_words(planes, device))
    return Codes("gathered", table=table.to(device, dtype))


def _words(table: Tensor, device: torch.device) -> Tensor:
    """Each twice. A word that all threads share would be kept where `prmt` cannot read it."""
    return table.view(torch.int32).repeat_interleave(2).to(device)


@triton.jit
def _in_order(first, second, third, fourth):
    """Four results for each word of codes, as [outputs, pairs] in the order of the inputs."""
    runs = tl.join(tl.join(first, third), tl.join(second, fourth))
    runs = tl.reshape(runs, [first.shape[0], first.shape[1] * 8 // BLOCK, BLOCK // 8, 4])
    return tl.reshape(tl.permute(runs, [0, 1, 3, 2]), [first.shape[0], first.shape[1] * 4])


@triton.jit
def _fields(words, BITS: tl.constexpr):
    """Each pair of fields of so many bits, lowest in the halves of a word."""
    return _in_order(words, words >> BITS, words >> 2 * BITS, words >> 3 * BITS)


@triton.jit
def _eight(table, places):
    """Four of the eight bytes at `table`."""
    table += tl.arange(0, 2)[None, :, None]
    pairs = tl.reshape(places, [places.shape[0] // 2, 2, places.shape[1]])
    found = permute(tl.zeros_like(pairs) + tl.load(table), tl.load(table + 2), pairs)
    return tl.reshape(found, places.shape)


@triton.jit
def _sizes(table, codes, BASE: tl.constexpr):
    """Two pairs of levels plus 128. The table has the sizes of eight below zero, and eight over."""
    # Where a code is of the other eight, `permute` gives a sign, and so zero.
    levels = _eight(table + 4, codes ^ 0x8888) - _eight(table, codes) + 0x80808080
    return permute(levels, BASE, 0x5250), permute(levels, BASE, 0x5351)


@triton.jit
def _halves(table, places, sides):
    """Two pairs of entries. The table has their sixteen low bytes, and then the high ones."""
    low = permute(_eight(table, places), _eight(table + 4, places), sides)
    high = permute(_eight(table + 8, places), _eight(table + 12, places), sides)
    return permute(low, high, 0x6240), permute(low, high, 0x7351)


@triton.jit
def _looked_up(words, table, CODES: tl.constexpr, BASE: tl.constexpr):
    if CODES == "sizes":
        first, second = _sizes(table, permute(words, 0, 0x20), BASE)
        third, fourth = _sizes(table, permute(words, 0, 0x31), BASE)
    else:
        words = permute(words, 0, 0x3120)  # each half then has two whole pairs
        # `permute` chooses from only eight bytes, so a third one picks between two sides.
        places, sides = words & 0x77777777, insert(words >> 1, 0x44444444, 0x32103210, True)
        first, second = _halves(table, places, sides)
        third, fourth = _halves(table, places >> 16, sides >> 16)
    return _in_order(first, second, third, fourth)


@triton.jit
def _extended(pairs, PTX: tl.constexpr):
    """Two bytes in the halves of a word, each with its sign."""
    if PTX:
        words = permute(pairs, 0, 0x9180)
    else:
        words = (pairs | pairs << 8) & 0xFF * BOTH
        words |= (words & 0x80 * BOTH) * 0x1FE
    return words


@triton.jit
def _e2m1(words, BIT: tl.constexpr, FRACTION: tl.constexpr):
    """The pair of nibbles at that bit of each half."""
    codes = words & (15 << BIT) * BOTH
    return (codes << 12 - BIT | codes << FRACTION - 1 - BIT) & (0x8000 | 7 << FRACTION - 1) * BOTH


@triton.jit
def _floats(
    words, high, table, CODES: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr,
    BRAIN: tl.constexpr,
):  # fmt: skip
    """The float that `Codes` tells of, for each input."""
    FRACTION: tl.constexpr = 7 if BRAIN else 10
    BASE: tl.constexpr = 0 if BRAIN else 0x6400 * BOTH
    # A small float's sign goes to the top, and the rest to where the exponent meets the fraction.
    if CODES == "e4m3":
        pairs = _extended(words, PTX) << FRACTION - 3 & (0x8000 | 0x7F << FRACTION - 3) * BOTH
    elif CODES == "e2m1":
        first, second = _e2m1(words, 0, FRACTION), _e2m1(words, 4, FRACTION)
        third, fourth = _e2m1(words >> 8, 0, FRACTION), _e2m1(words >> 8, 4, FRACTION)
        pairs = _in_order(first, second, third, fourth)
    elif CODES == "int8":
        pairs = insert(_extended(words, PTX), 0xFF * BOTH, 0x80 * BOTH | BASE, PTX)
    elif CODES == "integers":
        pairs = insert(_fields(words, 4), 15 * BOTH, BASE, PTX)
        if high is not None:
            above = _fields(high << 4 | high << 36 - 4 * BITS, BITS - 4)
            pairs = insert(above, ((1 << BITS) - 16) * BOTH, pairs, PTX)
    elif CODES == "gathered":
        pairs = _fields(words, 4) & 15 * BOTH
    else:
        pairs = _looked_up(words, table, CODES, BASE)
    halves = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    if CODES == "gathered":
        floats = tl.load(table + halves)
    else:
        floats = halves.to(tl.bfloat16 if BRAIN else tl.float16, bitcast=True)
    return floats


@triton.jit
def factors(
    array, stack, first, SIZE: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr,
    KIND: tl.constexpr, times,
):  # fmt: skip
    """[outputs, runs] of an array with an entry for each `SIZE` inputs or for all, `times` over."""
    expert, outputs, exist, num_outputs, num_inputs = stack
    count = tl.cdiv(num_inputs, SIZE) if SIZE else 1
    # Triton fetches ahead only what gives each thread a word, so it is asked for more, masked off.
    WIDTH: tl.constexpr = INPUTS // RUN * array.dtype.element_ty.primitive_bitwidth
    HALVINGS: tl.constexpr = (WIDTH < 64) + (WIDTH < 32) + (WIDTH < 16)
    ids = tl.arange(0, INPUTS // RUN << HALVINGS)
    entries = (first + (ids >> HALVINGS) * RUN) // SIZE if SIZE else 0 * ids
    wanted = (ids % (1 << HALVINGS) == 0) & (entries < count)
    array += expert * count * num_outputs
    places = outputs[:, None] + entries[None, :] * num_outputs
    values = tl.load(array + places, exist[:, None] & wanted[None, :], 0)
    for _ in tl.static_range(HALVINGS):
        values = tl.split(tl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]))[0]
    if KIND == "e8m0":  # whose smallest is a subnormal
        values = tl.maximum(values.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif KIND == "e4m3":
        values = fp8.widen(values, KIND)
    return values.to(tl.float32) * (times * (fp8.E4M3_FACTOR if KIND == "e4m3" else 1.0))


@triton.jit
def _nested(
    array, supers, stack, first, FACTOR: tl.constexpr, KIND: tl.constexpr,
    GROUP: tl.constexpr, SUPER: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Scales or offsets, times their superblocks' and `FACTOR`."""
    SPAN: tl.constexpr = INPUTS if SUPER % INPUTS == 0 else RUN  # which lies in one superblock
    above = FACTOR
    if supers is not None:
        above = factors(supers, stack, first, SUPER, INPUTS, SPAN, None, FACTOR)
    return factors(array, stack, first, GROUP, INPUTS, RUN, KIND, above)[:, :, None]


@triton.jit
def _constant(VALUE: tl.constexpr, dtype: tl.constexpr):
    """By way of float32, since Triton keeps only six decimal places of a bfloat16 constant."""
    return tl.full([1, 1, 1], VALUE, tl.float32).to(dtype)


@triton.jit
def weights_of(
    codes, table, high, scales, zeros, offsets, super_scales, super_offsets, stack, first,
    CODES: tl.constexpr, UNIT: tl.constexpr, ORIGIN: tl.constexpr, BITS: tl.constexpr,
    SCALES: tl.constexpr, GROUP: tl.constexpr, SUPER: tl.constexpr, RUN: tl.constexpr,
    PTX: tl.constexpr, INPUTS: tl.constexpr, WHOLE: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """[outputs, `INPUTS`] of them from input `first`, which `whole_rows` must yet multiply.

    `stack` is the expert, the outputs, which of those exist, and the matrix's two sizes. A `RUN` of
    inputs is the most that always lies within one group and one tile.
    """
    SCALED: tl.constexpr = GROUP != 0 or offsets is not None
    expert, outputs, exist, num_outputs, num_inputs = stack
    BRAIN: tl.constexpr = dtype == tl.bfloat16
    EACH: tl.constexpr = 2 if BITS == 8 else 8  # inputs in an item of `codes`, and of `high`
    length = tl.cdiv(num_inputs, BLOCK) * (BLOCK // EACH)
    items = tl.multiple_of(first // EACH, INPUTS // EACH) + tl.arange(0, INPUTS // EACH)
    places = (expert * num_outputs + tl.where(exist, outputs, 0))[:, None] * length + items[None, :]
    stored = None if WHOLE else (items < length)[None, :]
    if high is not None:
        high = tl.load(high + places, stored).to(tl.uint32)
    words = tl.load(codes + places, stored).to(tl.uint32)
    floats = _floats(words, high, table, CODES, BITS, PTX, BRAIN)
    values = tl.reshape(floats.to(dtype), [outputs.shape[0], INPUTS // RUN, RUN])

    SIZE: tl.constexpr = 1 / SHRUNK if BRAIN else 1.0
    # bfloat16 has the range to take the unit into the scale, and an origin is a power of two.
    AT_ONCE: tl.constexpr = BRAIN and SCALED and zeros is None
    if not AT_ONCE and (UNIT * SIZE != 1 or ORIGIN != 0):
        origin = tl.full([1, 1, 1], -ORIGIN * SIZE, tl.float32)
        if zeros is not None:
            origin -= factors(zeros, stack, first, GROUP, INPUTS, RUN, None, SIZE)[:, :, None]
        values = fma(values, _constant(UNIT * SIZE, dtype), origin.to(dtype), PTX)
    if SCALED:
        scale = _nested(
            scales, None if SUPER == 0 and CODES == "e2m1" else super_scales, stack, first,
            UNIT * SIZE if AT_ONCE else 1.0, SCALES, GROUP, SUPER, INPUTS, RUN,
        ).to(dtype)  # fmt: skip
        if offsets is not None:
            term = _nested(
                offsets, super_offsets, stack, first, -SIZE, SCALES, GROUP, SUPER, INPUTS, RUN
            ).to(dtype)  # fmt: skip
        else:
            term = tl.zeros_like(scale)
            if AT_ONCE and ORIGIN != 0:
                term = fma(scale, _constant(-ORIGIN / UNIT, dtype), term, PTX)
        values = fma(values, scale, term, PTX)
    return tl.reshape(values, [outputs.shape[0], INPUTS])


@triton.jit
def whole_rows(
    x, scales, offsets, super_scales, stack, CODES: tl.constexpr, SCALES: tl.constexpr,
    GROUP: tl.constexpr, SUPER: tl.constexpr, dtype: tl.constexpr,
):  # fmt: skip
    """`x` times what `weights_of` left out, as it scales whole rows.

    That costs nothing for a product's sums, and NVFP4's weights are then exact in 16 bits.
    """
    if dtype == tl.bfloat16:
        x *= SHRUNK
    LATE: tl.constexpr = GROUP == 0 and offsets is None
    if LATE:
        x *= factors(scales, stack, 0, 0, 1, 1, SCALES, 1.0)
    if super_scales is not None and SUPER == 0 and (LATE or CODES == "e2m1"):
        x *= factors(super_scales, stack, 0, 0, 1, 1, None, 1.0)
    return x
