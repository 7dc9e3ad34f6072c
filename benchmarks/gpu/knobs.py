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
    model: str
    form: str
    knobs: dict[str, list[dict]]  # for each of some steps, the changes to try one by one


def each(**values):
    return [{name: value} for name, options in values.items() for value in options]


SWEEPS = {
    "attention": Sweep(
        "attend", "attention", "Llama-3.1-8B", "dense", dict.fromkeys(STEPS, each(stages=[3, 5]))
    ),
    "awq": Sweep("linear", "matmul", "Llama-3.1-8B", "awq", {"decode 1": each(stages=[3, 5])}),
    "experts": Sweep(
        "routed_linear", "matmul", "Qwen3-30B-A3B", "dense", {"decode 1": each(stages=[3, 5])}
    ),
}
