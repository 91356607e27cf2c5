"""A check, and how its results are compared with a reference."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import hmmkit as hk

LIKELIHOOD, DECODING, SAMPLING, FITTING = "log-likelihood", "decoding", "sampling", "baum-welch"
GRADIENT_FITTING, STICK_BREAKING = "gradient-fitting", "stick-breaking"
GROUPS = (LIKELIHOOD, DECODING, SAMPLING, FITTING, GRADIENT_FITTING, STICK_BREAKING)
PRECISIONS = ("float64", "float32")

# The largest |difference| / max(1, |value|) that still counts as identical.
TOLERANCES = {
    "loglikelihood": {"float64": 1e-10, "float32": 1e-5},
    "marginals": {"float64": 1e-10, "float32": 1e-4},
    "fit": {"float64": 1e-8, "float32": 1e-3},
    "optimum": {"float64": 1e-6},
    "differences": {"float64": 1e-6, "float32": 1e-3},
    "exact": {"float64": 0.0, "float32": 0.0},
}

Values = dict[str, tuple[Any, str]]  # name: the value, and its kind of tolerance


def differences(found: Any, expected: Any) -> Any:
    """Entry by entry. Equal infinities differ by 0, and a NaN or another shape by infinity."""
    found, expected = (np.asarray(hk.to_numpy(x), dtype=np.float64) for x in (found, expected))
    if found.shape != expected.shape:
        return np.full(expected.shape, np.inf)
    with np.errstate(invalid="ignore"):
        gaps = np.where(found == expected, 0, abs(found - expected))
    return np.where(np.isnan(gaps), np.inf, gaps)


def size_of(expected: Any) -> Any:
    return np.nan_to_num(abs(np.asarray(hk.to_numpy(expected), dtype=np.float64)), posinf=0)


class Comparison:
    """Collects one check's largest error and its failures."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        self.error: float | None = None
        self.failures: list[str] = []

    def require(self, holds: Any, failure: str) -> None:
        if not holds:
            self.failures.append(failure)

    def note(self, gaps: Any, expected: Any) -> float:
        error = float((gaps / np.maximum(1, size_of(expected))).max(initial=0))
        self.error = max(self.error or 0.0, error)
        return error

    def close(self, what: str, found: Any, expected: Any, kind: str) -> None:
        tolerance = TOLERANCES[kind][self.precision]
        error = self.note(differences(found, expected), expected)
        self.require(error <= tolerance, f"{what} is off by {error:.2g}, over {tolerance:g}")

    def all_close(self, found: Values, expected: Values) -> None:
        """Where the two were computed by different methods, the coarser sets the tolerance."""
        for name, (value, kind) in expected.items():
            if name not in found:
                self.failures.append(f"{name} is missing")
                continue
            kind = max(kind, found[name][1], key=lambda kind: TOLERANCES[kind][self.precision])
            self.close(name, found[name][0], value, kind)

    def within(self, what: str, found: Any, expected: Any, bound: float) -> None:
        gaps = differences(found, expected)
        self.note(gaps, expected)
        self.require(gaps.max() <= bound, f"{what} is off by {gaps.max():.2g}, over {bound:.2g}")

    def equal(self, what: str, found: Any, expected: Any) -> None:
        self.require(not differences(found, expected).any(), f"{what} differs")


class Check(NamedTuple):
    group: str
    name: str
    run: Callable[[Comparison], None]
    precisions: tuple[str, ...] = PRECISIONS
    omitted: str = ""  # what it leaves out with kernels off, for the report to say

    @property
    def title(self) -> str:
        return f"{self.group} {self.name}"
