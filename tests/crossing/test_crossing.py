"""Every family in every kind of model, in both precisions, through every sort of call.

Each cell's data are ragged, with an empty sequence and one of a single step, and have gaps. Its
chain has exact zeros, and so do the families that can. The truth comes from SciPy's densities and
the textbook recursion.
"""

import copy
import itertools
import zlib
from functools import cached_property

import numpy as np
import pytest
from by_scipy import Logistic, columns, reference_of, scores
from scipy import sparse, special, stats

import hmmkit as hk
from hmmkit import tree
from hmmkit.optimization.parameters import constraints_of
from hmmkit_conformance.oracles import step_by_step

pytestmark = [
    pytest.mark.filterwarnings("ignore:(divide by zero|invalid value).*:RuntimeWarning"),
    pytest.mark.filterwarnings(r"ignore:The component .*components\[1\] was given no weight"),
]

# From s, which is 0, 1 or 2 for the state, plus a little for the phase.
FAMILIES = {
    "Normal": lambda s: hk.Normal(s, 1 + s / 4),
    "Laplace": lambda s: hk.Laplace(s, 1 + s / 4),
    "Student": lambda s: hk.LocationScaleTDist(s, 1, 3 + s),
    "VonMises": lambda s: hk.VonMises(3 - 2 * s, 1 + s),
    "Uniform": lambda s: hk.Uniform(s - 2, s + 2),
    "Exponential": lambda s: hk.Exponential(1 + s),
    "Gamma": lambda s: hk.Gamma(2 + s, 1),
    "Weibull": lambda s: hk.Weibull(2, 1 + s),
    "Chisq": lambda s: hk.Chisq(3 + s),
    "Chi": lambda s: hk.Chi(2 + s),
    "LogNormal": lambda s: hk.LogNormal(s / 2, 0.7),
    "InverseGaussian": lambda s: hk.InverseGaussian(1 + s, 3),
    "Beta": lambda s: hk.Beta(2 + s, 3),
    "Categorical": lambda s: hk.Categorical(
        np.roll([0.5 - s / 9, 0.3, 0.2 + s / 9, 0], int(s)).tolist()
    ),
    "support": lambda s: hk.DiscreteNonParametric([2.5, -1, 0.25], [0.2, 0.8 - s / 3, s / 3]),
    "Bernoulli": lambda s: hk.Bernoulli(s / 3),
    "Binomial": lambda s: hk.Binomial(5, s / 3),
    "Poisson": lambda s: hk.Poisson(1.5 * s),
    "Geometric": lambda s: hk.Geometric(1 - s / 3),
    "NegativeBinomial": lambda s: hk.NegativeBinomial(1.0, 0.4 - s / 8),
    "MvNormal": lambda s: hk.MvNormal([s, -s], [[1, 0.5], [0.5, 1 + s]]),
    "DiagNormal": lambda s: hk.DiagNormal([s, -s], [1, 1 + s]),
    "IsoNormal": lambda s: hk.IsoNormal([s, -s], 1 + s),
    "Dirichlet": lambda s: hk.Dirichlet([2 + s, 3, 2]),
    "Multinomial": lambda s: hk.Multinomial(4, [0.25, 0.75 - s / 4, s / 4]),
    "mixture": lambda s: hk.MixtureModel(
        [hk.Normal(s, 1), hk.Laplace(s + 1, 2)], [1 - s / 4, s / 4]
    ),
    "masses": lambda s: hk.MixtureModel(
        [hk.Beta(2 + s, 2), hk.DiscreteNonParametric([0, 1], [0.5, 0.5])], [0.7, 0.3]
    ),
    "inflated counts": lambda s: hk.ZeroInflated(hk.Poisson(2 + s), s / 6),
    "inflated sizes": lambda s: hk.ZeroInflated(hk.Gamma(2, 1 + s), 0.2),
    "dry state": lambda s: hk.Exponential(s) if s >= 1 else hk.DiscreteNonParametric([0], [1]),
    "damp state": lambda s: hk.Gamma(0.9, s) if s >= 1 else hk.ZeroInflated(hk.Gamma(2, 1), 0.5),
    "movement": lambda s: hk.Product(
        [hk.ZeroInflated(hk.Gamma(2, 1 + s), 0.2), hk.VonMises(3 - 2 * s, 2), hk.Poisson(1 + s)]
    ),
    "SciPy": lambda s: hk.from_scipy(stats.gumbel_r(float(s), 1.5)),
    "own": lambda s: Logistic(float(s), 1.0),
}
REGRESSIONS = {
    "LinearRegression": lambda s: hk.LinearRegression([s - 1], 1 + s / 4),
    "Autoregression": lambda s: hk.Autoregression([0.3 * s], s, 1),
}
# Their M-step is one step of an inner EM, or ends at a kink or a limit.
CLIMB_ONLY = {"mixture", "inflated counts", "MvNormal", "Uniform", "Student", "NegativeBinomial"}
WHOLE_ROWS = {"Dirichlet", "Multinomial"}

