"""Named inputs and outputs, pooling and adapters in padded steps on a GPU, against the CPU."""

import numpy as np
import pytest

from stoker.config.engine import EngineArgs
from stoker.loader.devices import open_backend
from tests.backends import test_named as named
from tests.backends.test_encoder_ops import decoder, picture, prompt, run, tower

BOTH = ["plain", pytest.param("triton", marks=pytest.mark.slow)]


def check(graph, steps, gpu):
    """The steps are padded to one shape, so those after the first replay its CUDA graph."""
    args = EngineArgs("toy", cudagraph_capture_sizes=[64], **gpu)
    found = run(graph, open_backend(args, "float32"), steps)
    np.testing.assert_allclose(found, run(graph, "torch", steps), atol=2e-3)


@pytest.mark.parametrize(
    ("gpu", "kind"),
    [
        *(("plain", kind) for kind in ("mean", "first", "max", "joined")),
        pytest.param("triton", "mean", marks=pytest.mark.slow),
    ],
    indirect=["gpu"],
)
def test_a_tower(gpu, kind):
    check(tower(kind), [[picture(0, 30), picture(1, 3)], [picture(2, 6), picture(3, 21)]], gpu)


@pytest.mark.parametrize("gpu", BOTH, indirect=True)
def test_plain_text_between_pictures_and_adapters(gpu):
    first, last = prompt(0, end=30, slot=2), prompt(2, end=25, slot=1)
    check(decoder(), [[first, prompt(3, end=3)], [(1, 0, 40, {})], [(1, 40, 44, {}), last]], gpu)


@pytest.mark.parametrize("gpu", BOTH, indirect=True)
def test_named_inputs_and_outputs(gpu):
    backend = open_backend(EngineArgs("toy", cudagraph_capture_sizes=[24], **gpu), "float32")
    named.assert_same(named.run(backend), named.run("cpu"))
