"""The log-likelihood with its gradient, on any backend."""

from typing import Any, NamedTuple

import numpy as np

from . import tree
from .backend import Array
from .data import Sequences
from .differences import weighted_gradient
from .emissions import Emissions
from .inference import total_loglikelihood
from .models import HMM, AbstractHMM
from .prepared import PreparedModel
from .problem import Problem, pose
from .registry import public, to_numpy
from .selection import instance, precision_of
from .transforms import analytic_gradients


class ValueAndGradient(NamedTuple):
    logL: Array
    gradient: Any  # the model, with each float replaced by the partial derivative for it


@public
def logdensity_and_gradient(
    hmm: AbstractHMM, obs_seq: Any, control_seq: Any = None, *, seq_ends: Any = None
) -> ValueAndGradient:
    """The total log-likelihood, and its gradient shaped like the model.

    Every probability counts as a free variable, and a covariance enters as its symmetric part.
    Integers are not parameters, and are repeated unchanged. Impossible data give -inf and zeros.
    """
    problem = pose(hmm, obs_seq, control_seq, seq_ends)
    with problem.backend.computing():
        if problem.backend.differentiates:
            total, gradient = _by_autodiff(hmm, problem)
        elif problem.model.built_in and problem.backend.xp is np:
            total, gradient = _analytically(hmm, problem)
        else:
            total, gradient = _by_differences(hmm, problem)
        problem.check(total, allow_impossible=True)
    return ValueAndGradient(problem.output.adopt(total), problem.output.adopt_all(gradient))


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or precision_of(leaf.dtype) is not None


def _zeros_like(model: Any) -> Any:
    leaves, structure = tree.flatten(model)
    zeros = [np.zeros(np.shape(leaf))[()] if _is_float(leaf) else leaf for leaf in leaves]
    return tree.unflatten(structure, zeros)


def _by_autodiff(hmm: AbstractHMM, problem: Problem) -> tuple[Array, Any]:
    backend, data = problem.backend, problem.data
    leaves, structure = tree.flatten(hmm)

    def with_floats(floats: Any) -> Any:
        given = iter(floats)
        return tree.unflatten(structure, [next(given) if _is_float(x) else x for x in leaves])

    def total(*floats: Array) -> Array:
        model = PreparedModel(backend, with_floats(floats), data.control_seq)
        return total_loglikelihood(Problem(model, data, traced=True))

    floats = tuple(backend.floats(leaf) for leaf in leaves if _is_float(leaf))
    value, *gradients = backend.value_and_gradient(total, floats)
    return value, with_floats(gradients)


def _analytically(hmm: Any, problem: Problem) -> tuple[Array, Any]:
    gradient, emissions = _zeros_like(hmm), problem.model.emissions
    total, gradient.init, gradient.trans, *stacked = analytic_gradients(problem)
    remaining = iter(stacked)
    for stack, members in zip(emissions.stacks, emissions.members):
        for name, values in zip(stack.stacked.domains, remaining):
            for i, value in zip(members, values):
                setattr(gradient.dists[i], name, value)
    return total, gradient


def _by_differences(hmm: Any, problem: Problem) -> tuple[Array, Any]:
    """Only the tables are differenced. The exact E-step says how much each entry matters."""
    found = problem.recursions.expect(problem.trellis)
    total, gradient = np.sum(to_numpy(found.loglikelihoods)), _zeros_like(hmm)
    if not np.isfinite(total):
        return total, gradient
    init, trans, gamma = map(to_numpy, (found.init_gradient, found.trans_gradient, found.gamma))

    given = problem.backend
    backend = instance(type(given), given.device, "float64", given.kernels)
    data = Sequences(backend, problem.data.obs_seq, problem.data.control_seq)
    everything = slice(0, data.n_steps)

    def row(dist: Any) -> Array:
        return to_numpy(Emissions(backend, [dist]).table(data.at(everything)))[0]

    def tables(model: AbstractHMM) -> Array:
        varied = Problem(PreparedModel(backend, model, data.control_seq), data)
        arrays = (*varied.model.chain[:2], varied.table(everything))
        return np.concatenate([to_numpy(array).ravel() for array in arrays])

    if type(hmm) is not HMM:
        weights = np.concatenate([init, trans.ravel(), gamma.T.ravel()])
        return total, weighted_gradient(tables, hmm, weights)
    gradient.init, gradient.trans = init, trans
    gradient.dists = [weighted_gradient(row, *pair) for pair in zip(hmm.dists, gamma.T)]
    return total, gradient
