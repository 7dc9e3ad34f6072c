"""From a published config alone, the planner gives the figures that vLLM logged for it."""

import json
from pathlib import Path

import pytest

from stoker.cli.main import main
from stoker.machine import Memory

CONFIGS = Path(__file__).parents[1] / "models/configs"
GIB = 2**30

FP8_DYNAMIC = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head", "re:.*self_attn", "re:.*router"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "float", "strategy": "channel"},
            "input_activations": {"num_bits": 8, "type": "float", "strategy": "token"},
        }
    },
}


@pytest.fixture
def doctor(capsys, monkeypatch):
    """On a machine that none of these plans fits."""
    monkeypatch.setattr("stoker.machine.memory", lambda: Memory(2 * GIB, GIB))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")

    def plan(config, flags):
        assert main(["doctor", str(config), "--port", "0", "--json", *flags.split()]) == 1
        report = json.loads(capsys.readouterr().out)
        [problem] = report["problems"]
        assert "is available" in problem
        return report

    return plan


def test_the_fp8_cache_of_qwen3(doctor):
    flags = f"--kv-cache-dtype fp8 --kv-cache-memory-bytes {int(66.12 * GIB)} --max-model-len 1024"
    report = doctor(CONFIGS / "Qwen3-0.6B.json", flags)
    assert report["kv_cache_tokens"] == pytest.approx(1_238_128, rel=0.01)
    assert report["requests_at_full_context"] == pytest.approx(1209.11, rel=0.01)


def test_gemma_4_in_nf4(doctor):
    """The log's 19.61 GiB include the vision tower."""
    flags = "--quantization bitsandbytes --max-model-len 16384 --gpu-memory-utilization 0.88"
    report = doctor(CONFIGS / "gemma-4-31B.json", flags)
    assert report["weight_bytes_per_rank"] == pytest.approx(18.0 * GIB, rel=0.05)
    assert report["max_model_len"] == 16384


def test_gpt_oss_with_fp8_experts(doctor, tmp_path):
    """The log has 55.56 GiB on each of two ranks."""
    config = json.loads((CONFIGS / "gpt-oss-120b.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": FP8_DYNAMIC}))
    report = doctor(tmp_path, "--tensor-parallel-size 2")
    assert report["ranks"] == 2
    assert report["weight_bytes_per_rank"] == pytest.approx(55.56 * GIB, rel=0.05)
    assert report["max_model_len"] == report["kv_cache_tokens"] == 131_072
