"""The steps that are timed, and the settings of the kernels that no compiled code can decide."""

from typing import NamedTuple

from tests.gpu.steps import Alike

STEPS = {
    "decode 1": [Alike(1, 1023)],
    "decode 64": [Alike(64, 1023)],
    "decode 256": [Alike(256, 255)],
    "decode 1 at 32k": [Alike(1, 32_767)],
    "ragged": [Alike(1, 32_767), Alike(127, 255)],
    "20 tokens at 32k": [Alike(1, 32_747, 20)],
    "prefill 2k": [Alike(1, 0, 2048)],
    "prefill 2k at 32k": [Alike(1, 30_720, 2048)],
}


class Sweep(NamedTuple):
    op: str
    module: str  # of backends/torch/triton/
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


def attention(knobs, model="Llama-3.1-8B", **case):
    return Sweep("attend", "attention_tiles", {"model": model, **case}, knobs)


SWEEPS = {
    "attention": attention({x: LOW_TILE if STEPS[x][0].rows == 1 else HIGH_TILE for x in STEPS}),
    "invariant-attention": attention(
        dict.fromkeys(["decode 1", "decode 256", "ragged", "prefill 2k"], INVARIANT), invariant=True
    ),
}
