import functools

import pytest

from tests.gpu.conftest import gpu  # noqa: F401


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.media.qwen import QWENS, TinyQwen
    from tests.media.tiny import Tiny

    @functools.cache
    def make(variant):
        return (TinyQwen if variant in QWENS else Tiny)(variant, tmp_path_factory.mktemp(variant))

    return make
