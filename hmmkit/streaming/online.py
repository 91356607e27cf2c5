"""Filtering a sequence as it arrives, in constant memory."""

from typing import Any

import numpy as np

from .. import blame
from ..backend import Array
from ..data import Origin, Sequences, as_count, spans
from ..memory import require_room
from ..models import AbstractHMM, AbstractHSMM
from ..models.abstract import check_model
from ..objects import is_absent
from ..prepared import prepare
from ..problem import Problem, read_controls, read_observations
from ..reading import has_no_steps
from ..registry import public, to_numpy
from ..selection import choice_of, choosing, copied
from .belief import Belief, Moves, read_belief, step_back
from .history import History, read_history, take_block
from .stepper import Stepper, as_block


class OnlineFilter:
    """Follows one sequence, a step or a block at a time, under a copy of `hmm`.

    The marginals of a step come out once `lag` more steps have been seen, and are given all of
    those. With no lag they are the rows of `forward`. After an error it is as it was before.
    `hk.save` and `pickle` keep its place.
    """

    _hmm: AbstractHMM

    @public
    def __init__(self, hmm: AbstractHMM, lag: int = 0) -> None:
        self._lag = as_count(lag, "lag")
        self._belief: Belief | None = None
        self._history = History()
        self.hmm = hmm

    @property
    def hmm(self) -> Any:
        """A copy of the model. Assign another with the same states, to go on under that."""
        return copied(self._hmm)

    @hmm.setter
    def hmm(self, hmm: AbstractHMM) -> None:
        check_model(hmm)
        if isinstance(hmm, AbstractHSMM):
            raise TypeError(
                "A semi-Markov model cannot be filtered in constant memory, since a stay may have "
                "begun at any step. Use hk.forward."
            )
        if self._belief is not None and len(hmm) != len(self._hmm):
            raise ValueError(f"hmm has {len(hmm)} states, but the filter has {len(self._hmm)}.")
        self._hmm = copied(hmm)
        self._stepper: Stepper | None = None

    @property
    def lag(self) -> int:
        return self._lag

    @property
    def n_steps(self) -> int:
        """How many have been seen."""
        return 0 if self._belief is None else int(self._belief.totals[0])

    @property
    def loglikelihood(self) -> float:
        """Of all the steps so far."""
        return 0.0 if self._belief is None else float(self._belief.totals[1])

    @property
    def alpha(self) -> Array:
        """(N,): the probability of each state at the latest step. None before the first."""
        return None if self._belief is None else self._out(self._belief.filtered[0].copy())

    @property
    def pending(self) -> Array:
        """(up to lag, N): the marginals that have not come out yet, given all that was seen."""
        rows = np.empty((min(self.lag, self.n_steps), len(self._hmm)))
        if self._belief is not None and len(rows):
            rows[-1] = self._belief.filtered[0]
            for back in range(1, len(rows)):
                rows[-back - 1] = step_back(
                    self._moves, self._belief, self.n_steps - back, rows[-back]
                )
        return self._out(rows)

    def _out(self, marginals: Array) -> Array:
        return marginals if self._stepper is None else self._stepper.output.asarray(marginals)

    def reset(self) -> None:
        """Start a new sequence."""
        self._belief, self._history = None, History()

    def update(self, obs: Any, control: Any = None) -> Array:
        """Take in one step. It returns the (N,) marginals of `lag` steps ago, or at first None."""
        stepper, belief = self._stepper, self._belief
        is_opening = stepper and stepper.may_have_lags and self._history.opening is None
        if stepper and belief and stepper.takes_single_steps and not is_opening:
            single, out = stepper.single(obs, control), np.empty((1, stepper.model.n_states))
            if single and stepper.advance(stepper.moves, *single, belief, out):
                return stepper.output.asarray(out[0]) if belief.totals[0] > self._lag else None
        rows = self.extend(as_block(obs), None if control is None else as_block(control))
        return rows[0, ...] if rows.shape[0] else None

    @public
    def extend(self, obs_seq: Any, control_seq: Any = None) -> Array:
        """Take in a block. It returns a row of marginals for each step that is now `lag` old."""
        if has_no_steps(obs_seq):
            return self._out(np.empty((0, len(self._hmm))))
        controls, seen = read_controls(control_seq, self._hmm), self.n_steps
        obs = read_observations(self._hmm, obs_seq, controls)
        # A bare None has no shape, and with no step present there is none to borrow.
        unseen = isinstance(obs, np.ndarray) and obs.ndim == 1 and all(map(is_absent, obs))
        obs = np.full(len(obs), np.nan) if unseen and obs.dtype == object else obs
        stepper = self._stepper or Stepper(prepare(self._hmm, (obs, controls)))
        model, backend = stepper.model, stepper.backend
        if controls is None and (model.reads_controls or not model.is_plain):
            raise TypeError("This model needs a control for each step.")
        require_room("The marginals", (*obs.shape[:1], model.n_states), "Pass shorter blocks.")
        data, history = Sequences(backend, obs, controls, origin=Origin(seen)), self._history
        belief = self._belief_under(stepper)
        out = np.empty((data.n_steps, model.n_states))
        per_step = model.n_states if model.is_plain else len(stepper.moves.sources)
        with choosing(choice_of(stepper.output)), backend.computing(), backend.untracked()():
            if stepper.may_have_lags:
                data, left_out, history = take_block(model, data, history)
                unseen = left_out.all()
                data = data if unseen else data.leaving_out(left_out)
            problem = Problem(model, data)
            for span in spans(data.n_steps, 2**18 // per_step):
                table = np.zeros((model.n_states, span.stop - span.start))
                table[...] = 0 if unseen else to_numpy(problem.table(span))
                chances = stepper.chances_into(data, span)
                taken = stepper.advance(stepper.moves, chances, table, belief, out[span])
                if taken < table.shape[1]:
                    blame.explain_step(problem, span.start + taken)
        self._stepper, self._belief, self._moves = stepper, belief, stepper.moves
        self._history = history
        return self._out(out[max(self.lag - seen, 0) :])

    def _belief_under(self, stepper: Stepper) -> Belief:
        """A copy to work on."""
        if self._belief is None:
            shape = (self.lag, len(stepper.moves.sources))
            require_room("The moves of the last steps", shape, "Use a shorter lag.")
            init = to_numpy(stepper.model.chain.init).astype(np.float64)
            with np.errstate(divide="ignore"):
                return Belief(np.zeros(3), np.array([init, np.log(init)]), np.zeros(shape))
        totals, filtered, recent = map(np.copy, self._belief)
        if not self.lag:
            recent = np.zeros((0, len(stepper.moves.sources)))
        elif stepper is not self._stepper and not all(
            map(np.array_equal, stepper.moves, self._moves)
        ):
            raise ValueError("With a lag, the new model's trans must store the same entries.")
        return Belief(totals, filtered, recent)

    def __getstate__(self) -> dict[str, Any]:
        """These names are part of the format of saved files."""
        names = (*Belief._fields, *Moves._fields)
        arrays = self._belief and dict(zip(names, map(np.copy, (*self._belief, *self._moves))))
        history = self._history._asdict()
        return {"hmm": self._hmm, "lag": self.lag, "belief": arrays, "history": history}

    def __setstate__(self, state: dict[str, Any]) -> None:
        OnlineFilter.__init__(self, state["hmm"], state["lag"])
        if "history" in state:
            self._history = read_history(state["history"])
        if state["belief"] is not None:
            try:
                self._belief, self._moves = read_belief(state["belief"], len(self._hmm), self.lag)
            except ValueError as error:
                raise ValueError(
                    f"The filter's belief does not suit its model and its lag: {error}"
                ) from None
            if "history" not in state:  # its last step may have been a gap
                self._history = History(opening=0, last_gap=self.n_steps - 1)

    def __repr__(self) -> str:
        return (
            f"OnlineFilter(lag={self.lag}, n_steps={self.n_steps}, "
            f"loglikelihood={self.loglikelihood:.10g})"
        )
