"""The gradient of the log-likelihood for the observations and the controls."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .backend import Array, Backend
from .differences import stepwise_slopes
from .domains import unchecked
from .e_step import tally_moves
from .inference import total_loglikelihood
from .models import AbstractHMM
from .prepared import PreparedModel
from .problem import MARGINALS, Problem, pose, read_controls
from .registry import public, to_numpy
from .selection import doubled


class DataGradients(NamedTuple):
    obs_seq: Array  # shaped like the data, and zero where they are missing; None for integers
    control_seq: Array


@public
def data_gradients(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
) -> DataGradients:
    """The slope of `logdensityof` in each observation and control. They must be continuous."""
    problem = pose(hmm, obs_seq, control_seq, seq_ends, max_duration, keeps=MARGINALS)
    backend, arrays = problem.output, problem.data.arrays
    wanted = [k for k, a in enumerate(arrays) if a is not None and "float" in str(a.dtype)]
    with backend.computing():
        if problem.has_values():
            with backend.untracked()():
                problem.check(problem.recursions.loglikelihoods(problem.trellis))
        find = _by_autodiff if backend.differentiates else _by_differences
        slopes = dict(
            zip(wanted, map(problem.output.asarray, find(hmm, problem, wanted)) if wanted else ())
        )
        if 1 in slopes:  # a missing lag may have been filled in
            missing = backend.xp.isnan(backend.floats(read_controls(control_seq, hmm)))
            slopes[1] = backend.xp.where(missing, 0.0, slopes[1])
    return DataGradients(slopes.get(0), slopes.get(1))


def _by_autodiff(hmm: AbstractHMM, problem: Problem, wanted: list[int]) -> Any:
    backend, data = problem.output, problem.data

    def total(*varied: Array) -> Array:
        arrays = dict(enumerate(data.arrays)) | dict(zip(wanted, varied))
        changed = data.like(backend, arrays[0], arrays[1], data.seq_ends)
        model = PreparedModel(backend, hmm, changed.control_seq)
        return total_loglikelihood(Problem(model, changed, traced=True))

    return backend.value_and_gradient(total, tuple(backend.floats(data.arrays[k]) for k in wanted))[
        1:
    ]


def _by_differences(hmm: AbstractHMM, problem: Problem, wanted: list[int]) -> Any:
    """Each step's terms depend on its own data alone, so all steps are moved at once."""
    backend = problem.backend.in_doubles()
    data = problem.data.like(backend, *problem.data.arrays, problem.data.seq_ends)
    with doubled():
        model = PreparedModel(backend, hmm, data.control_seq)
        problem = Problem(model, data)
        gamma, whole = (
            problem.recursions.smooth(problem.trellis)[0].T,
            problem.stretch(slice(0, data.n_steps)),
        )
        if 1 in wanted and model.stays_vary:
            raise TypeError("For the slope in controls that drive durations, use JAX or Torch.")

        def by_table(field: str) -> Array:
            return _slopes(
                backend,
                lambda x: model.table(whole._replace(**{field: x})),
                getattr(whole, field),
                gamma,
            )

        def by_moves(steps: Array, counts: Array, gradient: Array) -> None:
            weights = to_numpy(gradient).reshape(len(steps), -1).T
            through_moves[steps] = _slopes(
                backend,
                lambda x: backend.xp.reshape(model.matrices_under(x), (x.shape[0], -1)).T,
                data.controls_into(steps),
                weights,
            )

        found = [by_table("obs")] if 0 in wanted else []
        if 1 in wanted:
            through_moves = np.zeros(data.arrays[1].shape)
            if model.chain.trans is None:
                tally_moves(problem, by_moves)
            found.append(through_moves + (by_table("controls") if model.reads_controls else 0))
    return found


def _slopes(
    backend: Backend, terms: Callable[[Array], Array], values: Array, weights: Array
) -> Array:
    def guarded(moved: Array) -> Array:
        try:
            return to_numpy(terms(backend.asarray(moved)))
        except ValueError:  # such as a control that must be a whole number
            return np.full(weights.shape, np.nan)

    with unchecked():
        return stepwise_slopes(guarded, to_numpy(values), to_numpy(weights))
