"""Estimates with standard errors and intervals, and information criteria."""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from .. import tree
from ..backend import Array
from ..data import Sequences
from ..device_fitting import posterior_of
from ..differences import joined
from ..domains import position
from ..e_step import score
from ..errors import gathering_notices
from ..fit import Fit
from ..formatting import tabulate
from ..gradient_fitting import describe_model, with_known_states
from ..models import initialization
from ..optimization.driver import landscape_of
from ..optimization.parameters import Parameters
from ..posterior import Posterior
from ..problem import pose
from ..quoting import quote
from ..registry import public, to_numpy
from ..selection import running_on
from .collinearity import n_repeated
from .information import Curvature, curvature

MAX_PARAMETERS = 3000
SCALES = ("real", "log", "logit")


class Row(NamedTuple):
    name: str
    estimate: float
    se: float  # NaN, like the interval, where there is a note
    lower: float
    upper: float
    note: str  # "fixed", "boundary", "unidentified" or ""


def _interval(value: float, se: float, scale: str, level: float) -> tuple[float, float]:
    """Symmetric on a scale where the value is unbounded, so that it stays within its range."""
    half = NormalDist().inv_cdf((1 + level) / 2) * se * np.array([-1, 1])
    with np.errstate(all="ignore"):
        ends = value + half
        if scale == "log":
            ends = value * np.exp(half / value)
        elif scale == "logit":
            ends = 1 / (1 + (1 - value) / value * np.exp(-half / (value * (1 - value))))
    return float(ends[0]), float(ends[1])


class Summary:
    """`rows` has one for each number in the model, and `summary[name]` finds it."""

    def __init__(self, parameters: Parameters, found: Curvature, level: float) -> None:
        self._parameters, self._found, self.level = parameters, found, level
        self.rows: list[Row] = []
        self.loglikelihood = self.aic = self.bic = np.nan
        self.n_parameters = self.n_observations = 0

    def _rows(
        self, function: Callable[..., Array], names: Sequence[str], scales: Sequence[str]
    ) -> list[Row]:
        """By the delta method, for a function of the free arrays."""
        parameters, (steps, at_limit, root, flat) = self._parameters, self._found
        x, center = parameters.start, function(*parameters.values(parameters.start))
        slopes = np.zeros((len(center), len(x)))
        for k, move in enumerate(np.diag(steps)):
            below, above = (function(*parameters.values(x + sign * move)) for sign in (-1, 1))
            moves = above != below  # an infinite value may be fixed
            slopes[moves, k] = (above[moves] - below[moves]) / (2 * steps[k])
        errors, doubts = (np.linalg.norm(slopes @ basis, axis=1) for basis in (root, flat))
        rows = []
        for name, scale, value, se, doubt, own in zip(
            names, scales, center, errors, doubts, slopes
        ):
            # On its own unbounded scale, a value at a limit moves as much as the number behind it.
            unit = {"log": value, "logit": value * (1 - value)}.get(scale, 1.0)
            limited = at_limit.any() and abs(own[at_limit]).sum() > 0.4 * abs(unit)
            note = "boundary" if limited else "unidentified" if doubt > 1e-3 * se else ""
            note = note or ("" if se > 0 else "boundary" if own.any() else "fixed")
            se = np.nan if note else float(se)
            rows.append(Row(name, float(value), se, *_interval(value, se, scale, self.level), note))
        return rows

    def derive(self, function: Callable[[Any], Any], scale: str = "real") -> Row | list[Row]:
        """For a number, or an array, that `function` computes from the model or the `params`.

        The interval is symmetric on the `scale` "real", "log" or "logit".
        """
        if scale not in SCALES:
            raise ValueError(f"scale must be one of {SCALES}, not {quote(scale)}.")

        def numbers(*values: Array) -> Array:
            return np.array(to_numpy(function(self._parameters.build(*values))), dtype=float)

        shape = numbers(*self._parameters.values(self._parameters.start)).shape
        names = [position("value", index) for index in np.ndindex(shape)]
        rows = self._rows(lambda *values: numbers(*values).ravel(), names, [scale] * len(names))
        return rows if shape else rows[0]

    def __getitem__(self, name: str) -> Row:
        for row in self.rows:
            if row.name.replace(" ", "") == name.replace(" ", ""):
                return row
        raise KeyError(
            f"There is no row {quote(name)}; they are named like {self.rows[-1].name!r}."
        )

    def __repr__(self) -> str:
        heads = ("", "estimate", "se", f"lower {self.level:.4g}", f"upper {self.level:.4g}", "")
        return (
            f"{tabulate(heads, self.rows, '{:.5g}')}\n\n"
            f"log-likelihood {self.loglikelihood:.4f}, AIC {self.aic:.3f}, BIC {self.bic:.3f}, "
            f"from {self.n_parameters} parameters and {self.n_observations} observations"
        )


