"""What a GPU must leave to others: a trainer in the process, ranks, and NCCL's watchdog."""

from types import SimpleNamespace

import pytest

from stoker import SamplingParams, machine
from stoker.backends.torch import hardware, link
from stoker.backends.torch.opening import open_device
from stoker.backends.torch.selftest import suite
from stoker.config.engine import EngineArgs
from stoker.graph.shard import ParallelLayout
from tests.support.checkpoints import random_tokens
from tests.support.running import generate, start


def test_graphs_use_no_workspace_of_a_stream_that_runs(fake_gpu, checkpoint):
    llm = start(checkpoint("llama")[1], device="cuda", strict=True)
    generate(llm, [random_tokens(5)], SamplingParams(max_tokens=3, ignore_eos=True))
    assert any(graph.replays for graph in fake_gpu.graphs)
    assert not any(graph.stream.has_run for graph in fake_gpu.graphs)


def test_a_process_that_only_plans_opens_no_context(fake_gpu):
    arguments = EngineArgs("model"), suite.Setup("cuda:0"), []
    backend = open_device(*arguments, plans_only=True)
    assert (backend.memory().available, fake_gpu.has_context) == (fake_gpu.free, False)
    open_device(*arguments)
    assert fake_gpu.has_context


@pytest.mark.slow
def test_a_child_tells_the_memory():
    assert suite.memory_of(suite.Setup("cpu")).total == machine.memory().total


def test_on_rocm_a_capture_waits_for_the_watchdog(fake_gpu, monkeypatch):
    events = []
    group = SimpleNamespace(_wait_for_pending_works=lambda: events.append("settled"))
    nccl = {"init_process_group": lambda *_, **__: None, "new_group": lambda *_: group}
    monkeypatch.setattr(link, "dist", SimpleNamespace(**nccl, group=SimpleNamespace(WORLD=group)))
    monkeypatch.setattr(link, "TCPStore", lambda *_, **__: None)
    monkeypatch.setattr(link.torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(link.torch.version, "hip", "7.0")
    monkeypatch.setattr(hardware, "BEFORE_CAPTURE", waits := [])
    monkeypatch.setattr(link, "BEFORE_CAPTURE", waits)
    link.TorchLink(("127.0.0.1", 0), ParallelLayout(2), 0, "cuda:0", ordered=False)
    gpu = hardware.open_hardware("cuda:0")
    with gpu.running():
        gpu.recorder().capture(lambda: events.append("captured"))
    assert events == ["settled", "settled", "captured"]
