"""Pictures, by matplotlib. Each function draws on `ax`, or on new axes, and returns them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import chains
from .backend import Array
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
        raise ValueError(f"{name} must be a vector of numbers or a stack of them, not {values!r}.")
    return array.reshape(-1, array.shape[-1])


def _legend(ax: Any, artists: Sequence[Any], labels: Sequence[Any] | None) -> Any:
    if labels is not None:
        if len(labels) != len(artists):
            raise ValueError(f"There are {len(labels)} labels for {len(artists)} series.")
        for text in ax.legend(artists, list(map(str, labels)), frameon=False).get_texts():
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
