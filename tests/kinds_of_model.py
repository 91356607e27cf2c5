"""One small model of each kind, holding only Python's numbers and NumPy's arrays, with its data."""

from typing import ClassVar, NamedTuple

import numpy as np
from scipy.sparse import csr_array

import hmmkit as hk

INIT, TRANS, T = [0.6, 0.4], [[0.8, 0.2], [0.3, 0.7]], 24


class Case(NamedTuple):
    hmm: hk.AbstractHMM
    obs_seq: np.ndarray
    control_seq: np.ndarray = None


class Bell:
    def __init__(self, center):
        self.center = center

    def logdensityof(self, obs_seq):
        return -((obs_seq - self.center) ** 2) / 2 - np.log(2 * np.pi) / 2

    def rand(self, rng, n):
        return hk.to_numpy(self.center) + rng.standard_normal(n)

    def cdf(self, obs_seq):
        return hk.Normal(self.center, 1.0).cdf(obs_seq)

    def fit_(self, obs_seq, weights):
        self.center = (weights * obs_seq).sum() / weights.sum()


class Resettable(hk.AbstractHMM):
    """A positive control leads to state 0."""

    constraints: ClassVar = {"trans": "probabilities"}

    def __init__(self, trans, dists):
        self.init, self.trans, self.dists = list(INIT), np.array(trans), dists
        self.reset = np.array([1, 0])

    def initialization(self):
        return self.init

    def transition_matrix(self, control_seq):
        xp = hk.namespace(control_seq)
        return xp.where(control_seq[:, None, None] > 0, self.reset, self.trans)

    def obs_distributions(self, control_seq):
        return self.dists

    def fit_(self, fb, obs_seq, control_seq, seq_ends):
        for i, dist in enumerate(self.dists):
            hk.fit_(dist, obs_seq, fb.gamma[:, i])


def _normals(shift=0.0):
    return [hk.Normal(shift, 1), hk.Normal(3 + shift, 1.5)]


def _drawn(hmm, control_seq=None, gaps=()):
    obs_seq = hk.rand(1, hmm, T if control_seq is None else control_seq).obs_seq
    for gap in gaps:
        obs_seq[gap] = np.nan
    return Case(hmm, obs_seq, control_seq)


def _compound(shift):
    counts = hk.ZeroInflated(hk.Poisson(2 + shift), 0.3)
    return hk.Product([hk.MixtureModel(_normals(2 * shift), [0.4, 0.6]), counts])


def _cases():
    covariates = np.random.default_rng(0).normal(size=(T, 2))
    cov = [[1, 0.6], [0.6, 2]]
    vectors = [hk.MvNormal([0, 0], cov), hk.MvNormal([2, 3], cov)]
    band = csr_array([[0.7, 0.3, 0], [0, 0.6, 0.4], [0.5, 0, 0.5]])
    softmax = hk.SoftmaxTransitions([[0, -1], [-1, 0]], [[[0, 0.5], [-0.5, 0]]])
    lines = [hk.LinearRegression([2, -1], 0.5), hk.LinearRegression([-1, 2], 0.8)]
    symbols = [hk.DiscreteNonParametric([1, 2, 5], p) for p in ([0.6, 0.3, 0.1], [0.2, 0.2, 0.6])]
    phases = [TRANS, TRANS[::-1]], [_normals(), _normals(1)]
    durations = [hk.Poisson(2), hk.Geometric(0.4)]
    return {
        "plain": _drawn(hk.HMM(INIT, TRANS, _normals()), gaps=[5]),
        "counts": _drawn(hk.HMM("stationary", TRANS, [hk.Poisson(1), hk.Binomial(20, 0.3)])),
        "symbols": _drawn(hk.HMM(INIT, TRANS, symbols)),
        "no statistics": _drawn(hk.HMM(INIT, TRANS, [hk.Weibull(2, 1), hk.Weibull(3, 4)])),
        "vectors": _drawn(hk.HMM(INIT, TRANS, vectors), gaps=[3, (7, 0), (12, 1)]),
        "compounds": _drawn(hk.HMM(INIT, TRANS, [_compound(0), _compound(4)]), gaps=[(4, 0)]),
        "sparse": _drawn(hk.HMM([0.5, 0.3, 0.2], band, [*_normals(), hk.Normal(-3, 1)])),
        "periodic": _drawn(hk.PeriodicHMM(INIT, *phases), np.arange(T)),
        "softmax": _drawn(hk.HMM(INIT, softmax, _normals()), covariates[:, 0].copy()),
        "regressions": _drawn(hk.ControlledEmissionHMM(INIT, TRANS, lines), covariates),
        "semi-Markov": _drawn(hk.HSMM(INIT, [[0, 1], [1, 0]], _normals(), durations)),
        "own distribution": _drawn(hk.HMM(INIT, TRANS, [Bell(0.0), Bell(3.0)])),
        "own model": _drawn(Resettable(TRANS, _normals()), covariates[:, 0] - 1),
    }


CASES = _cases()
