"""A prompt is drawn to a replica only by what that replica's cache can really give it."""

import pytest

from stoker.engine.replicas import Router
from tests.engine.fake_model import FakeAdapter, FakeItem
from tests.engine.rig import request, text


def picture(key):
    return {"media": [FakeItem(10, 150, key, False, 0)]}


@pytest.mark.parametrize(
    ("first", "second", "is_drawn"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "b"}, False),
        ({"adapter": FakeAdapter(b"a")}, {"adapter": FakeAdapter(b"a")}, True),
        ({"adapter": FakeAdapter(b"a")}, {"adapter": FakeAdapter(b"b")}, False),
        (picture(b"a"), picture(b"a"), True),
        (picture(b"a"), picture(b"b"), False),
        ({"is_bidirectional": True}, {"is_bidirectional": True}, False),
    ],
)
def test_the_same_tokens_need_not_be_the_same_prefix(first, second, is_drawn):
    router = Router(2, 10_000)
    router.choose(request(0, text(0, 200), **first), {0: 0})
    assert (router.choose(request(1, text(0, 200), **second), {0: 1, 1: 0}) == 0) == is_drawn
