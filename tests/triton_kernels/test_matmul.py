from dataclasses import replace

import pytest
import torch

from stoker.backends.torch import ops
from stoker.backends.torch.interface import Packed
from stoker.backends.torch.quantization import decode
from stoker.backends.torch.triton import launching, matmul
from stoker.checkpoint.quantized import UINT4, Quantization
from stoker.graph.ops import Activation
from tests.triton_kernels.comparing import FLOATS, assert_close, rows_apart
from tests.triton_kernels.formats import FORMATS, SCALE_TYPES

pytestmark = pytest.mark.slow

CLAMPED, GELU = Activation("clamped", 1.702, 1.5), Activation("gelu_tanh")
ALL_FORMATS = FORMATS | {
    "groups-of-96": replace(FORMATS["awq"], group_size=96),
    "zeros-by-row": replace(FORMATS["awq"], group_size=0),
    "no-zeros": Quantization("4bit", 256, "float32", UINT4),
    "int8-by-row": Quantization("int8", 0, "float16"),
}
each_format = pytest.mark.parametrize("form", ALL_FORMATS.values(), ids=ALL_FORMATS)


def random_matrix(form, shape, num_inputs, dtype):
    """With every code, and products of about 1."""
    if form is None:
        return (torch.randn(*shape, num_inputs) * num_inputs**-0.5).to(dtype)
    codes = torch.randint(256, (*shape, form.row_bytes(num_inputs)), dtype=torch.uint8)
    if form.codes == "e4m3":
        codes[codes & 127 == 127] = 0  # NaN
    groups = (*shape[:-1], form.num_groups(num_inputs), shape[-1])
    scales = (1 + 3 * torch.rand(groups)) * num_inputs**-0.5 / max(form.table or [128])
    scales = scales.log2() + 127 if form.scale_dtype == "e8m0" else scales
    return Packed(
        form,
        num_inputs,
        codes,
        scales.to(SCALE_TYPES[form.scale_dtype]).mT,
        torch.randint(17, groups, dtype=torch.uint8).mT if form.has_zeros else None,
        torch.rand(*shape[:-1], num_inputs).argsort().int() if form.reordered else None,
        torch.tensor(form.table, dtype=torch.float32) if form.table else None,
    )


@each_format
def test_each_weight_is_decoded_exactly(form):
    matrix = random_matrix(form, (20,), 131, torch.float32)
    actual = matmul.linear(torch.eye(131)[-32:], matrix)
    assert torch.equal(actual.T, (decode(matrix) if form else matrix)[:, -32:])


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


@pytest.mark.skipif(not launching.INTERPRETED, reason="a GPU takes its own way in the other tests")
def test_where_the_gpu_widens_fp8(monkeypatch):
    monkeypatch.setattr(
        launching, "gpu_properties", lambda device: launching.GpuProperties(2, 99 << 10, True)
    )
    test_each_weight_is_decoded_exactly(FORMATS["fp8-blocks"])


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
        ("dense", torch.float16, 20, 1, False, {}),
        ("int8", torch.bfloat16, 5, 2, False, {"activation": Activation("relu2")}),
    ],
)
def test_routed_linear(name, dtype, rows, k, per_pair, options):
    experts = torch.randint(-1, 4, (rows, k), dtype=torch.int32)  # some pairs have none
    experts[experts == 1], experts[0, 0] = 2, 3
    outputs = 8 if name == "dense" else 74
    x, groups = rows_apart(rows * k if per_pair else rows, 160, dtype), ops.group(experts, 4)
    matrices, bias = random_matrix(FORMATS[name], (4, outputs), 160, dtype), torch.randn(4, outputs)
    assert_close(
        *(each.routed_linear(x, matrices, groups, bias, **options) for each in (matmul, ops))
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", ["dense", "awq"])
def test_invariant_rows_have_the_same_bits_in_any_batch(name, dtype):
    x, matrix = torch.randn(70, 512).to(dtype), random_matrix(FORMATS[name], (8,), 512, dtype)
    x[40] = torch.nan  # as a padding row may be
    options = {"invariant": True, "dtype": torch.float32}
    expected = matmul.linear(x, matrix, **options)
    for rows in slice(69, 70), slice(3, 20):
        assert torch.equal(matmul.linear(x[rows], matrix, **options), expected[rows])
