"""What controls, users' code and sparsity cost, beside a plain model.

python tests/benchmarks/models.py [--backend NAME ...] [--memory]
"""

import argparse
import time
import tracemalloc

import numpy as np
from scenarios import OwnNormal
from scipy import sparse
from timing import measure

import hmmkit as hk

SIZES = {"small": (4, 5000), "long": (8, 300_000), "wide": (24, 50_000)}


def contenders(n_states, n_steps):
    rng, means = np.random.default_rng(0), 2.0 * np.arange(n_states)
    init, trans = np.ones(n_states) / n_states, 0.9 * np.eye(n_states) + 0.1 / n_states
    normals, x = [*map(hk.Normal, means)], np.c_[np.ones(n_steps), rng.normal(size=(n_steps, 2))]
    regressions = [hk.LinearRegression([mu, *rng.normal(size=2)]) for mu in means]
    softmax = hk.SoftmaxTransitions(np.log(trans), 0.3 * rng.normal(size=(2, *trans.shape)))
    yield "plain", hk.HMM(init, trans, normals), None
    yield "own Normal", hk.HMM(init, trans, [OwnNormal(mu, 1.0) for mu in means]), None
    yield "regression", hk.ControlledEmissionHMM(init, trans, regressions), x
    for period in (7, 24):
        periodic = hk.PeriodicHMM(init, [trans] * period, [normals] * period)
        yield f"period {period}", periodic, np.arange(n_steps)
    yield "softmax", hk.HMM(init, softmax, normals), x[:, 1:]


def time_own_methods(backend, n_states, n_steps):
    """What one iteration spends inside `OwnNormal`, whoever calls it."""
    dists = [OwnNormal(0.0, 1.0) for _ in range(n_states)]
    with hk.use_backend(backend):
        xp = hk.namespace()
        obs_seq, weights = map(xp.asarray, np.random.default_rng(0).random((2, n_steps)))

        def run():
            for dist in dists:
                dist.fit_(obs_seq, weights)
                hk.to_numpy(dist.logdensityof(obs_seq))

        return measure(run)[0]


def time_iterations(backend):
    for title, (n_states, n_steps) in SIZES.items():
        cells, plain = [], None
        for name, hmm, controls in contenders(n_states, n_steps):
            if name == "softmax":  # the sweep times it
                continue
            data = hk.rand(0, hmm, n_steps if controls is None else controls).obs_seq, controls
            with hk.use_backend(backend):
                each = (
                    measure(
                        lambda h=hmm, d=data: hk.baum_welch(h, *d, atol=-np.inf, max_iterations=5)
                    )[0]
                    / 5
                )
            plain = plain or each
            cells.append(
                f"{name} {each:.2f} ms" if name == "plain" else f"{name} {each / plain:.1f}x"
            )
        cells.append(f"own methods {time_own_methods(backend, n_states, n_steps) / plain:.1f}x")
        print(f"{backend:6}{title:6}", ", ".join(cells), flush=True)


def time_banded(n_states=5000, n_steps=64):
    band = sparse.diags_array([1.0, 2, 4, 2, 1], offsets=range(-2, 3), shape=(n_states,) * 2)
    band = sparse.csr_array(band / band.sum(axis=1)[:, None])
    init, dists = np.ones(n_states) / n_states, [hk.Normal(k, 3) for k in range(n_states)]
    models = [hk.HMM(init, trans, dists) for trans in (band, band.toarray())]
    obs_seq = hk.rand(0, models[0], n_steps).obs_seq
    for call in (hk.logdensityof, hk.forward_backward, hk.viterbi):
        fast, start = measure(lambda c=call: c(models[0], obs_seq))[0], time.perf_counter()
        call(models[1], obs_seq)
        slow = 1e3 * (time.perf_counter() - start)
        print(f"banded {call.__name__}: {fast:.0f} ms sparse, {slow / fast:.0f}x faster than dense")


def measure_memory(n_states=64, n_steps=10**6):
    hmm = next(hmm for name, hmm, _ in contenders(n_states, 1) if name == "softmax")
    rng = np.random.default_rng(0)
    data = rng.uniform(0, 2 * n_states, n_steps), rng.normal(size=(n_steps, 2))
    print(
        f"All {n_steps:,} matrices of {n_states} states take {8e-6 * n_steps * n_states**2:,.0f} MB"
    )
    for call in (hk.logdensityof, hk.viterbi, hk.forward_backward, hk.logdensity_and_gradient):
        tracemalloc.start()
        start = time.perf_counter()
        call(hmm, *data)
        peak, seconds = tracemalloc.get_traced_memory()[1], time.perf_counter() - start
        tracemalloc.stop()
        print(f"{call.__name__}: peak {peak / 1e6:,.0f} MB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", default=hk.available_backends())
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    if options.memory:
        measure_memory()
    else:
        for name in options.backend:
            time_iterations(name)
        time_banded()
