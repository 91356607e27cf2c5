"""The online filter's time for a step, a fit's memory on a large file, and its speed-up on Dask.

python tests/benchmarks/streaming.py [online] [file] [dask]
"""

import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
from scenarios import FAMILIES, SCENARIOS
from timing import measure
from workloads import draw_workload

import hmmkit as hk


def online(n_steps=2000):
    rng = np.random.default_rng(0)
    for name in (*FAMILIES, "missing", "periodic", "regression", "softmax"):
        workload = SCENARIOS[name](rng, 3, 4 * n_steps)
        arrays = [a[:n_steps] for a in (workload.obs_seq, workload.control_seq) if a is not None]
        steps, cells = [*map(list, arrays)], []
        for lag in (0, 10):
            stream = hk.OnlineFilter(workload.hmm, lag)
            runs = partial(stream_through, stream, steps), partial(stream.extend, *arrays)
            one, block = (measure(run, seconds=0.2)[0] * 1e3 / n_steps for run in runs)
            cells.append(f"lag {lag}: {one:.1f} us a step, {block:.2f} us in a block")
        alpha = stream_through(hk.OnlineFilter(workload.hmm), steps)
        error = abs(alpha - hk.forward(workload.hmm, *arrays).alpha).max()
        print(f"{name:22}", *cells, f"off by {error:.0e}", sep="; ")


def stream_through(stream, steps):
    return [*map(stream.update, *steps)]


def file(n_steps=50_000_000):
    rng = np.random.default_rng(0)
    seq_ends = rng.integers(1, 100_001, 2 * n_steps // 50_000).cumsum()
    seq_ends = np.append(seq_ends[seq_ends < n_steps], n_steps)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "obs.npy"
        written = np.lib.format.open_memmap(path, "w+", shape=(n_steps,))
        for k, part in enumerate(np.array_split(written, 50)):
            workload = draw_workload("normal", 8, 1, len(part), seed=k)
            part[:] = np.where(rng.random(len(part)) < 0.01, np.nan, workload.obs_seq)
        data = {"obs_seq": np.load(path, mmap_mode="r"), "seq_ends": seq_ends}
        hk.baum_welch(workload.hmm, workload.obs_seq[:1000], max_iterations=1)  # loads the kernels
        tracemalloc.start()
        start, _ = time.perf_counter(), hk.baum_welch(workload.hmm, **data, max_iterations=3)
        peak, seconds = tracemalloc.get_traced_memory()[1], time.perf_counter() - start
        tracemalloc.stop()
    print(f"3 iterations on {n_steps:,} mapped steps: {peak / 1e6:.0f} MB, {seconds:.1f} s")


def load(seed):
    workload = draw_workload("normal", 8, 400, 20_000, seed=seed)
    return workload.obs_seq, workload.lengths.cumsum()


def dask(n_parts=8):
    from dask import delayed
    from distributed import Client, LocalCluster

    hmm, times, histories = draw_workload("normal", 8, 1, 1).hmm, [], []
    for n_workers in (1, 2):
        options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=n_workers, **options) as cluster, Client(cluster):
            parts = hk.Partitions(map(delayed(load), range(n_parts)))
            hk.baum_welch(hmm, parts, max_iterations=1)
            start = time.perf_counter()
            histories.append(hk.baum_welch(hmm, parts, max_iterations=6, atol=-np.inf)[1])
            times.append(time.perf_counter() - start)
    obs_seq = np.concatenate([load(k)[0] for k in range(n_parts)])
    ends = np.arange(20_000, len(obs_seq) + 1, 20_000)
    whole = hk.baum_welch(hmm, obs_seq, seq_ends=ends, max_iterations=6, atol=-np.inf)[1]
    print(
        f"6 iterations on {len(obs_seq):,} steps: {times[0]:.1f} s on one worker, "
        f"{times[1]:.1f} s on two ({times[0] / times[1]:.2f}x); "
        f"off by {abs(histories / whole - 1).max():.0e}"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("online", "file", "dask"):
        globals()[name]()