INIT = [0.3, 0.7, 0.0]
TRANS = [[0.6, 0.4, 0.0], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6]]
JUMPS = [[0.0, 1.0, 0.0], [0.3, 0.0, 0.7], [0.6, 0.4, 0.0]]
LENGTHS = [0.2, 0.0, 0.5, 0.3]
ENDS, GAPS, HORIZON = [1, 70, 70, 100, 160], [1, 30, 31, 32, 80, 98, 99, 140], 3


class Subclass(hk.HMM):
    pass


def softmax():
    weights = [[0, 0.5, 0], [-0.5, 0, 0.3], [0.2, 0.4, 0]]
    return hk.SoftmaxTransitions(np.log(TRANS).tolist(), weights)


def states(family, shift=0.0):
    return [family(s + shift) for s in range(3)]


KINDS = {
    "plain": lambda f: hk.HMM(INIT, TRANS, states(f)),
    "stationary": lambda f: hk.HMM("stationary", TRANS, states(f)),
    "sparse": lambda f: hk.HMM(INIT, sparse.csr_array(TRANS), states(f)),
    "periodic": lambda f: hk.PeriodicHMM(INIT, [TRANS, JUMPS], [states(f), states(f, 0.25)]),
    "softmax": lambda f: hk.HMM(INIT, softmax(), states(f)),
    "semi-Markov": lambda f: hk.HSMM(INIT, JUMPS, states(f), [hk.Categorical(LENGTHS)] * 3),
    "subclass": lambda f: Subclass(INIT, TRANS, states(f)),
}
CONTROLLED = {
    "controlled": lambda f: hk.ControlledEmissionHMM(INIT, TRANS, states(f)),
    "controlled softmax": lambda f: hk.ControlledEmissionHMM(INIT, softmax(), states(f)),
    "controlled sparse": lambda f: hk.ControlledEmissionHMM(
        "stationary", sparse.csr_array(TRANS), states(f)
    ),
}
PAIRS = [
    *itertools.product(FAMILIES, KINDS),
    *itertools.product([*REGRESSIONS, "Poisson", "MvNormal"], CONTROLLED),
]
# Seven is the number of kinds, so with eleven routes each family and each kind meets them all.
ROUTES = [("numpy", True)] * 7 + [
    ("numpy", False),
    ("jax", True),
    ("torch", True),
    ("torch", False),
]


def on_host(hmm):
    def doubles(leaf):
        return hk.to_numpy(leaf).astype(float) if tree.is_float(leaf) else hk.to_numpy(leaf)

    leaves, structure = tree.flatten(hmm)
    return tree.unflatten(structure, [doubles(leaf)[()] for leaf in leaves])


