"""Reading the reference cases."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import hmmkit as hk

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


def missing_feature(model: Case) -> str:
    if model.get("kind", "hmm") not in ("hmm", "dirichlet_prior"):
        return "models with controls"
    return ""


def parameters(dist: Case) -> dict[str, Any]:
    return {ATTRIBUTES.get(name, name): value for name, value in dist.items() if name != "family"}


def build_distribution(dist: Case) -> Any:
    arguments = parameters(dist)
    if "components" in arguments:
        arguments["components"] = [*map(build_distribution, arguments["components"])]
    return getattr(hk, dist["family"])(**arguments)


def build_model(model: Case, trans_prior: Any = None) -> hk.HMM:
    dists = [*map(build_distribution, model["dists"])]
    if "pseudocount" in model:
        trans_prior = model["pseudocount"] + 1
    prior = None if trans_prior is None else hk.DirichletPrior(trans_prior)
    return hk.HMM(model["init"], model["trans"], dists, trans_prior=prior)


def build_observations(obs_seq: Any) -> Any:
    if isinstance(obs_seq, dict):
        values, counts = zip(*obs_seq["runs"])
        return np.tile(np.repeat(values, counts), obs_seq["repeat"])
    return [float(step) if isinstance(step, str) else step for step in obs_seq]
