"""Small cases on which the kernels must match the portable recursions before they are used."""

from typing import Any, NamedTuple

import numpy as np

from hmmkit import tree
from hmmkit.backend import Array, Backend
from hmmkit.on_device import DeviceRecursions
from hmmkit.recursions import Recursions
from hmmkit.registry import to_numpy
from hmmkit.selection import default_backend
from hmmkit.trellis import Chain, Trellis

from .plans import Plan
from .recursions import WANTED, LaunchError, TritonRecursions
from .verdicts import passes, reject

TOLERANCES = {"float64": 1e-9, "float32": 1e-3}
DIPS = {"float64": 640.0, "float32": 64.0}  # in a log-density, so that a sum must be redone in logs
HUGE = 1e20  # gradients at zeros are capped, each method in its own way, some way above this


class Variant(NamedTuple):
    """What decides which kernels a call launches, and how they are compiled."""

    call: str
    width: int
    by_step: bool
    repairs: bool
    transfers: bool


class _InPairs(TritonRecursions):
    """Chunks of two steps, so that a few steps go through all that a long sequence does."""

    def __init__(self, backend: Backend, variant: Variant) -> None:
        super().__init__(backend)
        self.variant = variant

    def plan(self, trellis: Trellis) -> Plan:
        n_chunks, repairs = (trellis.n_steps + 1) // 2, self.variant.repairs
        turns, run = 1 if repairs else n_chunks - 1, 2 if self.variant.transfers else n_chunks
        return Plan(trellis.n_steps, trellis.n_states, 2, turns, repairs, run, self.tuning)


def _trellis(backend: Backend, variant: Variant) -> Trellis:
    """Ragged, with exact zeros. No move leads back to state 0, so its share is never forgotten."""
    rng, n_states = np.random.default_rng(0), variant.width // 2 + 1
    seq_ends = np.cumsum([11, 1, 7] if variant.transfers else [7, 1])
    n_steps = int(seq_ends[-1])
    init, trans = 0.1 + rng.random(n_states), 0.1 + rng.random((2, n_states, n_states))
    init[2::3] = trans[:, 1:, 0] = trans[:, ::2, 2::3] = 0
    table = rng.normal(0, 2, (n_states, n_steps))
    table[0, 2] -= DIPS[backend.precision]
    table[1:, 4] -= DIPS[backend.precision]
    table[1, 6] = -np.inf
    init, trans = init / init.sum(), trans / trans.sum(axis=-1, keepdims=True)
    init, trans, table = backend.asarrays(init, trans if variant.by_step else trans[0], table)

    def columns(steps: Any) -> Array:
        return table[:, steps]

    which = rng.integers(2, size=n_steps) if variant.by_step else None
    return Trellis(Chain(init, trans, {}, which=which), columns, n_steps, seq_ends, True)


def check(backend: Backend, variant: Variant) -> None:
    """The portable recursions run on NumPy, so that a fault of the device is not in both."""
    host, results = default_backend(backend.precision, kernels=False), []
    for recursions in (_InPairs(backend, variant), Recursions(host)):
        trellis = _trellis(recursions.backend, variant)
        uniforms = [np.random.default_rng(1).random(trellis.n_steps)] * (variant.call == "sample")
        with recursions.backend.computing():
            found = getattr(recursions, variant.call)(trellis, *uniforms)
        results.append([np.minimum(to_numpy(leaf), HUGE) for leaf in tree.flatten(found)[0]])
    tolerance = TOLERANCES[backend.precision]
    for found, expected in zip(*results, strict=True):
        if found.shape != expected.shape or not np.allclose(found, expected, tolerance, tolerance):
            raise ArithmeticError(f"They disagree with the portable recursions in {variant.call}.")


def check_every_kernel(backend: Backend) -> None:
    for call in WANTED:
        check(backend, Variant(call, 4, by_step=False, repairs=True, transfers=True))
    for call in ("decode", "sample", "expect"):
        check(backend, Variant(call, 4, by_step=True, repairs=False, transfers=False))


class CheckedRecursions(TritonRecursions):
    """Kernels are compiled anew for each variant, so each has a check before its first launch.

    That also finds a failure to compile while it can be survived: under `jit`, the launch itself
    comes too late.
    """

    def launch(self, call: str, trellis: Trellis, plan: Plan, *arguments: Any) -> Any:
        backend, trans = self.backend, trellis.chain.trans
        by_step = trans is None or trans.ndim == 3
        variant = Variant(call, plan.width, by_step, plan.repairs, plan.transfers)
        if passes(backend, variant, lambda: check(backend, variant)):
            try:
                return super().launch(call, trellis, plan, *arguments)
            except LaunchError as error:
                reject(backend, variant, error)
        return DeviceRecursions.run(self, call, trellis, *arguments)
