"""Checks on seeded random models, against the oracles."""

import zlib
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import norm

import hmmkit as hk

from .check import DECODING, LIKELIHOOD, SAMPLING, Check, Comparison
from .oracles import Truth, draw_backwards, step_by_step, sum_over_paths
from .probes import e_step

CHAINS = ("dense", "sticky", "zeros", "left-to-right", "periodic", "tiny", "unreachable")


class Example(NamedTuple):
    hmm: hk.HMM
    obs_seq: Any
    seq_ends: Any
    truth: Truth


def _draw_chain(rng: np.random.Generator, kind: str, n_states: int) -> tuple[Any, Any]:
    init, trans = rng.random(n_states) + 0.05, rng.random((n_states, n_states)) + 0.05
    stay = np.eye(n_states)
    cycle = np.roll(stay, 1, axis=1)
    match kind:
        case "sticky":
            trans = stay + 1e-4 * trans
        case "zeros":
            trans *= (rng.random(trans.shape) < 0.4) | (cycle > 0)
            init[1:] *= rng.random(n_states - 1) < 0.5
        case "left-to-right":
            trans, init = stay + 0.01 * np.eye(n_states, k=1), stay[0]
        case "periodic":
            trans = cycle
        case "tiny":
            trans = stay + trans * 10.0 ** -rng.integers(5, 300, trans.shape)
        case "unreachable" if n_states > 1:
            init[-1] = trans[:-1, -1] = 0
    return init / init.sum(), trans / trans.sum(axis=1, keepdims=True)


def draw_example(seed: int, kind: str, n_states: int, lengths: Any, separation: float) -> Example:
    """Normal emissions, on data that follow levels at random and so often defy the chain."""
    rng = np.random.default_rng(seed)
    init, trans = _draw_chain(rng, kind, n_states)
    mu, sigma = separation * rng.permutation(n_states), rng.uniform(0.7, 1.4, n_states)
    seq_ends = np.cumsum(lengths)
    runs = (rng.random(seq_ends[-1]) < (0.5 if max(lengths) < 10 else 0.05)).cumsum()
    levels = rng.integers(n_states, size=runs[-1] + 1)[runs]
    obs_seq = mu[levels] + rng.standard_normal(len(levels))
    obs_seq[rng.random(len(levels)) < 0.05] = np.nan

    table = np.nan_to_num(norm.logpdf(obs_seq[:, None], mu, sigma))
    oracle = sum_over_paths if n_states ** int(max(lengths)) <= 5000 else step_by_step
    hmm = hk.HMM(init, trans, [hk.Normal(*pair) for pair in zip(mu, sigma)])
    return Example(hmm, obs_seq, seq_ends, oracle(init, trans, table, seq_ends))


def compare_likelihood(example: Example, compare: Comparison) -> None:
    hmm, obs_seq, ends, truth = example
    alpha, loglikelihoods = hk.forward(hmm, obs_seq, seq_ends=ends)
    compare.close("alpha", alpha, truth.alpha, "marginals")
    compare.close("logL", loglikelihoods, truth.loglikelihoods, "loglikelihood")
    total = hk.logdensityof(hmm, obs_seq, seq_ends=ends)
    compare.close("logdensityof", total, truth.loglikelihoods.sum(), "loglikelihood")


def compare_decoding(example: Example, compare: Comparison) -> None:
    hmm, obs_seq, ends, truth = example
    gamma, _ = hk.forward_backward(hmm, obs_seq, seq_ends=ends)
    compare.close("gamma", gamma, truth.gamma, "marginals")
    fb = e_step(hmm, obs_seq, ends)
    compare.close("the counts", fb.transition_counts, truth.counts, "marginals")
    firsts = truth.gamma[np.concatenate([[0], ends[:-1]])].sum(axis=0)
    compare.close("the first states", fb.init_counts, firsts, "marginals")
    path, scores = hk.viterbi(hmm, obs_seq, seq_ends=ends)
    compare.close("Viterbi's logL", scores, truth.best_scores, "loglikelihood")
    joint = hk.joint_logdensityof(hmm, obs_seq, path, seq_ends=ends)
    compare.close("the path's score", joint, truth.best_scores.sum(), "loglikelihood")


def compare_sampling(example: Example, compare: Comparison) -> None:
    hmm, obs_seq, ends, _ = example
    table = np.nan_to_num([norm.logpdf(obs_seq, dist.mu, dist.sigma) for dist in hmm.dists]).T
    uniforms = np.random.default_rng(0).random(len(obs_seq))
    expected = draw_backwards(hmm.init, hmm.trans, table, ends, uniforms)
    compare.equal("the path", hk.sample_states(0, hmm, obs_seq, seq_ends=ends), expected)


# name: states, lengths. The long ones are cut into many lanes, and into more than one window.
SHAPES = {
    "all-paths": (3, (1, 5, 1, 1, 7, 2, 6, 3, 4, 1)),
    "long": (4, (3, 42_000, 1, 700)),
}


@cache
def _example(kind: str, shape: str, separation: float) -> Example:
    return draw_example(zlib.crc32(f"{kind}{shape}".encode()), kind, *SHAPES[shape], separation)


def _run(comparer: Any, kind: str, shape: str, separation: float, compare: Comparison) -> None:
    comparer(_example(kind, shape, separation), compare)


def checks() -> Iterator[Check]:
    for group, comparer in ((LIKELIHOOD, compare_likelihood), (DECODING, compare_decoding)):
        for kind in CHAINS:
            name = f"all-paths/{kind}"
            both = ("float64",) if kind == "tiny" else ("float64", "float32")
            yield Check(group, name, partial(_run, comparer, kind, "all-paths", 1.5), both)
            far = partial(_run, comparer, kind, "all-paths", 40.0)
            yield Check(group, f"{name}-far-apart", far, ("float64",))
        for kind in ("dense", "sticky", "left-to-right", "periodic"):
            both = ("float64", "float32") if kind in ("dense", "sticky") else ("float64",)
            yield Check(group, f"long/{kind}", partial(_run, comparer, kind, "long", 0.5), both)
    for kind in CHAINS:
        for name, separation in ((kind, 1.5), (f"{kind}-far-apart", 40.0)):
            run = partial(_run, compare_sampling, kind, "all-paths", separation)
            yield Check(SAMPLING, f"posterior/{name}", run, ("float64",))
    run = partial(_run, compare_sampling, "sticky", "long", 0.5)
    yield Check(SAMPLING, "posterior/long", run, ("float64",))
