"""Time hmmkit beside its peers, and print each cell's ratio to the fastest of them.

python tests/benchmarks/compare.py [WORKLOAD ...] [--alone] [--seed N]
"""

import argparse
import logging
import statistics
import time

from contenders import PEERS, hmmkit_calls
from workloads import CALLS, SIZES, draw_workload

SECONDS_PER_CELL = 0.5


def measure(run, score):
    """The median time in milliseconds after one warm-up call, and that call's log-likelihood."""
    loglikelihood = float(score(run()))
    time.sleep(0.2)  # lets the previous library's spinning threads go to sleep
    times = []
    while len(times) < 3 or sum(times) < SECONDS_PER_CELL:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3, loglikelihood


def check_agreement(call, ours, theirs, peer):
    # dynamax's M-step for Normals has a weak prior that cannot be turned off.
    tolerance = 1e-3 if (call, peer) == ("baum_welch", "dynamax") else 1e-8
    if abs(ours - theirs) > tolerance * abs(ours):
        raise SystemExit(f"{call}: hmmkit scores {ours}, but {peer} scores {theirs}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(SIZES))
    parser.add_argument("--alone", action="store_true", help="time no peers")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    peers = {} if options.alone else PEERS

    print(f"{'milliseconds':27}" + "".join(f"{name:>11}" for name in ["hmmkit", *peers, "ratio"]))
    ratios = []
    for name in options.workloads:
        workload = draw_workload(*SIZES[name], seed=options.seed)
        ours = hmmkit_calls(workload)
        theirs = {peer: prepare(workload) for peer, prepare in peers.items()}
        for call in CALLS:
            our_time, our_score = measure(*ours[call])
            times = []
            for peer, calls in theirs.items():
                peer_time, peer_score = measure(*calls[call])
                check_agreement(call, our_score, peer_score, peer)
                times.append(peer_time)
            line = f"{name:10}{call:17}" + "".join(f"{t:11.3f}" for t in [our_time, *times])
            if times:
                ratios.append(min(times) / our_time)
                line += f"{ratios[-1]:10.1f}x"
            print(line, flush=True)
    if ratios:
        print(f"geometric mean {statistics.geometric_mean(ratios):.1f}x, least {min(ratios):.1f}x")


if __name__ == "__main__":
    main()
