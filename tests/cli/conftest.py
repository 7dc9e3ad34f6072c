import logging

import pytest


@pytest.fixture(autouse=True)
def unchanged_process(monkeypatch, caplog):
    """`main` sets these two for the rest of its process, which here runs other tests too."""
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    caplog.set_level(logging.WARNING, "stoker")
