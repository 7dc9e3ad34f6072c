"""Updates from a trainer's GPU, and sleep in pinned memory."""

import pickle

import numpy as np
import pytest
import torch

from stoker import RequestError
from stoker.checkpoint import arrays, gpu_array
from stoker.checkpoint.copies import fingerprint
from tests.rl.conftest import bits, pair, start, tensors_of  # noqa: F401
from tests.support.tiers import slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def downloads(monkeypatch):
    """The shapes that reach the host. Without a GPU, every torch tensor counts as on one."""
    shapes, host_array = [], gpu_array.host_array

    def noted(tensor):
        shapes.append(tuple(tensor.shape))
        return host_array(tensor)

    for module in arrays, gpu_array:
        monkeypatch.setattr(module, "host_array", noted)
    if DEVICE == "cpu":
        monkeypatch.setattr(arrays, "is_on_gpu", torch.is_tensor)
    return shapes


def from_one_buffer(folder):
    """Each is spoilt as soon as the next is asked for."""
    for name, tensor in tensors_of(folder).items():
        own = tensor.to(DEVICE, copy=True)
        yield name, own
        own.fill_(torch.nan)


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama-tied-biased", {}),
        pytest.param("qwen3-moe", {"quantization": "int4"}, marks=slow),
        pytest.param("gpt2", {}, marks=slow),
        pytest.param("deepseek-v3", {}, marks=slow),
    ],
)
def test_no_matrix_passes_through_the_host(gpu, pair, downloads, variant, settings):  # noqa: F811
    old, new = pair(variant)
    llm, expected = start(old, **gpu, **settings), bits(start(new, **gpu, **settings))
    llm.update_weights(from_one_buffer(new))
    assert [shape for shape in downloads if len(shape) > 1] == []
    assert bits(llm) == expected


@pytest.mark.parametrize(
    "settings", [{"device": "cpu"}, pytest.param({"device": "cpu", "tp_size": 2}, marks=slow)]
)
def test_the_cpu_and_ranks_take_them_through_the_host(pair, downloads, settings):  # noqa: F811
    old, new = pair("gpt-oss")
    llm, expected = start(old, **settings), bits(start(new, **settings))
    llm.update_weights(from_one_buffer(new))
    assert bits(llm) == expected


@slow
def test_an_engine_in_its_own_process_takes_a_handle(pair, downloads):  # noqa: F811
    old, new = pair("llama")
    settings = {"device": DEVICE, "backend": "torch"}
    llm, expected = start(old, engine_process=True, **settings), bits(start(new, **settings))
    llm.update_weights(from_one_buffer(new))
    assert [shape for shape in downloads if len(shape) > 1] == []
    assert bits(llm) == expected


def test_a_tied_head_is_compared_where_it_is(gpu, pair, downloads):  # noqa: F811
    old, new = pair("llama-tied-biased")
    tensors = {name: tensor.to(DEVICE) for name, tensor in tensors_of(new).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + 1
    with pytest.raises(RequestError, match="differ"):
        start(old, **gpu).update_weights(tensors)
    assert all(len(shape) == 1 for shape in downloads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_it_reads_as_its_copy_on_the_host_does(downloads, dtype):
    given = torch.randn(6, 5, generator=torch.manual_seed(0)).to(DEVICE, dtype).T
    ours, copy = arrays.as_tensor("x", given, stays=True), arrays.as_tensor("x", given)
    assert fingerprint(ours) == fingerprint(copy)
    np.testing.assert_array_equal(ours.float32(), copy.float32())
    rows = np.array([3, 0])
    np.testing.assert_array_equal(ours.array[rows, 1:4].T, copy.array[rows, 1:4].T)
    assert "tensor" not in vars(pickle.loads(pickle.dumps(ours.array)))  # it is not yet opened
