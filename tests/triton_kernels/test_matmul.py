import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from stoker.backends.torch import ops, quantization
from stoker.backends.torch.quantization import decode
from stoker.backends.torch.triton import fp8, launching, matmul, ptx
from stoker.backends.torch.weights import empty_packed
from stoker.checkpoint.quantized import LEVELS, UINT4, Quantization
from stoker.graph.ops import Activation
from tests.backends import forms
from tests.support.tiers import full
from tests.triton_kernels.comparing import FLOATS, assert_close, rows_apart
from tests.triton_kernels.formats import FORMATS, TABLE

pytestmark = pytest.mark.slow

CLAMPED, GELU = Activation("clamped", 1.702, 1.5), Activation("gelu_tanh")
ALL_FORMATS = FORMATS | {
    "levels-to-127": replace(FORMATS["iq4_nl"], table=LEVELS),
    "eighths-downwards": replace(FORMATS["iq2_xs"], table=tuple(-x / 8 for x in TABLE)),
    "mixed-signs": replace(FORMATS["iq2_xs"], table=TABLE[::2] + TABLE[1::2]),
    "table-by-row": replace(FORMATS["nf4"], group_size=0),
    "groups-of-96": replace(FORMATS["awq"], group_size=96),
    "zeros-by-row": replace(FORMATS["awq"], group_size=0),
    "no-zeros": Quantization("4bit", 256, "float32", UINT4),
    "int8-by-row": Quantization("int8", 0, "float16"),
    "offsets-by-row": replace(FORMATS["q5_1"], group_size=0),
    "superblocks-of-96": replace(FORMATS["q5_k"], superblock_size=96),
    "superblocks-of-128": replace(FORMATS["q6_k"], superblock_size=128, super_dtype="float32"),
    "one-superblock": replace(FORMATS["q2_k"], superblock_size=0),
    "one-group": replace(FORMATS["q3_k"], group_size=0, superblock_size=0),
}
# Each of these only joins what others have.
MIXTURES = {"q8_0", "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q5_k", "iq4_nl", "iq2_xs"}
MIXTURES |= {"int4", "int5", "mxfp8", "levels-to-127", "eighths-downwards", "mixed-signs"}
MIXTURES |= {"table-by-row"}
MIXTURES |= {"offsets-by-row", "superblocks-of-128", "one-superblock", "one-group"}
each_format = pytest.mark.parametrize(
    "form",
    [
        pytest.param(x, id=name, marks=[full] * (name in MIXTURES))
        for name, x in ALL_FORMATS.items()
    ],
)

QUANTISED = [name for name, form in ALL_FORMATS.items() if form and not form.rounds_inputs]


@pytest.fixture(params=["ptx", pytest.param("portable", marks=full)])
def dialect(request, monkeypatch):
    """NVIDIA's instructions, and what other GPUs run in their place."""
    if request.param == "portable":
        monkeypatch.setattr(ptx, "is_spoken", lambda: False)


def skip_without_cores(form):
    has_cores = launching.INTERPRETED or launching.gpu_properties(torch.empty(0).device).has_fp8
    if form.rounds_inputs and not has_cores:
        pytest.skip("the GPU does not multiply FP8")


def random_matrix(form, shape, num_inputs, dtype):
    """With every code, and products of about 1."""
    if form is None:
        return (torch.randn(*shape, num_inputs) * num_inputs**-0.5).to(dtype)
    skip_without_cores(form)
    stack = empty_packed(form, math.prod(shape[:-1]), shape[-1], num_inputs, torch.empty(0).device)
    for name, array in stack.by_output().items():
        sizes = (1 + 3 * torch.rand(array.shape)) * num_inputs**-0.5 / max(form.table or [128])
        if array.is_floating_point():
            array.copy_(sizes / 128 if name.startswith("super") else sizes)
        elif name == "scales" and form.scale_dtype == "e8m0":
            array.copy_(sizes.log2() + 127)
        else:
            array.copy_(torch.randint(17 if name == "zeros" else 256, array.shape))
            if "e4m3" in (form.codes, form.scale_dtype):
                array[array & 127 == 127] = 0  # NaN
    if form.reordered:
        stack.order.copy_(torch.rand(stack.order.shape).argsort())
    return stack if shape[1:] else stack[0, :]


