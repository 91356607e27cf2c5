"""On an accelerator: where sparse and semi-Markov chains run, and invalid input under `jit`."""

import jax
import numpy as np
import pytest
import torch
from interpreted import InterpretedJax
from scipy.sparse import csr_array, diags_array

import hmmkit as hk
from hmmkit import on_device, tree
from hmmkit.hosted import HostedRecursions
from hmmkit.sparse import SparseMatrix
from hmmkit.trellis import Chain, Stays, Trellis
from hmmkit_jax import JaxBackend
from hmmkit_torch import TorchBackend

OBS_SEQ, SEQ_ENDS = np.random.default_rng(0).normal(1, 1.5, 12), np.array([5, 12])
INIT, MU = np.array([0.6, 0.4, 0]), np.arange(3.0)
TRANS = np.array([[0, 0.7, 0.3], [0.2, 0, 0.8], [1, 0, 0]])


class TorchDevice(TorchBackend):
    name, on_cpu = "torch-device", False


class JaxDevice(JaxBackend):
    name, on_cpu = "jax-device", False

    @property
    def recursions(self):
        return on_device.DeviceRecursions(self)


def model(kind="dense", mu=MU, init=INIT, trans=TRANS):
    dists = [hk.Normal(m, 1.0) for m in mu]
    if kind == "semi-Markov":
        return hk.HSMM(init, trans, dists, [hk.Poisson(1.5)] * 3)
    return hk.HMM(init, csr_array(trans) if kind == "sparse" else trans, dists)


def flat(results):
    return np.concatenate([np.ravel(hk.to_numpy(leaf)) for leaf in tree.flatten(results)[0]])


@pytest.fixture
def trips(monkeypatch):
    """Notes each time that a chain goes to the host's kernels."""
    noted, on_host = [], HostedRecursions._on_host
    monkeypatch.setattr(HostedRecursions, "_on_host", lambda *a: (noted.append(1), on_host(*a))[1])
    return noted


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize("kind", ["sparse", "semi-Markov"])
def test_either_route_gives_the_same_results_on_the_device(kind, to_host, trips, monkeypatch):
    def results():
        calls = (hk.forward, hk.forward_backward, hk.viterbi, hk.logdensityof)
        found = [call(model(kind), OBS_SEQ, seq_ends=SEQ_ENDS) for call in calls]
        fit = hk.baum_welch(model(kind), OBS_SEQ, seq_ends=SEQ_ENDS, max_iterations=1)
        return [*found, hk.sample_states(0, model(kind), OBS_SEQ)], fit.hmm

    expected = results()
    if not to_host:
        monkeypatch.setattr(on_device, "DEVICE_STEP", 0)
    with hk.use_backend(TorchDevice):
        found = results()
    assert bool(trips) == to_host
    assert all(isinstance(leaf, torch.Tensor) for leaf in tree.flatten(found[0])[0])
    assert flat(found) == pytest.approx(flat(expected), rel=1e-9, abs=1e-12)


@pytest.mark.parametrize("kind", ["sparse", "semi-Markov"])
def test_derivatives_pass_through_the_host(kind, trips):
    def outputs(mu):
        hmm = model(kind, mu)
        return hk.logdensityof(hmm, OBS_SEQ), hk.forward(hmm, OBS_SEQ).alpha[3, 0]

    steps = 1e-6 * np.eye(3)
    expected = np.transpose([np.subtract(outputs(MU + h), outputs(MU - h)) / 2e-6 for h in steps])
    with hk.use_backend(TorchDevice):
        found = torch.autograd.functional.jacobian(outputs, torch.tensor(MU))
    assert len(trips) == 2
    assert flat(found) == pytest.approx(expected.ravel(), rel=1e-6, abs=1e-8)


def test_jit_keeps_a_chain_on_the_device(trips):
    def total(obs_seq):
        return hk.logdensityof(model("semi-Markov"), obs_seq)

    expected = total(OBS_SEQ)
    with hk.use_backend(JaxDevice):
        assert float(jax.jit(total)(OBS_SEQ)) == pytest.approx(expected, rel=1e-12)
        assert not trips
        assert float(total(OBS_SEQ)) == pytest.approx(expected, rel=1e-12)
        assert trips


