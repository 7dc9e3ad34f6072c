import functools
import shutil

import pytest

from tests.models.variants import VARIANTS
from tests.support.checkpoints import random_model, save


@pytest.fixture
def kernels(kernels):
    return kernels | {"threads": 1} if "backend" in kernels else kernels


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(variant):
        family, settings = VARIANTS[variant]
        model = random_model(family, **settings)
        return model, save(model, tmp_path_factory.mktemp(variant))

    return make


@pytest.fixture
def editable(checkpoint, tmp_path):
    """As `checkpoint`, but the folder is a copy."""

    def make(variant):
        model, folder = checkpoint(variant)
        return model, shutil.copytree(folder, tmp_path / variant)

    return make
