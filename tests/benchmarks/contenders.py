"""hmmkit's calls on a workload, in the form that `peers` gives those of other libraries.

A contender is `{call: (run, score)}`. Only `run()` is timed; `score(result)` reads a total
log-likelihood from what it returned, to show that all did the same job.
"""

import functools
import math

import numpy as np
from workloads import EM_ITERATIONS

import hmmkit as hk
from hmmkit import tree
from hmmkit.selection import resolve


def unscored(result):
    return math.nan


def hmmkit_inputs(workload, backend):
    """The model, then the observations and controls as that backend's arrays, and `seq_ends`."""
    data = workload.obs_seq, workload.control_seq
    with hk.use_backend(backend):
        arrays = [a if a is None else resolve().from_numpy(a) for a in data]
    return workload.hmm, *arrays, workload.lengths.cumsum()


def waiting(run, backend):
    """A GPU, and JAX anywhere, may return before the work is done."""
    if backend.startswith("jax"):
        import jax

        return lambda: jax.block_until_ready(run())
    if backend.startswith("torch:"):
        import torch

        return lambda: (run(), torch.cuda.synchronize())[0]
    return run


def hmmkit_calls(workload, backend="numpy"):
    hmm, obs_seq, control_seq, seq_ends = hmmkit_inputs(workload, backend)
    data, n_steps = (obs_seq, control_seq), len(workload.obs_seq)
    steps = n_steps if control_seq is None else control_seq

    def on_data(call, *before, **options):
        return lambda: call(*before, hmm, *data, seq_ends=seq_ends, **options)

    def by_sequence(result):
        return result[1].sum()

    @functools.cache
    def path():
        return hk.to_numpy(on_data(hk.viterbi)().path)

    def joint():
        return hk.joint_logdensityof(hmm, obs_seq, path(), control_seq, seq_ends=seq_ends)

    def draw():
        with hk.use_backend(backend):
            return hk.rand(0, hmm, steps)

    def stream():
        return hk.OnlineFilter(hmm).extend(*data)

    def stepwise():
        return hk.StepwiseEM(hmm).update(*data, seq_ends=seq_ends)

    def forecast():
        future = None if control_seq is None else control_seq[:1]
        return on_data(hk.forecast, future_controls=future)().states

    def fit(call, **options):
        return lambda: tree.arrays(on_data(call, progress=False, **options)()[1])

    calls = {
        "logdensityof": (on_data(hk.logdensityof), float),
        "forward": (on_data(hk.forward), by_sequence),
        "viterbi": (on_data(hk.viterbi), by_sequence),
        "forward_backward": (on_data(hk.forward_backward), by_sequence),
        "baum_welch": (
            fit(hk.baum_welch, atol=-np.inf, max_iterations=EM_ITERATIONS),
            lambda result: result[0][-1],
        ),
        "gradient": (on_data(hk.logdensity_and_gradient), lambda result: result[0]),
        "joint": (joint, float),
        "rand": (draw, unscored),
        "sample_states": (on_data(hk.sample_states, 0), unscored),
        "fit_gradient": (fit(hk.fit_gradient, max_iterations=3), unscored),
        "data_gradients": (on_data(hk.data_gradients), unscored),
        "residuals": (on_data(hk.pseudo_residuals), unscored),
        "forecast": (forecast, unscored),
        "online": (stream, unscored),
        "stepwise": (stepwise, float),
    }
    return {name: (waiting(run, backend), score) for name, (run, score) in calls.items()}
