import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import hmmkit as hk
from hmmkit import stick_breaking as sb


@pytest.fixture
def ax():
    return Figure().add_subplot()


def test_bars_show_a_backends_values(ax):
    trans = torch.tensor([[0.9, 0.1], [0.3, 0.7]], requires_grad=True)
    assert hk.plot.stationary_distribution(trans, ax) is ax
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([0.75, 0.25])


def test_rows_of_a_heatmap_are_where_moves_start(ax):
    hk.plot.transition_matrix([[0.9, 0.1], [0.3, 0.7]], ax)
    assert (ax.images[0].get_array()[1, 0], ax.get_ylabel()) == (0.3, "from state")


def test_labels_stay_text(ax):
    labels = ["_first", r"$5 to $\\"]
    hk.plot.state_sequence([[0, 1], [1, 1]], ax, labels=labels).figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == labels


def test_a_curve_peaks_at_its_estimate(ax):
    estimate = sb.fit_concentration(sb.transition_matrix(0, 9, 3), method="grid")
    grid, curve = hk.plot.likelihood_curve(estimate, ax).lines[0].get_data()
    assert grid[np.argmax(curve)] == pytest.approx(estimate.concentration, rel=0.011)
    with pytest.raises(ValueError, match="adam"):
        hk.plot.history(estimate, ax)


@pytest.mark.parametrize(
    "dists", [[hk.Normal(0, 1), hk.Normal(5, 1)], [hk.Poisson(1), hk.Poisson(9)]]
)
def test_densities_enclose_what_the_histogram_does(dists, ax):
    hmm = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.3, 0.7]], dists)
    hk.plot.densities(hmm, [None, *hk.rand(0, hmm, 2000).obs_seq], ax)
    x, total = ax.lines[-1].get_data()
    assert total.sum() * (x[1] - x[0]) == pytest.approx(1, abs=0.01)
    assert sum(bar.get_height() * bar.get_width() for bar in ax.patches) == pytest.approx(1)


def test_autocorrelation_stays_within_sequences(ax):
    hk.plot.autocorrelation([1, -1, -1, 1], ax, max_lag=2, seq_ends=[2, 4])
    assert [bar.get_height() for bar in ax.containers[0]] == [-0.5, 0]


def test_quarters_serve_as_times(ax):
    quarters = pd.period_range("1970Q1", periods=4, freq="Q")
    hk.plot.series([1, 2, 3, 4], [0, 0, 1, 1], ax, x=quarters)
    hk.plot.state_probabilities(np.full((4, 2), 0.5), ax, x=quarters)
    assert ax.lines[0].get_xdata()[1] == pd.Timestamp("1970-04-01")


def test_densities_under_controls(ax):
    trans, x = hk.SoftmaxTransitions([[0]], [[0]]), np.linspace(-1, 1, 9)
    hk.plot.densities(hk.HMM([1], trans, [hk.Normal()]), x, ax, control_seq=x)
    assert ax.lines[0].get_ydata().max() == pytest.approx((2 * np.pi) ** -0.5, rel=1e-4)
    with pytest.raises(TypeError, match="change with its controls"):
        hk.plot.densities(hk.ControlledEmissionHMM([1], [[1]], [hk.LinearRegression([1])]), x, ax)
    with pytest.raises(TypeError, match="are vectors"):
        hk.plot.densities(hk.HMM([1], [[1]], [hk.Product([hk.Normal()] * 2)]), x, ax)