class Textbook:
    """Any model as a plain chain. A semi-Markov state is paired with the steps that it has left."""

    def __init__(self, hmm, controls, n_steps):
        self.hmm, self.controls = on_host(hmm), controls
        hmm, self.owner = self.hmm, np.arange(3)
        self.phases = controls % 2 if isinstance(hmm, hk.PeriodicHMM) else np.zeros(n_steps, int)
        trans = hmm.trans.toarray() if sparse.issparse(hmm.trans) else hmm.trans
        if isinstance(trans, hk.SoftmaxTransitions):
            trans = special.softmax(trans.bias + np.tensordot(controls, trans.weights, 1), axis=2)
        elif trans.ndim == 3:
            trans = trans[self.phases]
        self.init = hmm.init
        if isinstance(hmm.init, str):
            self.init = np.linalg.matrix_power(trans / trans.sum(axis=1, keepdims=True), 2**10)[0]
        if isinstance(hmm, hk.HSMM):
            lengths = np.concatenate([dist.p for dist in hmm.dur_dists])
            self.owner, left = np.divmod(np.arange(12), 4)
            jumps = trans[np.ix_(self.owner, self.owner)] * lengths
            trans = np.where(left[:, None] == 0, jumps, np.eye(12, k=-1))
            self.init = self.init[self.owner] * lengths
        self.trans = np.broadcast_to(trans, (n_steps, *trans.shape[-2:]))

    def each(self, function):
        """(T, N): `function` of each state's reference, at each step's phase."""
        rows = self.hmm.dists if isinstance(self.hmm, hk.PeriodicHMM) else [self.hmm.dists]
        zeros = np.zeros(len(self.phases))
        values = [[function(reference_of(d, self.controls)) + zeros for d in row] for row in rows]
        return np.array(values)[self.phases, :, np.arange(len(self.phases))]

    def table(self, obs_seq):
        table = self.each(lambda reference: scores(reference, obs_seq))
        if obs_seq.ndim > 1:
            return table
        masses = self.each(lambda reference: reference.log_mass(obs_seq))
        return np.where((masses > -np.inf).any(axis=1, keepdims=True), masses, table)

    def run(self, obs_seq, ends):
        return step_by_step(self.init, self.trans, self.table(obs_seq)[:, self.owner], ends)

    def by_state(self, marginals):
        return marginals @ np.eye(3)[self.owner]


class Cell:
    def __init__(self, family, kind, dtype):
        self.family, self.kind, self.single = family, kind, dtype is np.float32
        self.rng = rng = np.random.default_rng(zlib.crc32(f"{family} {kind}".encode()))
        self.hmm = (KINDS | CONTROLLED)[kind]((FAMILIES | REGRESSIONS)[family])
        n_steps = ENDS[-1]
        self.all_controls = None
        if kind == "periodic":
            self.all_controls = np.arange(n_steps + HORIZON) // 5
        elif "softmax" in kind or kind in CONTROLLED:
            self.all_controls = rng.normal(size=(n_steps + HORIZON, 1)).astype(dtype)
        controls = None if self.all_controls is None else self.all_controls[:n_steps]
        self.ends = np.unique(ENDS)
        parts = np.split(np.arange(n_steps), self.ends[:-1])
        drawn = (hk.rand(rng, self.hmm, len(t) if controls is None else controls[t]) for t in parts)
        obs_seq = np.concatenate([sample.obs_seq for sample in drawn]).astype(dtype)
        obs_seq[GAPS] = np.nan
        if obs_seq.ndim > 1 and family not in WHOLE_ROWS:
            obs_seq[5::11, 0] = obs_seq[3::17, 1] = np.nan
        self.data, self.obs = (obs_seq, controls), obs_seq.astype(float)

    def textbook(self, hmm):
        return Textbook(hmm, self.data[1], len(self.obs))

    def total(self, hmm):
        return self.textbook(hmm).run(self.obs, self.ends).loglikelihoods.sum()

    @cached_property
    def truth(self):
        return self.textbook(self.hmm).run(self.obs, self.ends)

    def call(self, function, hmm=None, **options):
        return function(hmm or self.hmm, *self.data, seq_ends=ENDS, **options)

    def assert_close(self, found, expected, in_doubles=1e-10, in_singles=1e-4):
        tolerance = in_singles if self.single else in_doubles
        np.testing.assert_allclose(hk.to_numpy(found), expected, rtol=tolerance, atol=tolerance)

    def direction(self, hmm, prefix=""):
        """A random one, that keeps to the constraints and moves no exact zero or one."""
        leaves, structure = tree.flatten(on_host(hmm))
        described = zip(constraints_of(structure), tree.leaf_names(structure))
        moves = []
        for leaf, pattern, ((kind, _), name) in zip(leaves, tree.patterns(structure), described):
            move = self.rng.normal(size=np.shape(leaf)) * np.isfinite(leaf)
            if pattern:
                move = leaf * (move - pattern.row_sums(leaf * move)[pattern.sources])
            elif kind == "probabilities":
                move = leaf * (move - (leaf * move).sum(axis=-1, keepdims=True))
            elif kind == "covariance":
                move = (move + move.T) / 4
            else:
                move *= {"positive": leaf, "probability": leaf * (1 - leaf)}.get(kind, 1)
            moves.append(move * (kind != "constant" and name.startswith(prefix)))

        def along(step):
            return tree.unflatten(structure, [x + step * move for x, move in zip(leaves, moves)])

        return moves, along


