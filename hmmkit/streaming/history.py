"""Missing lags in a stream: the rules of `hmmkit.lags`, from the steps seen so far."""

from typing import Any, NamedTuple

import numpy as np

from ..backend import Array
from ..data import Sequences, as_count
from ..lags import MissingControls, entries_of, may_lack_controls
from ..models.regression import RegressionEmissions
from ..prepared import PreparedModel
from ..quoting import quote, shorten
from ..registry import to_numpy


class History(NamedTuple):
    """What tells a missing lag from any other missing control, and stands in for it in a move."""

    opening: int | None = None  # the steps before the first with all its controls; None until then
    last_gap: int | None = None  # the latest step with a missing value
    controls: list[float] | None = None  # the last known in each column, if moves depend on them


def read_history(saved: Any) -> History:
    if not isinstance(saved, dict) or saved.keys() != set(History._fields):
        raise ValueError(f"history must hold {[*History._fields]}, not {quote(saved)}.")
    for name in ("opening", "last_gap"):
        if saved[name] is not None:
            as_count(saved[name], name)
    controls = saved["controls"]
    if controls is not None and not (
        isinstance(controls, list) and all(type(control) is float for control in controls)
    ):
        raise ValueError(f"controls must be a list of floats, not {quote(controls)}.")
    return History(**saved)


def may_have_lags(model: PreparedModel) -> bool:
    return (model.reads_controls or model.chain.trans is None) and not model.period


def take_block(
    model: PreparedModel, data: Sequences, before: History
) -> tuple[Sequences, Array, History]:
    """The block with its moves' lags filled in, the steps to leave out, and the history after."""
    steps = data.origin.step + np.arange(data.n_steps)
    rows = to_numpy(data.control_seq).reshape(data.n_steps, -1)
    entries = np.isnan(rows)
    lacking = entries.any(axis=1)
    absent = np.zeros_like(lacking) if data.absent is None else to_numpy(data.absent)
    gaps = absent
    if data.values.dtype.kind == "f":
        gaps = np.isnan(data.values).reshape(data.n_steps, -1).any(axis=1)

    opening = before.opening
    if opening is None and not lacking.all():
        opening = int(steps[lacking.argmin()])
    known = None
    if model.chain.trans is None:
        columns = np.vstack([_earlier(before, rows), rows]).T
        latest = len(rows) - np.isnan(columns)[:, ::-1].argmin(axis=1)
        known = columns[np.arange(len(columns)), latest].tolist()
    after = History(opening, int(steps[gaps][-1]) if gaps.any() else before.last_gap, known)
    if not may_lack_controls(data):
        return data, absent, after

    like_lags = lacking
    if opening is not None:
        first = -np.inf if before.last_gap is None else before.last_gap
        last_gaps = np.maximum.accumulate(np.append(first, np.where(gaps, steps, first)))[:-1]
        reach = max(opening + 1, rows.shape[1])
        # Any step that is missing altogether may turn out to be padding.
        like_lags = lacking & ((steps < opening) | (steps - last_gaps <= reach) | absent)
    left_out = absent | _unscorable(model, data, like_lags & ~absent)
    if known is not None:
        data = _with_moves_filled(model, data, like_lags & (steps > 0), before)
    return data, left_out, after


def _earlier(history: History, rows: Array) -> Array:
    fits = history.controls is not None and len(history.controls) == rows.shape[1]
    return np.array(history.controls) if fits else np.full(rows.shape[1], np.nan)


def _unscorable(model: PreparedModel, data: Sequences, among: Array) -> Array:
    if not model.reads_controls or isinstance(model.emissions, RegressionEmissions):
        return among & model.reads_controls

    def scores(steps: Array, controls: Array) -> Array:
        return model.table(data.at(steps)._replace(controls=controls))

    return to_numpy(MissingControls(data).needed(scores, among))


def _with_moves_filled(
    model: PreparedModel, data: Sequences, among: Array, before: History
) -> Sequences:
    """One step is put ahead of the block, to stand for all those before."""
    given = to_numpy(data.control_seq)
    earlier = _earlier(before, given.reshape(data.n_steps, -1)).reshape(given[:1].shape)
    controls = np.concatenate([earlier, given], dtype=given.dtype)
    longer = Sequences(data.backend, np.zeros(len(controls)), controls)
    filled = MissingControls(longer).for_transitions(
        longer, model.matrices_under, np.append(False, among)
    )

    matrices = entries_of(data.backend, model.matrices_under)
    still = MissingControls(filled)
    for k in np.flatnonzero(to_numpy(still.needed(matrices, still.steps & [False, *among])))[:1]:
        step = data.origin.step + k - 1
        raise ValueError(
            f"The move into step {step}, under control_seq[{step}] = {shorten(str(controls[k]))}, "
            "needs a control that no step has had yet. If it is a lag, pass the first steps to "
            "extend as one block, up to one that has them all."
        )
    return data.with_controls(filled.select(filled.control_seq, slice(1, None)))