def true_weights(matrix, rounded=lambda x: x):
    """By `Quantization`'s formula, in numpy and float64, with each term `rounded` first."""
    form, inputs = matrix.quantization, np.arange(matrix.num_inputs)
    parts = {name: array.cpu().double().numpy() for name, array in matrix.by_output().items()}

    def fields(name, bits):
        places = (inputs // 128 * 128 + inputs % 32 * 4 + inputs % 128 // 32) * bits
        return parts[name].astype(int)[:, places // 8] >> places % 8 & 2**bits - 1

    def number(codes, kind):
        if kind == "e4m3":
            sign, exponent, fraction = codes // 128, codes // 8 % 16, codes % 8 / 8
            return (-1) ** sign * (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 7)
        return 2.0 ** (codes - 127) if kind == "e8m0" else codes

    def at(name, size, missing):
        return parts[name][:, inputs // (size or len(inputs))] if name in parts else missing

    def factor(name):
        own = number(at(name, form.group_size, 0), form.scale_dtype)
        return rounded(np.float32(own * at(f"super_{name}", form.superblock_size, 1)))

    if form.table:
        high = fields("high", form.bits - 4) if form.bits > 4 else 0
        values = np.float32(form.table).astype(float)[fields("codes", 4) + 16 * high]
    else:
        values = number(parts["codes"][:, inputs], form.codes)
        values = (values + 128) % 256 - 128 if form.codes == "int8" else values
    weights = (rounded(values) - at("zeros", form.group_size, 0)) * factor("scales")
    weights -= factor("offsets") if form.has_offsets else 0
    weights = torch.tensor(weights)
    return weights if matrix.order is None else weights[:, matrix.order.argsort()]


@pytest.mark.parametrize("name", QUANTISED)
def test_each_weight_is_decoded_exactly(name, dialect):
    """Past a superblock, and into a short one that ends within a byte."""
    form = ALL_FORMATS[name]
    matrix = random_matrix(form, (20,), 275, torch.float32)
    expected = true_weights(matrix).float()
    assert torch.equal(decode(matrix), expected)
    actual = matmul.linear(torch.eye(275)[19::17], matrix)
    rounds_twice = bool(form.super_dtype) and not form.superblock_size  # its super-scale comes last
    torch.testing.assert_close(actual.T, expected[:, 19::17], rtol=2**-22 * rounds_twice, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[full] * (x in MIXTURES - {"int4"}))
        for x in QUANTISED
        if ALL_FORMATS[x].group_size
    ],
)
def test_a_weight_is_its_rounded_terms_rounded_once(name, dtype, dialect):
    """One of NVFP4 is not rounded at all. Every input of a block is tried."""
    matrix = random_matrix(ALL_FORMATS[name], (10,), 128, dtype)
    actual = matmul.linear(torch.eye(128, dtype=dtype), matrix, dtype=torch.float32).T
    if name == "nvfp4":
        torch.testing.assert_close(actual, true_weights(matrix).float(), rtol=2**-22, atol=0)
    else:
        expected = true_weights(matrix, lambda x: torch.tensor(x).to(dtype).double().cpu().numpy())
        assert torch.equal(actual, expected.to(dtype).float())


@pytest.mark.parametrize("name", ["fp8-blocks", "int8", "awq", "int4"])
def test_without_ptx(name, monkeypatch):
    monkeypatch.setattr(ptx, "is_spoken", lambda: False)
    test_a_weight_is_its_rounded_terms_rounded_once(name, torch.bfloat16, None)


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_block_is_arranged_as_four_runs_that_take_turns(bits):
    fields = np.random.default_rng(0).integers(2**bits, size=(3, 150), dtype=np.uint8)
    order = np.arange(256).reshape(2, 4, 32).swapaxes(1, 2).ravel() if bits < 8 else slice(None)
    expected = forms.packed(np.pad(fields, [(0, 0), (0, 106)])[:, order], bits)
    actual = quantization.arranged(torch.tensor(forms.packed(fields, bits)), bits)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["fp8", "gptq-ordered", "nvfp4", "q5_k", "nf4"])
@pytest.mark.parametrize("options", [{}, {"activation": CLAMPED, "gated": True}])
def test_many_rows_are_multiplied_by_torch_a_part_at_a_time(name, options, monkeypatch):
    monkeypatch.setattr(quantization, "MANY_ROWS", 3)
    monkeypatch.setattr(quantization, "EXPANDED_BYTES", 100 * 150 * 2)
    monkeypatch.setattr(matmul, "multiply", None)
    x = rows_apart(3, 150, torch.bfloat16)
    matrix = random_matrix(FORMATS[name], (170,), 150, x.dtype)
    bias = torch.randn(170) if options else None
    assert_close(*(each.linear(x, matrix, bias, **options) for each in (matmul, ops)))


@pytest.mark.parametrize("size", [128, 300])
def test_inputs_are_rounded_as_torch_rounds_them(size):
    x = rows_apart(4, 300, torch.bfloat16)
    x[1], x[2, 299], x[3, 0] = 0, torch.nan, torch.inf
    codes, scales = fp8.rounded(x, size)
    actual = codes.float() * scales.repeat_interleave(size, 1)[:, :300]
    expected = quantization.rounded(x, size)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert (actual - expected)[:2].norm() < 0.01 * expected[:2].norm()  # a GPU divides less exactly
    assert 0.01 < (actual[0] - x[0]).norm() / x[0].norm() < 0.04