def check_likelihood(cell):
    truth, textbook = cell.truth, cell.textbook(cell.hmm)
    gamma, logL = cell.call(hk.forward_backward)
    cell.assert_close(logL, np.insert(truth.loglikelihoods, 2, 0), in_singles=1e-5)
    cell.assert_close(gamma, textbook.by_state(truth.gamma))
    cell.assert_close(cell.call(hk.forward).alpha, textbook.by_state(truth.alpha))
    if cell.kind != "semi-Markov":  # whose last stay is not cut into its possible lengths
        best = textbook.run(cell.obs, np.insert(cell.ends, 2, 98)).best_scores
        cell.assert_close(cell.call(hk.viterbi).logL, np.r_[best[:2], 0, best[[2, 4]]])


def check_gradient(cell):
    total, gradient = cell.call(hk.logdensity_and_gradient)
    cell.assert_close(total, cell.truth.loglikelihoods.sum(), in_singles=1e-5)
    slopes, (moves, along) = tree.flatten(on_host(gradient))[0], cell.direction(cell.hmm)
    assert all(np.isfinite(slope).all() for slope in slopes)
    expected = (cell.total(along(1e-6)) - cell.total(along(-1e-6))) / 2e-6
    cell.assert_close(sum(map(np.vdot, slopes, moves)), expected, 1e-6, 1e-3)


def check_fit(cell):
    fit = cell.call(hk.baum_welch, max_iterations=1)
    before = cell.truth.loglikelihoods.sum()
    cell.assert_close(fit.loglikelihood_evolution, [before], in_singles=1e-5)
    cell.assert_close(fit.loglikelihood, cell.total(fit.hmm), in_singles=1e-5)
    assert float(fit.loglikelihood) > before
    guess, fitted = cell.textbook(cell.hmm), cell.textbook(fit.hmm)
    assert not fitted.trans[guess.trans == 0].any() and not fitted.init[guess.init == 0].any()
    if cell.kind in ("plain", "sparse", "subclass", "controlled"):
        counts = cell.truth.counts
        cell.assert_close(fitted.trans[0], counts / counts.sum(axis=1, keepdims=True), 1e-8, 1e-3)

    weights = guess.by_state(cell.truth.gamma)

    def expected_loglikelihood(hmm):
        return (weights * np.where(weights > 0, cell.textbook(hmm).table(cell.obs), 0)).sum()

    along, top = cell.direction(fit.hmm, "dists")[1], expected_loglikelihood(fit.hmm)
    rivals = [cell.hmm] if cell.family in CLIMB_ONLY else [along(-3e-3), along(3e-3)]
    assert top > max(map(expected_loglikelihood, rivals))
    return fit.hmm


class Column:
    """One coordinate at each step, given the (T, N) probabilities of the states."""

    def __init__(self, textbook, chances, k):
        self.textbook, self.chances, self.k = textbook, chances, k
        self.mean = self.mixed(lambda reference: reference.mean())
        self.is_angle = np.iscomplexobj(self.mean)

    def mixed(self, function):
        return (self.chances * self.textbook.each(lambda r: function(columns(r)[self.k]))).sum(1)

    def cdf(self, x):
        """That of an angle starts opposite its mean."""
        if self.is_angle:
            return self.mixed(lambda r: r.cdf(x) - r.cdf(np.angle(self.mean) - np.pi)) % 1
        return self.mixed(lambda reference: reference.cdf(x))

    def mass(self, x):
        return self.mixed(lambda reference: np.exp(reference.log_mass(x)))