def information_criteria(
    fit: Fit, loglikelihood: float, data: Sequences
) -> tuple[int, int, float, float]:
    """The numbers of parameters and of observed steps, then AIC and BIC."""
    absent, count = data.whole.absent, fit.n_parameters - n_repeated(fit, data)
    n_seen = data.n_steps - (0 if absent is None else int(to_numpy(absent).sum()))
    deviance = -2 * loglikelihood
    return count, n_seen, deviance + 2 * count, deviance + count * float(np.log(max(n_seen, 1)))


def _listed(summary: Summary, parameters: Parameters, guess: Parameters) -> list[Row]:
    names, scales, reached = [], [], []
    at_first = dict(zip(guess.free, guess.maps))
    patterns = [*tree.patterns(parameters.structure)]
    for k, mapping in zip(parameters.free, parameters.maps):
        path, pattern, shape = parameters.names[k], patterns[k], mapping.free.shape
        indices = zip(pattern.sources, pattern.targets) if pattern else np.ndindex(shape)
        names += [position(path.removesuffix(".values") if pattern else path, i) for i in indices]
        scales += np.broadcast_to(mapping.scale, shape).ravel().tolist()
        first = at_first.get(k, mapping)
        ends = (mapping.value == 0) | (abs(mapping.value - 1) < 1e-9)
        reached += np.ravel(ends & first.free & (first.value != mapping.value)).tolist()
    rows = summary._rows(lambda *values: joined(values), names, scales)
    # Exact zeros and ones cannot move, but those that a fit reached were not fixed.
    return [
        row._replace(note="boundary") if at_end and row.note == "fixed" else row
        for row, at_end in zip(rows, reached)
    ]


@public
def summary(
    fit: Any,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    state_seq: Any = None,
    max_duration: int | None = None,
    build: Callable[[Any], Any] | None = None,
    level: float = 0.95,
) -> Summary:
    """Estimates, standard errors and intervals from the observed information, with AIC and BIC.

    Pass the data as they were fitted, and for `fit_parameters` the same `build`. A model will do
    in place of a fit; its zeros then count as fixed.
    """
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {quote(level)}.")
    fit = fit if isinstance(fit, Fit) else Fit(fit, None, True, None, guess=fit)
    if (fit.params is None) != (build is None):
        raise TypeError("build is needed for a fit from fit_parameters, and for no other.")
    with gathering_notices():
        backend = pose(fit.hmm, obs_seq, control_seq, seq_ends).backend
        if backend.within_reach("float64") == "float64":
            backend = backend.in_doubles()
        with running_on(backend), backend.computing():
            hmm = tree.map_leaves(backend.detached, fit.hmm)
            problem = pose(hmm, obs_seq, control_seq, seq_ends, max_duration, backend=backend)
            with_known_states(problem, state_seq)
            with backend.untracked()():
                score(problem)  # which names the step, if these data do not suit the model
            if build is None:
                parameters = describe_model(hmm, problem, fit.restrictions)
                posterior = posterior_of(problem.model, parameters.build, parameters.free)
            else:
                parameters = Parameters(fit.params, restrictions=fit.restrictions)
                posterior = Posterior(
                    backend, lambda *v: build(backend.adopt_all(parameters.build(*v)))
                )
            if len(parameters.start) > MAX_PARAMETERS:
                raise ValueError(
                    f"The model has {len(parameters.start)} free numbers, and standard errors are "
                    f"computed for at most {MAX_PARAMETERS}. fit.n_parameters gives their count."
                )
            data = problem.data
            landscape = landscape_of(
                parameters, *posterior.losses(data), backend.precision, data.n_steps
            )
            made = Summary(parameters, curvature(parameters, landscape), level)
            made.rows = _listed(made, parameters, fit.parameters)
            if build is None and isinstance(getattr(hmm, "init", None), str):
                derived: Any = made.derive(initialization, "logit")
                made.rows[:0] = [row._replace(name=f"init[{i}]") for i, row in enumerate(derived)]
            made.loglikelihood = posterior.value(parameters.values(parameters.start), data, 0.0)
    made.n_parameters, made.n_observations, made.aic, made.bic = information_criteria(
        fit, made.loglikelihood, data
    )
    return made
