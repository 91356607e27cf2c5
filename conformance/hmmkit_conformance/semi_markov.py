"""Semi-Markov models, against a sum over all segmentations."""

import itertools
from collections.abc import Iterator
from functools import cache, partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from scipy.special import logsumexp

import hmmkit as hk

from .agreement import Inputs, cross_check_call
from .check import DECODING, FITTING, LIKELIHOOD, SAMPLING, Check, Comparison, Values
from .probes import e_step
from .voting import cross_check

INIT = np.array([0.5, 0.0, 0.5])
TRANS = np.array([[0, 0.7, 0.3], [0.4, 0, 0.6], [1, 0, 0]])
LAWS = [stats.poisson(1.5), stats.nbinom(1, 0.002), stats.binom(2, 0.5)]
LENGTHS = (1, 7, 2, 6)


class Segmentations(NamedTuple):
    paths: Any  # (P, T)
    scores: Any  # (P,)

    @property
    def chances(self) -> Any:
        return np.exp(self.scores - logsumexp(self.scores))

    @property
    def visits(self) -> Any:
        return self.paths[..., None] == np.arange(self.paths.max() + 1)


def segmentations(
    init: Any, trans: Any, laws: Any, table: Any, longest: float = inf
) -> Segmentations:
    """Of one sequence. `trans[t]` leads into step t, and `laws[t][i]` is for a stay begun there."""
    n_steps, n_states = table.shape
    paths, scores = [*itertools.product(range(n_states), repeat=n_steps)], []

    @cache
    def stay(t: int, state: int, length: int) -> float:
        law = laws[t][state]
        chance = law.sf(length - 2) if t + length == n_steps else law.pmf(length - 1)
        return float(chance * (length <= longest))

    for path in paths:
        chance, t = init[path[0]], 0
        for state, run in itertools.groupby(path):
            length = len(list(run))
            chance *= stay(t, state, length) * (trans[t][path[t - 1], state] if t else 1)
            t += length
        scores.append(np.log(chance) + table[np.arange(n_steps), path].sum() if chance else -inf)
    return Segmentations(np.array(paths), np.array(scores))


@cache
def example(separation: float, longest: int | None) -> tuple[Inputs, list[list[Segmentations]]]:
    """For each sequence, the segmentations of each of its beginnings."""
    rng, mu = np.random.default_rng(1), separation * np.arange(3)
    obs_seq = mu[rng.integers(3, size=8).repeat(2)] + rng.standard_normal(16)
    obs_seq[4] = np.nan
    table, ends = np.nan_to_num(stats.norm.logpdf(obs_seq[:, None], mu)), np.cumsum(LENGTHS)
    dur_dists = [hk.Poisson(1.5), hk.Geometric(0.002), hk.Binomial(2, 0.5)]
    hsmm = hk.HSMM(INIT, TRANS, [*map(hk.Normal, mu)], dur_dists, max_duration=longest)
    listed = partial(segmentations, INIT, [TRANS] * 7, [LAWS] * 7, longest=longest or inf)
    truth = [
        [listed(rows[: t + 1]) for t in range(len(rows))] for rows in np.split(table, ends[:-1])
    ]
    return Inputs(hsmm, obs_seq, None, ends), truth


def _likelihood(separation: float, longest: int | None, compare: Comparison) -> None:
    (hsmm, obs_seq, _, ends), truth = example(separation, longest)
    alpha, loglikelihoods = hk.forward(hsmm, obs_seq, seq_ends=ends)
    expected = [part.chances @ part.visits[:, -1] for parts in truth for part in parts]
    compare.close("alpha", alpha, expected, "marginals")
    totals = [logsumexp(parts[-1].scores) for parts in truth]
    compare.close("logL", loglikelihoods, totals, "loglikelihood")


def _decoding(separation: float, longest: int | None, compare: Comparison) -> None:
    (hsmm, obs_seq, _, ends), truth = example(separation, longest)
    wholes, fb = [parts[-1] for parts in truth], e_step(hsmm, obs_seq, ends)
    gamma = np.concatenate([np.tensordot(whole.chances, whole.visits, 1) for whole in wholes])
    compare.close("gamma", hk.forward_backward(hsmm, obs_seq, seq_ends=ends)[0], gamma, "marginals")
    pairs = (
        np.einsum("p,pti,ptj->ij", w.chances, w.visits[:, :-1], w.visits[:, 1:]) for w in wholes
    )
    compare.close("the counts", fb.transition_counts, sum(pairs) * (1 - np.eye(3)), "marginals")
    path, scores = hk.viterbi(hsmm, obs_seq, seq_ends=ends)
    compare.equal("the path", path, np.concatenate([w.paths[w.scores.argmax()] for w in wholes]))
    best = [whole.scores.max() for whole in wholes]
    compare.close("Viterbi's logL", scores, best, "loglikelihood")
    joint = hk.joint_logdensityof(hsmm, obs_seq, path, seq_ends=ends)
    compare.close("the path's score", joint, sum(best), "loglikelihood")


def _against_numpy(call: str, compare: Comparison) -> None:
    cross_check_call(call, example(1.5, None)[0], compare)


def _draws() -> Values:
    hsmm, obs_seq, _, ends = example(1.5, None)[0]
    states, _, durations = hk.rand(0, hsmm, 50)
    paths = hk.sample_states(0, hsmm, obs_seq, seq_ends=ends, n_samples=5)
    draws = {"a state": states, "a duration": durations, "a path": paths}
    return {name: (value, "exact") for name, value in draws.items()}


def checks() -> Iterator[Check]:
    for group, run in ((LIKELIHOOD, _likelihood), (DECODING, _decoding)):
        yield Check(group, "segmentations/exact", partial(run, 1.5, None))
        yield Check(group, "segmentations/far-apart", partial(run, 40.0, None), ("float64",))
        yield Check(group, "segmentations/max-duration", partial(run, 1.5, 3), ("float64",))
    name = "against-numpy/semi-markov"
    yield Check(LIKELIHOOD, name, partial(_against_numpy, "logdensity_and_gradient"))
    yield Check(FITTING, name, partial(_against_numpy, "baum_welch"))
    yield Check(SAMPLING, name, partial(cross_check, _draws), ("float64",))
