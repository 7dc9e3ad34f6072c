"""The ops of indexed attention on a GPU, through padding and replayed graphs."""

import numpy as np
import pytest

from stoker.config.engine import EngineArgs
from stoker.loader.devices import open_backend
from tests.backends.indexing_ops import CASES, Model, expected
from tests.gpu.test_hybrids import BOTH
from tests.gpu.test_runner import TIGHT, assert_same, workload


@pytest.mark.parametrize("gpu", BOTH, indirect=True)
@pytest.mark.parametrize("name", [name for name, (_, tokens) in CASES.items() if tokens <= 150])
def test_an_op_matches_numpy(gpu, name):
    """The last steps are padded to one shape, so those after the first replay its CUDA graph."""
    model = Model(
        name, open_backend(EngineArgs("toy", cudagraph_capture_sizes=[8], **gpu), "float32")
    )
    wholes, end = [expected(model.output, each) for each in model.inputs], model.tokens
    for spans in (
        [(0, 0, end - 7), (1, 0, 3)],
        [(1, 3, 5), (0, end - 7, end - 4), (2, 0, 1)],
        [(0, end - 4, end), (2, 1, 4)],
    ):
        for (sequence, first, last), rows in zip(spans, model.step(*spans), strict=True):
            bound = 2e-5 * np.abs(wholes[sequence]).max()
            np.testing.assert_allclose(rows, wholes[sequence][first:last], rtol=0, atol=bound)


@pytest.mark.full
def test_a_mixed_workload_with_drafts_gives_the_reference_tokens(gpu, checkpoint):
    drafts = {"speculative_config": {"method": "ngram", "prompt_lookup_min": 1}}
    assert_same(checkpoint("glm5")[1], gpu, workload(12), TIGHT | drafts)
