"""What a log-likelihood with its gradient costs, and how long the tutorial's fits take.

python tests/benchmarks/gradients.py [WORKLOAD ...]
"""

import math
import sys

import jax
import numpy as np
import torch
from contenders import hmmkit_inputs
from peers import dynamax_calls
from timing import measure
from workloads import SIZES, draw_workload

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance.tutorial import from_logits, tutorial, tutorial_model


def public_call(backend):
    def pair(workload):
        hmm, obs_seq, _, seq_ends = hmmkit_inputs(workload, backend)
        calls = (hk.logdensityof, hk.logdensity_and_gradient)
        return [lambda call=call: call(hmm, obs_seq, seq_ends=seq_ends) for call in calls]

    return pair


def jax_jit(workload):
    hmm, obs_seq, _, seq_ends = hmmkit_inputs(workload, "jax")
    hmm = jax.device_put(hmm)

    def total(hmm, obs_seq):
        return hk.logdensityof(hmm, obs_seq, seq_ends=seq_ends)

    functions = (jax.jit(total), jax.jit(jax.value_and_grad(total)))
    return [lambda f=f: jax.block_until_ready(f(hmm, obs_seq)) for f in functions]


def torch_backward(workload):
    hmm, obs_seq, _, seq_ends = hmmkit_inputs(workload, "torch")
    hmm = tree.map_leaves(lambda leaf: torch.nn.Parameter(torch.tensor(leaf)), hmm)

    def total():
        return hk.logdensityof(hmm, obs_seq, seq_ends=seq_ends)

    return torch.no_grad()(total), lambda: total().backward()


WAYS = {name: public_call(name) for name in ("numpy", "jax", "torch")}
WAYS |= {"jax.jit": jax_jit, ".backward()": torch_backward}


def time_gradients(titles):
    print("Value and gradient in ms, and as a multiple of the value alone")
    print(f"{'':12}" + "".join(f"{way:>16}" for way in WAYS) + f"{'dynamax':>10}{'least lead':>12}")
    for title in titles:
        workload = draw_workload(*SIZES[title])
        runs = [way(workload) for way in WAYS.values()]
        times = [[measure(run)[0] for run in pair] for pair in runs]
        peer, score = measure(*dynamax_calls(workload)["gradient"])
        assert math.isclose(score, runs[0][0](), rel_tol=1e-8)
        cells = "".join(f"{both:10.2f}{both / one:5.1f}x" for one, both in times)
        print(f"{title:12}{cells}{peer:10.2f}{peer / max(both for _, both in times):11.1f}x")


def time_tutorial():
    guess, obs_seq = tutorial_model("guess"), np.array(tutorial()["obs_seq"])
    start = tutorial()["direct_start"]["parameters"]
    fits = {
        "fit_gradient": lambda: hk.fit_gradient(guess, obs_seq),
        "fit_parameters": lambda: hk.fit_parameters(from_logits, start, obs_seq),
        "baum_welch": lambda: hk.baum_welch(guess, obs_seq),
    }
    print("\nThe tutorial's fits in ms")
    for backend in hk.available_backends():
        with hk.use_backend(backend):
            print(
                f"{backend:8}", *(f"{name} {measure(fit)[0]:5.0f} " for name, fit in fits.items())
            )


def main():
    jax.config.update("jax_enable_x64", True)
    time_gradients(sys.argv[1:] or SIZES)
    time_tutorial()


if __name__ == "__main__":
    main()
