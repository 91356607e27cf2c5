"""Stick-breaking, against a notebook's printed figures, SciPy's quadrature and exact fractions."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import integrate, stats

import hmmkit as hk
from hmmkit import stick_breaking as sb

from .cases import read_case
from .check import STICK_BREAKING, Check, Comparison, Values
from .voting import cross_check

ON_GRID = (0.930245, 3.1544516, 5.2817965, 10.019469, 16.261148)
BY_ADAM = (0.9300743, 3.155341, 5.2777195, 10.022282, 16.264479)
MAXIMA = (0.930047, 3.155334, 5.277813, 10.022631, 16.265182)
EXACT = (0.995, 3.073, 5.148, 10.503, 21.464)


@cache
def notebook_betas() -> Any:
    return np.array(read_case("sticks", "notebook")["betas"])


def _printed(what: str, found: Any, expected: Any, bound: float, compare: Comparison) -> None:
    """To a relative `bound`, or as near as float32 can come."""
    bound = max(bound, 1e-3 * (compare.precision == "float32"))
    compare.within(what, hk.to_numpy(found) / expected, np.ones(np.shape(expected)), bound)


def _notebook(compare: Comparison) -> None:
    trans = sb.weights(notebook_betas(), "normalize")
    for k, b, n_cols, expected in ((4, 9, 3, 153.586989), (1, 5, 2, 20.504598)):
        found = sb.logpdf(trans[k, ...], b, remainder="normalize", num_cols=n_cols)
        _printed(f"the log-density at {b}", found, expected, 1e-7, compare)
    for method, printed, bound in (
        ("exact", MAXIMA, 1e-6),
        ("grid", ON_GRID, 6.1e-4),  # one step
        ("adam", BY_ADAM, 2e-5),
    ):
        found = sb.fit_concentration(trans, remainder="normalize", num_cols=2, method=method)
        _printed(f"the {method} estimate", found.concentration, printed, bound, compare)
    found = sb.fit_concentration(trans, remainder="normalize")
    _printed("the estimate by quadrature", found.concentration, EXACT, 5e-4, compare)


def normalized_logpdf(row: Any, b: float) -> float:
    """The integral over the lost remainder R, adaptively, in log R."""
    tails = np.cumsum(row[::-1])[::-1][1:]

    def height(s: float) -> Any:
        rest = -np.expm1(s)
        return b * s + len(tails) * np.log(rest) - np.log(np.exp(s) + rest * tails).sum()

    start = np.log(tails[-1]) - 60
    edges = [*np.arange(start, -1, 4.0), *-np.geomspace(1, 1e-9, 30)]
    top = max(map(height, edges))
    total = np.exp(height(start) - top) / b
    for low, high in pairwise(edges):
        total += integrate.quad(lambda s: np.exp(height(s) - top), low, high, epsabs=1e-14)[0]
    return float(len(row) * np.log(b) + top + np.log(total))


def _densities(compare: Comparison) -> None:
    draws = notebook_betas()[1, :4, :5]
    left = np.cumprod(np.hstack([np.ones((4, 1)), 1 - draws]), axis=1)
    appended = left * np.hstack([draws, np.ones((4, 1))])
    compare.close("the weights", sb.weights(draws), appended, "marginals")
    compare.close("the draws", sb.betas(appended), draws, "marginals")
    concentrations = [0.05, 1.0, 3.0, 500.0]
    by_draws = [stats.beta.logpdf(draws, 1, b).sum() for b in concentrations]
    expected = np.array(by_draws) - np.log(left[:, :-1]).sum()
    compare.close("the density", sb.logpdf(appended, concentrations), expected, "fit")
    expected = [sum(normalized_logpdf(row, b) for row in appended) for b in concentrations]
    found = sb.logpdf(appended, concentrations, remainder="normalize")
    compare.close("the density by quadrature", found, expected, "fit")


def _random() -> Values:
    def draw() -> Any:
        return sb.transition_matrix(3, 6, [1.0, 5.0], stickiness=2.0)

    with hk.use_backend("numpy", dtype="float64"):
        trans = draw()
    return {
        "a matrix": (draw(), "marginals"),
        "a state": (hk.markov_sequence(4, trans, 200), "exact"),
    }


def _stationary(compare: Comparison) -> None:
    """A chain that moves only to neighbours balances each pair of them."""
    ups, downs = [0.25, 1e-20, 0.5], [0.125, 3e-20, 0.25]
    trans = np.diag(ups, 1) + np.diag(downs, -1)
    ratios = np.cumprod([1, *(Fraction(up) / Fraction(down) for up, down in zip(ups, downs))])
    found = hk.stationary_distribution(trans + np.diag(1 - trans.sum(axis=1)))
    compare.close("the probabilities", found, (ratios / ratios.sum()).astype(float), "marginals")


def _prior(compare: Comparison) -> None:
    """With symbols that give the states away, the mode is that of the conjugate Betas."""
    states, b, sticky = np.random.default_rng(0).integers(3, size=60), 0.5, 4.0
    counts = sticky * np.eye(3)
    np.add.at(counts, (states[:-1], states[1:]), 1)
    first = (1 + counts[:, 0]) / (1 + b + counts.sum(axis=1))
    second = (1 + counts[:, 1]) / (1 + b + counts[:, 1:].sum(axis=1))
    expected = np.stack([first, (1 - first) * second, (1 - first) * (1 - second)], axis=1)
    dists, prior = [*map(hk.Categorical, np.eye(3))], hk.StickBreakingPrior(b, sticky)
    guess = hk.HMM(np.eye(3)[states[0]], np.full((3, 3), 1 / 3), dists, trans_prior=prior)
    compare.close("Baum-Welch", hk.baum_welch(guess, states).hmm.trans, expected, "fit")
    if compare.precision == "float64":
        compare.close(
            "the gradient fit", hk.fit_gradient(guess, states)[0].trans, expected, "optimum"
        )


def _hdp(compare: Comparison) -> None:
    states = np.arange(180) // 20 % 3
    obs_seq = 10.0 * states + np.random.default_rng(0).standard_normal(180)
    fit = hk.fit_hdp_hmm(obs_seq, 4, n_warmup=24, n_samples=2)
    compare.equal("the number of states", fit.n_states, 3)
    means = sorted(float(dist.mu) for dist in fit.hmm.dists)
    compare.close("the means", means, [obs_seq[states == k].mean() for k in range(3)], "fit")


def checks() -> Iterator[Check]:
    yield Check(STICK_BREAKING, "notebook/figures", _notebook)
    yield Check(STICK_BREAKING, "formulas/densities", _densities)
    yield Check(STICK_BREAKING, "formulas/stationary", _stationary)
    yield Check(STICK_BREAKING, "formulas/prior", _prior)
    yield Check(STICK_BREAKING, "formulas/hdp", _hdp)
    yield Check(STICK_BREAKING, "against-numpy/random", partial(cross_check, _random))
