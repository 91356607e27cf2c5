"""A model joined to its data: the trellis for the recursions."""

import math
from typing import Any

import numpy as np

from . import blame, tree
from .backend import Array, Backend
from .data import WHOLE, Origin, Sequences, Stretch, all_finite, as_array, as_count, spans
from .domains import sum_tolerance
from .emissions import Emissions
from .known_states import restricted
from .lags import MissingControls, may_lack_controls
from .memory import require_room
from .models import AbstractHMM, SoftmaxTransitions
from .models.abstract import check_model
from .models.regression import Regression, RegressionEmissions
from .objects import as_objects, takes_objects
from .prepared import PreparedModel, is_ready_made, prepare
from .reading import as_controls, is_lazy
from .recursions import Recursions
from .registry import owner, peek, public, to_numpy
from .selection import resolve
from .stays import MAX_TABULATED, check_changes, n_scored
from .trellis import Chain, Stays, Steps, Stepwise, Trellis

MARGINALS, PATH, FOR_A_FIT = "The marginals", "The path", "The marginals that this fit needs"
MAX_FEW_VALUES = 2**20  # in the matrices of all distinct controls, if they are to be held at once


def read_observations(hmm: Any, obs_seq: Any, control_seq: Array) -> Array:
    if obs_seq.dtype.kind == "f" if type(obs_seq) is np.ndarray else owner(obs_seq):
        return obs_seq
    numeric = is_lazy(obs_seq) or getattr(getattr(obs_seq, "dtype", 0), "kind", "O") in "biuf"
    if not numeric and isinstance(hmm, AbstractHMM):
        stored: Any = hmm
        if is_ready_made(hmm):
            dists = stored.dists[0] if stored.period else stored.dists
        else:
            backend = resolve(hmm, control_seq)
            last = None if control_seq is None else backend.asarray(control_seq[-1:, ...])
            dists = backend.adopt_all(hmm).obs_distributions(last)
        if isinstance(dists, list | tuple) and dists and all(map(takes_objects, dists)):
            return as_objects(obs_seq)
    return as_array(obs_seq, "obs_seq")


def read_controls(control_seq: Any, hmm: Any = None) -> Array:
    if control_seq is None:
        return None
    controls = as_controls(control_seq, hmm)
    if controls.ndim == 0 or controls.shape[0] == 0:
        shape = tuple(controls.shape)
        raise ValueError(f"control_seq has shape {shape}, but it needs a control for step 0 on.")
    return controls


def without_missing_lags(model: PreparedModel, data: Sequences) -> Sequences:
    """See `hmmkit.lags`."""
    by_step = model.chain.trans is None
    if not ((model.reads_controls or by_step) and may_lack_controls(data)):
        return data
    with data.backend.computing():
        missing = MissingControls(data)
        steps = missing.like_lags()
        if model.reads_controls and not model.period:
            reads_all = isinstance(model.emissions, RegressionEmissions)
            data = missing.for_emissions(None if reads_all else model.table, steps)
        return missing.for_transitions(data, model.matrices_under, steps) if by_step else data


def pose(
    hmm: AbstractHMM,
    obs_seq: Any,
    control_seq: Any,
    seq_ends: Any,
    max_duration: int | None = None,
    *others: Any,
    backend: Backend | None = None,
    origin: Origin = WHOLE,
    keeps: str | None = None,
) -> "Problem":
    """Check a call's arguments, and put them on the backend that it will use.

    `keeps` names what the call holds for every step, which must fit in memory.
    """
    control_seq = read_controls(control_seq, hmm)
    obs_seq = read_observations(hmm, obs_seq, control_seq)
    if type(seq_ends) is not np.ndarray and owner(seq_ends) and peek(seq_ends) is None:
        others = (*others, seq_ends)
    if backend is None:
        model = prepare(hmm, (obs_seq, control_seq, *others))
    else:
        check_model(hmm)
        model = PreparedModel(backend, hmm, control_seq)
    backend = model.backend
    if backend is not model.output:
        obs_seq = to_numpy(obs_seq) if owner(obs_seq) else obs_seq
    if keeps and not (keeps == FOR_A_FIT and model.is_summarizable):
        per_step = () if keeps == PATH else (model.n_states,)
        require_room(keeps, (*obs_seq.shape[:1], *per_step), precision=backend.precision)
    data = Sequences(backend, obs_seq, control_seq, seq_ends, origin)
    problem = Problem(model, without_missing_lags(model, data))
    if max_duration is not None:
        if not model.semi_markov:
            raise TypeError(f"max_duration is for semi-Markov models, not {type(hmm).__name__}.")
        problem.data.max_duration = as_count(max_duration, "max_duration", least=1)
    if backend.differentiates:
        parameters = model.parameters if model.built_in else ()
        problem.traced = backend.is_traced(*parameters, obs_seq, control_seq, *others)
        if not problem.traced and not model.built_in:
            with backend.computing():
                problem.traced = backend.is_traced(*problem.first_arrays())
    return problem


