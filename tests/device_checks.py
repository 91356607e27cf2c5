"""Each call gives NumPy's results on a fake device, and makes the host wait no more than it must.

The device is registered for the whole process, so `test_device.py` runs this file in another.
"""

import warnings

import numpy as np
import pytest
import torch
from fake_device import DEVICE, DeviceTensor, state
from kinds_of_model import CASES, INIT, TRANS, Case

import hmmkit as hk
from hmmkit import gradient_fitting, recursions, stick_breaking, tree
from hmmkit.optimization.landscape import Minimum
from hmmkit.selection import default_backend
from hmmkit_torch import TorchBackend

torch.set_num_threads(1)
ENDS = [15, 24]
NO_LIMIT = {"atol": -np.inf}


@pytest.fixture(params=[True, False], ids=["float64", "no float64"])
def doubles(request, monkeypatch):
    monkeypatch.setattr(state, "has_doubles", request.param)
    return request.param


@pytest.fixture(autouse=True)
def _short_fits():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hk.FitWarning)
        yield


@pytest.fixture
def kernels(monkeypatch):
    """The recursions as one opaque step, as a GPU's kernels are. Each fake operation is slow."""

    def compile(self, job):
        if job.__module__ != recursions.__name__ or self.on_cpu or self.is_traced():
            return job

        def launch(backend, lanes, arrays):
            memory = [array.memory.numpy() for array in arrays]
            results = job(default_backend(backend.precision), lanes, memory)
            return tuple(DeviceTensor(torch.tensor(result.copy())) for result in results)

        return launch

    monkeypatch.setattr(TorchBackend, "compile", compile)


def sent(values):
    """Its arrays and floats, on the device."""

    def send(leaf):
        tensor = torch.from_numpy(np.array(leaf))
        narrow = tensor.is_floating_point() and not state.has_doubles
        return (tensor.float() if narrow else tensor).to(DEVICE)

    return tree.map_leaves(send, values)


def assert_matches(found, expected):
    found, expected = tree.flatten(found)[0], tree.flatten(expected)[0]
    assert len(found) == len(expected) > 0
    tolerance = 1e-8 if state.has_doubles else 1e-3
    for ours, theirs in zip(found, expected):
        assert not torch.is_tensor(ours) or ours.device == DEVICE
        np.testing.assert_allclose(hk.to_numpy(ours), theirs, rtol=tolerance, atol=tolerance)


def inference(hmm, *data):
    calls = hk.logdensityof, hk.forward, hk.forward_backward, hk.viterbi
    results = [call(hmm, *data, seq_ends=ENDS) for call in calls]
    return results, hk.joint_logdensityof(hmm, data[0], results[-1].path, data[1], seq_ends=ENDS)


def sampling(hmm, obs_seq, control_seq):
    drawn = hk.rand(0, hmm, len(obs_seq) if control_seq is None else control_seq)
    return drawn, hk.sample_states(0, hmm, obs_seq, control_seq, seq_ends=ENDS)


def gradients(hmm, *data):
    return hk.logdensity_and_gradient(hmm, *data, seq_ends=ENDS)


def baum_welch(hmm, *data):
    fit = hk.baum_welch(hmm, *data, seq_ends=ENDS, max_iterations=2, **NO_LIMIT)
    return fit.loglikelihood_evolution, fit.loglikelihood, hk.logdensityof(fit.hmm, *data)


def fit_gradient(hmm, *data):
    """Few parameters are free, since a fit probes each of them."""
    fixed = "trans.bias" if isinstance(hmm.trans, hk.SoftmaxTransitions) else "trans"
    fit = hk.fit_gradient(hmm, *data, fixed=fixed, method="adam", max_iterations=1)
    return fit.loglikelihood_evolution, fit.loglikelihood


def prediction(hmm, obs_seq, control_seq):
    future = None if control_seq is None else control_seq[:2]
    ahead = hk.forecast(hmm, obs_seq, control_seq, horizon=2, future_controls=future)
    residuals = () if isinstance(hmm, hk.HSMM) else hk.pseudo_residuals(hmm, obs_seq, control_seq)
    return (
        ahead.states,
        ahead.logdensityof(obs_seq[:2]),
        residuals,
        hk.dwell_times(hmm, control_seq),
    )


def online(hmm, obs_seq, control_seq):
    controls = (None, None) if control_seq is None else (control_seq[:-1], control_seq[-1])
    following = hk.OnlineFilter(hmm, lag=1)
    rows = following.extend(obs_seq[:-1], controls[0])
    return rows, following.update(obs_seq[-1], controls[1]), following.loglikelihood


