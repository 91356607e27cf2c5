"""Calls whose inputs are being traced or differentiated.

Each becomes one operation on arrays. Kernels compute its values, and for the total log-likelihood
its gradient too, which is one forward-backward pass. Every other derivative, to any order, is that
of the portable recursions.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np

from . import tree
from .analytic import stacked_gradients
from .backend import Array, Arrays, Backend, Operation, Shapes
from .boundaries import completed, ranges_of_leaves, ranges_of_stacks, traced_total, within_singles
from .data import Sequences, as_seq_ends, nonempty_ends
from .lanes import padded_steps, round_up
from .padding import decode, with_empty_sequences
from .prepared import PreparedModel
from .problem import Problem
from .recursions import Recursions
from .trellis import Chain, Steps, Trellis, columns_of


def _when_possible(xp: Any, total: Array, gradients: Arrays) -> Arrays:
    if xp is np and total > -inf:
        return total, *gradients
    return total, *(xp.where(total == -inf, 0.0, gradient) for gradient in gradients)


def table_trellis(backend: Backend, like: Chain, arrays: Arrays, n_steps: int) -> Trellis:
    """From the arrays of a chain, a whole table, which may be padded, and `seq_ends`."""
    *own, table, seq_ends = arrays

    chain = like.with_arrays(*own).checked()
    return Trellis(
        chain,
        columns_of(backend, table),
        n_steps,
        nonempty_ends(as_seq_ends(seq_ends, n_steps)),
        True,
    )


def table_gradients(recursions: Recursions, like: Chain, arrays: Arrays, n_steps: int) -> Arrays:
    """The total, and its gradient for all but `seq_ends`. That of a `Stepwise` is its tally."""
    backend, xp = recursions.backend, recursions.backend.xp
    found = recursions.expect(table_trellis(backend, like, arrays, n_steps))
    gamma, (n_states, size) = found.gamma.T, arrays[-2].shape
    if size > n_steps:
        gamma = xp.concat([gamma, backend.asarray(np.zeros((n_states, size - n_steps)))], axis=1)
    by_trans = backend.asarray(found.transition_counts) if like.stepwise else found.trans_gradient
    gradients = (found.init_gradient, by_trans, *found.stay_counts, gamma)
    total = xp.sum(with_empty_sequences(found.loglikelihoods, arrays[-1]))
    return _when_possible(xp, total, gradients)


class _Traced:
    """A problem as a function of `arrays`, the last of which is `seq_ends`."""

    def __init__(self, problem: Problem, arrays: Arrays, n_parameters: int) -> None:
        self.backend, self.arrays, self.n_parameters = problem.backend, arrays, n_parameters
        self.n_steps, self.semi_markov = problem.data.n_steps, problem.model.semi_markov
        self.has_singles, self.n_capped = problem.model.has_singles, n_parameters
        self.portable = Recursions(self.backend).suiting(self.semi_markov)

    def trellis(self, backend: Backend, arrays: Arrays) -> Trellis:
        raise NotImplementedError

    def absent(self, backend: Backend, arrays: Arrays) -> Array:
        """Marks the steps that are missing altogether, or is None if there can be none."""
        raise NotImplementedError

    def gradients(self, recursions: Recursions, arrays: Arrays) -> Arrays:
        """The total, and its gradient for the first `n_parameters` arrays."""
        raise NotImplementedError

    def _fastest(self, function: Callable[[Recursions, Arrays], Arrays], shapes: Shapes) -> Any:
        backend, host = self.backend, self.backend.host
        if host is None:
            return lambda *arrays: function(backend.recursions.suiting(self.semi_markov), arrays)

        def on_host(*arrays: Array) -> Arrays:
            with host.computing():
                return function(host.recursions.suiting(self.semi_markov), arrays)

        return partial(backend.call_on_host, on_host, shapes)

    def infer(self, recursion: str) -> Arrays:
        def run(recursions: Recursions, arrays: Arrays) -> Any:
            trellis = self.trellis(recursions.backend, arrays)
            if recursion == "decode":
                found = decode(recursions, trellis, self.absent(recursions.backend, arrays))
            else:
                found = getattr(recursions, recursion)(trellis)
            return found[0], with_empty_sequences(found[1], arrays[-1])

        def differentiable(*arrays: Array) -> Any:
            return run(self.portable, arrays)

        if self.backend.host is None and not self.backend.recursions.is_opaque:
            return self._fastest(run, [])(*self.arrays)  # type: ignore[no-any-return]
        marginals = ((self.n_steps, self.arrays[0].shape[0]), float)
        first = ((self.n_steps,), int) if recursion == "decode" else marginals
        fast = self._fastest(run, [first, (self.arrays[-1].shape, float)])
        return self.backend.call(Operation(fast, differentiable), self.arrays)

    def _total(self, recursions: Recursions, arrays: Arrays) -> Arrays:
        backend = recursions.backend
        loglikelihoods = recursions.loglikelihoods(self.trellis(backend, arrays))
        return (backend.xp.sum(with_empty_sequences(loglikelihoods, arrays[-1])),)

    def _finite_gradients(self, recursions: Recursions, arrays: Arrays) -> Arrays:
        total, *found = self.gradients(recursions, arrays)
        for k in range(self.n_capped if self.has_singles else 0):
            found[k] = within_singles(found[k], arrays[k])
        return total, *found

    def differentiable_total(self, *arrays: Array) -> Arrays:
        raise NotImplementedError

    def differentiable_gradients(self, *arrays: Array) -> Arrays:
        raise NotImplementedError

    def total(self) -> Array:
        shapes: Shapes = [
            ((), float),
            *((a.shape, float) for a in self.arrays[: self.n_parameters]),
        ]
        value = Operation(self._fastest(self._total, shapes[:1]), self.differentiable_total)
        both = Operation(
            self._fastest(self._finite_gradients, shapes), self.differentiable_gradients
        )
        return self.backend.call_with_gradient(value, both, self.arrays, self.n_parameters)


class _OfTable(_Traced):
    """For any model: the backend builds the whole table, and differentiates that itself."""

    def __init__(self, problem: Problem) -> None:
        backend, trellis = problem.backend, problem.trellis
        steps: Steps = slice(0, trellis.n_steps)
        if backend.compiles_by_shape and isinstance(problem.data.obs_seq, np.ndarray):
            steps = padded_steps(np.arange(trellis.n_steps), round_up(trellis.n_steps))
        table = backend.floats(trellis.table(steps))
        chain = trellis.chain.whole(trellis.n_steps)
        self.may_have_gaps = problem.data.absent is not None
        self.like = chain.with_arrays(*[None] * len(chain.arrays))  # a rule must hold no tracer
        super().__init__(problem, (*chain.arrays, table, trellis.seq_ends), len(chain.arrays) + 1)
        self.n_capped = 2  # the others' gradients are counts

    def trellis(self, backend: Backend, arrays: Arrays) -> Trellis:
        return table_trellis(backend, self.like, arrays, self.n_steps)

    def absent(self, backend: Backend, arrays: Arrays) -> Array:
        table = arrays[-2][:, : self.n_steps]
        return backend.xp.all(table == 0, axis=0) if self.may_have_gaps else None

    def gradients(self, recursions: Recursions, arrays: Arrays) -> Arrays:
        return table_gradients(recursions, self.like, arrays, self.n_steps)

    def differentiable_gradients(self, *arrays: Array) -> Arrays:
        return self.gradients(self.portable, arrays)

    def differentiable_total(self, *arrays: Array) -> Arrays:
        # Logarithms hide the slope at a probability of exactly zero, so it is put back.
        xp, constants = self.backend.xp, [*map(self.backend.constant, arrays[:-1]), arrays[-1]]
        (total,) = self._total(self.portable, arrays)
        for array, slope in zip(arrays[:2], self.differentiable_gradients(*constants)[1:]):
            total = total + xp.sum(xp.where(array == 0, slope * array, 0.0))
        return (total,)


class _OfParameters(_Traced):
    """For built-in families on a CPU: the host does everything, and no table is held."""

    def __init__(self, problem: Problem) -> None:
        self.model, data = problem.model, problem.data
        parameters = self.model.parameters
        arrays = (*parameters, problem.backend.asarray(data.obs_seq), data.seq_ends)
        super().__init__(problem, arrays, len(parameters))

    def _problem(self, backend: Backend, arrays: Arrays) -> Problem:
        data = Sequences(backend, arrays[-2], None, arrays[-1])
        return Problem(self.model.with_parameters(backend, arrays[:-2]), data)

    def trellis(self, backend: Backend, arrays: Arrays) -> Trellis:
        return self._problem(backend, arrays).trellis

    def absent(self, backend: Backend, arrays: Arrays) -> Array:
        return Sequences(backend, arrays[-2]).absent

    def gradients(self, recursions: Recursions, arrays: Arrays) -> Arrays:
        backend, parameters = recursions.backend, arrays[: self.n_parameters]

        def gradients_at(moved: list[Array]) -> Arrays:
            doubles = backend.in_doubles()
            given = (*map(doubles.asarray, moved), *arrays[self.n_parameters :])
            return stacked_gradients(self._problem(doubles, given))[1:]

        total, *found = stacked_gradients(self._problem(backend, arrays))
        ranges = ranges_of_stacks(self.model)
        gradients = completed(self.model, parameters, ranges, found, gradients_at)
        return _when_possible(np, total, tuple(gradients))

    def differentiable_total(self, *arrays: Array) -> Arrays:
        def total_at(given: Sequence[Array]) -> Array:
            return _OfTable(self._problem(self.backend, (*given,))).total()

        ranges = ranges_of_stacks(self.model)
        return (traced_total(self.model, self.backend, arrays, ranges, total_at),)

    def differentiable_gradients(self, *arrays: Array) -> Arrays:
        parameters, data = arrays[: self.n_parameters], arrays[self.n_parameters :]
        return self.backend.value_and_gradient(
            lambda *varied: self.differentiable_total(*varied, *data)[0], parameters
        )


def _is_hosted(problem: Problem) -> bool:
    return problem.backend.host is not None and problem.model.built_in


def traced_inference(problem: Problem, recursion: str) -> Arrays:
    return (_OfParameters if _is_hosted(problem) else _OfTable)(problem).infer(recursion)


def traced_loglikelihood(problem: Problem) -> Array:
    if _is_hosted(problem):
        return _OfParameters(problem).total()
    backend, data = problem.backend, problem.data
    leaves, structure = tree.flatten(problem.model.hmm)

    def total_at(given: Sequence[Array]) -> Array:
        if given is leaves:
            return _OfTable(problem).total()
        model = PreparedModel(backend, tree.unflatten(structure, given), data.control_seq)
        return _OfTable(Problem(model, data, traced=True)).total()

    return traced_total(
        problem.model, backend, leaves, ranges_of_leaves(problem, structure), total_at
    )
