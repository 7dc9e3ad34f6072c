"""Has a start take a fake model: a plan whose `load()` gives the runner."""

from stoker.loader import load, start


def use_fake_model(plan, setattr=setattr):
    """`plan` takes the `EngineArgs`. Give `monkeypatch.setattr` to have it undone."""
    setattr(start, "plan_model", plan)
    setattr(load, "load_runner", lambda planned: planned.load())
