import logging

import pytest


@pytest.fixture(autouse=True)
def unchanged_process(monkeypatch, caplog):
    """`main` sets these for the rest of its process, which here runs other tests too."""
    monkeypatch.setattr("stoker.cli.main.end_on_signals", lambda _: None)
    monkeypatch.setattr("stoker.cli.streams.secure_streams", lambda **_: None)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    caplog.set_level(logging.WARNING, "stoker")
