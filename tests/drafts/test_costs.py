"""A draft's price counts the experts that it wakes."""

import random
from types import SimpleNamespace

import pytest

from stoker import EngineArgs
from stoker.engine.sequence import SequenceState
from stoker.engine.spec_decode import speculator
from stoker.engine.spec_decode.speculator import Experts, Speculator
from stoker.graph import costs
from stoker.loader.start import plan_model
from tests.engine.rig import request

CHANCES = [0.8**count for count in range(1, 9)]
SPARSE = Experts(share=0.6, woken=8 / 256)


def time_of(rows, rng):
    """A step in which each row picks 8 of 256 experts."""
    woken = {expert for _ in range(rows) for expert in rng.sample(range(256), 8)}
    return 0.4 + 0.03 * (rows - 1) + 0.6 * len(woken) / 8


def test_the_experts_of_a_step_are_those_that_random_rows_would_wake():
    rng = random.Random(0)
    for rows in (1, 4, 100):
        mean = sum(time_of(rows, rng) for _ in range(100)) / 100
        assert 1 + 0.03 * (rows - 1) + SPARSE.time(rows) == pytest.approx(mean, rel=0.02)
    assert Experts().time(50) == 0


@pytest.mark.parametrize("sequences", [1, 8, 64])
def test_the_first_step_has_nearly_the_best_number_of_drafts(monkeypatch, sequences):
    """One stream pays for every expert of a draft, and a crowd has woken most of them anyway."""
    monkeypatch.setattr(speculator, "_MARGIN", 1)
    rng = random.Random(0)
    drafter = SimpleNamespace(step_cost=0, chances=lambda *_: CHANCES, draft=lambda counts: counts)
    decodes = [SequenceState(request(n, [1], 100), (0, n), 1) for n in range(sequences)]

    def rate(counts):
        tokens = sequences + sum(sum(CHANCES[:count]) for count in counts)
        return tokens / sum(time_of(sequences + sum(counts), rng) for _ in range(20))

    def chosen(experts):
        return Speculator(drafter, 8, experts=experts).propose(decodes, sequences, 999).values()

    best = max(rate([count] * sequences) for count in range(9))
    assert rate(chosen(SPARSE)) > 0.9 * best
    if sequences == 1:
        assert rate(chosen(Experts())) < 0.9 * best


def test_a_models_traffic_comes_from_its_graph(pair):
    made = pair("qwen3.5-moe")
    plain, headed = (
        plan_model(EngineArgs(made.folder, speculative_config=config)).decoder.spec
        for config in ({}, made.config)
    )
    share, woken = costs.expert_traffic(headed, 16)
    per_token = costs.weight_bytes_per_token(plain, 16)
    assert costs.weight_bytes_per_token(headed, 16) == per_token
    assert woken == 2 / 5
    assert share == 3 * 2 * (3 * 72 * 44 * 2) / per_token  # layers, choices and an expert's bytes
