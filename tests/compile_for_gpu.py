"""Compile every launch for an H100, with no GPU at hand, and print what each takes of it.

python tests/compile_for_gpu.py [STATES:PRECISION ...]
"""

import re
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from hmmkit.trellis import Chain, Trellis
from hmmkit_torch import TorchBackend
from hmmkit_triton import TritonRecursions

seen = set()


def compile_in_place_of_running(kernel, *arguments, grid, warmup, num_warps=4, **constants):
    types = dict(zip(kernel.arg_names, (mangle_type(argument) for argument in arguments)))
    key = repr((kernel.__name__, types, constants))
    if key in seen:
        return
    seen.add(key)
    start = time.perf_counter()
    source = ASTSource(kernel, types | dict.fromkeys(constants, "constexpr"), constants)
    made = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(made.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage.decode()).groups()
    assert made.metadata.shared <= 48 * 1024, "some GPUs have no more shared memory"
    print(
        f"{kernel.__name__:16}{time.perf_counter() - start:5.1f} s{registers:>5} registers"
        f"{stack:>6} bytes spilled{made.metadata.shared:6} shared ", *constants.values(), flush=True
    )  # fmt: skip


def main(cases):
    JITFunction.run = compile_in_place_of_running
    for case in cases:
        n_states, precision, *by_step = case.split(":")
        n_states, n_steps, backend = (
            int(n_states),
            max(40 * 256, 6 * int(n_states)),  # enough chunks for every repair
            TorchBackend(None, precision),
        )
        print(case)
        init, trans, table = (
            torch.ones(shape, dtype=backend.dtype)
            for shape in (n_states, (n_states, n_states), (n_states, n_steps))
        )
        chain = (
            Chain(init, trans[None], {}, which=np.zeros(n_steps, int))
            if by_step
            else Chain(init, trans, {})
        )
        trellis = Trellis(
            chain, lambda steps, table=table: table, n_steps, np.array([n_steps]), True
        )
        recursions = TritonRecursions(backend)
        for recursion in (recursions.filter, recursions.decode, recursions.expect):
            recursion(trellis)
        recursions.sample(trellis, np.zeros(n_steps))


if __name__ == "__main__":
    main(sys.argv[1:] or [f"{n}:float{bits}" for n in (2, 8, 17, 64, 256) for bits in (64, 32)])