CALLS = [inference, sampling, gradients, baum_welch, fit_gradient, prediction, online]
CROSSED = [(k, call) for k in CASES for call in CALLS if (k, call) != ("semi-Markov", online)]


@pytest.mark.parametrize(("kind", "call"), CROSSED)
def test_a_model_and_data_on_the_device(kind, call, doubles, request):
    if doubles or call not in (inference, sampling, gradients):
        request.getfixturevalue("kernels")
    case = CASES[kind]
    assert_matches(call(*sent(case)), call(*case))


@pytest.mark.parametrize("kind", CASES)
def test_a_choice_sends_the_inputs(kind, doubles, kernels):
    with hk.use_backend("torch", device=DEVICE.type):
        found = hk.forward(*CASES[kind])
    assert found.alpha.dtype == (torch.float64 if doubles else torch.float32)
    assert_matches(found, hk.forward(*CASES[kind]))


@pytest.mark.parametrize("kind", CASES)
def test_saving(kind, doubles, tmp_path):
    hmm = CASES[kind].hmm
    hk.save(sent(hmm), tmp_path / "hmm.json")
    loaded = hk.load(tmp_path / "hmm.json", classes=[type(hmm), type(hmm.dists[0])])
    assert_matches(loaded, hmm)


@pytest.mark.parametrize("kind", CASES)
def test_summary_without_float64_runs_on_the_host(kind, monkeypatch):
    monkeypatch.setattr(state, "has_doubles", False)
    hmm, *data = CASES[kind]
    found = hk.summary(hk.Fit(sent(hmm), None, True, None, guess=hmm), *sent(data))
    assert_matches(found.loglikelihood, hk.logdensityof(hmm, *data))


def test_standard_errors(doubles, kernels):
    hmm, obs_seq, _ = CASES["plain"]
    fit = hk.baum_welch(hmm, obs_seq, atol=1e-10, fixed=("init", "trans"))
    found, expected = (hk.summary(fit, x)["dists[0].mu"] for x in (sent(obs_seq), obs_seq))
    assert found.se == pytest.approx(expected.se, rel=1e-4)


def of_parameters(obs_seq):
    def build(params):
        return hk.HMM(INIT, TRANS, [hk.Normal(params[0], 1), hk.Normal(params[1], 1)])

    return hk.fit_parameters(build, [0.0, 3.0], obs_seq, method="adam", max_iterations=2).params


def of_a_distribution(obs_seq):
    dist = hk.Normal(0, 1)
    hk.fit_(dist, obs_seq)
    return dist, hk.logdensityof(dist, obs_seq), dist.cdf(obs_seq), hk.rand(0, dist, 3), dist.std()


def stepwise(obs_seq):
    learner = hk.StepwiseEM(CASES["plain"].hmm)
    return learner.update(obs_seq), learner.update(obs_seq), learner.hmm


def in_parts(obs_seq):
    parts = hk.Partitions([obs_seq[:10], obs_seq[10:]])
    return hk.baum_welch(CASES["plain"].hmm, parts, max_iterations=2).hmm


FROM_DATA = {
    "fit_parameters": of_parameters,
    "distribution": of_a_distribution,
    "stepwise": stepwise,
    "partitions": in_parts,
    "data_gradients": lambda x: hk.data_gradients(CASES["plain"].hmm, x),
    "fit_hmm": lambda x: hk.fit_hmm(x, 1).loglikelihood,
    "fit_hdp_hmm": lambda x: hk.fit_hdp_hmm(x, 2, n_samples=1, n_warmup=2).loglikelihood,
    "compare_states": lambda x: hk.compare_states(x, [1]).rows[0].bic,
    "lagged": lambda x: hk.lagged(x, 2),
}


@pytest.mark.parametrize("name", FROM_DATA)
def test_other_calls_on_data(name, doubles, kernels):
    obs_seq = CASES["sparse"].obs_seq
    assert_matches(FROM_DATA[name](sent(obs_seq)), FROM_DATA[name](obs_seq))


FROM_A_MATRIX = {
    "stationary_distribution": hk.stationary_distribution,
    "markov_sequence": lambda trans: hk.markov_sequence(0, trans, 10),
    "weights": lambda trans: stick_breaking.weights(stick_breaking.betas(trans)),
    "add_diagonal": lambda trans: stick_breaking.add_diagonal(trans, 0.5),
    "transition_matrix": lambda trans: stick_breaking.transition_matrix(0, 3, trans[0, 0]),
    "logpdf": lambda trans: stick_breaking.logpdf(trans, 2.0),
    "normalized": lambda trans: stick_breaking.logpdf(trans, 2.0, remainder="normalize"),
    "fit_concentration": stick_breaking.fit_concentration,
    "priors": lambda trans: [
        hk.logdensityof(prior, trans) for prior in (hk.DirichletPrior(2), hk.StickBreakingPrior(2))
    ],
}


