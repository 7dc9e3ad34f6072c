"""The steps that are timed, and the settings of the kernels that no compiled code can decide."""

from typing import NamedTuple

# In each: some sequences, the tokens that each has in the cache, and its new ones.
STEPS = {
    "decode 1": [(1, 1023, 1)],
    "decode 64": [(64, 1023, 1)],
    "decode 256": [(256, 255, 1)],
    "decode 1 at 32k": [(1, 32_767, 1)],
    "ragged": [(1, 32_767, 1), (127, 255, 1)],
    "20 tokens at 32k": [(1, 32_747, 20)],
    "prefill 2k": [(1, 0, 2048)],
    "prefill 2k at 32k": [(1, 30_720, 2048)],
}


class Sweep(NamedTuple):
    op: str
    module: str  # of backends/torch/, with the `_tile` and the constants
    case: dict  # the fields of a `Case`
    knobs: dict[str, list[dict]]  # for each of some steps, the changes to try one by one


def each(**values):
    return [{name: value} for name, options in values.items() for value in options]


ANY_TILE = each(stages=[3, 7], keys=[32, 128])
LOW_TILE = ANY_TILE + each(warps=[2, 8], LOW_PROGRAMS=[4, 16], LOW_KEYS=[64, 256])
HIGH_TILE = [
    *ANY_TILE,
    {"lanes": 64, "warps": 4},
    *each(HIGH_PROGRAMS=[2, 8], HIGH_KEYS=[256, 1024]),
]
INVARIANT = [*each(SEGMENT=[512, 1024], keys=[64]), {"lanes": 128, "keys": 64, "warps": 8}]


def tiles(*sizes):
    return [
        dict(zip(("rows", "outputs", "inputs", "warps", "stages"), x, strict=True)) for x in sizes
    ]


FEW_ROWS = tiles((8, 64, 256, 4, 4), (8, 128, 128, 4, 4), (8, 64, 512, 4, 3), (16, 64, 256, 4, 4))
FEW_ROWS += each(stages=[3], PROGRAMS_PER_MULTIPROCESSOR=[2, 4, 6])
SOME_ROWS = [*tiles((64, 64, 128, 4, 4)), {"stages": 4}]
MANY_ROWS = each(warps=[4], stages=[4])
EXPANDING = [{"quantization.MANY_ROWS": 1 << 30}, {"quantization.EXPANDED_BYTES": 32 << 20}]
ROUNDING = [{"quantization.FEW_ROWS": 1 << 30}]  # which turns FP8 activations off
PACKED = {"decode 1": FEW_ROWS, "decode 64": SOME_ROWS, "decode 256": SOME_ROWS}
EXPERTS = {"decode 1": FEW_ROWS[:5], "decode 256": SOME_ROWS, "prefill 2k": MANY_ROWS}


def product(form, knobs, model="Llama-3.1-8B", op="linear"):
    return Sweep(op, "triton.matmul", {"model": model, "form": form}, knobs)


def attention(knobs, model="Llama-3.1-8B", **case):
    return Sweep("attend", "triton.attention_tiles", {"model": model, **case}, knobs)


SWEEPS = {
    "attention": attention({x: LOW_TILE if STEPS[x][0][2] == 1 else HIGH_TILE for x in STEPS}),
    "invariant-attention": attention(
        dict.fromkeys(["decode 1", "decode 256", "ragged", "prefill 2k"], INVARIANT), invariant=True
    ),
    "awq": product("awq", PACKED | {"prefill 2k": EXPANDING}),
    "q4_k": product("q4_k", {"decode 1": FEW_ROWS}),
    "int4": product("int4", {"decode 1": FEW_ROWS}),
    "fp8": product("fp8", {"decode 1": FEW_ROWS, "prefill 2k": EXPANDING}),
    "w8a8": product(
        "w8a8", {"decode 64": ROUNDING, "decode 256": ROUNDING, "prefill 2k": ROUNDING + MANY_ROWS}
    ),
    "mxfp4-experts": product("mxfp4", EXPERTS, "gpt-oss-20b", "routed_linear"),
    "plain-experts": product(
        "dense",
        dict.fromkeys(EXPERTS, each(stages=[3, 5], outputs=[32, 128])),
        "Qwen3-30B-A3B",
        "routed_linear",
    ),
}