def _some_controls(hmm: Any) -> Array:
    """Ones that suit a ready-made model, so that it can be checked with none given."""
    if not is_ready_made(hmm):
        return None
    softmax = isinstance(hmm.trans, SoftmaxTransitions)
    return np.zeros((1, len(hmm.trans.weights) if softmax else 1))


@public
def valid_hmm(hmm: AbstractHMM, control_seq: Any = None) -> bool:
    """Whether the sizes agree and every parameter is in range, as the constructors require.

    A model of your own that needs controls is checked under `control_seq`, which may also be the
    control of a single step.
    """
    if control_seq is None:
        return _is_valid(hmm, _some_controls(hmm), given=False)
    controls = to_numpy(as_controls(control_seq, hmm))
    if controls.ndim > 0:
        complete = controls[~np.isnan(controls).any(axis=tuple(range(1, controls.ndim)))]
        if _is_valid(hmm, complete, given=True):
            return True
    return controls.ndim < 2 and _is_valid(hmm, controls[None], given=True)


def _is_valid(hmm: AbstractHMM, controls: Array, given: bool) -> bool:
    try:
        controls = read_controls(controls)
        backend, steps = resolve(hmm, controls), np.arange(1 if controls is None else len(controls))
        model = PreparedModel(backend, hmm, controls)
        problem = Problem(model, Sequences(backend, steps, controls))
        with backend.computing():
            chain = problem.chain.whole(len(steps))
            model.emissions or model.emissions_under(problem.data.controls_at(steps))
            for dist in model.hmm.distributions() if model.ready_made else ():
                if isinstance(dist, Regression):
                    Emissions(backend, [dist], stacked=True)
                    if given:
                        dist.covariates(controls)
    except (ValueError, TypeError):
        return False
    trans = to_numpy(chain.trans)
    sums = chain.pattern.row_sums(trans) if chain.pattern else trans.sum(axis=-1, dtype=float)
    tolerance = sum_tolerance(trans, *tree.arrays(hmm))
    return bool(abs(np.append(sums, to_numpy(chain.init).sum(dtype=float)) - 1).max() <= tolerance)


