from functools import cache

import pytest

from stoker.engine.spec_decode import speculator
from tests.drafts.heads import MAKERS


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    return cache(lambda name, depth=1: MAKERS[name](tmp_path_factory.mktemp("pair"), depth))


@pytest.fixture(autouse=True)
def drafts_cost_nothing(monkeypatch):
    monkeypatch.setattr(speculator, "_MARGIN", 0)
