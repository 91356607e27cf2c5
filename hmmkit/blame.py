"""Finding the step at fault, when a result is not finite or a model's answer is invalid."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import numpy as np

from .backend import Array
from .data import Sequences, seq_limits
from .domains import EDITED_TOLERANCE, STOCHASTIC_MATRIX, is_checking
from .errors import ImpossibleDataError
from .quoting import shorten
from .registry import peek, to_numpy
from .trellis import Steps

if TYPE_CHECKING:
    from .problem import Problem


def _control(data: Sequences, step: int) -> str:
    values = None if data.control_seq is None else peek(data.control_seq)
    if values is None:
        return ""
    return f"control_seq[{data.origin.step + step}] = {shorten(str(values[step]))}"


def _observation(data: Sequences, step: int) -> str:
    return f"obs_seq[{data.origin.step + step}] = {shorten(str(data.values[step]))}"


def check_matrices(matrices: Array, data: Sequences, steps: Array) -> None:
    """They are for the moves into `steps`."""
    values = peek(matrices)
    if values is None or not is_checking():
        return
    errors = abs(np.einsum("tij->ti", values) - 1)
    if errors.max() <= EDITED_TOLERANCE and values.min() >= 0:
        return
    k = np.argmin((errors <= EDITED_TOLERANCE).all(axis=1) & (values >= 0).all(axis=(1, 2)))
    step = int(steps[k])
    try:
        STOCHASTIC_MATRIX.check(values[k], "trans")
    except ValueError as error:
        raise ValueError(
            f"The transition matrix for the move into step {data.origin.step + step}, under "
            f"{_control(data, step)}, is not stochastic. {error}"
        ) from None


def for_a_control(problem: Problem, steps: Steps, error: ValueError) -> ValueError:
    """An error about a stretch of steps, as one about the first that fails, if some do not."""
    numbers = np.arange(problem.data.n_steps)[steps]

    def attempt(some: Array) -> ValueError | None:
        try:
            problem.model.table(problem.stretch(some))
        except ValueError as found:
            return found
        return None

    while len(numbers) > 1:
        first, second = np.array_split(numbers, 2)
        numbers = first if attempt(first) else second
    own, step = attempt(numbers), int(numbers[0])
    if own is None or not (control := _control(problem.data, step)):
        return error
    step += problem.data.origin.step
    return ValueError(f"The distributions fail at step {step}, under {control}. {own}")


def explain(problem: Problem, loglikelihoods: Array, allow_impossible: bool) -> None:
    """For results that are not all finite, or are None since they are being traced."""
    _check_support(problem)
    if loglikelihoods is None:  # -inf or NaN is all that the caller gets
        return
    if not (loglikelihoods < np.inf).all():
        _check_densities(problem)
    if not allow_impossible:
        sequence = int(np.flatnonzero(~np.isfinite(loglikelihoods))[0])
        alone = type(problem)(problem.model, problem.data.sample(np.array([sequence])))
        alpha = to_numpy(alone.recursions.filter(alone.trellis)[0])
        raise _impossible(problem, sequence, int(np.argmin(alpha.any(axis=1))))


def explain_step(problem: Problem, step: int) -> NoReturn:
    """For one of a single sequence that is known to be the first with no finite density."""
    _check_support(problem)
    _check_densities(problem)
    raise _impossible(problem, 0, step)


def _check_support(problem: Problem) -> None:
    model, data = problem.model, problem.data
    if data.values is not None and data.values.dtype != object:
        emissions = model.emissions or model.emissions_under(data.controls_at(slice(0, 1)))
        emissions.check_support(data)


def _check_densities(problem: Problem) -> None:
    data = problem.data
    for span in problem.spans():
        table = to_numpy(problem.table(span)).T
        for offset, state in np.argwhere(~(table < np.inf))[:1]:
            step, remedy = span.start + offset, "A log-density must be finite or -inf."
            if data.values.dtype != object and np.isnan(data.values[step]).any():
                remedy = "The distribution must leave out the coordinates that are NaN."
            control = _control(data, step) if problem.model.reads_controls else ""
            if "nan" in control:
                remedy = (
                    "A control cannot be missing, unless it is a lag or that step's observation "
                    "is NaN too."
                )
            raise ValueError(
                f"The log-density of {_observation(data, step)} under dists[{state}]"
                f"{control and ' and '}{control} is {table[offset, state]}. {remedy}"
            )


def _impossible(problem: Problem, sequence: int, offset: int) -> ImpossibleDataError:
    data, model = problem.data, problem.model
    step = seq_limits(data.seq_ends, sequence)[0] + offset
    sequence = int(data.all_ends.searchsorted(step, side="right"))
    several = len(data.all_ends) > 1 or data.origin.sequence > 0
    where = f" (step {offset} of sequence {data.origin.sequence + sequence})" * several
    cause, suspects = "every state", "that value, and the model's zeros"
    if (to_numpy(problem.table(slice(step, step + 1))) > -np.inf).any():
        cause = "every state that the chain can be in at that step"
        if model.semi_markov and (data.max_duration or model.hmm.max_duration):
            suspects = "that value, the model's zeros, and max_duration"
    if model.reads_controls and (control := _control(data, step)):
        suspects = f"{control}, {suspects}"
    if data.known_states is not None:
        cause, suspects = f"{cause} that state_seq allows", f"state_seq, {suspects}"
    return ImpossibleDataError(
        f"The data are impossible under this model: {_observation(data, step)}"
        f"{where} has probability zero in {cause}. Check {suspects}."
    )
