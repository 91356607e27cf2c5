"""Pictures, by matplotlib. Each function draws on `ax`, or on new axes, and returns them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import chains
from .backend import Array
from .data import as_array, as_seq_ends
from .inference import forward_backward
from .memory import at_most
from .models import ControlledEmissionHMM, PeriodicHMM
from .protocol import logdensityof
from .quoting import quote
from .registry import to_numpy


def _axes(ax: Any, xlabel: str, ylabel: str, whole: str = "") -> Any:
    """`whole` names the axes that count something."""
    try:
        from matplotlib import pyplot, ticker
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "hmmkit.plot needs matplotlib. Install it with `pip install matplotlib`."
        ) from error
    ax = pyplot.subplots(layout="constrained")[1] if ax is None else ax
    ax.set(xlabel=xlabel, ylabel=ylabel)
    for name in whole:
        getattr(ax, f"{name}axis").set_major_locator(ticker.MaxNLocator("auto", integer=True))
    return ax


def _rows(values: Any, name: str) -> Array:
    """One series, or a batch of them."""
    array = to_numpy(values)
    if array.ndim == 0 or array.size == 0 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must be a vector of numbers or a stack of them, not {quote(values)}."
        )
    return array.reshape(-1, array.shape[-1])


def _legend(ax: Any, artists: Sequence[Any], labels: Sequence[Any] | None) -> Any:
    if labels is not None:
        if len(labels) != len(artists):
            raise ValueError(f"There are {len(labels)} labels for {len(artists)} series.")
        for text in ax.legend(artists, list(map(str, labels))).get_texts():
            text.set_parse_math(False)
    return ax


def _bars(ax: Any, rows: Array, labels: Sequence[Any] | None) -> Any:
    places = np.arange(rows.shape[1])
    if len(rows) == 1:
        return _legend(ax, [ax.bar(places, rows[0])], labels)
    lines = ax.plot(places, rows.T, marker="o", markersize=3)
    ax.set_ylim(bottom=0)
    return _legend(ax, lines, labels)


def weights(weights: Any, ax: Any = None, *, labels: Sequence[Any] | None = None) -> Any:
    """The pieces of a broken stick as bars, or of several as lines."""
    rows = _rows(weights, "weights")
    return _bars(_axes(ax, "piece", "weight", "x"), rows, labels)


def stationary_distribution(
    trans: Any, ax: Any = None, *, labels: Sequence[Any] | None = None
) -> Any:
    """That of a matrix as bars, or of several as lines."""
    rows = _rows(chains.stationary_distribution(trans), "trans")
    return _bars(_axes(ax, "state", "stationary probability", "x"), rows, labels)


def transition_matrix(trans: Any, ax: Any = None, *, colorbar: bool = True) -> Any:
    """A heatmap, from white at 0 to dark at 1. Its square-root scale keeps rare moves visible."""
    matrix = to_numpy(chains.as_matrices(trans))
    if matrix.ndim > 2:
        raise ValueError(f"trans must be one matrix, but its shape is {matrix.shape}.")
    ax = _axes(ax, "to state", "from state", "xy")
    from matplotlib.colors import PowerNorm

    image = ax.imshow(matrix, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    if colorbar:
        ax.figure.colorbar(image, ax=ax, label="probability", shrink=0.8)
    return ax


def state_sequence(states: Any, ax: Any = None, *, labels: Sequence[Any] | None = None) -> Any:
    """The state at each step."""
    rows, ax = _rows(states, "states"), _axes(ax, "step", "state", "xy")
    return _legend(ax, ax.plot(rows.T, drawstyle="steps-mid", linewidth=1), labels)


def likelihood_curve(
    estimate: Any, ax: Any = None, *, labels: Sequence[Any] | None = None, depth: float = 20.0
) -> Any:
    """From `fit_concentration(..., method="grid")`: each curve, down to `depth` below its peak."""
    if getattr(estimate, "curve", None) is None:
        raise ValueError('The estimate has no curve. Use fit_concentration(..., method="grid").')
    grid, curves = to_numpy(estimate.grid), _rows(estimate.curve, "curve")
    grid, curves = np.sort(grid), curves[:, np.argsort(grid)]
    ax = _axes(ax, "concentration", "log-likelihood, less the best")
    lines = ax.semilogx(grid, curves.T)
    shown = np.flatnonzero((curves > -depth).any(axis=0))
    ax.set_xlim(grid[max(shown[0] - 1, 0)], grid[min(shown[-1] + 1, len(grid) - 1)])
    ax.set_ylim(-depth, depth / 20)
    ax.xaxis.set_major_formatter("{x:g}")
    return _legend(ax, lines, labels)


def history(fit: Any, ax: Any = None, *, labels: Sequence[Any] | None = None) -> Any:
    """The objective at each iteration of a fit, or the concentration at each step of Adam."""
    if hasattr(fit, "loglikelihood_evolution"):
        values, name = fit.loglikelihood_evolution, "log-likelihood"
    elif getattr(fit, "history", None) is not None:
        values, name = fit.history, "concentration"
    else:
        raise ValueError('There is no history. Pass a fit, or an estimate by method="adam".')
    rows, ax = _rows(values, name), _axes(ax, "iteration", name, "x")
    return _legend(ax, ax.plot(rows.T), labels)


def _series(values: Any, name: str) -> Array:
    array = to_numpy(as_array(values, name))
    if array.ndim == 0 or array.size != len(array):
        raise ValueError(f"{name} must have one number a step, but its shape is {array.shape}.")
    return array.reshape(-1).astype(float)


def _times(x: Any, n_steps: int) -> Array:
    """Matplotlib cannot place pandas's periods, so they stand at their starts."""
    times: Array = np.arange(n_steps) if x is None else np.asarray(x)
    is_periods = times.dtype == object and hasattr(times[0], "to_timestamp")
    return np.array([period.to_timestamp() for period in times]) if is_periods else times


