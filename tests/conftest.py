import os
import sys

import jax
import pytest
import torch
from hmmkit_strict import StrictBackend

import hmmkit as hk

torch.set_num_threads(1)  # with tests in parallel, its spinning threads starve each other
jax.config.update("jax_disable_most_optimizations", True)  # programs here run once, on little data
if jax.__version__.startswith("0.10."):  # its older emitters compile twice as fast
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

collect_ignore = [] if sys.platform == "linux" else ["test_triton.py"]  # Triton is for Linux

ROUTES = {
    "kernels": ("numpy", True),
    "portable": ("numpy", False),
    "strict": (StrictBackend, False),
    "jax": ("jax", True),
    "jax-portable": ("jax", False),
    "torch": ("torch", True),
    "torch-portable": ("torch", False),
}


@pytest.fixture(params=ROUTES)
def route(request):
    """Runs a test on each way that hmmkit can compute."""
    name, kernels = ROUTES[request.param]
    with hk.use_backend(name, kernels=kernels):
        yield request.param
