"""Checks on the inputs that HMM libraries commonly get wrong, all with default settings."""

import re
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import hmmkit as hk
from hmmkit.selection import resolve

from .cases import ATTRIBUTES, Case, build_model, build_observations, numbers, read_cases
from .check import DECODING, FITTING, LIKELIHOOD, SAMPLING, Check, Comparison, differences, size_of

Results = dict[str, Any]

# Each search makes thousands of E-steps, and further seeds try the search, not the recursions.
PORTABLE_SEEDS = 2


def _logdensity(case: Case, hmm: hk.HMM, obs_seq: Any, ends: Any) -> Results:
    return {"logL": [float(hk.logdensityof(hmm, obs_seq, seq_ends=ends))]}


def _inference(call: Any, name: str, case: Case, hmm: hk.HMM, obs_seq: Any, ends: Any) -> Results:
    return dict(zip((name, "logL"), call(hmm, obs_seq, seq_ends=ends)))


def _gradient(case: Case, hmm: hk.HMM, obs_seq: Any, ends: Any) -> Results:
    total, gradient = hk.logdensity_and_gradient(hmm, obs_seq, seq_ends=ends)
    slopes = {
        f"grad_{name}": [
            float(getattr(dist, ATTRIBUTES.get(name, name))) for dist in gradient.dists
        ]
        for name in case["model"]["dists"][0].keys() & {"mu", "lambda"}
    }
    return slopes | {"logL": [float(total)]}


def _baum_welch(case: Case, hmm: hk.HMM, obs_seq: Any, ends: Any) -> Results:
    limit = case["options"]["max_iterations"]
    with warnings.catch_warnings(action="ignore", category=hk.FitWarning):
        fit = hk.baum_welch(hmm, obs_seq, seq_ends=ends, max_iterations=limit)
    results = {"fit": fit, "init": fit.hmm.init, "trans": fit.hmm.trans}
    for name in fit.hmm.dists[0].domains:
        results[name] = np.array([hk.to_numpy(getattr(dist, name)) for dist in fit.hmm.dists])
    return results | {"rescored": float(hk.logdensityof(fit.hmm, obs_seq, seq_ends=ends))}


def _fit_from_data(case: Case, hmm: hk.HMM, obs_seq: Any, ends: Any) -> Results:
    family, seeds = type(hmm.dists[0]), case["options"]["seeds"]
    seeds = seeds if resolve().kernels else seeds[:PORTABLE_SEEDS]
    fits = [hk.fit_hmm(obs_seq, len(hmm), family, seq_ends=ends, rng=seed) for seed in seeds]
    scores = [float(hk.logdensityof(fit.hmm, obs_seq, seq_ends=ends)) for fit in fits]
    means = [[float(dist.mu) for dist in fit.hmm.dists] for fit in fits]
    return {"fit": fits[int(np.argmin(scores))], "rescored": min(scores), "means": means}


def _sample(case: Case, hmm: hk.HMM, obs_seq: Any, ends: Any) -> Results:
    (seed,), n_states = case["options"]["seeds"], len(hmm)
    states, draws = map(hk.to_numpy, hk.rand(seed, hmm, case["options"]["length"]))
    moves = np.zeros((n_states, n_states))
    np.add.at(moves, (states[:-1], states[1:]), 1)
    return {
        "mu": [draws[states == i].mean() for i in range(n_states)],
        "sigma": [draws[states == i].std() for i in range(n_states)],
        "init": np.eye(n_states)[states[0]],
        "trans": moves / moves.sum(axis=1, keepdims=True),
    }


TASKS: dict[str, tuple[str, Callable[..., Results]]] = {
    "logdensity": (LIKELIHOOD, _logdensity),
    "gradient": (LIKELIHOOD, _gradient),
    "forward": (LIKELIHOOD, partial(_inference, hk.forward, "filtered")),
    "forward_backward": (DECODING, partial(_inference, hk.forward_backward, "marginals")),
    "viterbi": (DECODING, partial(_inference, hk.viterbi, "path")),
    "baum_welch": (FITTING, _baum_welch),
    "fit_from_data": (FITTING, _fit_from_data),
    "sample": (SAMPLING, _sample),
}


def _perform(case: Case) -> Results:
    hmm = build_model(case["model"], case["options"].get("trans_prior"))
    obs_seq = build_observations(case["obs_seq"])
    return TASKS[case["task"]][1](case, hmm, obs_seq, case.get("seq_ends"))


def _has_property(name: str, bound: Any, case: Case, results: Results) -> Any:
    match name:
        case "valid_model":
            return hk.valid_hmm(results["fit"].hmm) and np.isfinite(results["rescored"])
        case "min_spread" if "cov" in results:
            return np.linalg.eigvalsh(results["cov"]).min() >= bound**2
        case "min_spread":
            return results["sigma"].min() >= bound
        case "zeros_preserved":
            pairs = [(results[key], numbers(case["model"][key])) for key in ("init", "trans")]
            return not any(hk.to_numpy(after)[before == 0].any() for after, before in pairs)
        case "history_max_drop":
            return np.diff(hk.to_numpy(results["fit"].loglikelihood_evolution)).min() >= -bound
        case "min_logL":
            return results["rescored"] >= bound
        case "same_means_across_seeds":
            return np.ptp(results["means"], axis=0).max() <= bound
        case "converged":
            return results["fit"].converged == bound
        case "max_extra_memory_mb":  # as Python sees it, which covers NumPy's arrays
            tracemalloc.start()
            try:
                _perform(case)
                return tracemalloc.get_traced_memory()[1] <= bound * 1e6
            finally:
                tracemalloc.stop()
    raise KeyError(name)


def _names(message: str, word: str) -> bool:
    pattern = rf"(?<![\d.-]){word}(?!\d|\.\d)" if word.lstrip("-").isdigit() else re.escape(word)
    return re.search(pattern, message, re.IGNORECASE) is not None


def _run(case: Case, compare: Comparison) -> None:
    expected = case["expected"]
    if "error" in expected:
        try:
            _perform(case)
        except ValueError as error:
            for words in expected["error"]["must_name"]:
                named = any(_names(str(error), word) for word in words)
                compare.require(named, f"the error names none of {words}: {error}")
        else:
            compare.require(False, "no error was raised")
        return

    results = _perform(case)
    for name, target in expected.get("values", {}).items():
        found, value = hk.to_numpy(results[ATTRIBUTES.get(name, name)]), numbers(target["value"])
        compare.require(not np.isnan(found).any(), f"{name} holds NaN")
        gaps = differences(found[target.get("at", slice(None))], value)
        compare.note(gaps, value)
        close = (gaps <= target["atol"] + target["rtol"] * size_of(value)).all()
        compare.require(close, f"{name} is off by {gaps.max():.2g}")
    for name, bound in expected.get("properties", {}).items():
        compare.require(_has_property(name, bound, case, results), f"{name} does not hold")


def checks() -> Iterator[Check]:
    for name, case in read_cases("hard"):
        group, omitted = TASKS[case["task"]][0], ""
        if case["task"] == "fit_from_data":
            omitted = f"with kernels off, the seeds after the first {PORTABLE_SEEDS}"
        yield Check(group, f"hard/{name}", partial(_run, case), (case["dtype"],), omitted)
