"""One backend against another, on the same model and data."""

import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from math import inf
from typing import Any, NamedTuple

import numpy as np

import hmmkit as hk
from hmmkit import tree

from .check import DECODING, FITTING, LIKELIHOOD, SAMPLING, Check, Comparison, Values
from .probes import gradient_kind
from .textbook import audit
from .voting import cross_check

ITERATIONS = 4


class Inputs(NamedTuple):
    hmm: Any
    obs_seq: Any
    control_seq: Any = None
    seq_ends: Any = None


def _apply(call: Callable[..., Any], inputs: Inputs, **options: Any) -> Any:
    return call(*inputs[:3], seq_ends=inputs.seq_ends, **options)


def named_parameters(model: Any, kind: str) -> Values:
    leaves, structure = tree.flatten(model)
    return {name: (leaf, kind) for name, leaf in zip(tree.leaf_names(structure), leaves)}


def _marginals(call: Callable[..., Any], inputs: Inputs) -> Values:
    marginals, loglikelihoods = _apply(call, inputs)
    return {"the marginals": (marginals, "marginals"), "logL": (loglikelihoods, "loglikelihood")}


def _viterbi(inputs: Inputs) -> Values:
    """Paths that tie to rounding may differ, so each is compared through its score."""
    path, scores = _apply(hk.viterbi, inputs)
    hmm, obs_seq, control_seq, seq_ends = inputs
    joint = hk.joint_logdensityof(hmm, obs_seq, path, control_seq, seq_ends=seq_ends)
    return {"logL": (scores, "loglikelihood"), "the path's score": (joint, "loglikelihood")}


def _gradient(inputs: Inputs) -> Values:
    gradient = _apply(hk.logdensity_and_gradient, inputs).gradient
    return named_parameters(gradient, gradient_kind(inputs.hmm))


def _baum_welch(inputs: Inputs) -> Values:
    with warnings.catch_warnings(action="ignore", category=hk.FitWarning):
        options = {"atol": -inf, "max_iterations": ITERATIONS, "loglikelihood_increasing": False}
        hmm, history = _apply(hk.baum_welch, inputs, **options)
    return {"the history": (history, "fit")} | named_parameters(hmm, "fit")


CALLS: dict[str, Callable[[Inputs], Values]] = {
    "logdensityof": lambda inputs: {
        "the total": (_apply(hk.logdensityof, inputs), "loglikelihood")
    },
    "forward": partial(_marginals, hk.forward),
    "forward_backward": partial(_marginals, hk.forward_backward),
    "viterbi": _viterbi,
    "logdensity_and_gradient": _gradient,
    "baum_welch": _baum_welch,
}


def cross_check_call(call: str, inputs: Inputs, compare: Comparison) -> None:
    cross_check(partial(CALLS[call], inputs), compare, partial(audit, call, inputs))


class Laplace:
    """A distribution as a user would write it; its update keeps the centre."""

    def __init__(self, mu: Any, theta: Any) -> None:
        self.mu, self.theta = mu, theta

    def logdensityof(self, obs_seq: Any) -> Any:
        xp = hk.namespace(obs_seq)
        return -xp.abs(obs_seq - self.mu) / self.theta - xp.log(2 * self.theta)

    def rand(self, rng: Any, n: int) -> Any:
        return rng.laplace(float(self.mu), float(self.theta), n)

    def fit_(self, obs_seq: Any, weights: Any) -> None:
        xp = hk.namespace(obs_seq)
        self.theta = xp.sum(weights * xp.abs(obs_seq - self.mu)) / xp.sum(weights)


def _models() -> dict[str, hk.HMM]:
    cov = np.array([[1.0, 0.5, 0.2], [0.5, 2.0, -0.3], [0.2, -0.3, 1.5]])
    families: dict[str, list[Any]] = {
        "categorical": [hk.Categorical(p) for p in (0.1 + 0.7 * np.eye(3)).tolist()],
        "poisson": [hk.Poisson(lam) for lam in (0.5, 4, 30)],
        "gamma": [hk.Gamma(alpha, 2) for alpha in (0.7, 3, 20)],
        "diag": [hk.DiagNormal([m, -m, 0], [1, 2, 3]) for m in (0, 2, 4)],
        "mvnormal": [hk.MvNormal([m, -m, 0], cov * (1 + m)) for m in (0, 2, 4)],
        "own-and-normal": [Laplace(0.0, 1.0), hk.Normal(3, 1), Laplace(6.0, 0.5)],
    }
    trans = [[0.8, 0.2, 0.0], [0.1, 0.7, 0.2], [0.2, 0.1, 0.7]]
    return {name: hk.HMM([0.5, 0.3, 0.2], trans, dists) for name, dists in families.items()}


@cache
def example_inputs(name: str) -> Inputs:
    hmm = _models()[name]
    with hk.use_backend("numpy", dtype="float64", kernels=False):
        obs_seq = hk.rand(0, hmm, 180).obs_seq
    missing = np.random.default_rng(0).random(obs_seq.shape) < 0.15
    return Inputs(hmm, np.where(missing, np.nan, obs_seq), None, [1, 70, 72, 180])


def _against_numpy(name: str, calls: tuple[str, ...], compare: Comparison) -> None:
    for call in calls:
        cross_check_call(call, example_inputs(name), compare)


def _draws(name: str) -> Values:
    state_seq, obs_seq = hk.rand(7, _models()[name], 300)
    return {"a state": (state_seq, "exact"), "an observation": (obs_seq, "loglikelihood")}


def _own_arrays(compare: Comparison) -> None:
    hmm, obs_seq, _, seq_ends = example_inputs("poisson")
    xp, fit = hk.namespace(), hk.baum_welch(hmm, obs_seq, seq_ends=seq_ends, max_iterations=1)
    alpha, loglikelihoods = hk.forward(hmm, obs_seq, seq_ends=seq_ends)
    for result in (alpha, loglikelihoods, hk.logdensityof(hmm, obs_seq), fit.hmm.trans, fit[1]):
        compare.require(hk.namespace(result) is xp, f"a result is a {type(result).__name__}")
        compare.require(result.dtype == getattr(xp, compare.precision), f"it is {result.dtype}")


def checks() -> Iterator[Check]:
    calls = {
        LIKELIHOOD: ("logdensityof", "forward", "logdensity_and_gradient"),
        DECODING: ("forward_backward", "viterbi"),
        FITTING: ("baum_welch",),
    }
    yield Check(LIKELIHOOD, "arrays/own-type-and-dtype", _own_arrays)
    for name in _models():
        yield Check(SAMPLING, f"against-numpy/{name}", partial(cross_check, partial(_draws, name)))
        for group, members in calls.items():
            yield Check(group, f"against-numpy/{name}", partial(_against_numpy, name, members))
