"""Two layers of published models, with each launch held to its plain op: the builds that serve.

The other tests are too small for the largest tiles and the pipelined loops, and misalign their
inputs. Without a GPU, only a toy runs, in the interpreter. `test_builds.py` shows that these cases
leave out no build.
"""

from contextlib import nullcontext

import pytest
import torch

from stoker.backends.torch import hardware, ops, trials
from tests.gpu.cases import CASES, Case, run_case, steps_of
from tests.gpu.published import MODELS, shallow, toy
from tests.gpu.steps import Alike

pytest.importorskip("triton")

SCORE_SPREAD = 2


def compared(name):
    """Row by row, so that one sequence of many cannot be wrong unnoticed.

    Dummy weights attend to all keys alike, which would hide a wrong key, so scores are scaled up.
    """
    call = trials._compared(name, by_row=True)

    def sharply(queries, cache, sequences, scale, **options):
        usual = float(queries.float().square().mean()) * cache.entries.shape[-1] ** 0.5
        return call(queries, cache, sequences, SCORE_SPREAD / usual, **options)

    return sharply if name in ("attend", "attend_latents", "attend_chosen") else call


@pytest.mark.full
@pytest.mark.skipif(not torch.cuda.is_available(), reason="the interpreter would take days")
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, filter(None, case))))
def test_every_launch_gives_the_plain_result(case):
    gpu = hardware.open_hardware("cuda:0")
    run_case(case, shallow(MODELS[case.model]), steps_of(case), gpu, compared)


@pytest.mark.full
def test_so_it_does_for_a_toy():
    run_toy(Case("Llama-3.2-1B", "q5_k"), [Alike(2, 17)])


@pytest.mark.slow
@pytest.mark.parametrize("is_wrong", [False, True])
def test_keys_that_one_long_sequence_misses_are_noticed(is_wrong, monkeypatch):
    def attend(*arguments, **options):
        return ops.attend(*arguments, **options | {"window": 450 if is_wrong else None})

    monkeypatch.setattr(trials, "kernel", lambda x: attend if x == "attend" else getattr(ops, x))
    with pytest.raises(trials.WrongAnswer) if is_wrong else nullcontext():
        run_toy(Case("Llama-3.2-1B"), [Alike(1, 500), Alike(30, 3)])


def run_toy(case, step):
    gpu = hardware.open_hardware("cuda:0" if torch.cuda.is_available() else "cpu")
    run_case(case, toy(MODELS[case.model]), [step], gpu, compared)
