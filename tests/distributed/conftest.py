import functools

import pytest

from tests.models.variants import VARIANTS
from tests.support.checkpoints import random_model, save


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(variant):
        family, settings = VARIANTS[variant]
        return save(random_model(family, **settings), tmp_path_factory.mktemp(variant))

    return make
