import tracemalloc

import jax
import numpy as np
import pytest
import torch
from scipy import optimize, special, stats

import hmmkit as hk
from hmmkit import tree
from hmmkit.models.periodic import IN_ONE_PASS
from hmmkit_conformance import compare_backends
from hmmkit_conformance.cases import build_model, read_case
from hmmkit_conformance.controlled import Listed
from hmmkit_conformance.probes import e_step

STICKY = [[0.9, 0.1], [0.2, 0.8]]
NORMALS = [hk.Normal(0, 1), hk.Normal(3, 1)]
CASE = read_case("julia", "controlled")
DATA, ENDS = (np.array(CASE["obs_seq"]), np.array(CASE["control_seq"])), CASE["seq_ends"]


def ready_made():
    m = CASE["model"]
    dists = [*map(hk.Autoregression, m["mean_weights"], m["mean_bias"], m["sigma"])]
    trans = hk.SoftmaxTransitions(m["trans_bias"], m["trans_weights"])
    return hk.ControlledEmissionHMM(m["init"], trans, dists)


def softmax_hmm(dists=NORMALS):
    trans = hk.SoftmaxTransitions([[0, -2], [-1, 0]], [[[0, 1], [-1, 0]], [[0, 0], [0.5, 0]]])
    return hk.HMM([0.5, 0.5], trans, dists)


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_ready_made_parts_give_julias_results(backend):
    with hk.use_backend(backend):
        total, gradient = hk.logdensity_and_gradient(ready_made(), *DATA, seq_ends=ENDS)
    expected = CASE["expected"]["gradients"]["model"]
    assert float(total) == pytest.approx(CASE["expected"]["logdensityof"], rel=1e-12)
    np.testing.assert_allclose(gradient.trans.weights, expected["trans_weights"], atol=1e-6)
    np.testing.assert_allclose([d.coeffs for d in gradient.dists], expected["mean_weights"], 1e-6)


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_the_gradient_for_controls(backend):
    hmm, (obs_seq, controls) = build_model(CASE["model"]), DATA
    direction = np.random.default_rng(0).normal(size=controls.shape)
    up, down = (
        hk.logdensityof(hmm, obs_seq, controls + h * direction, seq_ends=ENDS)
        for h in (1e-6, -1e-6)
    )
    with hk.use_backend(backend):
        found = hk.to_numpy(hk.data_gradients(hmm, *DATA, seq_ends=ENDS).control_seq)
    assert np.sum(found * direction) == pytest.approx((up - down) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("name", ["controlled", "periodic", "autoregressive"])
def test_models_and_controls_pass_through_transformations(name):
    case = read_case("julia", name)
    hmm, data = (
        build_model(case["model"]),
        (np.array(case["obs_seq"]), np.array(case["control_seq"])),
    )

    def total(hmm, *data):
        return hk.logdensityof(hmm, *data, seq_ends=case["seq_ends"])

    expected = tree.flatten(hk.logdensity_and_gradient(hmm, *data, seq_ends=case["seq_ends"])[1])[0]
    with hk.use_backend("jax"):
        by_jax = jax.jit(jax.grad(total))(hmm, *data)
    by_torch = torch.func.grad(total)(
        tree.map_leaves(lambda x: torch.tensor(np.array(x)), hmm), *map(torch.tensor, data)
    )
    for gradient in (by_jax, by_torch):
        for found, leaf in zip(tree.flatten(gradient)[0], expected, strict=True):
            np.testing.assert_allclose(found, leaf, rtol=1e-6, atol=1e-6)


def test_every_way_of_fitting_reaches_the_same_optimum():
    controls = np.random.default_rng(0).normal(size=(600, 2)) * [1, 1e-3] + [0, 2]
    obs_seq = hk.rand(0, softmax_hmm(), controls).obs_seq
    obs_seq[::17] = np.nan

    class Own(hk.AbstractHMM):
        def __init__(self):
            self.init, self.mu, self.sigma = [0.5, 0.5], np.array([0.0, 3]), np.ones(2)
            self.trans = softmax_hmm().trans

        def initialization(self):
            return self.init

        def transition_matrix(self, control_seq):
            return self.trans.matrices(control_seq)

        def obs_distributions(self, control_seq):
            return [*map(hk.Normal, self.mu, self.sigma)]

    by_em = hk.baum_welch(softmax_hmm(), obs_seq, controls, atol=1e-10, max_iterations=500)
    assert np.diff(by_em.loglikelihood_evolution).min() > -1e-10
    for fit in (
        hk.fit_gradient(softmax_hmm(), obs_seq, controls),
        hk.baum_welch(Own(), obs_seq, controls, max_iterations=500),
    ):
        assert fit.loglikelihood == pytest.approx(by_em.loglikelihood, abs=1e-6)
        assert not fit.hmm.trans.bias.diagonal().any()


def test_forbidden_moves_and_redundant_covariates():
    bias = np.array([[0, -1, -np.inf], [-np.inf, 0, -1], [-1, -2, 0]])
    hmm = hk.HMM(
        [1, 0, 0],
        hk.SoftmaxTransitions(bias, np.zeros((3, 3, 3))),
        [hk.Normal(m, 1) for m in (0, 4, 8)],
    )
    x = np.random.default_rng(0).normal(size=400)
    controls = np.c_[x, 2 * x, np.full(400, 0.1)]
    obs_seq = hk.rand(0, hmm, controls).obs_seq
    fit = hk.baum_welch(hmm, obs_seq, controls, atol=1e-9)
    assert (np.isinf(fit.hmm.trans.bias) == np.isinf(bias)).all()
    assert hk.fit_gradient(fit.hmm, obs_seq, controls).loglikelihood < fit.loglikelihood + 1e-6


def test_sampling_follows_the_control_into_each_step():
    shifts = np.array([np.roll(np.eye(3), k, axis=1) for k in range(3)])
    controls, dists = (
        np.random.default_rng(0).integers(3, size=60),
        [hk.Normal(k, 1e-3) for k in range(3)],
    )
    expected = (controls.cumsum() - controls[0]) % 3
    for kind in (int, float):
        states, _ = hk.rand(0, Listed(np.eye(3)[0], shifts, dists), controls.astype(kind))
        assert (states == expected).all()
    by_phase = [[hk.Normal(10 * k + i, 1e-3) for i in range(3)] for k in range(3)]
    _, obs_seq = hk.rand(0, hk.PeriodicHMM([1, 0, 0], shifts, by_phase), controls - 3)
    assert (obs_seq.round() == 10 * controls + expected).all()


def test_controls_that_drive_nothing_may_be_missing():
    hmm, (obs_seq, controls) = ready_made(), (array.copy() for array in DATA)
    obs_seq[[0, 51]] = np.nan
    expected = hk.baum_welch(hmm, obs_seq, controls, seq_ends=ENDS, max_iterations=3)[1]
    controls[[0, 51]] = np.nan
    np.testing.assert_array_equal(
        hk.baum_welch(hmm, obs_seq, controls, seq_ends=ENDS, max_iterations=3)[1], expected
    )
    assert np.isfinite(
        hk.logdensityof(build_model(CASE["model"]), obs_seq, controls, seq_ends=ENDS)
    )


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("call", [hk.logdensityof, hk.viterbi, hk.logdensity_and_gradient])
def test_a_matrix_that_is_not_stochastic_names_its_step(call, kind):
    hmm = Listed(np.array([0.5, 0.5]), np.array([STICKY, [[0.5, 0.5], [0.5, 0.6]]]), NORMALS)
    controls = np.isin(np.arange(100_000), [0, 70_001]).astype(kind)
    with pytest.raises(ValueError, match=r"into step 70001, .*Row 1 of trans sums to 1.1"):
        call(hmm, np.zeros(100_000), controls)


class Careless(Listed):
    def transition_matrix(self, control_seq):
        return self.matrices[control_seq[0]]


def with_nan(step, column):
    controls = DATA[1].copy()
    controls[step, column] = np.nan
    return DATA[0], controls


@pytest.mark.parametrize(
    ("hmm", "data", "message"),
    [
        (ready_made(), (DATA[0], DATA[1][:70]), "step 70 has no control"),
        (ready_made(), (DATA[0][:9], DATA[1]), "step 9 has no observation"),
        (ready_made(), (DATA[0], DATA[1][:, 0]), "2 covariates"),
        (ready_made(), (DATA[0],), "needs covariates"),
        (ready_made(), with_nan(33, 1), "into step 33"),
        (
            hk.ControlledEmissionHMM([1], [[1]], [hk.LinearRegression([1, 1])]),
            with_nan(33, 1),
            r"control_seq\[33\].*cannot be missing",
        ),
        (build_model(CASE["model"]), with_nan(33, 1), "step 33"),
        (hk.PeriodicHMM([1], [[[1]]], [[hk.Normal()]]), ([0, 0], [0, 0.5]), r"control_seq\[1\]"),
        (hk.PeriodicHMM([1], [[[1]]], [[hk.Normal()]]), ([0, 0],), "needs a control_seq"),
        (hk.HMM([1], [[1]], [hk.LinearRegression([1])]), ([0, 0], [0, 1]), "ControlledEmissionHMM"),
        (Careless([1, 0], np.array([STICKY, np.eye(2)]), NORMALS), ([0, 0], [0, 1]), "for each"),
    ],
)
def test_errors_name_the_cause(hmm, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hk.logdensityof(hmm, *data)


def test_the_whole_table_of_matrices_is_never_held():
    rng, n_steps = np.random.default_rng(0), 60_000
    trans = hk.SoftmaxTransitions(rng.normal(size=(32, 32)), rng.normal(size=(32, 32)))
    hmm = hk.HMM(np.ones(32) / 32, trans, [hk.Normal(k, 1) for k in range(32)])
    tracemalloc.start()
    e_step(hmm, rng.uniform(0, 32, n_steps), None, rng.normal(size=n_steps))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n_steps * 32**2 / 2


def test_sums_over_moves_are_those_of_xi():
    controls = np.random.default_rng(0).normal(size=(90_000, 2))
    fb = e_step(softmax_hmm(), 3.0 * (controls[:, 0] > 0), [5, 90_000], controls)
    found = fb.sum_over_moves(lambda steps, counts: np.tensordot(controls[steps].T, counts, 1))
    np.testing.assert_allclose(found, np.tensordot(controls[1:].T, fb.xi[:-1], 1), rtol=1e-9)
    np.testing.assert_allclose(fb.xi[5:-1].sum(axis=1), fb.gamma[6:], atol=1e-11)
    assert not fb.xi[[4, -1]].any()


@pytest.mark.parametrize(("slope", "offset"), [(1, 0), (1e7, 0), (1e-3, 1e9)])
def test_regression_is_least_squares_in_any_units(slope, offset):
    rng = np.random.default_rng(0)
    x, weights = 100 * rng.normal(size=(300, 2)), rng.random(300)
    obs_seq, root = x @ [slope, -slope] + 5 + rng.normal(size=300), np.sqrt(weights)
    design = np.c_[x, np.ones(300)]
    coeffs = np.linalg.lstsq(design * root[:, None], obs_seq * root)[0]
    sigma = np.sqrt(np.average((obs_seq - design @ coeffs) ** 2, weights=weights))
    shift = np.array([offset, 0, 0])
    for dist, controls in (
        (hk.LinearRegression([0, 0, 0]), design + shift),
        (hk.Autoregression([0, 0]), x + shift[:2]),
    ):
        dist.fit_(obs_seq, controls, weights)
        np.testing.assert_allclose([*dist.coeffs[:2], dist.sigma], [*coeffs[:2], sigma], rtol=1e-5)


def test_an_exact_relation_collapses_with_a_warning():
    x = np.random.default_rng(0).normal(size=200)
    guess = hk.ControlledEmissionHMM(
        [0.5, 0.5], STICKY, [hk.LinearRegression([k]) for k in (1, -1)]
    )
    with pytest.warns(hk.CollapseWarning):
        fit = hk.baum_welch(guess, np.where(np.arange(200) < 90, 2.1, -0.7) * x, x)
    assert [dist.coeffs[0] for dist in fit.hmm.dists] == pytest.approx([2.1, -0.7])


def test_simulation_feeds_observations_back():
    dists = [hk.Autoregression([0.5, -0.3], 1, 0.5), hk.Autoregression([0.9, 0], -1, 0.1)]
    states, obs_seq = hk.rand(0, hk.ControlledEmissionHMM([0.5, 0.5], STICKY, dists), 3000)
    ranks = np.choose(states, [dist.cdf(obs_seq, hk.lagged(obs_seq, 2, fill=0)) for dist in dists])
    assert stats.kstest(ranks, "uniform").pvalue > 0.01


def test_a_distribution_bound_to_one_control():
    hmm = hk.ControlledEmissionHMM([1], [[1]], [hk.LinearRegression([3.0], 2.0)])
    for control in (2.0, [2.0], [[2.0]]):
        (bound,) = hk.obs_distributions(hmm, control)
        assert hk.rand(0, bound) == hk.rand(0, hk.Normal(6, 2))
        assert (hk.rand(0, bound, 5) == hk.rand(0, hk.Normal(6, 2), 5)).all()
        for x in (1.0, [1.0, 7.0]):
            np.testing.assert_allclose(hk.logdensityof(bound, x), stats.norm.logpdf(x, 6, 2))
            np.testing.assert_allclose(bound.cdf(x), stats.norm.cdf(x, 6, 2))
        assert (bound.mean(), bound.var(), bound.std()) == (6, 4, 2)


def test_the_moments_of_a_periodic_state_follow_its_phases():
    hmm = hk.PeriodicHMM([1], [[[1]]] * 2, [[hk.Normal(1, 2)], [hk.Poisson(9)]])
    (dist,) = hk.obs_distributions(hmm, [1, 2, 3])
    assert np.array([dist.mean(), dist.var(), dist.std()]).T.tolist()[:2] == [[9, 9, 3], [1, 4, 2]]


def test_valid_hmm_takes_one_control():
    periodic = hk.PeriodicHMM([0.5, 0.5], [STICKY] * 2, [NORMALS] * 2)
    assert hk.valid_hmm(periodic, 1) and hk.valid_hmm(periodic, [1])
    assert hk.valid_hmm(ready_made(), [0.5, 1.0]) and not hk.valid_hmm(ready_made(), [1, 2, 3])
    assert hk.valid_hmm(ready_made(), [[np.nan, 0.0], [0.5, 1.0]])


class Logistic:
    def __init__(self, slope):
        self.slope = slope

    def logdensityof(self, obs_seq, control_seq):
        xp, logits = hk.namespace(obs_seq), self.slope * control_seq
        return obs_seq * logits - xp.logaddexp(0 * logits, logits)

    def rand(self, rng, control_seq):
        return 1 * (rng.random(len(control_seq)) < special.expit(self.slope * control_seq))


class WeightsFirst(Logistic):
    def fit_(self, obs_seq, weights, control_seq):
        best = optimize.minimize_scalar(
            lambda s: -weights @ Logistic(s).logdensityof(obs_seq, control_seq)
        )
        self.slope = float(best.x)


def test_own_controlled_distributions_beside_plain_ones():
    def model(kind):
        return hk.ControlledEmissionHMM([0.5, 0.5], STICKY, [kind(3.0), hk.Bernoulli(0.9)])

    controls = np.random.default_rng(0).normal(size=300)
    obs_seq = hk.rand(0, model(Logistic), controls).obs_seq * 1.0
    obs_seq[7] = controls[7] = np.nan
    fits = [
        hk.baum_welch(model(kind), obs_seq, controls, max_iterations=3)
        for kind in (Logistic, WeightsFirst)
    ]
    assert fits[0].hmm.dists[0].slope == pytest.approx(fits[1].hmm.dists[0].slope, rel=1e-6)
    assert fits[0].hmm.dists[0].slope != 3
    with hk.use_backend("torch"):
        np.testing.assert_allclose(
            hk.baum_welch(model(Logistic), obs_seq, controls, max_iterations=3)[1], fits[0][1]
        )


@pytest.mark.filterwarnings("ignore:.*dists\\[2\\].*no weight")
def test_periodic_models_fit_alike_by_every_route():
    class Subclass(hk.PeriodicHMM):
        pass

    def model(kind, family):
        dists = [[family(hk.Normal(k, 1)), family(hk.Normal(k + 3, 1))] for k in range(3)]
        return kind([0.5, 0.5], [STICKY] * 3, dists)

    plain, hours = model(hk.PeriodicHMM, lambda d: d), np.arange(150_000) // 7 % 2
    obs_seq = hk.rand(0, plain, hours).obs_seq
    obs_seq[::11] = np.nan
    expected = hk.baum_welch(plain, obs_seq, hours, max_iterations=2)
    assert expected.hmm.dists[2][0].mu == 2  # that phase never comes
    for hmm in (
        model(Subclass, lambda d: d),
        model(hk.PeriodicHMM, lambda d: hk.MixtureModel([d])),
    ):
        fit = hk.baum_welch(hmm, obs_seq, hours, max_iterations=2)
        assert fit.loglikelihood == pytest.approx(expected.loglikelihood, rel=1e-12)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("family", IN_ONE_PASS)
def test_periodic_families_scored_in_one_pass(family, kernels):
    def dist(x):
        vectors = {hk.DiagNormal: ([x, 0], [1, x]), hk.Categorical: ([x / 2, 0.5, (1 - x) / 2],)}
        return family(*(vectors | {hk.Binomial: (4, x)}).get(family, (x,)))

    dists, hours = [[dist(0.2 + k / 10), dist(0.7 - k / 20)] for k in range(3)], np.arange(400)
    hmm = hk.PeriodicHMM([0.5, 0.5], [STICKY] * 3, dists)
    obs_seq = hk.rand(0, hmm, hours).obs_seq * 1.0
    obs_seq.flat[::11] = np.nan
    by_phase = hk.PeriodicHMM(
        hmm.init, hmm.trans, [[hk.MixtureModel([d]) for d in row] for row in dists]
    )
    with hk.use_backend("numpy", kernels=kernels):
        found, expected = (
            hk.baum_welch(h, obs_seq, hours, max_iterations=2) for h in (hmm, by_phase)
        )
    assert found.loglikelihood == pytest.approx(expected.loglikelihood, rel=1e-12)


@pytest.mark.parametrize("family", [lambda p: hk.Binomial(9000, p), hk.Geometric])
def test_periodic_counts_too_large_to_look_up(family, route):
    dists = [[family(p / 1000), family(p / 10)] for p in (1, 2)]
    hmm, counts = hk.PeriodicHMM([0, 1], [np.eye(2)] * 2, dists), [900, 1800, 950]
    expected = sum(hk.logdensityof(dists[t % 2][1], x) for t, x in enumerate(counts))
    assert float(hk.logdensityof(hmm, counts, range(3))) == pytest.approx(float(expected))


def test_compare_backends_takes_a_model_with_no_m_step():
    report = compare_backends(build_model(CASE["model"]), *DATA, seq_ends=ENDS)
    assert report.passed, report


class Slope(hk.ControlledEmission):
    def __init__(self, slope=1.0):
        self.slope = slope

    def logdensityof(self, obs_seq, control_seq):
        return -0.5 * (obs_seq - self.slope * control_seq) ** 2


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("bound", [False, True])
def test_a_controlled_distribution_is_fitted_alone(bound, backend):
    obs_seq, controls, weights = [1, None, -3, 4], [1, None, -2, 1], [1, 5, 2, 3]
    regression, own = hk.LinearRegression([1]), Slope()
    with hk.use_backend(backend):
        for dist in (regression, own):
            if bound:
                hk.fit_(hk.ControlBoundEmission(dist, controls), obs_seq, weights)
            else:
                hk.fit_(dist, obs_seq, controls, weights)
    assert [float(regression.coeffs[0]), float(own.slope)] == pytest.approx([25 / 12] * 2)


def test_a_controlled_distribution_is_scored_alone():
    dist, expected = hk.LinearRegression([1, 2]), stats.norm.logpdf(1, 3)
    assert hk.logdensityof(dist, 1, [1, 1]) == pytest.approx(expected)
    assert hk.logdensityof(dist, [None, 1], [None, [1, 1]]) == pytest.approx([0, expected])
    assert hk.logdensityof(NORMALS[1], [1], [7]) == pytest.approx([expected])
    with pytest.raises(ValueError, match="control_seq has 1 steps"):
        hk.logdensityof(dist, [1, 2, 3], [[1, 1]])


@pytest.mark.parametrize("weights", [[1], [1, -1, 1]])
def test_a_regression_checks_its_weights(weights):
    with pytest.raises(ValueError, match="weights"):
        hk.LinearRegression([1]).fit_([1, 2, 4], [1, 2, 3], weights)


def test_the_gradient_for_controls_that_drive_only_moves():
    hmm, obs_seq, controls = softmax_hmm(), [0.1, 2.5, 1.0], np.arange(6.0).reshape(3, 2) / 5

    def total(flat):
        return hk.logdensityof(hmm, obs_seq, flat.reshape(3, 2))

    found = hk.data_gradients(hmm, obs_seq, controls).control_seq
    assert found.ravel() == pytest.approx(optimize.approx_fprime(controls.ravel(), total), abs=1e-6)


def test_ready_made_models_are_validated_without_controls():
    mixed = hk.ControlledEmissionHMM([0.5, 0.5], STICKY, [hk.LinearRegression([1]), NORMALS[0]])
    periodic = hk.PeriodicHMM([0.5, 0.5], [STICKY] * 2, [NORMALS] * 2)
    assert all(map(hk.valid_hmm, (mixed, periodic, softmax_hmm(), ready_made())))
    assert not hk.valid_hmm(mixed, np.ones((3, 2)))
    mixed.dists[0].sigma, periodic.trans[1, 0, 0] = -1.0, 0.5
    assert not any(map(hk.valid_hmm, (mixed, periodic)))


def test_accessors_take_a_single_control():
    periodic = hk.PeriodicHMM([0.5, 0.5], [STICKY, STICKY[::-1]], [NORMALS, NORMALS[::-1]])
    assert hk.transition_matrix(periodic, 3).tolist() == STICKY[::-1]
    assert hk.obs_distributions(periodic, 3) == NORMALS[::-1]
    hmm = hk.HMM([0.5, 0.5], hk.SoftmaxTransitions(np.eye(2), np.eye(2)), NORMALS)
    assert hk.transition_matrix(hmm, -1).tolist() == [[0.5, 0.5]] * 2


@pytest.mark.parametrize("fit", [hk.baum_welch, hk.fit_gradient])
def test_parameters_may_be_replaced_by_lists(fit):
    edited = ready_made()
    for part, name in [
        (edited.trans, "bias"),
        (edited.trans, "weights"),
        (edited.dists[0], "coeffs"),
    ]:
        setattr(part, name, getattr(part, name).tolist())
    found, expected = (fit(hmm, *DATA, max_iterations=2) for hmm in (edited, ready_made()))
    assert found.loglikelihood == pytest.approx(expected.loglikelihood)