@pytest.mark.parametrize("name", ["w8a8", "w8a8-blocks"])
def test_only_more_than_a_few_rows_are_rounded_and_never_invariant_ones(name):
    x = torch.randn(quantization.FEW_ROWS + 1, 256).half()
    matrix = random_matrix(FORMATS[name], (16,), 256, x.dtype)
    exact = x.double() @ true_weights(matrix).T

    def error(rows, **options):
        found = matmul.linear(x[:rows], matrix, **options)
        return (found - exact[:rows]).norm() / exact[:rows].norm()

    assert max(error(-1), error(None, invariant=True)) < 0.002 < 0.01 < error(None) < 0.04


@each_format
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "dtype", "options"),
    [
        (1, 70, 801, torch.float16, {}),  # the inputs are split
        (3, 38, 544, torch.bfloat16, {"activation": CLAMPED, "gated": True}),
        (67, 74, 150, torch.float16, {"activation": CLAMPED, "gated": True}),
        (65, 255, 64, torch.bfloat16, {"activation": GELU}),
    ],
)
def test_linear(form, rows, outputs, inputs, dtype, options):
    x, matrix = rows_apart(rows, inputs, dtype), random_matrix(form, (outputs,), inputs, dtype)
    bias = torch.randn(outputs) if options else None
    assert_close(*(each.linear(x, matrix, bias, **options) for each in (matmul, ops)))


def test_more_rows_than_a_band_and_a_wider_result():
    x, matrix = rows_apart(1200, 16, torch.float16), random_matrix(None, (130,), 16, torch.float16)
    assert_close(matmul.linear(x, matrix, dtype=torch.float32), x.float() @ matrix.float().T)


@pytest.mark.parametrize(
    ("name", "dtype", "rows", "k", "per_pair", "options"),
    [
        ("mxfp4", torch.bfloat16, 13, 3, False, {"activation": CLAMPED, "gated": True}),
        ("awq", torch.float16, 1, 2, True, {}),
        ("gptq-ordered", torch.float32, 30, 2, False, {"activation": GELU}),
        ("fp8", torch.float16, 150, 2, True, {}),
        ("w8a8", torch.bfloat16, 150, 2, True, {}),
        ("w8a8-blocks", torch.bfloat16, 70, 2, False, {"activation": CLAMPED, "gated": True}),
        ("dense", torch.float16, 20, 1, False, {}),
        ("int8", torch.bfloat16, 5, 2, False, {"activation": Activation("relu2")}),
        ("q5_k", torch.bfloat16, 6, 2, False, {"activation": CLAMPED, "gated": True}),
        ("superblocks-of-128", torch.float16, 40, 2, True, {}),
        ("nvfp4", torch.bfloat16, 3, 2, True, {}),
    ],
)
def test_routed_linear(name, dtype, rows, k, per_pair, options):
    experts = torch.randint(-1, 4, (rows, k), dtype=torch.int32)  # some pairs have none
    experts[experts == 1], experts[0, 0] = 2, 3
    outputs = 8 if name == "dense" else 74
    x, groups = rows_apart(rows * k if per_pair else rows, 160, dtype), ops.group(experts, 4)
    matrices = random_matrix(ALL_FORMATS[name], (4, outputs), 160, dtype)
    bias = torch.randn(4, outputs)
    assert_close(
        *(each.routed_linear(x, matrices, groups, bias, **options) for each in (matmul, ops))
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["dense", "awq", "w8a8"])
def test_invariant_rows_have_the_same_bits_in_any_batch(name, dtype, monkeypatch):
    monkeypatch.setattr(quantization, "MANY_ROWS", 64)
    x, matrix = torch.randn(70, 512).to(dtype), random_matrix(FORMATS[name], (8,), 512, dtype)
    x[40] = torch.nan  # as a padding row may be
    options = {"invariant": True, "dtype": torch.float32}
    expected = matmul.linear(x, matrix, **options)
    for rows in slice(69, 70), slice(3, 20):
        assert torch.equal(matmul.linear(x[rows], matrix, **options), expected[rows])


@pytest.mark.parametrize("name", ["awq", "gptq-ordered"])
def test_rows_in_two_halves_give_the_same_bits(name, monkeypatch):
    """As before Hopper. The last tile has only a part of its second half."""
    x, experts = rows_apart(110, 160, torch.bfloat16), torch.randint(-1, 2, (110, 1)).int()
    dense, stack = (random_matrix(FORMATS[name], n, 160, x.dtype) for n in [(48,), (2, 48)])

    def products():
        return matmul.linear(x, dense), matmul.routed_linear(x, stack, ops.group(experts, 2))

    tile, found = matmul._tile, []
    for is_halved in (False, True):
        choose = lambda *args, to=is_halved: tile(*args)._replace(is_halved=to)  # noqa: E731
        monkeypatch.setattr(matmul, "_tile", choose)
        found.append(products())
    assert all(map(torch.equal, *found))
