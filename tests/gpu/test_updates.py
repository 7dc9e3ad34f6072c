"""Updates from a trainer's GPU, and sleep in pinned memory."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from torch.multiprocessing import reductions

from stoker import EngineArgs, RequestError
from stoker.checkpoint import arrays, gpu_array
from stoker.checkpoint.copies import fingerprint
from stoker.llm.control import sources
from tests.rl.conftest import bits, pair, start, tensors_of  # noqa: F401
from tests.support.tiers import full, slow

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
def test_the_cpu_and_its_ranks_take_them_through_the_host(pair, downloads, settings):  # noqa: F811
    old, new = pair("gpt-oss")
    llm, expected = start(old, **settings), bits(start(new, **settings))
    llm.update_weights(from_one_buffer(new))
    assert bits(llm) == expected


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"engine_process": True}, marks=slow),
        pytest.param({"engine_process": True, "tensor_parallel_size": 2}, marks=slow),
        pytest.param({"engine_process": True, "data_parallel_size": 2}, marks=full),
        pytest.param({"data_parallel_size": 2}, marks=full),
        pytest.param({"pipeline_parallel_size": 2}, marks=full),
    ],
)
def test_other_processes_take_a_handle(pair, downloads, monkeypatch, layout):  # noqa: F811
    if DEVICE == "cpu":  # where ranks would get copies
        monkeypatch.setattr(sources, "is_in_reach", lambda *_: True)
    elif torch.cuda.device_count() < max(layout.values()):
        pytest.skip("it takes two GPUs")
    old, new = pair("llama")
    llm = start(old, device=DEVICE, backend="torch", **layout)
    before = bits(llm)
    llm.update_weights(from_one_buffer(new))
    assert [shape for shape in downloads if len(shape) > 1] == []
    direct = bits(llm)
    llm.update_weights(new)
    assert bits(llm) == direct != before


@pytest.fixture
def peers(monkeypatch):
    """GPUs 0 to 3 reach each other, and this process is on the second."""
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: a != b and max(a, b) < 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)


@pytest.mark.usefixtures("peers")
@pytest.mark.parametrize(
    ("settings", "gpu", "obstacle"),
    [
        ({"tensor_parallel_size": 2, "data_parallel_size": 2}, 1, None),
        ({}, 4, None),
        ({"tensor_parallel_size": 2}, 4, "peer access"),
        ({"data_parallel_size": 2, "device": "cuda:3"}, 3, "peer access"),
        ({"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}, 0, "other hosts"),
    ],
)
def test_several_processes_need_peer_access(settings, gpu, obstacle, caplog):
    args = EngineArgs("model", **{"device": "cuda"} | settings)
    assert sources.is_in_reach(args, gpu) == (obstacle is None)
    assert obstacle in caplog.text if obstacle else not caplog.text


def rebuild(*arguments):
    return inspect.signature(rebuild).bind(*arguments).arguments["storage_device"]


rebuild.__signature__ = inspect.signature(reductions.rebuild_cuda_tensor)


@pytest.mark.usefixtures("peers")
@pytest.mark.parametrize(("source", "opened"), [(1, 1), (2, 1), (4, 4)])
def test_a_handle_is_passed_on_shut_and_opened_on_the_readers_gpu(monkeypatch, source, opened):
    names = inspect.signature(rebuild).parameters
    handle = rebuild, [source if name == "storage_device" else None for name in names]
    monkeypatch.setattr(reductions, "reduce_tensor", lambda _: handle)
    in_engine = pickle.loads(pickle.dumps(gpu_array.GpuArray(None)))
    in_rank = pickle.loads(pickle.dumps(in_engine))
    assert in_rank.tensor == opened and "tensor" not in vars(in_engine)


def test_torchs_count_of_one_reader_is_given_back_at_once(monkeypatch):
    released, given = [], dict.fromkeys(inspect.signature(rebuild).parameters)
    given |= {"storage_cls": torch.TypedStorage, "ref_counter_handle": b"/its"}
    given |= {"ref_counter_offset": 7}
    monkeypatch.setattr(reductions, "reduce_tensor", lambda _: (rebuild, given.values()))
    monkeypatch.setattr(
        torch.UntypedStorage, "_release_ipc_counter_cuda", lambda *place: released.append(place)
    )
    in_engine = pickle.loads(pickle.dumps(gpu_array.GpuArray(None)))
    in_rank = pickle.loads(pickle.dumps(in_engine))
    assert released == [(b"/its", 7)] and b"/its" not in vars(in_rank)["_handle"][1]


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
