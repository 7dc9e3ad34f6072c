import tempfile

import pytest


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE_DIR", folder)
        yield


@pytest.fixture
def kernels(request):
    """The settings that select a set of kernels. Parametrise it indirectly."""
    return {"backend": "torch"} if request.param == "torch" else {"isa": request.param}
