"""The gradient of a ready-made model with no autodiff, from one E-step.

By Fisher's identity, each part's gradient is that of its own log-density under the expected counts.
Users' distributions are differenced, one state at a time.
"""

from typing import Any

import numpy as np

from . import stationary, tree
from .backend import Array, Arrays
from .data import Sequences
from .differences import Differences, joined
from .e_step import sums_of
from .emissions import Emissions
from .prepared import PreparedModel
from .problem import Problem
from .registry import to_numpy
from .sparse import SparseMatrix, dense
from .stays import duration_gradient_
from .trellis import Expectations, Stepwise


def has_analytic_gradient(model: PreparedModel) -> bool:
    if model.is_own and model.emissions is not None and model.backend.xp is np:
        return True
    return model.ready_made and not (model.reads_controls or model.semi_markov)


def in_doubles(data: Sequences) -> Sequences:
    """Differences need float64, whatever the precision of the results."""
    given = data.backend
    if given.precision == "float64" or given.differentiates:
        return data
    return data.like(given.in_doubles(), *data.arrays, data.seq_ends)


def stacked_gradients(problem: Problem, device: Problem | None = None) -> Arrays:
    """On the host, for built-in families: the total, and its gradient for `model.parameters`.

    The E-step is that of `device`, if the same problem is posed there.
    """
    found = sums_of(device or problem, (device or problem).trellis)
    gradients = [found.init_gradient, found.trans_gradient]
    for stack, part in zip(problem.model.families.stacks, found.statistics):
        gradients += stack.stacked.gradient(part)
    return np.add.reduce(found.loglikelihoods), *gradients


def analytic_gradient(
    hmm: Any,
    problem: Problem,
    prior_weight: float,
    differences: Differences,
    device: Problem | None = None,
) -> tuple[float, Any]:
    """The objective, and its gradient shaped like the model."""
    model, (leaves, structure) = problem.model, tree.flatten(hmm)
    zeros = [np.zeros(getattr(x, "shape", ()))[()] if tree.is_float(x) else x for x in leaves]
    gradient = tree.unflatten(structure, zeros)

    if model.built_in and problem.backend.xp is np:
        total, by_init, by_trans, *stacked = stacked_gradients(problem, device)
        remaining = iter(stacked)
        for stack, members in zip(model.families.stacks, model.families.members):
            stack.hand_out(remaining, [gradient.dists[i] for i in members])
    else:
        found = _fill_in_parts(gradient, problem, prior_weight, differences)
        total, by_init = (
            to_numpy(found.loglikelihoods).sum(dtype=float),
            to_numpy(found.init_gradient),
        )
        by_trans = to_numpy(
            found.transition_counts if model.chain.trans is None else found.trans_gradient
        )
    if not np.isfinite(total):
        return float(total), tree.unflatten(structure, zeros)

    init, pattern = to_numpy(model.chain.init), model.chain.pattern
    entries = (pattern.sources, pattern.targets) if pattern else ...

    def trans() -> Array:
        return to_numpy(problem.backend.floats(dense(hmm.trans)))

    if isinstance(hmm.init, str):
        by_trans = by_trans + stationary.pull_back(trans(), init, by_init)[entries]
    else:
        gradient.init = by_init
    if prior_weight:
        total += prior_weight * to_numpy(model.log_prior())
        if hmm.trans_prior is not None:
            by_trans = by_trans + prior_weight * hmm.trans_prior.gradient(trans())[entries]
    if model.chain.trans is None:
        gradient.trans.bias, gradient.trans.weights = by_trans[0], by_trans[1:]
    elif hasattr(hmm.trans, "toarray"):
        stored = SparseMatrix.of(hmm.trans).pattern
        values = by_trans if pattern else by_trans[stored.sources, stored.targets]
        gradient.trans = SparseMatrix(stored, values).to_scipy()
    else:
        gradient.trans = by_trans
    return float(total), gradient


def _fill_in_parts(
    gradient: Any, problem: Problem, prior_weight: float, differences: Differences
) -> Expectations:
    """All but `init` and `trans`. For a softmax, the counts of moves become its gradient."""
    model, data, trellis = problem.model, problem.data, problem.trellis
    chain, hmm = trellis.chain, model.hmm

    def tally(steps: Array, counts: Array, _: Array) -> Array:
        return hmm.trans.gradient(to_numpy(data.controls_into(steps)), counts)

    if model.chain.trans is None:
        chain = chain._replace(trans=None, which=None, stepwise=Stepwise(problem.matrices, tally))
    found = problem.recursions.expect(trellis._replace(chain=chain))
    if not np.isfinite(to_numpy(found.loglikelihoods)).all():
        return found

    gamma, whole = to_numpy(found.gamma).T, slice(0, data.n_steps)
    if not model.is_own or problem.backend.xp is not np:
        doubles = in_doubles(data)
        for i, dist in enumerate(hmm.dists):
            weights = np.append(gamma[i], prior_weight)
            gradient.dists[i] = _row_gradient(dist, doubles, weights, differences, i)
        return found
    model.families.gradient_(problem.stretch(whole), gamma, gradient.dists)
    if chain.stays is not None:
        ended, cut = found.stay_counts
        duration_gradient_(problem.backend, hmm.dur_dists, ended, cut, gradient.dur_dists)
    return found


def _row_gradient(
    dist: Any, data: Sequences, weights: Array, differences: Differences, state: int
) -> Any:
    """Of one state's log-densities, followed by its log-prior, under `weights`."""
    floats, rebuild = tree.split_floats(dist)
    whole = data.whole

    def terms(*varied: Array) -> Array:
        emissions = Emissions(data.backend, [rebuild(varied)])
        return joined([emissions.table(whole), emissions.log_prior() if weights[-1] else 0.0])

    return rebuild(differences.gradient(terms, [*map(to_numpy, floats)], weights, state))
