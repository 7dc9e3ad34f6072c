import functools

import pytest

from tests.gpu.conftest import gpu  # noqa: F401


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.media.tiny import Tiny

    return functools.cache(lambda variant: Tiny(variant, tmp_path_factory.mktemp(variant)))