@pytest.mark.parametrize(
    ("length", "n_sequences", "semi_markov", "wants_path", "to_host"),
    [
        (10**8, 1, False, False, True),
        (1000, 100_000, False, False, False),
        (1000, 100_000, False, True, True),
        (1000, 100_000, True, False, True),
    ],
)
def test_the_cost_rule(length, n_sequences, semi_markov, wants_path, to_host):
    banded = SparseMatrix.of(diags_array([0.5, 0.5], offsets=[0, 1], shape=(30, 30)))
    chain = Chain(np.zeros(30), banded.values, {}, banded.pattern)
    if semi_markov:
        chain = Chain(chain.init, None, {}, stays=Stays(np.zeros((1, 30, 50)), None, None))
    seq_ends = length * np.arange(1, n_sequences + 1)
    trellis = Trellis(chain, None, int(seq_ends[-1]), seq_ends, True)
    assert on_device.host_is_quicker(trellis, wants_path) == to_host


def edited(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def test_invalid_traced_input_gives_nan():
    @jax.jit
    def results(mu=MU, init=INIT, trans=TRANS, seq_ends=SEQ_ENDS):
        def total(mu):
            return hk.logdensityof(model("dense", mu, init, trans), OBS_SEQ, seq_ends=seq_ends)

        path, scores = hk.viterbi(model("dense", mu, init, trans), OBS_SEQ, seq_ends=seq_ends)
        return path, (scores, jax.value_and_grad(total)(mu))

    valid = {"mu": MU, "init": INIT, "trans": TRANS, "seq_ends": SEQ_ENDS}
    changes = [
        *(("seq_ends", np.array(ends)) for ends in ([5, 10**7], [5, 7], [-3, 12], [13, 12])),
        ("init", edited(INIT, 2, np.nan)),
        ("trans", edited(TRANS, (2, 1), np.nan)),
        ("trans", 2 * TRANS),
        ("mu", edited(MU, 2, np.nan)),
    ]
    expected = hk.viterbi(model(), OBS_SEQ, seq_ends=SEQ_ENDS).path
    with hk.use_backend(InterpretedJax):
        path, numbers = results(**valid)
        assert path.tolist() == expected.tolist()
        assert np.isfinite(flat(numbers)).all()
        for name, value in changes:
            path, numbers = results(**valid | {name: value})
            assert np.isnan(flat(numbers)).all(), (name, value)
            assert set(path.tolist()) == {-1}


def test_an_invalid_traced_sparse_chain_gives_nan():
    pattern, values = (sparse := SparseMatrix.of(csr_array(TRANS))).pattern, sparse.values

    @jax.jit
    def total(values):
        return hk.logdensityof(model(trans=SparseMatrix(pattern, values)), OBS_SEQ)

    expected = hk.logdensityof(model(), OBS_SEQ)
    with hk.use_backend(JaxDevice):
        assert float(total(values)) == pytest.approx(expected, rel=1e-12)
        assert np.isnan(total(edited(values, -1, 0.5)))


def test_empty_traced_sequences_score_zero():
    def results(init, seq_ends):
        def total(init):
            return hk.logdensityof(model(init=init), OBS_SEQ, seq_ends=seq_ends)

        return hk.forward_backward(model(), OBS_SEQ, seq_ends=seq_ends), jax.grad(total)(init)

    gamma, scores = hk.forward_backward(model(), OBS_SEQ, seq_ends=SEQ_ENDS)
    gradient = hk.logdensity_and_gradient(model(), OBS_SEQ, seq_ends=SEQ_ENDS).gradient.init
    with hk.use_backend(InterpretedJax):
        found = jax.jit(results)(INIT, np.array([0, 5, 5, 12, 12]))
    expected = (gamma, np.array([0, scores[0], 0, scores[1], 0]), gradient)
    assert flat(found) == pytest.approx(flat(expected), rel=1e-10, abs=1e-12)
