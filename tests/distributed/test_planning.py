"""What the preflight makes of a layout."""

from pathlib import Path

import pytest

from stoker.backends.cpu.backend import CpuBackend
from stoker.config.engine import EngineArgs
from stoker.loader.start import preflight
from stoker.machine import Memory

CONFIGS = Path(__file__).parents[1] / "models/configs"
GIB = 2**30


def plan(model, **settings):
    return preflight(EngineArgs(model, backend="cpu", **settings), config_suffices=True)


@pytest.mark.parametrize(
    ("variant", "settings", "expected"),
    [
        ("llama", {"tp_size": 7}, "has 6 attention heads: choose from 1 to 6"),
        ("mixtral", {"tp_size": 6, "ep": True}, "has 5 experts in a layer: choose from 1 to 5"),
        ("nemotron-h", {"tp_size": 5}, "has 4 Mamba heads: choose from 1 to 4"),
        ("nemotron-h", {"pp_size": 4}, "3 layers with attention or a recurrent state: choose"),
        ("qwen3.5", {"pp_size": 4}, "has 3 layers with attention or a recurrent state: choose"),
        ("llama", {"pp_size": 4}, "has 3 layers: choose from 1 to 3"),
        ("gemma4-edge", {"pp_size": 4}, "some of which share a KV cache: choose from 1 to 3"),
    ],
)
def test_an_impossible_layout_is_refused_with_those_that_work(
    variant, settings, expected, checkpoint
):
    [problem] = plan(checkpoint(variant), **settings).problems
    assert expected in problem


def test_both_sizes_are_judged_at_once(checkpoint):
    assert len(plan(checkpoint("llama"), tp_size=8, pp_size=8).problems) == 2


@pytest.mark.parametrize(
    ("settings", "notice"),
    [
        ({"tp_size": 2, "ep": True}, "no effect: this model has no experts"),
        ({"distributed_executor_backend": "ray"}, "no effect: there is only one rank"),
        ({"tp_size": 2, "quantization": "int8"}, "ranks meet twice as often"),
        ({"tp_size": 2, "threads": 4096}, "8192 threads in all"),
    ],
)
def test_what_is_idle_or_slow_is_announced(settings, notice, checkpoint, caplog):
    assert not plan(checkpoint("llama"), **settings).problems
    assert notice in caplog.text


def test_the_ranks_and_replicas_of_a_host_share_its_memory(monkeypatch):
    monkeypatch.setattr("stoker.machine.memory", lambda: Memory(16 * GIB, 16 * GIB))
    settings = {"gpu_memory_utilization": 0.5, "max_model_len": 1024, "threads": 1}
    _, planned = plan(CONFIGS / "Qwen3-0.6B.json", tp_size=3, dp_size=2, **settings)
    taken = sum(
        each.weight_bytes + each.workspace_bytes + planned.cache.num_pages * each.pages.page_bytes
        for each in planned.decoder.executables
    )
    assert 0.99 * 8 * GIB < 2 * taken <= 8 * GIB


def test_each_rank_needs_a_gpu_and_has_its_memory(monkeypatch):
    monkeypatch.setattr(CpuBackend, "num_gpus", 2)
    monkeypatch.setattr(CpuBackend, "memory", lambda self: Memory(GIB, GIB, dedicated=True))
    settings = {"max_model_len": 256, "max_num_seqs": 1, "kv_cache_memory_bytes": 32 << 20}
    config = CONFIGS / "Qwen3-0.6B.json"  # with 1.1 GiB of weights
    assert "is available" in plan(config, **settings).problems[0]
    assert not plan(config, tp_size=2, **settings).problems
    assert "and there are 2" in plan(config, tp_size=2, dp_size=2, **settings).problems[0]


def test_stages_share_the_layers_and_the_cache_evenly():
    _, whole = plan(CONFIGS / "gpt-oss-120b.json")
    _, staged = plan(CONFIGS / "gpt-oss-120b.json", pp_size=6)
    assert staged.cache.groups == whole.cache.groups
    stage, model = staged.decoder.footprint, whole.decoder.footprint
    assert stage.weight_bytes < 1.15 * model.weight_bytes / 6
    assert stage.pages.page_bytes < 1.02 * model.pages.page_bytes / 6
