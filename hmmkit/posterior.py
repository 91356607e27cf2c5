"""The log-likelihood plus the log-prior, and its gradient, as a function of parameter arrays.

The recursions are never differentiated. One E-step says how much each entry of `init`, `trans` and
the table of log-densities matters, and those weights are pulled back to the parameters.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import tree
from .analytic import analytic_gradient, has_analytic_gradient, in_doubles
from .backend import Array, Arrays, Backend
from .boundaries import within_singles
from .data import Sequences, Stretch
from .differences import Differences, joined
from .known_states import restricted
from .lanes import padded_steps, padded_to_a_power, round_up
from .models import AbstractHMM
from .objects import Objects
from .prepared import PreparedModel, is_built_in
from .problem import Problem
from .registry import to_numpy
from .selection import default_backend
from .transforms import table_gradients, table_trellis
from .trellis import Chain, Stays, Stepwise


def _nothing(backend: Backend, varied: Arrays) -> Array:
    """Zero, as a function of the parameters, for a library that refuses one which has none."""
    return backend.xp.sum(backend.xp.reshape(backend.floats(varied[0]), (-1,))[:0])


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
        self._form: PreparedModel | None = None  # the first model; they all have its structure

    def _build(self, arrays: Sequence[Array]) -> AbstractHMM:
        return self.build(*map(self.backend.adopt, arrays))

    def _pose(self, arrays: Sequence[Array], data: Sequences) -> Problem:
        return Problem(PreparedModel(data.backend, self._build(arrays), data.control_seq), data)

    def _linearize(self, arrays: Sequence[Array], data: Sequences) -> Any:
        """The chain's form; its arrays, the table and the log-prior; and their pull-back."""
        backend, steps = data.backend, slice(0, data.n_steps)
        self._form = form = self._form or self._pose(arrays, data).model
        plan = Problem(form, data)
        which = data.phases(form.period) if form.period else None
        chain = Chain(None, None, {}, form.chain.pattern, which)
        if form.chain.trans is None:
            chain = chain._replace(stepwise=self._stepwise(arrays, plan))
        stay_controls, laws, n_lengths = plan.stay_plan() if form.semi_markov else (None, None, 0)
        if form.semi_markov:
            chain = chain._replace(stays=Stays(None, None, laws))
        if backend.compiles_by_shape and data.is_sample:
            steps = padded_steps(np.arange(data.n_steps), round_up(data.n_steps))
        obs, absent, has_gaps, controls = data.at(steps, with_controls=True)
        objects, obs = (obs, None) if isinstance(obs, Objects) else (None, obs)

        def tables(varied: Arrays, constants: Arrays) -> Arrays:
            obs, absent, controls, stay_controls = constants
            model = PreparedModel(backend, self.build(*varied), controls)
            stretch = Stretch(obs if objects is None else objects, absent, has_gaps, controls)
            init, trans = model.chain[:2]
            return (
                init,
                _nothing(backend, varied) if trans is None else trans,
                *(model.stays_under(stay_controls, n_lengths) if n_lengths else ()),
                backend.floats(model.table(stretch)),
                backend.floats(model.log_prior()),
            )

        key = (has_gaps, n_lengths, None if objects is None else data)
        if key not in self._linearized:
            self._linearized[key] = backend.linearize(tables)
        return chain, *self._linearized[key](arrays, (obs, absent, controls, stay_controls))

    def _stepwise(self, arrays: Sequence[Array], plan: Problem) -> Stepwise:
        """Matrices that change by step are built, and pulled back from, a window at a time."""
        data, backend = plan.data, plan.data.backend
        settings, lock = backend.untracked(), threading.Lock()

        def build(varied: Arrays, constants: Arrays) -> Arrays:
            model = PreparedModel(backend, self.build(*varied), constants[0])
            return (model.matrices_under(constants[0]) + _nothing(backend, varied),)

        def linearized(steps: Array) -> Any:
            steps = padded_to_a_power(steps) if backend.compiles_by_shape else steps
            # Differences remember their steps, so each window has its own, whatever their order.
            key = "moves" if backend.differentiates else (int(steps[0]), len(steps))
            if key not in self._linearized:
                self._linearized[key] = backend.linearize(build)
            return self._linearized[key](arrays, (data.controls_into(steps),))

        def matrices(steps: Array) -> Array:
            with lock, settings():
                found = (backend.host or backend).asarray(linearized(steps)[0][0])
                return plan.checked_matrices(found[: len(steps), ...], steps)

        def tally(steps: Array, counts: Array, gradient: Array) -> Array:
            with lock, settings():
                (found,), pull = linearized(steps)
                weights = np.zeros(found.shape)
                if backend.precision == "float32":
                    gradient = within_singles(gradient, to_numpy(found)[: len(steps)])
                weights[: len(steps)] = gradient
                return joined(pull((weights,)))

        return Stepwise(matrices, tally)

    def _on_fastest(self, chain: Chain, outputs: Arrays, data: Sequences) -> tuple[Any, Arrays]:
        backend = data.backend.host or data.backend
        init, trans, *others = map(backend.asarray, outputs[:-1])
        if data.known_states is not None:
            others[-1] = restricted(backend, others[-1], data.known_states)
        arrays = (init, None if chain.stepwise else trans, *others, data.seq_ends)
        return backend.recursions.suiting(chain.stays is not None), arrays

    def value(self, arrays: Sequence[Array], data: Sequences, prior_weight: float = 1.0) -> float:
        if data.backend.differentiates:
            chain, outputs, _ = self._linearize(arrays, data)
            (recursions, tables), prior = self._on_fastest(chain, outputs, data), outputs[-1]
            trellis = table_trellis(recursions.backend, chain, tables, data.n_steps)
        else:
            problem = self._pose(arrays, data)
            recursions, trellis, prior = (
                problem.recursions,
                problem.trellis,
                problem.model.log_prior(),
            )
        total = to_numpy(recursions.loglikelihoods(trellis)).sum(dtype=float)
        return float(total + prior_weight * to_numpy(prior))

    def with_gradient(
        self, arrays: Sequence[Array], data: Sequences, prior_weight: float = 1.0
    ) -> tuple[float, list[Array]]:
        if (
            not data.backend.on_cpu
            and self.direct is not None
            and is_built_in(hmm := self.build(*arrays))
        ):
            # Only the E-step's sums come back from the device, and the host does the rest.
            host = default_backend(data.backend.precision, data.backend.kernels)
            here, there = (Problem(PreparedModel(b, hmm), data) for b in (host, data.backend))
            value, gradient = analytic_gradient(hmm, here, prior_weight, self.differences, there)
            return value, self._through_build(arrays, gradient)
        if not data.backend.differentiates:
            problem = self._pose(arrays, data)
            hmm = problem.model.hmm
            if has_analytic_gradient(problem.model) and self._is_all_in_leaves(arrays):
                value, gradient = analytic_gradient(hmm, problem, prior_weight, self.differences)
                return value, self._through_build(arrays, gradient)

        data = in_doubles(data)
        chain, outputs, pull = self._linearize(arrays, data)
        recursions, tables = self._on_fastest(chain, outputs, data)
        total, by_init, by_trans, *others = table_gradients(recursions, chain, tables, data.n_steps)
        if data.backend.precision == "float32":
            by_init = within_singles(by_init, tables[0])
            by_trans = by_trans if chain.stepwise else within_singles(by_trans, tables[1])
        prior = prior_weight * float(to_numpy(outputs[-1])) if prior_weight else 0.0
        value = float(to_numpy(total)) + prior
        if not np.isfinite(value):
            return value, [np.zeros(np.shape(array)) for array in arrays]
        slopes = pull(
            (by_init, np.zeros(()) if chain.stepwise else by_trans, *others, np.array(prior_weight))
        )
        if chain.stepwise:
            parts = np.split(to_numpy(by_trans), np.cumsum([slope.size for slope in slopes]))
            slopes = [slope + part.reshape(slope.shape) for slope, part in zip(slopes, parts)]
        return value, slopes

    def losses(self, data: Sequences) -> tuple[Any, Any]:
        """`value` and `with_gradient`, negated for an optimiser. The second also takes a batch."""

        def with_gradient(values: Sequence[Array], batch: Any = data, share: float = 1.0) -> Any:
            value, gradients = self.with_gradient(values, batch, prior_weight=share)
            return -value, [-gradient for gradient in gradients]

        return lambda values: -self.value(values, data), with_gradient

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
