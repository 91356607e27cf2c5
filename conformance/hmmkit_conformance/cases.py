"""Reading the reference cases."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

import hmmkit as hk

from .controlled import KnownNoise, SoftmaxRegression

Case = dict[str, Any]
FOLDER = Path(__file__).parent / "cases"
ATTRIBUTES = {"lambda": "lam", "Sigma": "cov"}


def read_cases(folder: str) -> Iterator[tuple[str, Case]]:
    for path in sorted((FOLDER / folder).glob("*.json")):
        yield path.stem, read_case(folder, path.stem)


def read_case(folder: str, name: str) -> Case:
    case: Case = json.loads((FOLDER / folder / f"{name}.json").read_text(encoding="utf-8"))
    return case


def numbers(value: Any) -> Any:
    return np.array(value, dtype=np.float64)  # this also reads "inf" and "nan"


def parameters(dist: Case) -> dict[str, Any]:
    return {ATTRIBUTES.get(name, name): value for name, value in dist.items() if name != "family"}


def build_distribution(dist: Case) -> Any:
    arguments = parameters(dist)
    if "components" in arguments:
        arguments["components"] = [*map(build_distribution, arguments["components"])]
    return getattr(hk, dist["family"])(**arguments)


def _build_controlled(model: Case) -> hk.AbstractHMM:
    if model["kind"] == "controlled":
        return SoftmaxRegression(**{k: numbers(v) for k, v in model.items() if k != "kind"})
    if model["kind"] == "periodic":
        by_phase = [[*map(build_distribution, row)] for row in model["dists_by_phase"]]
        return hk.PeriodicHMM(model["init"], model["trans_by_phase"], by_phase)
    pairs = zip(numbers(model["coeffs"]), model["sigma"])
    dists: list[Any]
    if model["kind"] == "autoregressive":
        dists = [hk.Autoregression(coeffs[:1], coeffs[1], sigma) for coeffs, sigma in pairs]
    else:
        dists = [(hk.LinearRegression if model["fit_sigma"] else KnownNoise)(*p) for p in pairs]
    return hk.ControlledEmissionHMM(model["init"], model["trans"], dists)


def build_model(model: Case, trans_prior: Any = None) -> Any:
    if "dists" not in model:
        return _build_controlled(model)
    dists = [*map(build_distribution, model["dists"])]
    if "pseudocount" in model:
        trans_prior = model["pseudocount"] + 1
    prior = None if trans_prior is None else hk.DirichletPrior(trans_prior)
    trans = csr_array(model["trans"]) if model.get("sparse") else model["trans"]
    return hk.HMM(model["init"], trans, dists, trans_prior=prior)


def build_observations(obs_seq: Any) -> Any:
    if isinstance(obs_seq, dict):
        values, counts = zip(*obs_seq["runs"])
        return np.tile(np.repeat(values, counts), obs_seq["repeat"])
    return [float(step) if isinstance(step, str) else step for step in obs_seq]
