import jax
import numpy as np
import pytest
import torch
from scipy import optimize, stats

import hmmkit as hk
from hmmkit import stick_breaking as sb
from hmmkit_conformance.sticks import normalized_logpdf

REMAINDERS = ["append", "normalize"]


@pytest.mark.parametrize("remainder", REMAINDERS)
@pytest.mark.parametrize("b", [1, 5, 20])
def test_the_default_estimate_is_unbiased(b, remainder):
    trans = sb.transition_matrix(b, 30, np.full(200, b), remainder=remainder)
    found = sb.fit_concentration(trans, remainder=remainder).concentration
    assert found.mean() == pytest.approx(b, rel=0.03)


def test_draws_follow_their_distributions():
    trans = sb.transition_matrix(0, 40, 3.0)
    assert stats.kstest(sb.betas(trans).ravel(), stats.beta(1, 3).cdf).pvalue > 0.01
    plain, sticky = (sb.transition_matrix(1, 300, 50.0, stickiness=s) for s in (None, 4.0))
    added = (1 - plain.diagonal()) / (1 - sticky.diagonal()) - 1
    assert stats.kstest(added, stats.beta(4, 1).cdf).pvalue > 0.01
    np.testing.assert_allclose(sb.add_diagonal(plain, added), sticky)


def test_the_inverse_keeps_small_weights():
    draws = np.array([1 - 1e-9, 0.5, 1 - 1e-12, 0.25, 0.0, 0.125])
    np.testing.assert_allclose(sb.betas(sb.weights(draws)), draws, rtol=1e-14)
    assert sb.betas([0.5, 0.5, 0, 0]).tolist() == [0.5, 1, 0]


@pytest.mark.parametrize(
    ("n_states", "truth"), [(2, 0.05), (8, 0.05), (30, 1), (30, 500), (500, 500)]
)
def test_quadrature_holds_far_from_the_truth(n_states, truth):
    rows = sb.transition_matrix(0, n_states, truth, remainder="normalize")[:2]
    for b in (0.05, 1, 2.3, 500):
        expected = sum(normalized_logpdf(row, b) for row in rows)
        assert sb.logpdf(rows, b, remainder="normalize") == pytest.approx(
            expected, rel=1e-9, abs=1e-9
        )


def test_quadrature_crosses_a_wide_gap():
    row = np.array([0.7, 0.3, 1e-250])
    expected = normalized_logpdf(row, 1.0)
    assert sb.logpdf([row], 1, remainder="normalize") == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("remainder", REMAINDERS)
@pytest.mark.parametrize("method", ["exact", "grid", "adam"])
@pytest.mark.parametrize("b", [0.06, 4])
def test_each_method_finds_the_maximum(b, method, remainder):
    trans = sb.transition_matrix(1, 5, b, remainder=remainder)
    best = optimize.minimize_scalar(lambda x: -sb.logpdf(trans, np.exp(x), remainder=remainder))
    found = sb.fit_concentration(trans, remainder=remainder, method=method)
    assert found.concentration == pytest.approx(
        np.exp(best.x), rel=1e-6 if method == "exact" else 1e-3
    )


