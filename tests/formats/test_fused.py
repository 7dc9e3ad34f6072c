"""The parts of a fused tensor, and ranks' shares of them, in every format."""

import numpy as np
import pytest
import torch

from stoker.backends.torch.hardware import Hardware
from stoker.backends.torch.quantization import decode
from stoker.backends.torch.weights import DeviceWeights
from stoker.checkpoint.arrays import as_tensor, describe
from stoker.checkpoint.config import Config
from stoker.contracts.runner import StepLimits
from stoker.graph import ops
from stoker.graph.ops import Fused, Share, Weight
from stoker.graph.spec import ModelSpec
from stoker.weights.binding import bind
from tests.support.quantized import WRITERS

OUTPUTS, INPUTS = 264, 256
# Runs that start within a word of codes and cross a block of scales, single outputs, and one run.
PLACES = [Fused(0, 20, 88), Fused(20, 67, 88), Fused(87, 1, 88), Fused(101, 150, OUTPUTS)]


class InMemory(dict):
    def read(self, name):
        return as_tensor(name, self[name])


def source_of(node, tensors, settings=None):
    """And the formats that it gives."""
    headers = {name: describe(name, tensor) for name, tensor in tensors.items()}
    config = Config({"quantization_config": settings})
    binding = bind(ops.Graph({"rows": node}, 1), config, headers, None)
    assert not binding.problems
    return binding.source(InMemory(tensors)), binding.quantizations


def part_of(whole, place):
    return whole.unflatten(0, (-1, place.period))[:, place.start :][:, : place.size].flatten(0, 1)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_part_has_the_values_that_its_library_decodes(writer):
    torch.set_num_threads(1)  # on a busy machine, more are many times slower
    torch.manual_seed(0)
    parts, decoded = WRITERS[writer].encode(torch.randn(OUTPUTS, INPUTS))
    tensors = {f"fused.{name}": tensor for name, tensor in parts.items()}
    for place in PLACES:
        expected = part_of(decoded, place)
        whole = Weight("fused.weight", tuple(expected.shape), within=place)
        node = ops.Linear(ops.Input("x", INPUTS), whole)
        source, forms = source_of(node, tensors, WRITERS[writer].config)
        form, first = forms[whole], len(expected) // 3
        start = 128 if form.group_size and not form.reordered else 0
        share = Weight(whole.name, (first, INPUTS - start), share=Share(whole, first, start))
        for weight, values in (whole, expected), (share, expected[first:, start:][:first]):
            limits, formats = StepLimits(1, 1, 1, 1), {weight: form}
            spec = ModelSpec(ops.Graph({}, 1), "float32", limits, quantizations=formats)
            weights = DeviceWeights(spec, Hardware(torch.device("cpu")))
            matrix = weights.matrix(weight)
            weights.write(weight, 0, source)
            torch.testing.assert_close(decode(matrix), values.float())


@pytest.mark.parametrize("place", PLACES, ids=str)
def test_plain_matrices_biases_and_convolutions(place):
    torch.manual_seed(0)
    shapes = {"matrix": (INPUTS,), "bias": (), "filters": (1, 4)}
    tensors = {name: torch.randn(OUTPUTS, *shape) for name, shape in shapes.items()}
    width = OUTPUTS // place.period * place.size
    matrix = Weight("matrix", (width, INPUTS), within=place)
    bias = Weight("bias", (width,), within=place)
    filters = Weight("filters", (width, 4), within=place, stored_as=(OUTPUTS, 1, 4))
    node = ops.Convolution(ops.Linear(ops.Input("x", INPUTS), matrix), filters, bias)
    source, _ = source_of(node, tensors)
    for weight in (matrix, bias, filters):
        found, whole = source.read(weight).array, tensors[weight.name]
        assert np.array_equal(found, part_of(whole, place).reshape(weight.shape))
        assert found.strides[-1] == found.itemsize
        if weight is not bias and place.size in (1, width):
            assert np.shares_memory(found, whole.numpy())
