import pytest
from strict_backend import StrictBackend

import hmmkit as hk

ROUTES = {
    "kernels": ("numpy", True),
    "portable": ("numpy", False),
    "strict": (StrictBackend, False),
}


@pytest.fixture(params=ROUTES)
def route(request):
    """Runs a test on each way that hmmkit can compute."""
    name, kernels = ROUTES[request.param]
    with hk.use_backend(name, kernels=kernels):
        yield request.param