def _state_names(labels: Sequence[Any] | None, n_states: int) -> Sequence[Any]:
    return [f"state {i}" for i in range(n_states)] if labels is None else labels


def series(
    obs_seq: Any, states: Any, ax: Any = None, *, x: Any = None, labels: Sequence[Any] | None = None
) -> Any:
    """The observations, coloured by state. `x` may give their times."""
    values, states = _series(obs_seq, "obs_seq"), _series(states, "states")
    if len(states) != len(values):
        raise ValueError(f"states has {len(states)} steps, but obs_seq has {len(values)}.")
    ax = _axes(ax, "step" if x is None else "", "observation")
    x, n_states = _times(x, len(values)), int(states.max()) + 1
    at_most(n_states, "The number of states", 10_000)
    ax.plot(x, values, color="0.8", linewidth=0.7)
    dots = [
        ax.plot(x[states == i], values[states == i], ".", color=f"C{i}", markersize=4)[0]
        for i in range(n_states)
    ]
    return _legend(ax, dots, _state_names(labels, n_states))


def state_probabilities(
    gamma: Any, ax: Any = None, *, x: Any = None, labels: Sequence[Any] | None = None
) -> Any:
    """(T, N) probabilities, stacked."""
    rows, ax = _rows(gamma, "gamma"), _axes(ax, "step" if x is None else "", "probability")
    colors = [f"C{i}" for i in range(rows.shape[1])]
    areas = ax.stackplot(_times(x, len(rows)), rows.T, colors=colors, linewidth=0)
    ax.margins(0)
    return _legend(ax, areas, _state_names(labels, rows.shape[1]))


