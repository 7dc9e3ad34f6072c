"""Damaging a model's folder, and hearing why it is refused."""

import pytest

from stoker.errors import StartError
from tests.support.checkpoints import rewrite_tensors
from tests.support.running import start


def refused(folder, sentence, **settings):
    with pytest.raises(StartError, match=sentence) as raised:
        start(folder, **settings)
    assert not any("\n" in problem for problem in raised.value.problems)
    return raised.value.problems


def edit_tensors(folder, changes):
    """None removes one."""
    rewrite_tensors(folder, lambda old: {k: v for k, v in (old | changes).items() if v is not None})
