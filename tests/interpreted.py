"""Backends that take the CPU for a GPU, and run the Triton kernels in Triton's interpreter."""

import os
import warnings
from functools import cached_property

os.environ["TRITON_INTERPRET"] = "1"  # read as each kernel is defined

import numpy as np
import torch

from hmmkit_jax import JaxBackend, launching
from hmmkit_torch import TorchBackend
from hmmkit_triton import TritonRecursions
from hmmkit_triton.plans import Tuning


class SmallChunks(TritonRecursions):
    """The interpreter takes as long for many lanes as for one, and small data need many chunks."""

    tuning = Tuning(chunk=6, turns=2, run=2, threads=64, warp=1024, values=32)


class Interpreted:
    on_cpu = False

    @cached_property
    def recursions(self):
        return SmallChunks(self)


class InterpretedTorch(Interpreted, TorchBackend):
    name = "interpreted-torch"


class InterpretedJax(Interpreted, JaxBackend):
    name = "interpreted-jax"


def run_on_the_host(kernels, context, buffers):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        kernels(*(torch.from_numpy(np.asarray(buffer)) for buffer in buffers))


launching.run_on_stream = run_on_the_host
