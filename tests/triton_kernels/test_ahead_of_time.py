"""A sample of what `python -m tests.triton_kernels.ahead_of_time` compiles."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from stoker.backends.torch import triton as kernels
from tests.triton_kernels.ahead_of_time import TARGETS

# The largest attention tile, a cache and experts that need decoding, and the largest matrix tile.
HEAVY = (
    "gemma.* bf16 prefill attend 512 e4m3$|120b bf16 decode routed_linear 5760x2880 mxfp4$"
    "|Llama.* bf16 prefill linear 16384x2048 (awq|q6_k invariant)$"
    "|120b bf16 prefill routed_linear 5760x2880 (int4|w8a8-blocks)$"
)
REST = (
    "120b bf16 decode (attend 64 plain|rotate_and_cache 64 e4m3|norm 2880 residual|activate"
    "|rope_table|route|group|combine|sample|linear 2880x4096 nf4)$"
    "|V4-Flash bf16 decode (choose|rotate|cache_rows|compress|attend 512 plain)$"
    "|Qwen3.5.* bf16 prefill delta_rule$|Kimi.* bf16 decode cache_latents 576 plain$"
    "|Nano bf16 prefill (convolve 4096|group_norm 512|scored_route)$"
    "|GLM-5.3.* bf16 prefill (read|write)_streams$"
)


def report(target, pattern):
    module = "tests.triton_kernels.ahead_of_time"
    command = [sys.executable, "-m", module, "--targets", target, "--only", pattern]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def compiled_kernels(target, pattern):
    return re.findall(r" (\w+): ", report(target, pattern))


def every_kernel():
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    return set(re.findall(r"^@kernel\(.*?^def (\w+)", source, re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_every_kernel_compiles(target):
    assert set(compiled_kernels(target, f"{HEAVY}|{REST}")) == every_kernel() - {"_round"}  # FP8


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_100", "sm_120"])
def test_the_largest_kernels_fit(target):
    expected = {"_attend", "_divide", "merge", "multiply", "expand", "_round"}
    assert set(compiled_kernels(target, HEAVY)) == expected


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
def test_indexed_attention_fits(target):
    lines = report(target, r"(V3.2|M3|Flash|4-MoE|Pro) bf16 decode (choose|attend \d+ plain)$")
    assert {"_choose", "_narrow", "_attend_chosen"} <= set(re.findall(r" (\w+): ", lines))


def instructions(target, label, names):
    lines = report(target, f"{label} ({'|'.join(names)})$")
    found = re.findall(r"(\S+) multiply: .* ([\d.]+) instructions a weight, (\d+) stores", lines)
    assert {name: stores for name, _, stores in found} == dict.fromkeys(names, "0"), lines
    return {name: float(count) for name, count, _ in found}


@pytest.mark.slow
def test_a_4_bit_weight_takes_four_instructions():
    """The loop's own are included."""
    names = "awq", "gptq-ordered", "q4_k", "mxfp4", "nvfp4", "int4"
    found = instructions("sm_90", "Llama.* bf16 decode linear 16384x2048", names)
    assert all(2 < count <= 4 for count in found.values()), found


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
def test_other_weights_take_few_more(target):
    most = {"q4_0": 4, "q2_k": 4, "q8_0": 4, "fp8-blocks": 4, "nf4": 5, "q5_k": 5, "q6_k": 5}
    found = instructions(target, "Llama.* bf16 decode linear 16384x2048", most)
    assert all(found[name] <= count for name, count in most.items()), found


@pytest.mark.full
def test_experts_of_many_rows_are_decoded_by_one_warp():
    """These are for 64 rows."""
    found = instructions("sm_89", "120b bf16 prefill routed_linear 5760x2880", ["awq", "mxfp4"])
    assert max(found.values()) < 7, found


@pytest.mark.parametrize(
    "target",
    [
        pytest.param(x, marks=pytest.mark.slow if x == "sm_90" else pytest.mark.full)
        for x in TARGETS
    ],
)
def test_attention_fetches_a_block_ahead_and_fits(target):
    lines = report(target, r"(Nano|Kimi\S*) bf16 prefill attend \d+ plain( invariant)?$")
    assert set(re.findall(r"(\d+) blocks ahead", lines)) == {"1"}


@pytest.mark.slow
def test_a_first_start_tries_every_kernel():
    assert set(compiled_kernels("sm_90", "trial bfloat16 bfloat16")) == every_kernel()


@pytest.mark.slow
def test_steps_of_all_sizes_need_few_builds():
    builds = Counter(compiled_kernels("sm_90", "Llama.* served"))
    assert {name: n for name, n in builds.items() if n > 1} == {"_attend": 2, "_norm": 2}