class Problem:
    def __init__(self, model: PreparedModel, data: Sequences, traced: bool = False) -> None:
        self.model, self.data, self.traced = model, data, traced
        self.backend, self.output = model.backend, model.output
        self.recursions: Recursions = self.backend.recursions.suiting(model.semi_markov)

    @property
    def trellis(self) -> Trellis:
        model, data = self.model, self.data
        chain = model.chain if model.is_plain else self.chain
        table = self.densities if data.known_states is None else self.table
        size = math.prod(data.obs_seq.shape[1:])
        return Trellis(chain, table, data.n_steps, data.seq_ends, model.any_order, size)

    # Transitions

    @property
    def moves(self) -> Chain:
        """The chain, but for its stays."""
        model, data, chain = self.model, self.data, self.model.chain
        if model.period:
            phases = data.phases(model.period)
            if isinstance(phases, np.ndarray):
                return chain._replace(which=phases)
            return Chain(chain.init, self.backend.take(chain.trans, phases), {})
        if chain.trans is not None:
            return chain
        few = data.distinct_moves
        if few and len(few[0]) * model.n_states**2 <= MAX_FEW_VALUES:
            return Chain(chain.init, self.matrices(few[0]), {}, which=few[1])
        return Chain(chain.init, None, {}, stepwise=Stepwise(self.matrices))

    @property
    def chain(self) -> Chain:
        if not self.model.semi_markov:
            return self.moves
        controls, laws, n_lengths = self.stay_plan()
        tables = self.model.stays_under(controls, n_lengths)
        return self.moves._replace(stays=Stays(tables[0], tables[1], laws))

    def matrices(self, steps: Array) -> Array:
        """For the moves into these steps."""
        matrices = self.model.matrices_under(self.data.controls_into(steps))
        return self.checked_matrices(matrices, steps)

    def checked_matrices(self, matrices: Array, steps: Array) -> Array:
        if len(self.data.seq_ends) < self.data.n_steps:  # or else there is no move at all
            blame.check_matrices(matrices, self.data, self.data.steps_into(steps))
        if self.model.semi_markov:
            check_changes(matrices)
        return matrices

    @property
    def longest_stay(self) -> int:
        """The longest that the call, or else the model, allows in these data."""
        limit, longest = self.data.max_duration or self.model.hmm.max_duration, self.data.longest
        return longest if limit is None else min(as_count(limit, "max_duration", least=1), longest)

    def stay_plan(self) -> tuple[Array, Array, int]:
        """The control of each law of durations, the law at each step, and the longest stay."""
        model, data, n_lengths = self.model, self.data, self.longest_stay
        laws, firsts = np.zeros(data.n_steps, np.int64), np.array([data.n_steps - 1])
        if model.stays_vary:
            values = peek(data.control_seq)
            firsts = laws = np.arange(data.n_steps)
            if values is not None and not self.backend.is_traced(data.control_seq):
                _, firsts, laws = np.unique(values, True, True, axis=0)
            if len(firsts) * model.n_states * n_scored(n_lengths) > MAX_TABULATED:
                raise ValueError(
                    f"Durations depend on {len(firsts)} distinct controls, and each needs a table "
                    f"of {n_lengths} lengths, which is too many. Round them, or pass max_duration."
                )
        return data.select(data.control_seq, firsts), laws.reshape(-1), n_lengths

    # Emissions

    def table(self, steps: Steps) -> Array:
        known, table = self.data.known_states, self.densities(steps)
        return table if known is None else restricted(self.backend, table, known[steps])

    def densities(self, steps: Steps) -> Array:
        model = self.model
        if model.emissions is not None:
            return model.emissions.table(self.data.at(steps, model.reads_controls))
        try:
            return model.table(self.stretch(steps))
        except ValueError as error:
            raise blame.for_a_control(self, steps, error) from None

    def stretch(self, steps: Steps) -> Stretch:
        return self.data.at(steps, self.model.reads_controls)

    def summarize(self, steps: Steps, gamma: Array) -> Any:
        return self.model.families.statistics(self.stretch(steps), gamma)

    def spans(self) -> list[slice]:
        return spans(self.data.n_steps, self.backend.block_values // self.model.n_states)

    # Checks

    def first_arrays(self) -> list[Array]:
        """Something of every kind that the user's code computes, to see if any is traced."""
        model, first = self.model, np.zeros(1, np.int64)
        arrays = [*model.chain[:2], self.table(slice(0, 1))]
        if model.chain.trans is None:
            arrays.append(model.matrices_under(self.data.controls_into(first)))
        if model.semi_markov:
            arrays.append(model.stays_under(self.data.select(self.data.control_seq, first), 1)[0])
        return [array for array in arrays if array is not None]

    def has_values(self) -> bool:
        """False inside `jit` and the like."""
        return not self.traced or all(peek(array) is not None for array in self.first_arrays())

    def check(self, loglikelihoods: Array, allow_impossible: bool = False) -> None:
        """Raise, naming the step, unless the log-likelihoods are finite or allowed to be -inf."""
        values = peek(loglikelihoods)
        if values is None or not all_finite(values):
            blame.explain(self, values, allow_impossible)

    def total(self, loglikelihoods: Array) -> float:
        """Their sum, once they are checked."""
        total = float(np.add.reduce(to_numpy(loglikelihoods), 0, np.float64))
        if not math.isfinite(total):
            self.check(loglikelihoods)
        return total
