"""Time hmmkit beside its peers, and print each cell's ratio to the fastest of them.

python tests/benchmarks/compare.py [WORKLOAD ...] [--backend NAME ...] [--peer NAME ...] [--gpu]
"""

import argparse
import math
import statistics
import time

import jax
from contenders import hmmkit_calls
from peers import PEERS, agrees
from timing import let_threads_sleep, measure
from workloads import CALLS, GPU_SIZES, SIZES, draw_workload

import hmmkit as hk


def time_cell(contenders, call):
    """Each contender's time, and the longest first call among hmmkit's backends."""
    times, expected, longest = {}, None, 0.0
    for name, calls in contenders.items():
        if call not in calls:
            continue
        if name not in PEERS:
            start = time.perf_counter()
            calls[call][0]()
            longest = max(longest, time.perf_counter() - start)
        times[name], score = measure(*calls[call])
        let_threads_sleep()
        expected = score if expected is None else expected
        if not agrees(name, call, score, expected):
            raise SystemExit(f"{call}: hmmkit scores {expected}, but {name} scores {score}")
    return times, longest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*")
    parser.add_argument("--backend", nargs="+")
    parser.add_argument("--peer", nargs="*", choices=PEERS)
    parser.add_argument("--gpu", action="store_true", help="its workloads, backends and peers")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    sizes, backends, peers = (
        (GPU_SIZES, ["jax:cuda", "torch:cuda"], ["dynamax", "dynamax-scan"])
        if options.gpu
        else (SIZES, hk.available_backends(), ["hmmlearn", "dynamax", "pomegranate"])
    )
    backends, peers = options.backend or backends, peers if options.peer is None else options.peer

    heads = [*peers, *backends, *(f"{name} ratio" for name in backends), "first, s"]
    print(f"{'milliseconds':27}" + "".join(f"{head:>13}" for head in heads))
    ratios = {name: [] for name in backends}
    for title in options.workloads or sizes:
        workload = draw_workload(*sizes[title], seed=options.seed)
        contenders = {name: hmmkit_calls(workload, name) for name in backends}
        for peer in peers:
            if peer != "dynamax-scan" or len(workload.lengths) == 1:  # batches fill the device
                contenders[peer] = PEERS[peer](workload)
        for call in CALLS:
            if options.gpu and call == "baum_welch" and len(workload.lengths) == 1:
                contenders = {name: contenders[name] for name in backends}  # the peer takes minutes
            times, first = time_cell(contenders, call)
            fastest = min((times[peer] for peer in peers if peer in times), default=math.nan)
            line = "".join(f"{times.get(name, math.nan):13.3f}" for name in (*peers, *backends))
            for name, found in ratios.items():
                found.append(fastest / times[name])
                line += f"{found[-1]:12.1f}x"
            print(f"{title:10}{call:17}{line}{first:13.1f}".replace("nan", "  -"), flush=True)
    for name, found in ratios.items() if peers else ():
        mean = statistics.geometric_mean(ratio for ratio in found if not math.isnan(ratio))
        print(f"{name}: geometric mean {mean:.1f}x")


if __name__ == "__main__":
    main()
