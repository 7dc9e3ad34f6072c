import functools

import pytest

from tests.formats.models import tiny
from tests.support.checkpoints import save
from tests.support.quantized import quantize


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """Gives a quantised checkpoint, and its twin in float32. Copy them before changing them."""

    @functools.cache
    def make(family, writer, **options):
        folder = save(tiny(family), tmp_path_factory.mktemp(writer) / "model")
        return folder, quantize(folder, writer, **options)

    return make
