"""Time hmmkit beside its peers, and print each cell's ratio to the fastest of them.

python tests/benchmarks/compare.py [WORKLOAD ...] [--backend NAME ...] [--peer NAME ...]
"""

import argparse
import logging
import math
import statistics
import time

import jax
from contenders import PEERS, hmmkit_calls
from workloads import CALLS, SIZES, draw_workload

import hmmkit as hk

SECONDS_PER_CELL = 0.5
# pomegranate makes a Python call for each step, and takes minutes on one long sequence.
MAX_STEPS = {"pomegranate": 10_000}
# dynamax's M-step has a weak prior that stays on; pomegranate rounds its densities to float32.
TOLERANCES = {("dynamax", "baum_welch"): 1e-3, "pomegranate": 1e-5}


def measure(run, score=lambda result: math.nan):
    """The median time in milliseconds after one warm-up call, and that call's log-likelihood."""
    loglikelihood = float(score(run()))
    time.sleep(0.2)  # lets the previous library's spinning threads go to sleep
    times = []
    while len(times) < 3 or sum(times) < SECONDS_PER_CELL:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3, loglikelihood


def time_cell(contenders, call):
    times, expected = {}, None
    for name, calls in contenders.items():
        if call in calls:
            times[name], score = measure(*calls[call])
            expected = score if expected is None else expected
            tolerance = TOLERANCES.get((name, call), TOLERANCES.get(name, 1e-8))
            if not abs(score - expected) <= tolerance * abs(expected):
                raise SystemExit(f"{call}: hmmkit scores {expected}, but {name} scores {score}")
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SIZES))
    parser.add_argument("--backend", nargs="+", default=hk.available_backends())
    parser.add_argument("--peer", nargs="*", default=list(PEERS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    jax.config.update("jax_enable_x64", True)

    names = [*options.peer, *options.backend]
    heads = [*names, *(f"{name} ratio" for name in options.backend)]
    print(f"{'milliseconds':27}" + "".join(f"{head:>12}" for head in heads))
    ratios = {name: [] for name in options.backend}
    for title in options.workloads:
        workload = draw_workload(*SIZES[title], seed=options.seed)
        contenders = {name: hmmkit_calls(workload, name) for name in options.backend}
        for peer in options.peer:
            if workload.lengths[0] <= MAX_STEPS.get(peer, math.inf):
                contenders[peer] = PEERS[peer](workload)
        for call in CALLS:
            times = time_cell(contenders, call)
            fastest = min((times[peer] for peer in options.peer if peer in times), default=math.nan)
            line = "".join(f"{times.get(name, math.nan):12.3f}" for name in names)
            for name, found in ratios.items():
                found.append(fastest / times[name])
                line += f"{found[-1]:11.1f}x"
            print(f"{title:10}{call:17}{line}".replace("nan", "  -"), flush=True)
    for name, found in ratios.items() if options.peer else ():
        mean = statistics.geometric_mean(ratio for ratio in found if not math.isnan(ratio))
        print(f"{name}: geometric mean {mean:.1f}x")


if __name__ == "__main__":
    main()
