"""An E-step's results: as sufficient statistics, or in the form that a model's `fit_` is given."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .backend import Array, Backend
from .memory import require_room
from .models import ForwardBackward
from .prepared import PreparedModel
from .problem import Problem
from .registry import to_numpy
from .sparse import SparseMatrix
from .stays import complete_counts, pack_counts
from .trellis import Chain, Expectations, Stepwise, Tally, Trellis


class Summary(NamedTuple):
    """All that an M-step needs from some data, as NumPy's doubles. Those of two sets add up."""

    loglikelihood: float
    init_counts: Array
    transition_counts: Array
    statistics: Any
    duration_counts: Array = None  # from `pack_counts`

    def __add__(self, other: Any) -> "Summary":
        sums = [mine + theirs for mine, theirs in zip(self[:4], other)]
        if self.duration_counts is not None:
            short, long = sorted((self.duration_counts, other.duration_counts), key=len)
            sums.append(long + np.pad(short, ((0, len(long) - len(short)), (0, 0))))
        return Summary(*sums)

    def discounted(self, factor: float) -> "Summary":
        durations = None if self.duration_counts is None else factor * self.duration_counts
        scaled = [factor * count for count in self[:3]]
        return Summary._make([*scaled, self.statistics.discounted(factor), durations])


def require_summarizable(model: PreparedModel, what: str) -> None:
    if model.is_summarizable:
        return
    culprit: str | None = f"{type(model.hmm).__name__}, which is fitted through its own fit_"
    if model.ready_made and model.chain.trans is None:
        culprit = "SoftmaxTransitions"
    elif model.ready_made:
        culprit = model.emissions.unsummarizable if model.emissions else "these distributions"
    raise TypeError(
        f"{what} needs sufficient statistics, and there are none for {culprit}. Fit it to a "
        "sample of the sequences that fits in memory, or use another family."
    )


def score(problem: Problem) -> float:
    return problem.total(problem.recursions.loglikelihoods(problem.trellis))


def sums_of(problem: Problem, trellis: Trellis) -> Expectations:
    """An E-step with statistics in place of gamma, brought to the host in one transfer."""
    backend, streams = problem.backend, problem.model.families.streams
    found = problem.recursions.expect(trellis, problem.summarize if streams else None)
    if not streams:
        statistics = problem.summarize(slice(0, trellis.n_steps), found.gamma.T)
        found = found._replace(gamma=None, statistics=statistics)
    in_doubles = backend.xp is np and backend.precision == "float64"
    return found if in_doubles else backend.fetch(found)


def summarize(problem: Problem) -> Summary:
    trellis = problem.trellis._replace(wants_gradient=False)
    found = sums_of(problem, trellis)
    total, stays = problem.total(found.loglikelihoods), trellis.chain.stays
    durations = stays and pack_counts(*found.stay_counts)
    return Summary(total, found.init_counts, found.transition_counts, found.statistics, durations)


def tallying(backend: Backend, trellis: Trellis, tally: Tally) -> Trellis:
    """With each step's moves counted apart."""
    chain = trellis.chain

    def matrices(steps: Array) -> Array:
        if chain.stepwise is not None:
            return chain.stepwise.matrices(steps)
        if chain.which is not None:
            return backend.take(chain.trans, chain.which[steps])
        trans = SparseMatrix(chain.pattern, chain.trans).toarray() if chain.pattern else chain.trans
        return backend.xp.broadcast_to(trans, (len(steps), *trans.shape))

    by_step = Chain(chain.init, None, {}, stepwise=Stepwise(matrices, tally), stays=chain.stays)
    return trellis._replace(chain=by_step)


def tally_moves(problem: Problem, tally: Tally) -> Any:
    """It runs the E-step again."""
    trellis = tallying(problem.backend, problem.trellis, tally)
    return problem.recursions.expect(trellis).transition_counts


def forward_backward_of(
    problem: Problem, chain: Chain, found: Expectations, again: Callable[[], Problem]
) -> ForwardBackward:
    """`again` poses the same problem, from a copy of the model that `fit_` cannot have edited."""
    backend, settings = problem.backend, problem.backend.untracked()

    def sum_over_moves(function: Callable[[Array, Array], Any]) -> Any:
        with backend.computing(), settings():
            return tally_moves(again(), lambda steps, counts, _: function(steps, counts))

    def xi() -> Array:
        shape = (problem.data.n_steps, *[problem.model.n_states] * 2)
        require_room("xi", shape, "Use transition_counts or sum_over_moves.", backend.precision)
        moves = np.zeros(shape, backend.precision)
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
        fb.duration_counts, fb.duration_controls = _durations(problem, found)
        fb._stay_counts = pack_counts(*found.stay_counts)
    return fb


def _durations(problem: Problem, found: Expectations) -> tuple[Array, Array]:
    model, backend, controls = problem.model, problem.backend, problem.stay_plan()[0]
    by_law = []
    for k, tables in enumerate(zip(*map(to_numpy, found.stay_counts))):
        dists = model.durations_under(None if controls is None else controls[k : k + 1, ...])
        by_law.append(complete_counts(backend, dists, *tables))
    if not model.stays_vary:
        return backend.asarray(by_law[0]), None
    size = max(map(len, by_law))
    return backend.asarray([np.pad(c, ((0, size - len(c)), (0, 0))) for c in by_law]), controls
