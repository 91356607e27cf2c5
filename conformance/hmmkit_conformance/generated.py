"""Checks on seeded random models, against the oracles."""

import zlib
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import norm

import hmmkit as hk

from .check import DECODING, LIKELIHOOD, SAMPLING, Check, Comparison
from .controlled import Listed
from .oracles import Truth, best_before_padding, draw_backwards, step_by_step, sum_over_paths
from .probes import e_step

CHAINS = ("dense", "sticky", "zeros", "left-to-right", "periodic", "tiny", "unreachable")
# How the moves are held: one dense matrix, a sparse one, a few by turns, or one for each step.
FORMS = ("dense", "sparse", "few", "stepwise")


class Example(NamedTuple):
    hmm: Any
    obs_seq: Any
    seq_ends: Any
    truth: Truth
    control_seq: Any
    arrays: tuple[Any, Any, Any]  # what the oracles take: `init`, `trans` and the table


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


def draw_example(
    seed: int, kind: str, n_states: int, lengths: Any, separation: float, form: str = "dense"
) -> Example:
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
    dists, controls = [*map(hk.Normal, mu, sigma)], None
    hmm: Any = hk.HMM(init, csr_array(trans) if form == "sparse" else trans, dists)
    if form in ("few", "stepwise"):
        matrices = np.array([trans, *(_draw_chain(rng, kind, n_states)[1] for _ in range(2))])
        which = rng.integers(3, size=len(table))
        hmm, trans = Listed(init, matrices, dists), matrices[which]
        controls = which if form == "few" else 1.0 * which
    arrays = (init, trans, table)
    return Example(hmm, obs_seq, seq_ends, oracle(*arrays, seq_ends), controls, arrays)


def compare_likelihood(example: Example, compare: Comparison) -> None:
    hmm, obs_seq, ends, truth, controls, _ = example
    alpha, loglikelihoods = hk.forward(hmm, obs_seq, controls, seq_ends=ends)
    compare.close("alpha", alpha, truth.alpha, "marginals")
    compare.close("logL", loglikelihoods, truth.loglikelihoods, "loglikelihood")
    total = hk.logdensityof(hmm, obs_seq, controls, seq_ends=ends)
    compare.close("logdensityof", total, truth.loglikelihoods.sum(), "loglikelihood")


def compare_decoding(example: Example, compare: Comparison) -> None:
    hmm, obs_seq, ends, truth, controls, arrays = example
    gamma, _ = hk.forward_backward(hmm, obs_seq, controls, seq_ends=ends)
    compare.close("gamma", gamma, truth.gamma, "marginals")
    fb = e_step(hmm, obs_seq, ends, controls)
    compare.close("the counts", fb.transition_counts, truth.counts, "marginals")
    firsts = truth.gamma[np.concatenate([[0], ends[:-1]])].sum(axis=0)
    compare.close("the first states", fb.init_counts, firsts, "marginals")
    path, scores = hk.viterbi(hmm, obs_seq, controls, seq_ends=ends)
    best, continued, absent = truth.best_scores, truth.best_scores, np.isnan(obs_seq)
    if absent[ends - 1].any():
        best, continued = best_before_padding(*arrays, ends, absent)
    compare.close("Viterbi's logL", scores, best, "loglikelihood")
    joint = hk.joint_logdensityof(hmm, obs_seq, path, controls, seq_ends=ends)
    compare.close("the path's score", joint, continued.sum(), "loglikelihood")


def compare_sampling(example: Example, compare: Comparison) -> None:
    hmm, obs_seq, ends, _, controls, arrays = example
    expected = draw_backwards(*arrays, ends, np.random.default_rng(0).random(len(obs_seq)))
    compare.equal("the path", hk.sample_states(0, hmm, obs_seq, controls, seq_ends=ends), expected)


# name: states, lengths. The long ones are cut into many lanes, and into more than one window.
SHAPES = {
    "all-paths": (3, (1, 5, 1, 1, 7, 2, 6, 3, 4, 1)),
    "long": (4, (3, 42_000, 1, 700)),
    "several-lanes": (4, (3, 300, 1, 70)),
}


@cache
def _example(kind: str, shape: str, separation: float, form: str) -> Example:
    seed = zlib.crc32(f"{kind}{shape}".encode())
    return draw_example(seed, kind, *SHAPES[shape], separation, form)


def _run(
    comparer: Any,
    kind: str,
    shape: str,
    separation: float,
    compare: Comparison,
    form: str = "dense",
) -> None:
    comparer(_example(kind, shape, separation, form), compare)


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
    comparers = {
        LIKELIHOOD: compare_likelihood,
        DECODING: compare_decoding,
        SAMPLING: compare_sampling,
    }
    for form in FORMS[1:]:
        for group, comparer in comparers.items():
            both = ("float64",) if group == SAMPLING else ("float64", "float32")
            for name, separation, precisions in (
                ("near", 1.0, both),
                ("far-apart", 40.0, both[:1]),
            ):
                run = partial(_run, comparer, "zeros", "several-lanes", separation, form=form)
                yield Check(group, f"{form}/{name}", run, precisions)