def densities(
    hmm: Any,
    obs_seq: Any,
    ax: Any = None,
    *,
    control_seq: Any = None,
    seq_ends: Any = None,
    labels: Sequence[Any] | None = None,
) -> Any:
    """Over a histogram: each state's density times its share of the steps, and their sum.

    It is for observations of one number. Controls may drive the transitions, but not the densities.
    """
    if isinstance(hmm, ControlledEmissionHMM | PeriodicHMM):
        raise TypeError(
            "This model's densities change with its controls, so no one curve shows them. Plot "
            "its pseudo-residuals with residual_qq."
        )
    dists = hmm.obs_distributions(None)
    if math.prod(getattr(dists[0], "step_shape", ())) > 1:
        raise TypeError(
            "This model's observations are vectors, and densities shows single numbers. Plot each "
            "column's pseudo-residuals with residual_qq."
        )
    values = _series(obs_seq, "obs_seq")
    gamma, _ = forward_backward(hmm, obs_seq, control_seq, seq_ends=seq_ends)
    seen = ~np.isnan(values)
    shares = to_numpy(gamma)[seen].mean(axis=0)
    values, counts = values[seen], all(getattr(dist, "discrete", False) for dist in dists)
    ax = _axes(ax, "observation", "probability" if counts and np.ptp(values) < 200 else "density")
    grid = np.linspace(values.min(), values.max(), 1000)
    if counts:
        grid = np.unique(grid.round() if (values == values.round()).all() else values)
    if counts and np.ptp(values) < 200:
        points, tallies = np.unique(values, return_counts=True)
        ax.bar(points, tallies / len(values), np.diff(points).min(initial=1), color="0.85")
    else:
        ax.hist(values, int(np.clip(2 * len(values) ** 0.4, 10, 100)), density=True, color="0.85")
    curves = np.array(
        [share * np.exp(to_numpy(logdensityof(dist, grid))) for share, dist in zip(shares, dists)]
    )
    lines = [
        ax.plot(grid, curve, color=f"C{i}", marker="." * counts)[0]
        for i, curve in enumerate(curves)
    ]
    lines += ax.plot(grid, curves.sum(axis=0), "k--", linewidth=1)
    return _legend(ax, lines, [*_state_names(labels, len(dists)), "all"])


def residual_qq(residuals: Any, ax: Any = None) -> Any:
    """Against the standard Normal, with a band that holds each of its points 95% of the time."""
    from scipy import stats

    values = _series(residuals, "residuals")
    values = np.sort(values[~np.isnan(values)])
    ranks, ax = np.arange(1, len(values) + 1), _axes(ax, "Normal quantile", "pseudo-residual")
    some = np.unique(
        np.r_[
            np.geomspace(1, len(values), 60), len(values) + 1 - np.geomspace(1, len(values), 60)
        ].round()
    )
    band = stats.norm.ppf(stats.beta.interval(0.95, some, len(values) + 1 - some))
    ax.fill_between(stats.norm.ppf((some - 0.5) / len(values)), *band, color="0.9")
    ax.axline((0, 0), slope=1, color="0.4", linewidth=1)
    ax.plot(stats.norm.ppf((ranks - 0.5) / len(values)), values, ".", markersize=4)
    return ax


def autocorrelation(
    residuals: Any, ax: Any = None, *, max_lag: int = 20, seq_ends: Any = None
) -> Any:
    """Within sequences, with a band that holds 95% of those of independent values."""
    values = _series(residuals, "residuals")
    seen, ends = ~np.isnan(values), as_seq_ends(seq_ends, len(values))
    centered = np.where(seen, values - values[seen].mean(), 0)
    sequence = ends.searchsorted(np.arange(len(values)), side="right")
    lags = np.arange(1, at_most(min(max_lag, len(values) - 1), "max_lag", 10_000) + 1)
    sums = [centered[k:] @ (centered[:-k] * (sequence[k:] == sequence[:-k])) for k in lags]
    ax, half = _axes(ax, "lag", "autocorrelation", "x"), 1.96 / np.sqrt(seen.sum())
    ax.axhspan(-half, half, color="0.9")
    ax.axhline(0, color="0.4", linewidth=1)
    ax.bar(lags, np.array(sums) / (centered @ centered), 0.4)
    return ax
