"""The ops of hybrid models on every instruction set."""

from itertools import count

import numpy as np
import pytest

from stoker.contracts.batch import POOLED
from stoker.graph.fuse import FusedLinear, fuse_linears
from stoker.graph.ops import Graph
from tests.backends.hybrid_ops import CASES, RECURRENCES, TOKENS, Model, check
from tests.support.running import SUPPORTED


@pytest.mark.parametrize("isa", SUPPORTED)
@pytest.mark.parametrize("name", CASES)
def test_an_op_matches_numpy_with_the_same_bits_in_any_batch(name, isa):
    check(name, isa)


@pytest.mark.parametrize("name", [*RECURRENCES, "grouped router", "latent attention"])
def test_a_nan_reaches_no_earlier_token_no_other_sequence_and_no_later_user_of_its_slot(name):
    model = Model(name, SUPPORTED[0])
    spans = [(sequence, 0, TOKENS, 9) for sequence in range(3)]
    healthy = np.array(model.step(*spans))

    model.rows[1][9:] = np.nan
    model.free_slots = count()
    poisoned = np.array(model.step(*spans))
    assert np.isnan(poisoned[1, 9:]).all()
    poisoned[1, 9:] = healthy[1, 9:]
    assert poisoned.tobytes() == healthy.tobytes()

    model.free_slots = count(model.slots[1, TOKENS])
    model.step((0, 0, 1))
    assert model.step((0, 1, TOKENS))[0].tobytes() == healthy[0, 1:].tobytes()


def test_a_glu_is_fused_apart_from_the_other_matrices_of_its_input():
    steps = fuse_linears(Graph({POOLED: CASES["shared expert"]}, TOKENS))
    products = [each for each in steps if isinstance(each, FusedLinear)]
    assert [([x.weight.name for x in each.linears], each.gated) for each in products] == [
        (["router", "shared gate"], False),
        (["gates", "ups"], True),
        (["gate", "up"], True),
        (["downs"], False),
    ]
