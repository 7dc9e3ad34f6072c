import torch

# Of the largest value expected: a few roundings to the type, or float32 sums in another order.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2 * 2**-10, torch.bfloat16: 2 * 2**-7}
FLOATS = list(TOLERANCES)


def assert_close(actual, expected):
    bound = TOLERANCES[expected.dtype] * float(expected.abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound)


def rows_apart(rows, width, dtype=torch.float32):
    """Random rows with NaN between them."""
    x = torch.full((rows, width + 5), torch.nan, dtype=dtype)[:, 2 : 2 + width]
    return x.copy_(torch.randn(rows, width))


def integers(values):
    return torch.tensor(values, dtype=torch.int32)
