"""Compiles every kernel for six GPUs at the sizes of published models, with no GPU at hand.

    python -m tests.triton_kernels.ahead_of_time

The real launchers run on tensors without memory, over a driver that stands in for the GPU, so what
is compiled is what they would launch there. It fails if a kernel does not compile, takes too much
shared memory, or spills many registers. `--help` says how to compile a part.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from itertools import chain
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from tests.triton_kernels.prefetch import blocks_ahead

CONFIGS = Path(__file__).parents[1] / "models/configs"
MAX_SPILLED_BYTES = 256  # in each thread
# The published sizes of some hybrids, with one layer of each kind.
HYBRIDS = {
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "Kimi-Linear": {
        "model_type": "kimi_linear",
        "num_hidden_layers": 2,
        "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2]}
        | {"num_heads": 32, "head_dim": 128, "short_conv_kernel_size": 4},
        "vocab_size": 163_840,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
    },
    "Nemotron-3-Nano": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "ME*",
        "vocab_size": 131_072,
        "hidden_size": 2688,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
}
# And of those with an indexer. Their experts are few, and what is left out is the family's default.
DEEPSEEK_V4 = {"model_type": "deepseek_v4", "num_hidden_layers": 2, "vocab_size": 32_000}
DEEPSEEK_V4 |= {"n_routed_experts": 32, "num_hash_layers": 1}
INDEXED = {
    "DeepSeek-V3.2": {"model_type": "deepseek_v32", "num_hidden_layers": 2, "vocab_size": 32_000}
    | {"hidden_size": 7168, "intermediate_size": 18_432, "num_attention_heads": 128}
    | {"first_k_dense_replace": 1, "n_routed_experts": 32},
    "GLM-5.2": {"model_type": "glm_moe_dsa", "num_hidden_layers": 2, "vocab_size": 32_000}
    | {"hidden_size": 6144, "intermediate_size": 12_288, "num_attention_heads": 64}
    | {"first_k_dense_replace": 1, "n_routed_experts": 32, "index_topk_pattern": "FS"},
    "MiniMax-M3": {"model_type": "minimax_m3", "num_hidden_layers": 2, "vocab_size": 32_000}
    | {"hidden_size": 6144, "intermediate_size": 3072, "num_attention_heads": 64}
    | {"num_local_experts": 32, "partial_rotary_factor": 0.5, "moe_layer_freq": [0, 1]}
    | {"layer_types": ["full_attention", "indexed_attention"]},
    "GLM-5.3-Flash": {"model_type": "glm5_next_text", "num_hidden_layers": 2, "vocab_size": 32_000}
    | {"hidden_size": 4096, "intermediate_size": 12_288, "num_attention_heads": 64}
    | {"first_k_dense_replace": 1, "n_routed_experts": 32}
    | {"layer_types": ["linear_attention", "indexed_attention"]},
    "Qwen4-MoE": {"model_type": "qwen4_moe_text", "num_hidden_layers": 2, "vocab_size": 32_000}
    | {"hidden_size": 2048, "num_attention_heads": 16, "partial_rotary_factor": 0.25}
    | {"num_experts": 32, "layer_types": ["linear_attention", "indexed_attention"]},
    "DeepSeek-V4-Flash": DEEPSEEK_V4
    | {"hidden_size": 4096, "num_attention_heads": 64, "compress_ratios": [0, 4]},
    "DeepSeek-V4-Pro": DEEPSEEK_V4
    | {"hidden_size": 7168, "num_attention_heads": 128, "compress_ratios": [128, 4]}
    | {"q_lora_rank": 1536, "o_groups": 16, "moe_intermediate_size": 3072, "index_topk": 1024},
}


class Target(NamedTuple):
    triple: tuple
    multiprocessors: int
    shared_bytes: int


TARGETS = {
    "sm_80": Target(("cuda", 80, 32), 108, 163 << 10),  # A100
    "sm_89": Target(("cuda", 89, 32), 128, 99 << 10),  # RTX 4090
    "sm_90": Target(("cuda", 90, 32), 132, 227 << 10),  # H100
    "sm_100": Target(("cuda", 100, 32), 148, 227 << 10),  # B200
    "sm_120": Target(("cuda", 120, 32), 170, 99 << 10),  # RTX 5090
    "gfx942": Target(("hip", "gfx942", 64), 304, 64 << 10),  # MI300X
}


def stand_in_for(target, record):
    """From now on, a launch compiles its kernel and passes it to `record` instead of running it."""
    import triton
    from triton.backends.compiler import GPUTarget

    properties = {
        "multiprocessor_count": target.multiprocessors,
        "max_shared_mem": target.shared_bytes,
    }
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*target.triple),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), grid
        record(run(self, *args, grid=grid, warmup=True, **options))

    triton.JITFunction.run = compile_only


@cache
def dump(compiled, option):
    import triton

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def registers_and_spills(compiled):
    """For each thread: its registers, and its bytes of stack, which is where spills go."""
    if "amdgcn" in compiled.asm:
        text, patterns = compiled.asm["amdgcn"], (r"\.vgpr_count: +(\d+)", r"ScratchSize: (\d+)")
    else:
        text, patterns = dump(compiled, "-res-usage"), (r"REG:(\d+)", r"STACK:(\d+)")
    return [int(re.search(pattern, text)[1]) for pattern in patterns]


def main_loop(compiled):
    """The SASS of the longest loop, which in a product is the one over the inputs."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?) ?;", dump(compiled, "-sass"))
    code = {int(address, 16): text for address, text in lines}
    jumps = {at: re.search(r"\bBRA\b.* 0x(\w+)$", text) for at, text in code.items()}
    loop = max((range(int(jump[1], 16), at + 1) for at, jump in jumps.items() if jump), key=len)
    return [text for at, text in code.items() if at in loop]


