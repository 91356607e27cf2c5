"""The log-likelihood with its gradient, on any backend."""

from typing import Any, NamedTuple

import numpy as np

from . import tree
from .analytic import analytic_gradient, has_analytic_gradient
from .backend import Array
from .boundaries import at_boundaries, completed, ranges_of_leaves, ranges_of_stacks, within_singles
from .differences import Differences
from .inference import total_loglikelihood
from .models import AbstractHMM
from .optimization.parameters import with_scipy
from .posterior import Posterior
from .prepared import PreparedModel
from .problem import Problem, pose
from .registry import public, to_numpy
from .selection import doubled


class ValueAndGradient(NamedTuple):
    logL: Array
    gradient: Any  # the model, with each float replaced by the partial derivative for it


@public
def logdensity_and_gradient(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
) -> ValueAndGradient:
    """The total log-likelihood, and its gradient shaped like the model.

    Every probability counts as a free variable, and a covariance enters as its symmetric part.
    Integers are not parameters, and are repeated unchanged. Impossible data give -inf and zeros.
    """
    problem = pose(hmm, obs_seq, control_seq, seq_ends, max_duration)
    with problem.backend.computing():
        by_window = problem.model.chain.trans is None and not problem.traced
        if problem.backend.differentiates and not by_window:
            total, gradient = _by_autodiff(hmm, problem)
        else:
            total, gradient = _on_host(hmm, problem)
            if np.isfinite(total):
                gradient = _at_boundaries(hmm, problem, gradient)
        total = np.float64(total) if isinstance(total, float) else total
        problem.check(total, allow_impossible=True)
    total, gradient = problem.output.adopt_all((total, gradient))
    if problem.model.chain.pattern is not None and not problem.traced:
        gradient = with_scipy(gradient)
    return ValueAndGradient(total, gradient)


def _on_host(hmm: AbstractHMM, problem: Problem) -> tuple[float, Any]:
    if not problem.backend.differentiates and has_analytic_gradient(problem.model):
        return analytic_gradient(hmm, problem, 0.0, Differences())
    floats, rebuild = tree.split_floats(hmm)
    posterior = Posterior(problem.backend, lambda *varied: rebuild(varied))
    total, slopes = posterior.with_gradient([*map(to_numpy, floats)], problem.data, 0.0)
    return total, rebuild(slopes)


def _at_boundaries(hmm: AbstractHMM, problem: Problem, gradient: Any) -> Any:
    model, data = problem.model, problem.data
    is_stacked = model.built_in and problem.backend.precision == "float64"
    if is_stacked and not at_boundaries(model.parameters, ranges_of_stacks(model)):
        return gradient  # found without a walk through the model
    leaves, structure = tree.flatten(hmm)

    def gradients_at(moved: list[Array]) -> list[Array]:
        backend, inside = problem.backend.in_doubles(), tree.unflatten(structure, moved)
        with doubled():
            prepared = PreparedModel(backend, inside, data.control_seq)
            posed = Problem(prepared, data.like(backend, *data.arrays, data.seq_ends))
            return [*tree.leaves_like(structure, _on_host(inside, posed)[1])]

    found = [*tree.leaves_like(structure, gradient)]
    found = [*completed(model, leaves, ranges_of_leaves(problem, structure), found, gradients_at)]
    if problem.backend.precision == "float32":
        found = [*map(within_singles, found, leaves)]
    return tree.unflatten(structure, found)


def _by_autodiff(hmm: AbstractHMM, problem: Problem) -> tuple[Array, Any]:
    """In the library's own terms, so that it can be traced and differentiated again."""
    backend, data = problem.backend, problem.data
    floats, rebuild = tree.split_floats(hmm)

    def total(*varied: Array) -> Array:
        model = PreparedModel(backend, rebuild(varied), data.control_seq)
        return total_loglikelihood(Problem(model, data, traced=True))

    value, *gradients = backend.value_and_gradient(total, tuple(map(backend.floats, floats)))
    return value, rebuild(gradients)
