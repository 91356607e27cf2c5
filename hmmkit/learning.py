"""Baum-Welch: expectation-maximisation for hidden Markov models."""

import math
from contextlib import ExitStack
from numbers import Real
from typing import Any

import numpy as np

from . import tree
from .backend import Backend
from .data import Sequences, as_count
from .device_fitting import where_quicker
from .distributions.floors import FLOOR
from .e_step import require_summarizable
from .errors import CollapseWarning, gathering_notices
from .fit import Fit
from .gradient_fitting import fit_gradient, with_known_states
from .holding import Holding
from .learner import Learner
from .models import AbstractHMM
from .models.abstract import check_model
from .optimization.restrictions import Restrictions
from .problem import FOR_A_FIT, pose
from .progress import Progress
from .quoting import quote
from .registry import peek, public
from .streaming.partitions import PartitionedData, as_partitions
from .unobserved import report_columns


@public
def baum_welch(
    guess: AbstractHMM,
    obs_seq: Any,
    control_seq: Any = None,
    *,
    seq_ends: Any = None,
    max_duration: int | None = None,
    state_seq: Any = None,
    fixed: Any = None,
    tied: Any = None,
    atol: float = 1e-5,
    max_iterations: int = 100,
    loglikelihood_increasing: bool = True,
    progress: bool | None = None,
) -> Fit:
    """Fit a copy of `guess` by maximum likelihood, or to the posterior mode if it has a prior.

    Each iteration scores the model, records the score and updates the model. The fit stops once
    the score gains less than `atol`, or after `max_iterations`. A fall beyond `atol` and rounding
    means a faulty `fit_`, and raises an error unless `loglikelihood_increasing` is false or a
    state has collapsed.

    `state_seq` gives the states that are known, with -1 for the others. `fixed` names parameters
    to hold, such as "init" or "trans[0, 1]", and `tied` those to keep equal, such as "sigma".
    Where there is no M-step for that, or the model has no `fit_`, `fit_gradient` does the fitting,
    in up to ten of its steps for each iteration allowed.
    `progress` shows a bar: by default after a second, in a terminal or a notebook.
    """
    max_iterations = as_count(max_iterations, "max_iterations")
    if not isinstance(atol, Real) or math.isnan(atol):
        raise ValueError(f"atol must be a number, not {quote(atol)}.")
    check_model(guess)
    restrictions = Restrictions(fixed, tied)
    holding = Holding(guess, restrictions) if restrictions else None
    if type(guess).fit_ is AbstractHMM.fit_ or (holding and not holding.is_exact):
        if not isinstance(obs_seq, np.ndarray) and as_partitions(obs_seq, control_seq, seq_ends):
            raise TypeError(
                "A fit over partitions needs an M-step, and there is none for ties, for partly "
                "fixed distributions, or for a model with no fit_."
            )
        options = {"seq_ends": seq_ends, "max_duration": max_duration, "state_seq": state_seq}
        options |= {"max_iterations": 10 * max_iterations, "progress": progress}
        return fit_gradient(guess, obs_seq, control_seq, fixed=fixed, tied=tied, **options)
    guess = holding.guess if holding else guess
    data, output = _read_data(guess, (obs_seq, control_seq, seq_ends), max_duration, state_seq)
    backend = data.backend
    history: list[float] = []
    converged = False

    bar = Progress("Baum-Welch", max_iterations, progress)
    with gathering_notices() as notices, bar, backend.computing(), ExitStack() as stack:
        learner = Learner(guess, data)
        stack.enter_context(learner.iterating())
        for iteration in range(max_iterations):
            comparable = iteration > 0 and not learner.has_dropped_moves()
            history.append(learner.improve())
            if holding:
                learner.restart(holding.restored(learner.hmm))
            bar.advance(history[-1])
            if not comparable:
                continue
            gain = history[-1] - history[-2]
            # A floored covariance is ill-conditioned, which magnifies rounding.
            collapsed = CollapseWarning in notices.values()
            magnified = FLOOR**-2 if collapsed else 64
            rounding = magnified * learner.floor.eps * (abs(history[-1]) + data.n_steps)
            fell = gain < -(max(atol, 0) + rounding)
            if fell and loglikelihood_increasing and not collapsed:
                raise RuntimeError(
                    f"The log-likelihood decreased from {history[-2]:.10g} to {history[-1]:.10g} "
                    f"at iteration {iteration}. Check that each fit_ maximises its weighted "
                    "likelihood plus any log_prior, or pass loglikelihood_increasing=False."
                )
            if gain < atol:
                converged = not fell
                break
        total = np.float64(learner.score())
        report_columns(data, learner.run, obs_seq)
    loglikelihood = output.adopt(total)
    hmm = learner.hmm if output is learner.backend else output.adopt_all(learner.hmm)
    return Fit(
        hmm, output.floats(np.array(history)), converged, loglikelihood, None, guess, restrictions
    )


def _read_data(
    guess: AbstractHMM, arrays: tuple[Any, ...], max_duration: int | None, state_seq: Any
) -> tuple[Sequences | PartitionedData, Backend]:
    """With the backend of the results. A memory-mapped array is read in parts, if it can be."""
    if partitions := as_partitions(*arrays):
        parts = PartitionedData(guess, partitions, max_duration)
        if not isinstance(arrays[0], np.ndarray):
            require_summarizable(parts.model, "A fit over partitions")
            if state_seq is not None:
                raise TypeError("A fit over partitions takes no state_seq.")
        is_traced = not all(peek(leaf) is not None for leaf in tree.arrays(guess))
        if parts.model.is_summarizable and state_seq is None and not is_traced:
            return parts, parts.model.output
    posed = pose(guess, *arrays, max_duration, keeps=FOR_A_FIT)
    with_known_states(posed, state_seq)
    if not posed.has_values():
        raise TypeError(
            "baum_welch stops on the values that it finds, so it cannot be traced. Call it "
            "outside jit, grad and vmap."
        )
    return where_quicker(posed).data, posed.output
