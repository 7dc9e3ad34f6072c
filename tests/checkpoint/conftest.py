import shutil

import pytest

from tests.support.checkpoints import random_model, save


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return save(random_model("llama", tie_word_embeddings=True), tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")