@pytest.mark.parametrize("remainder", REMAINDERS)
@pytest.mark.parametrize(("n_states", "b"), [(30, 0.05), (500, 0.05), (500, 0.6), (200, 500)])
def test_extremes_and_underflow(n_states, b, remainder):
    trans = sb.transition_matrix(2, n_states, b, remainder=remainder)
    assert (trans == 0).any() == (b < 1)
    found = sb.fit_concentration(trans, remainder=remainder).concentration
    assert found == pytest.approx(b, rel=0.1 if n_states == 30 or b > 1 else 0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sb.fit_concentration([[0.5, 0.3, 0.2], [0.5, 0.5, 0]]), r"trans\[1\] .* column 2"),
        (lambda: sb.logpdf(sb.transition_matrix(0, 99, 0.05), 1), "underflowed"),
        (lambda: sb.fit_concentration([[0, 1], [0, 1]]), "infinite"),
        (lambda: sb.fit_concentration([[0.1, 0.2, 0.7]], remainder="normalize"), "still rises"),
        (lambda: sb.fit_concentration([[0.5, 0.5]], method="grid", grid=[2, 3, 4]), "edge"),
        (lambda: sb.fit_concentration([[0.5, 0.5]], num_cols=2), "num_cols is 2"),
        (lambda: sb.fit_concentration([[0.5, 0.6]]), "sums to 1.1"),
        (lambda: sb.fit_concentration([[1.0]]), "one state"),
        (lambda: sb.logpdf(np.full((2, 2, 2), 0.5), [1, 2, 3]), "do not broadcast"),
        (lambda: sb.weights([0.5, 1.5]), r"betas\[1\] is 1.5"),
        (lambda: sb.weights([0.5], "drop"), "remainder"),
        (lambda: sb.transition_matrix(0, 3, 0), "concentration is 0"),
        (lambda: hk.StickBreakingPrior(1, -1), "stickiness"),
    ],
)
def test_errors_say_why(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_zero_inside_a_row_is_a_draw_of_zero():
    assert sb.fit_concentration([[0.5, 0, 0.5]]).concentration == pytest.approx(2 / np.log(2))


TRANSFORMS = {
    "jax": (jax.numpy.asarray, jax.jit, jax.vmap, jax.grad),
    "torch": (torch.tensor, lambda f: f, torch.func.vmap, torch.func.grad),
}


@pytest.mark.parametrize("remainder", REMAINDERS)
@pytest.mark.parametrize("backend", TRANSFORMS)
def test_transformations(backend, remainder):
    def story(b):
        trans = sb.transition_matrix(0, 4, b, remainder=remainder)
        again = sb.add_diagonal(sb.weights(sb.betas(trans)), 0.1)
        found = sb.fit_concentration(trans, remainder=remainder).concentration
        return (
            found + sb.logpdf(again, b, remainder=remainder) + hk.stationary_distribution(again)[0]
        )

    points, (array, jit, vmap, grad) = np.array([0.7, 1.5]), TRANSFORMS[backend]
    expected = [(story(b + 1e-6) - story(b - 1e-6)) / 2e-6 for b in points]
    with hk.use_backend(backend):
        np.testing.assert_allclose(jit(vmap(grad(story)))(array(points)), expected, rtol=1e-6)


@pytest.mark.parametrize("backend", TRANSFORMS)
def test_traced_calls_agree_and_mark_failures(backend):
    array, jit, vmap, _ = TRANSFORMS[backend]
    trans = np.stack(
        [sb.transition_matrix(0, 30, 0.05), sb.transition_matrix(0, 30, 2), np.eye(30)]
    )

    def calls(matrix):
        estimates = [sb.fit_concentration(matrix, method=m)[0] for m in ("exact", "grid")]
        return *estimates, sb.fit_concentration(matrix, method="adam", n_steps=9).history[..., -1]

    with hk.use_backend(backend):
        found = np.array([*map(hk.to_numpy, jit(vmap(calls))(array(trans)))])
    np.testing.assert_allclose(found[:, :2], calls(trans[:2]))
    assert np.isnan(found[:, 2]).all()


def test_adam_goes_on_under_jit_until_it_settles():
    trans = sb.transition_matrix(0, 10, [0.05, 3, 500])
    with hk.use_backend("jax"):
        found = jax.jit(lambda t: sb.fit_concentration(t, method="adam").concentration)(trans)
    np.testing.assert_allclose(found, sb.fit_concentration(trans).concentration, rtol=1e-3)


def overfitted(prior, init=None):
    truth = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [hk.Normal(0, 1), hk.Normal(3, 1)])
    trans = hk.rand_trans_mat(0, 4) * (1 - np.eye(4, k=-2) - np.eye(4, k=3))
    trans /= trans.sum(axis=1, keepdims=True)
    dists = [hk.Normal(mu, 1.5) for mu in (0, 3, 1, 2)]
    return hk.HMM(init or [1, 0, 0, 0], trans, dists, trans_prior=prior), hk.rand(0, truth, 400)[1]


@pytest.mark.parametrize("init", [None, "stationary"])
@pytest.mark.parametrize(("b", "stickiness"), [(0.05, 0), (1, 5), (30, 2)])
def test_the_prior_never_lowers_the_objective(b, stickiness, init):
    guess, obs_seq = overfitted(hk.StickBreakingPrior(b, stickiness), init)
    fit = hk.baum_welch(guess, obs_seq, atol=1e-9, max_iterations=3000)
    assert np.diff(fit.loglikelihood_evolution).min() > -1e-10
    assert ((fit.hmm.trans == 0) == (guess.trans == 0)).all()
    further = hk.fit_gradient(fit.hmm, obs_seq).loglikelihood_evolution
    assert further[-1] == pytest.approx(fit.loglikelihood_evolution[-1], abs=1e-5)


def test_the_prior_is_the_density_of_the_logits():
    trans = sb.transition_matrix(0, 5, 2)
    draws = sb.betas(trans)
    expected = (np.log(draws) + 0.3 * np.log1p(-draws)).sum() + 7 * np.log(trans.diagonal()).sum()
    hmm = hk.HMM("stationary", trans, [hk.Normal()] * 5, trans_prior=hk.StickBreakingPrior(0.3, 7))
    assert hk.logdensityof(hmm) == pytest.approx(expected)


def test_the_prior_with_more_states_than_floats_can_order():
    dists = [hk.Normal(mu, 1) for mu in np.r_[0, 3, np.linspace(20, 30, 298)]]
    uniform = np.full((300, 300), 1 / 300)
    guess = hk.HMM(uniform[0], uniform, dists, trans_prior=hk.StickBreakingPrior(0.05))
    with pytest.warns(hk.FitWarning):
        history = hk.baum_welch(guess, overfitted(None)[1][:60], max_iterations=8)[1]
    assert (np.diff(history) > -1e-8).all()
