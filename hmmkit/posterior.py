"""The log-likelihood plus the log-prior, and its gradient, as a function of parameter arrays.

The recursions are never differentiated. One E-step says how much each entry of `init`, `trans` and
the table of log-densities matters, and those weights are pulled back to the parameters.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import stationary, tree
from .backend import Array, Arrays, Backend
from .data import Sequences, Stretch
from .differences import Differences, joined
from .emissions import Emissions
from .lanes import padded_steps, round_up
from .models import HMM, AbstractHMM
from .prepared import PreparedModel
from .problem import Problem
from .registry import to_numpy
from .transforms import analytic_gradients, table_gradients, table_trellis


def _in_doubles(data: Sequences) -> Sequences:
    """Differences need float64, whatever the precision of the results."""
    given = data.backend
    if given.precision == "float64" or given.differentiates:
        return data
    return Sequences(given.in_doubles(), data.obs_seq, data.control_seq, data.seq_ends)


class Posterior:
    """`build(*arrays)` makes the model. With `direct`, they are its float leaves, or some of them.

    Arrays come and go as NumPy's. Where the model is invalid, a `ValueError` is raised.
    """

    def __init__(
        self,
        backend: Backend,
        build: Callable[..., AbstractHMM],
        direct: Sequence[int] | None = None,
    ) -> None:
        self.backend, self.build, self.direct = backend, build, direct
        self.differences = Differences()
        self._transparent = None if direct is None else True
        self._linearized: dict[Any, Any] = {}

    def _build(self, arrays: Sequence[Array]) -> AbstractHMM:
        return self.build(*map(self.backend.adopt, arrays))

    def _pose(self, arrays: Sequence[Array], data: Sequences) -> Problem:
        return Problem(PreparedModel(data.backend, self._build(arrays), data.control_seq), data)

    def _linearize(self, arrays: Sequence[Array], data: Sequences) -> tuple[Arrays, Any]:
        """`init`, `trans`, the table and the log-prior, and what pulls weights back from them."""
        backend, steps = data.backend, slice(0, data.n_steps)
        if backend.compiles_by_shape and data.is_sample:
            steps = padded_steps(np.arange(data.n_steps), round_up(data.n_steps))
        obs, absent, has_gaps = data.at(steps)

        def tables(varied: Arrays, constants: Arrays) -> Arrays:
            obs, absent, control_seq = constants
            model = PreparedModel(backend, self.build(*varied), control_seq)
            emissions = model.emissions_under(control_seq) if model.controlled else model.emissions
            table = backend.floats(emissions.table(Stretch(obs, absent, has_gaps)))
            return model.chain.init, model.chain.trans, table, backend.floats(model.log_prior())

        if has_gaps not in self._linearized:
            self._linearized[has_gaps] = backend.linearize(tables)
        constants = (obs, absent, data.select(data.control_seq, steps))
        return self._linearized[has_gaps](arrays, constants)  # type: ignore[no-any-return]

    def _tables_for(self, backend: Backend, outputs: Arrays, data: Sequences) -> Arrays:
        return *map(backend.asarray, outputs[:3]), data.seq_ends

    def value(self, arrays: Sequence[Array], data: Sequences, prior_weight: float = 1.0) -> float:
        backend = data.backend
        if backend.differentiates:
            outputs, _ = self._linearize(arrays, data)
            backend, prior = backend.host or backend, outputs[3]
            trellis = table_trellis(backend, self._tables_for(backend, outputs, data), data.n_steps)
        else:
            problem = self._pose(arrays, data)
            trellis, prior = problem.trellis, problem.model.log_prior()
        total = to_numpy(backend.recursions.loglikelihoods(trellis)).sum(dtype=float)
        return float(total + prior_weight * to_numpy(prior))

    def with_gradient(
        self, arrays: Sequence[Array], data: Sequences, prior_weight: float = 1.0
    ) -> tuple[float, list[Array]]:
        if not data.backend.differentiates:
            problem = self._pose(arrays, data)
            hmm = problem.model.hmm
            if type(hmm) is HMM and self._is_all_in_leaves(arrays):
                value, gradient = plain_gradient(hmm, problem, prior_weight, self.differences)
                return value, self._through_build(arrays, gradient)

        data = _in_doubles(data)
        outputs, pull = self._linearize(arrays, data)
        backend = data.backend.host or data.backend
        tables = self._tables_for(backend, outputs, data)
        total, *weights = table_gradients(backend.recursions, tables, data.n_steps)
        prior = prior_weight * float(to_numpy(outputs[3])) if prior_weight else 0.0
        value = float(to_numpy(total)) + prior
        if not np.isfinite(value):
            return value, [np.zeros(np.shape(array)) for array in arrays]
        return value, pull((*weights, np.array(prior_weight)))

    def _is_all_in_leaves(self, arrays: Sequence[Array]) -> bool:
        """False where two builds differ in something opaque, such as a closure over parameters."""
        if self._transparent is None:
            first, second = (tree.flatten(self._build(arrays))[1] for _ in range(2))
            self._transparent = first == second
        return self._transparent

    def _through_build(self, arrays: Sequence[Array], gradient: Any) -> list[Array]:
        slopes, structure = tree.flatten(gradient)
        if self.direct is not None:
            return [slopes[k] for k in self.direct]

        def leaves(*varied: Array) -> Array:
            return joined([*tree.leaves_like(structure, self._build(varied))])

        return self.differences.gradient(leaves, arrays, joined(slopes))


def plain_gradient(
    hmm: Any, problem: Problem, prior_weight: float, differences: Differences
) -> tuple[float, Any]:
    """For an `HMM` with no autodiff: the objective, and its gradient shaped like the model."""
    leaves, structure = tree.flatten(hmm)
    zeros = [np.zeros(np.shape(leaf))[()] if tree.is_float(leaf) else leaf for leaf in leaves]
    gradient = tree.unflatten(structure, zeros)

    if problem.model.built_in and problem.backend.xp is np:
        total, by_init, by_trans, *stacked = analytic_gradients(problem)
        emissions, remaining = problem.model.emissions, iter(stacked)
        for stack, members in zip(emissions.stacks, emissions.members):
            for name, values in zip(stack.stacked.domains, remaining):
                if stack.stacked.domains[name].constraint == "constant":
                    continue
                for i, value in zip(members, values):
                    setattr(gradient.dists[i], name, value)
    else:
        found = problem.recursions.expect(problem.trellis)
        total = to_numpy(found.loglikelihoods).sum(dtype=float)
        by_init, by_trans = to_numpy(found.init_gradient), to_numpy(found.trans_gradient)
        if np.isfinite(total):
            data, gamma = _in_doubles(problem.data), to_numpy(found.gamma).T
            for i, dist in enumerate(hmm.dists):
                weights = np.append(gamma[i], prior_weight)
                gradient.dists[i] = _row_gradient(dist, data, weights, differences, i)
    if not np.isfinite(total):
        return float(total), tree.unflatten(structure, zeros)

    init, trans = map(to_numpy, problem.model.chain[:2])
    if isinstance(hmm.init, str):
        by_trans = by_trans + stationary.pull_back(trans, init, by_init)
    else:
        gradient.init = by_init
    if prior_weight:
        total += prior_weight * to_numpy(problem.model.log_prior())
        if hmm.trans_prior is not None:
            by_trans = by_trans + prior_weight * hmm.trans_prior.gradient(trans)
    gradient.trans = by_trans
    return float(total), gradient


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
