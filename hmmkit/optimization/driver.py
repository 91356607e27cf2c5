"""The one optimiser driver, and `minimize` for any function of parameters."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .. import tree
from ..backend import Array, Arrays, Backend
from ..data import as_count
from ..errors import gathering_notices, notify
from ..quoting import quote
from ..registry import public, to_numpy
from ..selection import resolve
from .adam import adam
from .landscape import MAX_PROBED, Landscape, Minimum
from .parameters import Parameters, as_floats, with_declared_floats
from .quasi_newton import quasi_newton

METHODS = ("auto", "bfgs", "lbfgs", "adam")
MAX_DIFFERENCED = 100_000  # numbers; without autodiff, a gradient takes two calls for each


class Options(NamedTuple):
    method: str = "auto"
    max_iterations: int = 1000
    learning_rate: float = 0.05

    def checked(self) -> "Options":
        method = str(self.method).lower().replace("-", "").replace("lbfgsb", "lbfgs")
        if method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}, not {quote(self.method)}.")
        if not isinstance(self.learning_rate, Real) or not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive, not {quote(self.learning_rate)}.")
        return Options(method, as_count(self.max_iterations, "max_iterations"), self.learning_rate)


def landscape_of(
    parameters: Parameters,
    value: Callable[[Sequence[Array]], float],
    with_gradient: Callable[..., tuple[float, Sequence[Array]]],
    precision: str,
    n_terms: int = 0,
) -> Landscape:
    """For a function of the free arrays of `parameters`, which is a sum of `n_terms`."""
    if len(parameters.start) == 0:
        raise ValueError("There is nothing to fit: no float or float array is free to move.")

    def unconstrained(x: Array, *batch: Any) -> tuple[float, Array]:
        values = parameters.values(x)
        found, gradients = with_gradient(values, *batch)
        return found, parameters.pull_back(x, values, gradients)

    return Landscape(
        lambda x: value(parameters.values(x)), unconstrained, parameters.groups, precision, n_terms
    )


def optimize(
    parameters: Parameters,
    landscape: Landscape,
    options: Options,
    batches: Callable[[], Iterable[tuple[Any, ...]]] = lambda: [()],
    report: Callable[[float], None] = lambda value: None,
) -> Minimum:
    method, max_iterations, learning_rate = options
    if method == "adam":
        return adam(landscape, parameters.start, learning_rate, batches, max_iterations, report)
    if method == "auto":
        method = "bfgs" if len(parameters.start) <= MAX_PROBED else "lbfgs"
    return quasi_newton(landscape, parameters.start, method, max_iterations, report)


def _working(backend: Backend) -> Backend:
    """Differences need doubles."""
    return backend if backend.differentiates else backend.in_doubles()


def minimize_on(
    backend: Backend, objective: Callable[[Any], Array], params: Any, options: Options
) -> tuple[Any, bool]:
    """The best parameters, and whether they are a minimum."""
    parameters = Parameters(params)
    if len(parameters.start) == 0:
        return params, True
    if len(parameters.start) > MAX_DIFFERENCED and not backend.differentiates:
        raise ValueError(
            f"There are {len(parameters.start):,} numbers to fit, but finite differences are taken "
            f"for at most {MAX_DIFFERENCED:,}. Choose the JAX or Torch backend."
        )
    given, backend = backend, _working(backend)

    def scalar(varied: Arrays, constants: Arrays) -> Arrays:
        result = backend.floats(
            objective(tree.map_leaves(backend.adopt, parameters.build(*varied)))
        )
        if result.shape not in ((), (1,)):
            raise TypeError(f"objective must return one number, not shape {tuple(result.shape)}.")
        return (backend.xp.reshape(result, ()),)

    linearized = backend.linearize(scalar)

    def value(arrays: Sequence[Array]) -> float:
        return float(to_numpy(linearized(arrays, ())[0][0]))

    def with_gradient(arrays: Sequence[Array]) -> tuple[float, Sequence[Array]]:
        (result,), pull = linearized(arrays, ())
        found = float(to_numpy(result))
        return found, pull((np.array(1.0),)) if np.isfinite(found) else arrays

    with backend.computing():
        landscape = landscape_of(parameters, value, with_gradient, given.precision)
        minimum = optimize(parameters, landscape, options)
    return parameters.result(minimum.x, given), minimum.converged


@public
def minimize(
    objective: Callable[[Any], Array],
    params: Any,
    *,
    method: str = "auto",
    max_iterations: int = 1000,
    learning_rate: float = 0.05,
) -> Any:
    """The `params` that minimise `objective(params)`, with derivatives from the backend.

    `params` is a number, a list or array, a dict of those, or an object that holds them. The result
    has the same form, with arrays for lists. A `FitWarning` says if no minimum was reached.
    """
    options = Options(method, max_iterations, learning_rate).checked()
    with gathering_notices():
        params = as_floats(params)
        params = with_declared_floats(params) if hasattr(params, "constraints") else params
        best, converged = minimize_on(resolve(params), objective, params, options)
        if not converged:
            notify(
                "hk.minimize stopped short of a minimum. Raise max_iterations, or check that the "
                "objective is smooth and bounded below."
            )
    return best


def fit_by_gradient(
    backend: Backend, dist: Any, obs_seq: Array, weights: Array, *controls: Array
) -> None:
    """The update of a distribution that has no `fit_`. Stopping early still gains likelihood."""
    if isinstance(dist, tuple):
        raise TypeError(f"{type(dist).__name__} is a tuple, so it cannot be fitted in place.")
    xp, start = backend.xp, with_declared_floats(dist)
    if not tree.split_floats(start)[0] and not hasattr(dist, "constraints"):
        notify(
            f"{type(dist).__name__} has no fit_ and no float attributes, so it was not fitted. "
            "If it is meant to be fixed, declare `constraints = {}`."
        )
    counted = np.flatnonzero(to_numpy(weights) > 0)
    if len(counted) < weights.shape[0]:
        # Steps of no weight may be impossible, so each gives way to one that is not.
        stand_ins = np.where(to_numpy(weights) > 0, np.arange(weights.shape[0]), counted[0])
        obs_seq = backend.rows(obs_seq, stand_ins)
        controls = tuple(backend.take(array, stand_ins) for array in controls)

    def objective(candidate: Any) -> Array:
        prior = candidate.log_prior() if hasattr(candidate, "log_prior") else 0.0
        scores = _working(backend).floats(candidate.logdensityof(obs_seq, *controls))
        return -xp.sum(weights * xp.reshape(scores, (-1,))) - prior

    best, _ = minimize_on(backend, objective, start, Options("auto", 200))
    for name, value in tree.attributes(best):
        object.__setattr__(dist, name, value)
