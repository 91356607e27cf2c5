"""What a log-likelihood with its gradient costs, as a multiple of the log-likelihood alone.

python tests/benchmarks/gradients.py [WORKLOAD ...]
"""

import sys

import jax
import torch
from compare import measure
from contenders import hmmkit_inputs
from workloads import SIZES, draw_workload

import hmmkit as hk
from hmmkit import tree


def public_call(backend):
    def pair(workload):
        hmm, obs_seq, seq_ends = hmmkit_inputs(workload, backend)
        calls = (hk.logdensityof, hk.logdensity_and_gradient)
        return [lambda call=call: call(hmm, obs_seq, seq_ends=seq_ends) for call in calls]

    return pair


def jax_jit(workload):
    hmm, obs_seq, seq_ends = hmmkit_inputs(workload, "jax")
    hmm = jax.device_put(hmm)

    def total(hmm, obs_seq):
        return hk.logdensityof(hmm, obs_seq, seq_ends=seq_ends)

    functions = (jax.jit(total), jax.jit(jax.value_and_grad(total)))
    return [lambda f=f: jax.block_until_ready(f(hmm, obs_seq)) for f in functions]


def torch_backward(workload):
    hmm, obs_seq, seq_ends = hmmkit_inputs(workload, "torch")
    hmm = tree.map_leaves(lambda leaf: torch.nn.Parameter(torch.tensor(leaf)), hmm)

    def total():
        return hk.logdensityof(hmm, obs_seq, seq_ends=seq_ends)

    return torch.no_grad()(total), lambda: total().backward()


WAYS = {name: public_call(name) for name in ("numpy", "jax", "torch")}
WAYS |= {"jax.jit": jax_jit, ".backward()": torch_backward}


def main():
    jax.config.update("jax_enable_x64", True)
    print(f"{'ms, multiple':12}" + "".join(f"{way:>16}" for way in WAYS))
    for title in sys.argv[1:] or SIZES:
        workload = draw_workload(*SIZES[title])
        times = ([measure(run)[0] for run in way(workload)] for way in WAYS.values())
        print(f"{title:12}" + "".join(f"{both:10.2f}{both / one:5.1f}x" for one, both in times))


if __name__ == "__main__":
    main()