@pytest.mark.parametrize("name", FROM_A_MATRIX)
def test_calls_on_a_matrix(name, doubles):
    trans = np.array([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])
    assert_matches(FROM_A_MATRIX[name](sent(trans)), FROM_A_MATRIX[name](trans))


def test_torchs_distributions(doubles):
    rates, obs_seq = [1.0, 0.2], CASES["no statistics"].obs_seq
    dists = [hk.from_torch(torch.distributions.Exponential(rate)) for rate in sent(rates)]
    own = hk.HMM(INIT, TRANS, [hk.Exponential(1 / rate) for rate in rates])
    assert_matches(hk.forward(hk.HMM(INIT, TRANS, dists), sent(obs_seq)), hk.forward(own, obs_seq))


@pytest.mark.parametrize("kind", ["plain", "vectors", "compounds"])
def test_backward_reaches_parameters_on_the_host(kind, doubles, kernels):
    hmm, obs_seq, _ = CASES[kind]
    floats, rebuild = tree.split_floats(hmm)
    leaves = [torch.tensor(np.array(leaf), requires_grad=True) for leaf in floats]
    hk.logdensityof(rebuild(leaves), sent(obs_seq)).backward()
    expected = hk.logdensity_and_gradient(hmm, obs_seq).gradient
    assert_matches([leaf.grad.numpy() for leaf in leaves], expected)


def test_asking_for_float64_where_there_is_none(monkeypatch):
    monkeypatch.setattr(state, "has_doubles", False)
    with pytest.raises(ValueError, match="pretend:0 has no float64"):
        hk.set_backend("torch", device=DEVICE, dtype="float64")


# Waits


def waits_of(call, *arguments, **options):
    state.waits.clear()
    call(*arguments, **options)
    return np.array([state.waits.count("upload"), state.waits.count("read-back")])


def _many_families():
    dists = [hk.Normal(2, 1), hk.Gamma(2, 1), hk.LogNormal(0, 1), hk.Exponential(2)] * 3
    return Case(hk.HMM([1 / 12] * 12, hk.rand_trans_mat(0, 12), dists), np.arange(1, 25) / 5)


WHOLE = ["plain", "counts", "symbols", "no statistics", "vectors", "compounds", "periodic"]
WHOLE.append("regressions")
WHOLE = {kind: CASES[kind] for kind in WHOLE} | {"many families": _many_families()}


@pytest.mark.parametrize("kind", WHOLE)
def test_an_iteration_uploads_once_and_reads_back_once(kind, kernels):
    hmm, *data = WHOLE[kind]
    data = sent(data)
    one, two = (waits_of(hk.baum_welch, hmm, *data, max_iterations=n, **NO_LIMIT) for n in (1, 2))
    assert (two - one).tolist() == [1, 1]


@pytest.mark.parametrize("kind", WHOLE)
def test_a_gradient_uploads_once_and_reads_back_once(kind, kernels, monkeypatch):
    def evaluate_again(parameters, landscape, *_):
        landscape.begin(parameters.start)
        for call in (landscape.at, landscape.value):
            waits.append(waits_of(call, parameters.start + 0.01).tolist())
        return Minimum(parameters.start, [0.0], True)

    waits, (hmm, *data) = [], WHOLE[kind]
    monkeypatch.setattr(gradient_fitting, "optimize", evaluate_again)
    hk.fit_gradient(hmm, *sent(data))
    assert waits == [[1, 1], [1, 1]]


@pytest.mark.parametrize("kind", ["sparse", "semi-Markov"])
def test_a_fit_that_is_quicker_on_the_host_stays_there(kind):
    hmm, obs_seq, _ = sent(CASES[kind])
    for fit in (hk.baum_welch, hk.fit_gradient):
        one, two = (waits_of(fit, hmm, obs_seq, max_iterations=n) for n in (1, 2))
        assert one.tolist() == two.tolist()


def test_inference_waits_no_more_for_more_families():
    many, obs_seq, _ = _many_families()
    few = hk.HMM(INIT, TRANS, [hk.Normal(2, 1), hk.Gamma(2, 1)])
    few = hk.HMM([0.25] * 4, np.full((4, 4), 0.25), [*few.dists, *few.dists])
    few, many, obs_seq = sent((few, many, obs_seq))
    assert (
        waits_of(hk.forward, many, obs_seq).tolist() == waits_of(hk.forward, few, obs_seq).tolist()
    )
