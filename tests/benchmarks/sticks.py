"""Stick-breaking beside plain jitted JAX scans, and how often the HDP-HMM counts states rightly.

python tests/benchmarks/sticks.py [--hdp]
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries.optimizers import adam
from timing import measure

import hmmkit as hk
from hmmkit import stick_breaking as sb


def scanned_sequence(key, trans, n_steps):
    values, vectors = jnp.linalg.eig(trans.T)
    start = jnp.abs(vectors[:, jnp.argmax(values.real)])

    def move(state, key):
        return jax.random.categorical(key, jnp.log(trans[state])), state

    keys = jax.random.split(key, n_steps + 1)
    return jax.lax.scan(move, jax.random.categorical(keys[0], jnp.log(start)), keys[1:])[1]


def scanned_adam(trans):
    """On the first two draws of each row, which are recovered once, outside the loop."""
    draws = trans[:, :2] / (1 - jnp.cumsum(trans, axis=1) + trans)[:, :2]
    slope = jax.grad(lambda log_b: -jax.scipy.stats.beta.logpdf(draws, 1, jnp.exp(log_b)).sum())
    start, update, read = adam(0.05)

    def step(state, count):
        state = update(count, slope(read(state)), state)
        return state, read(state)

    return jnp.exp(jax.lax.scan(step, start(1.0), jnp.arange(200))[1])


def row(title, baseline, call, trans):
    line = f"{title:44}"
    for name in ("scan", "numpy", "jax", "torch"):
        given = converted(name, trans)
        run = baseline if name == "scan" else call
        milliseconds = (
            measure(lambda r=run, g=given: jax.block_until_ready(r(g)))[0] if run else np.nan
        )
        line += f"{milliseconds:10.2f}"
    print(line.replace("nan", "  -"), flush=True)


def converted(name, trans):
    with hk.use_backend(name.replace("scan", "jax")):
        return hk.namespace().asarray(trans)


def time_calls():
    print(f"{'milliseconds':44}{'scan':>10}{'numpy':>10}{'jax':>10}{'torch':>10}")
    batch = sb.transition_matrix(0, 30, np.random.default_rng(0).uniform(1, 20, 1000))
    key, keys = jax.random.key(0), jax.random.split(jax.random.key(0), 1000)
    for n_states, n_steps in ((30, 1000), (30, 100_000), (3, 100_000)):
        trans = sb.transition_matrix(0, n_states, 5)
        scan = jax.jit(lambda t, n=n_steps: scanned_sequence(key, t, n))
        title = f"markov_sequence, {n_states} states, {n_steps:,} steps"
        row(title, scan, lambda t, n=n_steps: hk.markov_sequence(0, t, n), trans)
    scan = jax.jit(lambda t: jax.vmap(lambda k, m: scanned_sequence(k, m, 1000))(keys, t))
    row(
        "markov_sequence, 1,000 x 1,000 steps",
        scan,
        lambda t: hk.markov_sequence(0, t, 1000),
        batch,
    )

    scan = jax.jit(jax.vmap(scanned_adam))
    options = {"num_cols": 2, "method": "adam", "n_steps": 200}
    np.testing.assert_allclose(
        scan(batch), np.array(sb.fit_concentration(batch, **options)[1]), 1e-5
    )
    row("Adam, 1,000 matrices", scan, lambda t: sb.fit_concentration(t, **options), batch)
    row("The default estimate, 1,000 matrices", scan, sb.fit_concentration, batch)
    batch = sb.transition_matrix(0, 30, np.linspace(1, 20, 100), remainder="normalize")
    for title, trans in (("1 matrix", batch[-1]), ("100 matrices", batch)):
        row(
            f"Quadrature, {title}",
            None,
            lambda t: sb.fit_concentration(t, remainder="normalize"),
            trans,
        )


def count_states():
    for stay in (0.9, 0.98):
        for n in (2, 3, 5, 8):
            trans = np.where(np.eye(n), stay, (1 - stay) / (n - 1))
            hmm = hk.HMM("stationary", trans, [hk.Normal(4 * k, 1) for k in range(n)])
            found, slowest = [], 0
            for seed in range(10):
                obs_seq, start = hk.rand(seed, hmm, 3000).obs_seq, time.perf_counter()
                found.append(hk.fit_hdp_hmm(obs_seq * 100.0 ** (seed - 5), 20).n_states)
                slowest = max(slowest, time.perf_counter() - start)
            print(f"stay {stay}, {n} states: found {found}, in at most {slowest:.1f} s", flush=True)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    count_states() if "--hdp" in sys.argv else time_calls()
