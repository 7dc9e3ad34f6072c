import pytest

from tests.pooling.tiny import write, write_modules


@pytest.fixture(scope="session")
def bert_folder(tmp_path_factory):
    """Do not change it."""
    write(folder := tmp_path_factory.mktemp("bert"), "bert")
    write_modules(folder, "mean_tokens", "Normalize")
    return folder
