"""HiddenMarkovModels.jl's tutorial on gradient descent, and the random streams behind its data."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

import hmmkit as hk

from .cases import Case, build_model, read_case
from .check import GRADIENT_FITTING, SAMPLING, Check, Comparison

DOUBLE = ("float64",)


def _log_normal(x: Any, mu: Any, logsigma: Any) -> Any:
    z = (x - mu) * hk.namespace(x, logsigma).exp(-logsigma)
    return -0.5 * z * z - (logsigma + math.log(2 * math.pi) / 2)


class NormalModel:
    def __init__(self, mu: Any, logsigma: Any) -> None:
        self.mu, self.logsigma = mu, logsigma

    def logdensityof(self, obs_seq: Any) -> Any:
        return _log_normal(obs_seq, self.mu, self.logsigma)

    def rand(self, rng: Any, n: int) -> Any:
        return float(self.mu) + math.exp(self.logsigma) * rng.standard_normal(n)

    def fit_(self, obs_seq: Any, weights: Any) -> None:
        def loss(params: Any) -> Any:
            mu, logsigma = params["mu"], params["logsigma"]
            priors = -((mu / 10) ** 2) / 2 - (logsigma / 0.5) ** 2 / 2
            return -weights @ _log_normal(obs_seq, mu, logsigma) - priors

        best = hk.minimize(loss, {"mu": self.mu, "logsigma": self.logsigma})
        self.mu, self.logsigma = best["mu"], best["logsigma"]


@cache
def tutorial() -> Case:
    return read_case("julia", "tutorial")


def tutorial_model(name: str) -> hk.HMM:
    numbers = tutorial()[name]
    dists = [NormalModel(*pair) for pair in zip(numbers["mu"], numbers["logsigma"])]
    return hk.HMM(numbers["init"], numbers["trans"], dists)


def from_logits(params: dict[str, Any]) -> hk.HMM:
    xp = hk.namespace(params)

    def softmax(logits: Any) -> Any:
        weights = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
        return weights / xp.sum(weights, axis=-1, keepdims=True)

    dists = [
        NormalModel(*pair) for pair in zip(*map(xp.unstack, (params["mu"], params["logsigma"])))
    ]
    return hk.HMM(softmax(params["init_logits"]), softmax(params["trans_logits"]), dists)


def _compare(hmm: Any, expected: Case, bound: float, compare: Comparison) -> None:
    for name in ("init", "trans"):
        compare.within(name, getattr(hmm, name), expected[name], bound)
    for name in ("mu", "logsigma"):
        found = [float(getattr(dist, name)) for dist in hmm.dists]
        compare.within(name, found, expected[name], bound)


def _data(compare: Comparison) -> None:
    state_seq, obs_seq = hk.rand(hk.StableRNG(42), tutorial_model("truth"), 10_000)
    compare.equal("the states", state_seq, tutorial()["state_seq"])
    compare.within("the observations", obs_seq, tutorial()["obs_seq"], 1e-14)


def _inside_em(compare: Comparison) -> None:
    printed = tutorial()["printed"]
    hmm, history = hk.baum_welch(tutorial_model("guess"), tutorial()["obs_seq"])
    expected = printed["loglikelihood_evolution"]
    compare.within("the history", history, expected, 1e-9 * abs(expected[-1]))
    _compare(hmm, printed["em"], 1e-7, compare)


def _compare_direct(fit: hk.Fit, compare: Comparison) -> None:
    expected = tutorial()["printed"]["direct"]
    compare.require(fit.converged, "it did not converge")
    compare.within("the log-likelihood", fit.loglikelihood, expected["loglikelihood"], 1e-6)
    _compare(fit.hmm, expected, 1e-5, compare)


def _whole_model(compare: Comparison) -> None:
    _compare_direct(hk.fit_gradient(tutorial_model("guess"), tutorial()["obs_seq"]), compare)


def _own_parameters(compare: Comparison) -> None:
    start = tutorial()["direct_start"]["parameters"]
    _compare_direct(hk.fit_parameters(from_logits, start, tutorial()["obs_seq"]), compare)


def _streams(compare: Comparison) -> None:
    case = read_case("julia", "stable_rng")
    for stream in case["streams"]:
        words, uniforms, integers, normals = (hk.StableRNG(int(stream["seed"])) for _ in range(4))
        found = [str(words.random_raw()) for _ in stream["uint64"]]
        compare.require(found == stream["uint64"], "the words differ")
        compare.equal("the uniforms", uniforms.random(len(stream["float64"])), stream["float64"])
        expected = stream["range_100_200"]
        compare.equal("the integers", integers.integers(100, 201, len(expected)), expected)
        compare.equal("the normals", normals.standard_normal(len(stream["randn"])), stream["randn"])
        compare.require(
            str(normals.random_raw()) == stream["uint64_after_randn"], "words were lost"
        )
    for sample in case["samples"]:
        rng = hk.StableRNG(int(sample["seed"]))
        state_seq, obs_seq = hk.rand(rng, build_model(sample["model"]), len(sample["state_seq"]))
        compare.equal("the states", state_seq, sample["state_seq"])
        compare.within("the observations", obs_seq, np.array(sample["obs_seq"]), 1e-14)
        compare.require(str(rng.random_raw()) == sample["uint64_after"], "words were lost")


def checks() -> Iterator[Check]:
    yield Check(SAMPLING, "julia/stable_rng", _streams, DOUBLE)
    yield Check(SAMPLING, "julia/tutorial-data", _data, DOUBLE)
    yield Check(GRADIENT_FITTING, "julia/tutorial-inside-em", _inside_em, DOUBLE)
    yield Check(GRADIENT_FITTING, "julia/tutorial-whole-model", _whole_model, DOUBLE)
    yield Check(GRADIENT_FITTING, "julia/tutorial-own-parameters", _own_parameters, DOUBLE)
