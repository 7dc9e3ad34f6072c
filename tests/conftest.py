import pytest


@pytest.fixture
def kernels(request):
    """The settings that select a set of kernels. Parametrise it indirectly."""
    return {"backend": "torch"} if request.param == "torch" else {"isa": request.param}
