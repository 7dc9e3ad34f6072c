"""A sample of what `python -m tests.triton_kernels.ahead_of_time` compiles."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from stoker.backends.torch import triton as kernels

# The largest attention tile, a cache and experts that need decoding, and the largest matrix tile.
HEAVY = (
    "gemma.* bf16 prefill attend 512 e4m3$|120b bf16 decode routed_linear 5760x2880 mxfp4$"
    "|Llama.* bf16 prefill linear 16384x2048 awq$"
)
REST = (
    "120b bf16 decode (attend 64 plain|rotate_and_cache 64 e4m3|norm 2880 residual|activate"
    "|rope_table|route|group|combine|sample|linear 2880x4096 nf4)$"
    "|Qwen3.5.* bf16 prefill delta_rule$"
    "|Nano bf16 prefill (convolve 4096|group_norm 512|sigmoid_route)$"
)


def compiled_kernels(target, pattern):
    module = "tests.triton_kernels.ahead_of_time"
    command = [sys.executable, "-m", module, "--targets", target, "--only", pattern]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr
    return re.findall(r" (\w+): ", result.stdout)


def every_kernel():
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    return set(re.findall(r"^@kernel\(.*?^def (\w+)", source, re.DOTALL | re.MULTILINE))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_every_kernel_compiles(target):
    assert set(compiled_kernels(target, f"{HEAVY}|{REST}")) == every_kernel()


@pytest.mark.full
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_120"])
def test_the_largest_kernels_fit(target):
    assert set(compiled_kernels(target, HEAVY)) == {"_attend", "merge", "multiply"}


@pytest.mark.slow
def test_a_first_start_tries_every_kernel():
    assert set(compiled_kernels("sm_90", "trial bfloat16 bfloat16")) == every_kernel()


@pytest.mark.slow
def test_steps_of_all_sizes_need_few_builds():
    builds = Counter(compiled_kernels("sm_90", "Llama.* served"))
    assert {name: n for name, n in builds.items() if n > 1} == {"_attend": 2, "_norm": 2}
