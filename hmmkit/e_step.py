"""An E-step's results, in the form that a model's `fit_` is given."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .backend import Array
from .models import ForwardBackward
from .problem import Problem
from .registry import to_numpy
from .sparse import SparseMatrix
from .stays import complete_counts
from .trellis import Chain, Expectations, Stepwise, Tally


def tally_moves(problem: Problem, tally: Tally) -> Any:
    """Run the E-step again, with each step's moves counted apart."""
    backend, trellis = problem.backend, problem.trellis
    chain = trellis.chain

    def matrices(steps: Array) -> Array:
        if chain.stepwise is not None:
            return chain.stepwise.matrices(steps)
        if chain.which is not None:
            return backend.take(chain.trans, chain.which[steps])
        trans = SparseMatrix(chain.pattern, chain.trans).toarray() if chain.pattern else chain.trans
        return backend.xp.broadcast_to(trans, (len(steps), *trans.shape))

    by_step = Chain(chain.init, None, {}, stepwise=Stepwise(matrices, tally), stays=chain.stays)
    return problem.recursions.expect(trellis._replace(chain=by_step)).transition_counts


def forward_backward_of(
    problem: Problem, chain: Chain, found: Expectations, again: Callable[[], Problem]
) -> ForwardBackward:
    """`again` poses the same problem, from a copy of the model that `fit_` cannot have edited."""
    backend, settings = problem.backend, problem.backend.untracked()

    def sum_over_moves(function: Callable[[Array, Array], Any]) -> Any:
        with backend.computing(), settings():
            return tally_moves(again(), lambda steps, counts, _: function(steps, counts))

    def xi() -> Array:
        moves = np.zeros((problem.data.n_steps, *[problem.model.n_states] * 2), backend.precision)
        sum_over_moves(lambda steps, counts: moves.__setitem__(steps - 1, counts))
        return backend.asarray(moves)

    counts = found.transition_counts
    if problem.model.chain.pattern is not None:
        counts = SparseMatrix(problem.model.chain.pattern, counts).to_scipy()
    else:
        counts = backend.asarray(to_numpy(counts).sum(axis=0) if counts.ndim == 3 else counts)
    fb = ForwardBackward(
        found.gamma, backend.asarray(found.init_counts), counts, xi, sum_over_moves
    )
    if chain.stays is not None:
        fb.duration_counts, fb.duration_controls = _durations(problem, chain, found)
    return fb


def _durations(problem: Problem, chain: Chain, found: Expectations) -> tuple[Array, Array]:
    model, backend, controls = problem.model, problem.backend, problem.stay_plan()[0]
    by_law = []
    for k, tables in enumerate(zip(*map(to_numpy, (*found.stay_counts, chain.arrays[3])))):
        dists = model.durations_under(None if controls is None else controls[k : k + 1, ...])
        by_law.append(complete_counts(backend, dists, *tables))
    if not model.stays_vary:
        return backend.asarray(by_law[0]), None
    size = max(map(len, by_law))
    return backend.asarray([np.pad(c, ((0, size - len(c)), (0, 0))) for c in by_law]), controls
