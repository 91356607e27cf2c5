"""Checking a distribution against the protocol."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import hmmkit as hk

from .check import Comparison
from .configurations import find_configurations
from .report import FAILED, NOT_RUN, Report, Result, attempt

N_DRAWS = 4000


def _score(dist: Any, obs_seq: Any) -> Any:
    return hk.to_numpy(hk.logdensityof(dist, obs_seq))


def _draws(dist: Any, compare: Comparison) -> None:
    first, again, other = (hk.to_numpy(hk.rand(seed, dist, 50)) for seed in (0, 0, 1))
    compare.require(np.array_equal(first, again), "one seed gave different draws; use `rng` alone")
    constant = (first == first[0]).all()
    compare.require(constant or not np.array_equal(first, other), "`rng` makes no difference")
    hk.rand(0, dist, 1)


def _steps_are_independent(dist: Any, obs_seq: Any, compare: Comparison) -> None:
    given = obs_seq.copy()
    whole = _score(dist, given)
    compare.require(np.array_equal(given, obs_seq, equal_nan=True), "it changed its input")
    compare.require(np.isfinite(whole).all(), "the log-density of an observation is not finite")
    pieces = [_score(dist, piece.copy()).reshape(-1) for piece in np.split(obs_seq, [2, 5])]
    compare.close("the result in pieces", np.concatenate(pieces), whole, "loglikelihood")
    compare.close(
        "the result reversed", _score(dist, obs_seq[::-1].copy())[::-1], whole, "loglikelihood"
    )


def _draws_follow_density(dist: Any, draws: Any, compare: Comparison) -> None:
    """Each range of values gets the share of the draws that the density gives it."""
    values, counts = np.unique(draws, return_counts=True)
    if (values == np.floor(values)).all():
        masses = np.exp(_score(dist, values))
    else:
        edges = np.quantile(draws, np.linspace(0.02, 0.98, 9), method="nearest")
        grid = np.union1d(np.linspace(edges[0], edges[-1], 2000), values)
        density = np.exp(_score(dist, grid))
        areas = np.concatenate([[0], np.cumsum(np.diff(grid) * (density[1:] + density[:-1]) / 2)])
        # A value drawn many times is an atom, as in a zero-inflated distribution.
        atoms = np.isin(grid, values[counts > 3])
        if atoms.any():
            masses, counts = density[atoms], counts[counts > 3]
        else:
            masses, counts = np.diff(np.interp(edges, grid, areas)), np.histogram(draws, edges)[0]
    expected = masses * len(draws)
    pairs = [(counts, expected), (counts.sum(), expected.sum())] if len(counts) < 200 else []
    off = any((abs(n - mean) > 5 * np.sqrt(mean) + 5).any() for n, mean in pairs)
    compare.require(
        not off and masses.sum() <= 1.1,
        f"values with {counts.sum() / len(draws):.2f} of the draws have a probability of "
        f"{masses.sum():.2f}, or it is spread differently; check the constant, and `rand`",
    )


def _fitted(dist: Any, obs_seq: Any, weights: Any) -> Any:
    fitted = copy.deepcopy(dist)
    hk.fit_(fitted, obs_seq.copy(), weights.astype(float))
    return fitted


def _fit_improves(dist: Any, obs_seq: Any, compare: Comparison) -> None:
    def objective(candidate: Any) -> float:
        prior = float(candidate.log_prior()) if hasattr(candidate, "log_prior") else 0.0
        return float(weights @ _score(candidate, obs_seq)) + prior

    # Weights that favour larger values move the optimum well away from the parameters.
    ranks = obs_seq.reshape(len(obs_seq), -1).sum(axis=1).argsort().argsort()
    weights = 0.05 + (ranks / len(ranks)) ** 2
    before, after = objective(dist), objective(_fitted(dist, obs_seq, weights))
    compare.require(after >= before - 1e-8 * abs(before), f"it fell from {before:g} to {after:g}")
    changed = after != before or (obs_seq == obs_seq[0]).all()
    compare.require(changed, "nothing changed; `fit_` must assign the attributes of `self`")


def _weights_are_counts(dist: Any, obs_seq: Any, compare: Comparison) -> None:
    counts = np.random.default_rng(0).integers(1, 5, len(obs_seq))
    repeated = np.repeat(obs_seq, counts, axis=0)
    by_weight = _score(_fitted(dist, obs_seq, counts), obs_seq)
    by_repeat = _score(_fitted(dist, repeated, np.ones(len(repeated))), obs_seq)
    gap = float(abs(by_weight - by_repeat).max())
    compare.require(
        gap < 1e-3, f"a weight of k is not k repeats: log-densities differ by {gap:.2g}"
    )


def _on_other_backends(dist: Any, obs_seq: Any) -> list[Result]:
    expected, results = _score(dist, obs_seq), []
    for configuration in find_configurations(None, None, ["float64"], [True])[0]:
        name = f"{configuration.backend}:{configuration.device}"
        try:
            with configuration.use():
                found = _score(dist, obs_seq)
        except Exception as error:  # code for one library alone still follows the protocol
            results.append(Result(name, "result", NOT_RUN, reason=f"it raises {error!r:.120}"))
            continue
        run = partial(
            Comparison.close, what="it", found=found, expected=expected, kind="loglikelihood"
        )
        results.append(attempt(f"logdensityof on {name}", "result", "float64", run))
    return results


def check_distribution(dist: Any, obs_seq: Any = None) -> Report:
    """Check `logdensityof`, `rand` and `fit_` against the protocol and against each other.

    It runs on the distribution's own draws, or on `obs_seq`, which is needed if there is no `rand`.
    """
    results: list[Result] = []

    def run(name: str, check: Callable[..., None], *arguments: Any, lacking: str = "") -> None:
        if lacking:
            results.append(Result(name.replace(" ", "-"), "result", NOT_RUN, reason=lacking))
        else:
            results.append(attempt(name, "result", "float64", partial(check, dist, *arguments)))

    if not hasattr(dist, "logdensityof"):
        return Report([Result("logdensityof", "result", FAILED, reason="there is no such method")])
    no_rand, no_fit = (
        "" if hasattr(dist, name) else f"it has no {name}" for name in ("rand", "fit_")
    )
    run("rand is seeded", _draws, lacking=no_rand)
    draws = (
        None if no_rand or results[0].status == FAILED else hk.to_numpy(hk.rand(0, dist, N_DRAWS))
    )
    if obs_seq is None and draws is None:
        reason = "there are no draws to check it on; pass obs_seq"
        return Report([*results, Result("logdensityof", "result", FAILED, reason=reason)])
    obs_seq = hk.to_numpy(draws[:400] if obs_seq is None else obs_seq)  # type: ignore[index]

    run("logdensityof scores each step alone", _steps_are_independent, obs_seq)
    scalar = draws is not None and draws.ndim == 1
    run(
        "draws follow the density",
        _draws_follow_density,
        draws,
        lacking="" if scalar else "this needs scalar draws",
    )
    run("fit_ raises the weighted likelihood", _fit_improves, obs_seq, lacking=no_fit)
    run("fit_ takes weights as counts", _weights_are_counts, obs_seq, lacking=no_fit)
    if not Report(results).failures:
        results += _on_other_backends(dist, obs_seq)
    return Report(results)