def shared_stores(compiled):
    """In the main loop. Any are of weights or scales that did not reach their registers at once."""
    return sum(bool(re.search(r"\bSTS", text)) for text in main_loop(compiled))


def instructions_a_weight(compiled):
    names, constants = compiled.src.fn.arg_names, compiled.src.constants
    outputs, inputs = (constants[names.index(name),] for name in ("OUTPUTS", "INPUTS"))
    return len(main_loop(compiled)) * 32 * compiled.metadata.num_warps / (outputs * inputs)


def labelled_calls():
    from tests.triton_kernels.launches import launches
    from tests.triton_kernels.serving import served, tried

    yield from tried()
    configs = {path.stem: json.loads(path.read_text()) for path in sorted(CONFIGS.glob("*.json"))}
    for name, sizes in (HYBRIDS | INDEXED).items():
        configs[name] = sizes | {"dtype": "bfloat16", "max_position_embeddings": 262_144}
    for name, config in configs.items():
        for label, call in chain(served(config), launches(config)):
            yield f"{name} {label}", call


def check(name, pattern):
    """Prints a line for each kernel. Returns how many were compiled, and the faults."""
    os.environ.pop("TRITON_INTERPRET", None)
    target, launched, seen, faults = TARGETS[name], [], set(), []
    stand_in_for(target, launched.append)
    for label, launch in labelled_calls():
        label = f"{name} {label}"
        if not re.search(pattern, label):
            continue
        try:
            launch()
        except Exception as error:
            faults.append(f"{label}: {error}\n{error.__cause__ or ''}")
        while launched:
            compiled = launched.pop(0)
            if compiled.hash in seen:
                continue
            seen.add(compiled.hash)
            registers, spilled = registers_and_spills(compiled)
            shared = compiled.metadata.shared
            usage = f"{shared} bytes shared, {registers} registers, {spilled} bytes spilled"
            if compiled.name == "multiply" and "cubin" in compiled.asm:
                usage += f", {instructions_a_weight(compiled):.2f} instructions a weight"
                usage += f", {shared_stores(compiled)} stores to shared memory"
            if compiled.name in ("_attend", "_attend_chosen"):
                usage += f", {blocks_ahead(compiled)} blocks ahead"
            line = f"{label} {compiled.name}: {usage}"
            print(line, flush=True)
            if shared > target.shared_bytes or spilled > MAX_SPILLED_BYTES:
                faults.append(line)
    return len(seen), faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--only", default="", help="a regular expression for the printed labels")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="targets at a time")
    args = parser.parse_args()
    # A process for each target, since a kernel remembers the first GPU that it was launched on.
    with get_context("spawn").Pool(min(args.jobs, len(args.targets)), maxtasksperchild=1) as pool:
        results = pool.starmap(check, [(name, args.only) for name in args.targets], chunksize=1)
    count, faults = sum(n for n, _ in results), [line for _, lines in results for line in lines]
    print(f"{count} kernels compiled, with {len(faults)} faults.", *faults, sep="\n")
    sys.exit(bool(faults) or not count)


if __name__ == "__main__":
    main()
