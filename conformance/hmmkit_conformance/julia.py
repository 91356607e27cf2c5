"""Checks against what HiddenMarkovModels.jl returned."""

from collections.abc import Iterator
from functools import partial
from math import inf
from typing import Any

import numpy as np

import hmmkit as hk
from hmmkit.domains import unchecked
from hmmkit.selection import resolve

from .agreement import named_parameters
from .cases import Case, build_model, numbers, read_cases
from .check import DECODING, FITTING, LIKELIHOOD, Check, Comparison
from .probes import e_step, gradient_kind


def _likelihood(case: Case, compare: Comparison) -> None:
    hmm, obs_seq, expected = build_model(case["model"]), case["obs_seq"], case["expected"]
    ends, controls = case["seq_ends"], case.get("control_seq")
    alpha, loglikelihoods = hk.forward(hmm, obs_seq, controls, seq_ends=ends)
    compare.close("alpha", alpha, expected["forward"]["alpha"], "marginals")
    compare.close("forward's logL", loglikelihoods, expected["forward"]["logL"], "loglikelihood")
    total = hk.logdensityof(hmm, obs_seq, controls, seq_ends=ends)
    compare.close("logdensityof", total, expected["logdensityof"], "loglikelihood")
    joint = hk.joint_logdensityof(hmm, obs_seq, case["state_seq"], controls, seq_ends=ends)
    compare.close("the joint", joint, numbers(expected["joint_logdensityof"]), "loglikelihood")
    compare.close("the prior", hk.logdensityof(hmm), expected.get("log_prior", 0), "loglikelihood")


def _decoding(case: Case, compare: Comparison) -> None:
    hmm, obs_seq, expected = build_model(case["model"]), case["obs_seq"], case["expected"]
    ends, smoothed, best = case["seq_ends"], expected["forward_backward"], expected["viterbi"]
    controls = case.get("control_seq")
    gamma, loglikelihoods = hk.forward_backward(hmm, obs_seq, controls, seq_ends=ends)
    compare.close("gamma", gamma, smoothed["gamma"], "marginals")
    compare.close("the smoother's logL", loglikelihoods, smoothed["logL"], "loglikelihood")

    path, scores = hk.viterbi(hmm, obs_seq, controls, seq_ends=ends)
    compare.close("Viterbi's logL", scores, best["logL"], "loglikelihood")
    joint = hk.joint_logdensityof(hmm, obs_seq, path, controls, seq_ends=ends)
    compare.close("the path's score", joint, sum(best["logL"]), "loglikelihood")
    if compare.precision == "float64":
        compare.equal("the path", path, best["path"])

    fb = e_step(hmm, obs_seq, ends, controls)
    compare.close("the counts", fb.transition_counts, expected["transition_counts"], "marginals")
    if "xi" in expected:
        compare.close("xi", fb.xi, expected["xi"], "marginals")


def _fitting(case: Case, compare: Comparison) -> None:
    expected = case["expected"]["baum_welch"]
    options, history = expected["options"], expected["loglikelihood_evolution"]
    if compare.precision == "float32":  # its rounding is coarser than atol
        options = {"atol": -inf, "max_iterations": len(history)}
    guess = build_model(expected["guess"])
    fit = hk.baum_welch(
        guess, case["obs_seq"], case.get("control_seq"), seq_ends=case["seq_ends"], **options
    )
    compare.close("the history", fit.loglikelihood_evolution, history, "fit")
    if compare.precision == "float64":
        converged = bool(np.diff(history)[-1] < options["atol"])
        compare.require(fit.converged == converged, "convergence is misreported")

    _compare_models(fit.hmm, expected["fitted"], compare)


def _compare_models(found: Any, expected: Case, compare: Comparison, kind: str = "fit") -> None:
    with unchecked():  # a gradient is shaped like a model, but is no valid one
        reference = named_parameters(build_model(expected), kind)
    values = named_parameters(found, kind)
    for name, (value, _) in reference.items():
        if not name.startswith("trans_prior"):
            compare.close(name, values[name][0], value, kind)


def _gradient(case: Case, compare: Comparison) -> None:
    hmm, expected = build_model(case["model"]), case["expected"]["gradients"]
    data, ends = (case["obs_seq"], case.get("control_seq")), case["seq_ends"]
    total, gradient = hk.logdensity_and_gradient(hmm, *data, seq_ends=ends)
    compare.close("the total", total, case["expected"]["logdensityof"], "loglikelihood")
    _compare_models(gradient, expected["model"], compare, gradient_kind(hmm))


def _data_gradient(case: Case, compare: Comparison) -> None:
    data = (build_model(case["model"]), case["obs_seq"], case.get("control_seq"))
    found = hk.data_gradients(*data, seq_ends=case["seq_ends"]).obs_seq
    kind = "fit" if resolve().differentiates else "differences"
    compare.close("the gradient", found, case["expected"]["gradients"]["obs_seq"], kind)


def checks() -> Iterator[Check]:
    for name, case in read_cases("julia"):
        if case["schema"] != "case":
            continue
        runs = {LIKELIHOOD: _likelihood, DECODING: _decoding}
        if "baum_welch" in case["expected"]:
            runs[FITTING] = _fitting
        for group, compare in runs.items():
            yield Check(group, f"julia/{name}", partial(compare, case))
        if "gradients" in case["expected"]:
            run = partial(_gradient, case)
            yield Check(LIKELIHOOD, f"julia/{name}-gradient", run)
        if "obs_seq" in case["expected"].get("gradients", ()):
            yield Check(LIKELIHOOD, f"julia/{name}-data-gradient", partial(_data_gradient, case))
