"""Sizes at which a GPU's kernels use many chunks. The reference is NumPy."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

import hmmkit as hk

from .agreement import CALLS, Inputs, cross_check_call
from .check import DECODING, Check, Comparison

N_STEPS = 10**6


@cache
def _inputs(kind: str, n_states: int, n_steps: int) -> Inputs:
    stay, init = np.eye(n_states), np.full(n_states, 1 / n_states)
    init, trans = {
        "slowly-mixing": (init, stay + 1e-5),
        "periodic": (init, np.roll(stay, 1, axis=1)),
        "left-to-right": (stay[0], stay + n_states / n_steps * np.eye(n_states, k=1)),
        "sticky": (init, stay + 0.1 / n_states),
    }[kind]
    dists = [hk.Normal(0.05 * k, 1.0) for k in range(n_states)]
    hmm = hk.HMM(init.tolist(), (trans / trans.sum(axis=1, keepdims=True)).tolist(), dists)
    with hk.use_backend("numpy", dtype="float64"):
        return Inputs(hmm, hk.rand(0, hmm, n_steps).obs_seq)


def _run(call: str, sizes: tuple[Any, ...], compare: Comparison) -> None:
    inputs = _inputs(*sizes)
    cross_check_call(call, inputs, compare)
    first, second = (CALLS[call](inputs) for _ in range(2))
    for name, (value, _) in first.items():
        compare.equal(f"On a second run, {name}", second[name][0], value)


def checks(n_steps: int = N_STEPS) -> Iterator[Check]:
    chains = [(kind, 5, n_steps) for kind in ("slowly-mixing", "periodic", "left-to-right")]
    for sizes in (*chains, ("sticky", 17, n_steps), ("sticky", 200, n_steps // 20)):
        # Where nothing is forgotten, float32's rounding of the densities themselves adds up.
        precisions = ("float64", "float32") if sizes[0] == "sticky" else ("float64",)
        for call in ("forward", "forward_backward", "viterbi", "baum_welch"):
            name = f"large/{sizes[0]}-{sizes[1]}/{call}"
            yield Check(DECODING, name, partial(_run, call, sizes), precisions)
