"""Each fuzz target on the same mutations every time. A target asserts for itself."""

import importlib
from random import Random

import pytest

from tests.fuzz.mutations import TARGETS, mutated


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_survives_mutated_input(name):
    target = importlib.import_module(f"tests.fuzz.targets.{name}")
    random = Random(0)
    mutations = [mutated(random, target.SEEDS, target.WORDS) for _ in range(target.ROUNDS)]
    for data in [*target.SEEDS, *mutations]:
        try:
            target.run(data)
        except Exception as error:
            raise AssertionError(f"{name} failed on {data[:2000]!r}") from error
