"""Time every call on every scenario and backend, and rank the cells, worst first.

python tests/benchmarks/sweep.py [SCENARIO ...] [--seed N] [--json FILE] [--scaling] ...

A cell's ratio is the time of the fastest peer that gets the same log-likelihood over hmmkit's. If
there is none, it is that of hmmkit's plain Normal model of the same size, on the same backend.
"""

import argparse
import copy
import json
import tempfile
import warnings
from pathlib import Path

import jax
import numpy as np
from contenders import hmmkit_calls, hmmkit_inputs, unscored, waiting
from peers import PEERS, agrees
from scenarios import SCENARIOS, SIZES, draw_scenario, plain_like
from timing import let_threads_sleep, measure
from workloads import CALLS

import hmmkit as hk

SECONDS = 0.03
COMMON = (*CALLS, "logdensityof", "gradient", "joint", "rand", "sample_states")


def analysis_calls(workload, backend):
    """The calls that are whole fits, or have no data."""
    hmm, obs_seq, control_seq, seq_ends = hmmkit_inputs(workload, backend)
    family, data = type(hmm.dists[0]), {"seq_ends": seq_ends, "control_seq": control_seq}

    def saved():
        with tempfile.TemporaryDirectory() as folder:
            hk.save(hmm, Path(folder) / "model.json")
            return hk.load(Path(folder) / "model.json", [family])

    def build(roots):
        return hk.HMM(roots**2 / (roots**2).sum(), hmm.trans, hmm.dists)

    def of_parameters():
        return hk.fit_parameters(build, np.ones(len(hmm)), obs_seq, max_iterations=3, **data)[1]

    calls = {
        "fit_hmm": lambda: hk.fit_hmm(obs_seq, len(hmm), family, **data).loglikelihood,
        "compare_states": lambda: len(str(hk.compare_states(obs_seq, [1, 2], family, **data))),
        "fit_hdp_hmm": lambda: hk.fit_hdp_hmm(obs_seq, 8, family, seq_ends=seq_ends).n_states,
        "fit_parameters": of_parameters,
        "summary": lambda: len(str(hk.summary(hmm, obs_seq, **data))),
        "fit_": lambda: hk.fit_(copy.deepcopy(hmm.dists[0]), obs_seq),
        "dwell_times": lambda: hk.dwell_times(hmm, control_seq),
        "valid_hmm": lambda: hk.valid_hmm(hmm, control_seq),
        "save and load": saved,
        "sequences": lambda: hk.sequences(np.split(workload.obs_seq, seq_ends[:-1])).obs_seq,
        "lagged": lambda: hk.lagged(obs_seq, 2, seq_ends=seq_ends),
        "stationary_distribution": lambda: hk.stationary_distribution(hmm.trans),
        "markov_sequence": lambda: hk.markov_sequence(0, hmm.trans, len(workload.obs_seq)),
    }
    return {name: (waiting(run, backend), unscored) for name, run in calls.items()}


def time_calls(calls, wanted):
    """`{call: (milliseconds, score)}`, leaving out those that the model or library refuses."""
    found = {}
    for call in (name for name in wanted if name in calls):
        try:
            found[call] = measure(*calls[call], seconds=SECONDS)
        except (TypeError, ValueError) as error:
            print(f"  no {call}: {str(error)[:90]}")
    return found


def time_hmmkit(workload, backend, wanted):
    return time_calls(analysis_calls(workload, backend) | hmmkit_calls(workload, backend), wanted)


def sweep_cells(workload, options):
    every = [*hmmkit_calls(workload), *analysis_calls(workload, "numpy")]
    wanted, by_peer = every if options.call == ["all"] else options.call, {}
    for peer in options.peer:
        by_peer[peer] = time_calls(PEERS[peer](workload), wanted)
    if any(by_peer.values()):
        let_threads_sleep()
    precision = 1e-4 if workload.obs_seq.dtype == np.float32 else 1e-8
    for backend in options.backend:
        own, peers = time_hmmkit(workload, backend, wanted), {}
        for call, (_, score) in own.items():
            right = [
                (times[call][0], peer)
                for peer, times in by_peer.items()
                if call in times and agrees(peer, call, times[call][1], score, precision)
            ]
            peers |= {call: min(right)} if right else {}
        plain = time_hmmkit(plain_like(workload), backend, [c for c in own if c not in peers])
        for call, (time, _) in own.items():
            other, against = peers.get(call) or (plain[call][0], "plain")
            cell = {"call": call, "backend": backend, "ms": time}
            yield cell | {"against": against, "ratio": other / time}


def scaling_cells(name, options):
    workloads = [draw_scenario(name, "large", options.seed, times) for times in (1, 10)]
    for backend in options.backend:
        few, many = (time_hmmkit(w, backend, options.call) for w in workloads)
        for call, (time, _) in many.items():
            cell = {"call": call, "backend": backend, "ms": time}
            yield cell | {"against": "a tenth", "ratio": few[call][0] / time}


def report(cells, n_shown):
    def show(title, some):
        print(f"\n{title}")
        for cell in sorted(some, key=lambda cell: cell["ratio"])[:n_shown]:
            line = "{scenario:22}{size:7}{call:24}{backend:7}{ms:10.3f} ms{ratio:8.3f}x {against}"
            print(line.format(**cell))

    raced = [cell for cell in cells if cell["against"] in PEERS]
    if raced:
        show("Against the fastest peer", raced)
    for backend in dict.fromkeys(cell["backend"] for cell in raced):
        ratios = np.array([cell["ratio"] for cell in raced if cell["backend"] == backend])
        print(
            f"{backend}: of {len(ratios)} cells, {(ratios < 1).sum()} are slower and "
            f"{(ratios >= 2).mean():.1%} at least 2x; "
            f"geometric mean {np.exp(np.log(ratios).mean()):.1f}x"
        )
    if plain := [cell for cell in cells if cell["against"] == "plain"]:
        show(f"With no peer: {len(plain)} cells, against a plain Normal model", plain)
    if scaled := [cell for cell in cells if cell["against"] == "a tenth"]:
        over = sum(cell["ratio"] < 1 / 12 for cell in scaled)
        show(f"With ten times the steps, {over} of {len(scaled)} cells cost over 12 times", scaled)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--backend", nargs="+", default=hk.available_backends())
    parser.add_argument("--peer", nargs="*", default=["hmmlearn", "dynamax"])
    parser.add_argument("--call", nargs="+", default=COMMON, help="or `all`, which takes hours")
    parser.add_argument("--size", nargs="+", default=list(SIZES))
    parser.add_argument("--seed", type=int, default=np.random.default_rng().integers(10**6))
    parser.add_argument("--scaling", action="store_true", help="ten times the steps, and no peers")
    parser.add_argument("--worst", type=int, default=20, help="how many cells to show")
    parser.add_argument("--json", type=Path, help="also write every cell here")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")

    print(f"Seed {options.seed}")
    cells = []
    for name in options.scenarios:
        for size in ["large"] if options.scaling else options.size:
            print(name, size, flush=True)
            found = (
                scaling_cells(name, options)
                if options.scaling
                else sweep_cells(draw_scenario(name, size, options.seed), options)
            )
            cells += [{"scenario": name, "size": size} | cell for cell in found]
            if options.json:
                options.json.write_text(json.dumps(cells))
    report(cells, options.worst)


if __name__ == "__main__":
    main()
