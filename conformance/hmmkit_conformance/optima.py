"""Gradient fits against the optima that EM converges to, by closed forms, on NumPy."""

from collections.abc import Iterator
from functools import cache, partial
from math import inf, nan
from typing import Any, ClassVar

import hmmkit as hk
from hmmkit.selection import Choice, chosen

from .agreement import example_inputs, named_parameters
from .check import GRADIENT_FITTING, Check, Comparison, Values
from .voting import cross_check

FAMILIES = ("poisson", "gamma", "diag", "mvnormal", "categorical")


class DensityOnly:
    constraints: ClassVar[dict[str, str]] = {"lam": "positive"}

    def __init__(self, lam: Any) -> None:
        self.lam = lam

    def logdensityof(self, obs_seq: Any) -> Any:
        return hk.logdensityof(hk.Poisson(self.lam), obs_seq)


@cache
def _example(name: str, stationary: bool = False) -> tuple[hk.HMM, Any]:
    """A prior and plenty of data keep the optimum single, and off the boundary."""
    trans = [[0.9, 0.1, 0.0], [0.05, 0.9, 0.05], [0.05, 0.05, 0.9]]
    init, dists = "stationary" if stationary else [1, 0, 0], example_inputs(name).hmm.dists
    hmm = hk.HMM(init, trans, dists, trans_prior=hk.DirichletPrior(2))
    with hk.use_backend("numpy", dtype="float64"):
        obs_seq = hk.rand(0, hmm, 380).obs_seq
    obs_seq = obs_seq.astype(float)
    obs_seq.flat[::11] = nan
    return hmm, obs_seq


@cache
def _by_em(name: str, stationary: bool, choice: Choice | None) -> hk.Fit:
    """`choice` is the one in use, so that each engine's fit is remembered apart."""
    return hk.baum_welch(*_example(name, stationary), atol=-inf, max_iterations=200)


def _optimum(fit: hk.Fit, precision: str) -> Values:
    objective: Values = {"the objective": (fit.loglikelihood_evolution[-1], "loglikelihood")}
    if precision == "float32":  # its objective is too coarse to place the optimum
        return objective
    return objective | named_parameters(fit.hmm, "optimum")


def _whole_model(name: str, stationary: bool, method: str, compare: Comparison) -> None:
    def by_em() -> Values:
        return _optimum(_by_em(name, stationary, chosen()), compare.precision)

    fit = hk.fit_gradient(*_example(name, stationary), method=method)
    compare.require(fit.converged, "it did not converge")
    cross_check(by_em, compare, found=_optimum(fit, compare.precision))


def _density_only(compare: Comparison) -> None:
    hmm, obs_seq, _, seq_ends = example_inputs("poisson")
    own = hk.HMM(hmm.init, hmm.trans, [DensityOnly(dist.lam) for dist in hmm.dists])
    found, expected = (
        hk.baum_welch(guess, obs_seq, seq_ends=seq_ends, atol=-inf, max_iterations=3)
        for guess in (own, hmm)
    )
    compare.close("the history", found[1], expected[1], "fit")
    for i, (dist, exact) in enumerate(zip(found.hmm.dists, expected.hmm.dists)):
        compare.close(f"dists[{i}].lam", dist.lam, exact.lam, "differences")


def checks() -> Iterator[Check]:
    for name in FAMILIES:
        yield Check(
            GRADIENT_FITTING, f"against-em/{name}", partial(_whole_model, name, False, "bfgs")
        )
    stationary = partial(_whole_model, "poisson", True, "bfgs")
    yield Check(GRADIENT_FITTING, "against-em/stationary", stationary)
    yield Check(
        GRADIENT_FITTING, "against-em/lbfgs", partial(_whole_model, "gamma", False, "lbfgs")
    )
    yield Check(GRADIENT_FITTING, "against-em/density-only", _density_only)