def by_column(array):
    return hk.to_numpy(array).astype(float).reshape(len(array), -1).T


def check_residuals(cell):
    textbook, residuals = cell.textbook(cell.hmm), hk.to_numpy(cell.call(hk.pseudo_residuals))
    predicted = np.vecmat(np.roll(cell.truth.alpha, 1, axis=0), textbook.trans)
    predicted[cell.ends % len(predicted)] = textbook.init
    chances, slack = textbook.by_state(predicted), 1e-4 if cell.single else 1e-7
    assert (np.isnan(residuals) == np.isnan(cell.obs)).all()
    for k, (x, ranks) in enumerate(zip(by_column(cell.obs), special.ndtr(by_column(residuals)))):
        column = Column(textbook, chances, k)
        below = column.cdf(x) - ranks
        assert ((below > -slack) & (below < column.mass(x) + slack))[~np.isnan(x)].all()


def check_forecast(cell):
    n_steps, controls = len(cell.obs), cell.all_controls
    future = None if controls is None else controls[n_steps:]
    ahead = cell.call(hk.forecast, horizon=HORIZON, future_controls=future)
    textbook = Textbook(cell.hmm, controls, n_steps + HORIZON)
    unseen = np.concatenate([cell.obs, np.full((HORIZON, *cell.obs.shape[1:]), np.nan)])
    chances = textbook.by_state(textbook.run(unseen, [*cell.ends[:-1], len(unseen)]).alpha)
    cell.assert_close(ahead.states, chances[n_steps:])
    densities = np.exp(textbook.table(np.broadcast_to(cell.obs[-1], unseen.shape)))
    expected = np.log((chances * densities).sum(axis=1))[n_steps:]
    cell.assert_close(ahead.logdensityof(cell.obs[-1]), expected)
    for k, (mean, upper) in enumerate(zip(by_column(ahead.mean), by_column(ahead.quantile(0.83)))):
        column, x = Column(textbook, chances, k), np.pad(upper, (n_steps, 0))
        expected = column.mean[n_steps:]
        if column.is_angle:
            mean, expected = np.exp(1j * mean), expected / abs(expected)
        cell.assert_close(mean, expected)
        assert ((column.cdf(x - 1e-4) < 0.83) & (column.cdf(x + 1e-4) >= 0.83))[n_steps:].all()


def check_save(cell, hmm, path):
    hk.save(hmm, path)
    loaded = hk.load(path, classes=[Logistic, Subclass])
    assert type(loaded) is type(hmm)
    assert cell.total(loaded) == cell.total(hmm)
    assert cell.call(hk.logdensityof, loaded) == cell.call(hk.logdensityof, copy.deepcopy(hmm))


def cells():
    for start, dtype in ((0, np.float64), (5, np.float32)):
        for k, (family, kind) in enumerate(PAIRS, start):
            backend, kernels = ROUTES[k % len(ROUTES)]
            if backend == "jax" and (kind == "subclass" or family == "own"):
                backend = "torch"  # JAX would spend half a minute compiling for each such cell
            name = "-".join([family, kind, dtype.__name__, backend, *["portable"] * (not kernels)])
            yield pytest.param(family, kind, dtype, (backend, kernels), id=name)


@pytest.mark.parametrize(("family", "kind", "dtype", "route"), [*cells()])
def test_cell(family, kind, dtype, route, tmp_path):
    cell, (backend, kernels) = Cell(family, kind, dtype), route
    with hk.use_backend(backend, kernels=kernels, dtype=np.dtype(dtype).name):
        check_likelihood(cell)
        check_residuals(cell)
        check_forecast(cell)
        if family == "SciPy" and backend != "numpy":
            with pytest.raises(TypeError, match="SciPy"):
                cell.call(hk.logdensity_and_gradient)
        else:
            check_gradient(cell)
        check_save(cell, check_fit(cell), tmp_path / "model.json")
