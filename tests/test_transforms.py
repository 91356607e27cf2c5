"""Models as natives of JAX and Torch. Derivatives are checked against differences on NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance.agreement import Laplace

OBS = np.random.default_rng(0).normal(1, 1.5, size=(3, 40))
OBS[:, 5] = np.nan
ENDS = [15, 40]
THETA = np.array([0.3, -0.2, 1.7, 0.9, 1.3])


def build(theta, family):
    stay = 1 / (1 + hk.namespace(theta).exp(-theta[0]))
    dists = [family(theta[1], theta[3]), family(theta[2], theta[4])]
    return hk.HMM([0.4, 0.6], [[stay, 1 - stay], [0.3, 0.7]], dists)


def scalars(family, obs_seq=OBS[0]):
    """One number from each call, as a function of the parameters."""

    def of(call, reduce):
        return lambda theta: reduce(call(build(theta, family), obs_seq, seq_ends=ENDS))

    def joint(hmm, obs_seq, seq_ends):
        return hk.joint_logdensityof(hmm, obs_seq, np.arange(40) // 3 % 2, seq_ends=seq_ends)

    return {
        "total": of(hk.logdensityof, lambda total: total),
        "forward": of(hk.forward, lambda result: result.alpha[7, 0] + 2 * result.logL[1]),
        "smoothed": of(hk.forward_backward, lambda result: result.gamma[20, 1]),
        "viterbi": of(hk.viterbi, lambda result: result.logL[0]),
        "joint": of(joint, lambda total: total),
    }


def differences(function, x, step=1e-6):
    with hk.use_backend("numpy"):
        moves = step * np.eye(x.size).reshape(-1, *x.shape)
        return np.array([(function(x + h) - function(x - h)) / (2 * step) for h in moves])


def second_differences(function):
    return differences(lambda theta: differences(function, theta, 1e-4), THETA, 1e-4)


def on_numpy(function, *arguments):
    with hk.use_backend("numpy"):
        return function(*arguments)


def assert_close(found, expected, tolerance=1e-7):
    np.testing.assert_allclose(hk.to_numpy(found), expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(params=[(hk.Normal, True), (Laplace, True), (hk.Normal, False)], ids=str)
def variant(request):
    return request.param


@pytest.fixture
def in_jax(variant):
    with hk.use_backend("jax", kernels=variant[1]):
        yield variant[0]


@pytest.fixture
def in_torch(variant):
    with hk.use_backend("torch", kernels=variant[1]):
        yield variant[0]


@pytest.mark.parametrize("call", scalars(None))
def test_jax_values_and_gradients(call, in_jax):
    function = scalars(in_jax)[call]
    value, gradient = jax.jit(jax.value_and_grad(function))(THETA)
    assert_close(jax.jit(function)(THETA), on_numpy(function, THETA), 1e-12)
    assert_close(value, on_numpy(function, THETA), 1e-12)
    assert_close(gradient, differences(function, THETA))


def test_jax_hessians_and_eager_gradients(in_jax):
    total = scalars(in_jax)["total"]
    assert_close(jax.grad(total)(THETA), differences(total, THETA))
    for hessian in (jax.hessian(total), jax.jacrev(jax.grad(total))):
        assert_close(jax.jit(hessian)(THETA), second_differences(total), 1e-5)


def test_jax_takes_models_data_and_ends_as_arguments(in_jax):
    hmm = on_numpy(build, THETA, in_jax)

    def total(hmm, obs_seq, seq_ends):
        return hk.logdensityof(hmm, obs_seq, seq_ends=seq_ends)

    batched = jax.jit(jax.vmap(jax.value_and_grad(total), in_axes=(None, 0, 0)))
    ends = np.array([[15, 40], [1, 40], [39, 40]])
    values, gradients = batched(hmm, OBS, ends)
    for k in range(3):
        with hk.use_backend("numpy"):
            value, gradient = hk.logdensity_and_gradient(hmm, OBS[k], seq_ends=ends[k])
        assert_close(values[k], value, 1e-12)
        assert_close(gradients.trans[k], gradient.trans)
        assert_close(gradients.dists[1].mu[k], gradient.dists[1].mu)

    models = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), hmm)
    axes = jax.tree.map(lambda leaf: 0, hmm)
    paths = jax.vmap(lambda model: hk.viterbi(model, OBS[0]).path, in_axes=(axes,))(models)
    assert_close(paths[1], on_numpy(hk.viterbi, hmm, OBS[0]).path)
    assert isinstance(jax.jit(lambda dist: dist)(hmm.dists[0]), in_jax)


def test_gradients_for_observations(variant):
    hmm = build(THETA, variant[0])
    expected = differences(lambda x: hk.logdensityof(hmm, x), OBS[0])
    with hk.use_backend("jax", kernels=variant[1]):
        assert_close(jax.jit(jax.grad(lambda x: hk.logdensityof(hmm, x)))(OBS[0]), expected)
    with hk.use_backend("torch", kernels=variant[1]):
        obs_seq = torch.tensor(OBS[0], requires_grad=True)
        hk.logdensityof(hmm, obs_seq).backward()
        assert_close(obs_seq.grad, expected)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("gaps", [True, False])
def test_traced_vectors_with_missing_coordinates(kernels, gaps):
    obs_seq = np.nan_to_num(OBS.T[:, :2]) + np.where(np.eye(40, 2) * gaps, np.nan, 0)

    def total(mu, obs_seq):
        dists = [hk.MvNormal(mu, [[1, 0.3], [0.3, 2]]), hk.DiagNormal(-mu, [1, 2])]
        return hk.logdensityof(hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], dists), obs_seq)

    mu, batch = THETA[:2], np.stack([obs_seq, obs_seq])
    expected = differences(lambda mu: total(mu, obs_seq), mu)
    with hk.use_backend("jax", kernels=kernels):
        assert_close(jax.jit(jax.vmap(jax.grad(total), (None, 0)))(mu, batch)[1], expected)
    with hk.use_backend("torch", kernels=kernels):
        batched = torch.func.vmap(torch.func.grad(total), (None, 0))
        assert_close(batched(torch.tensor(mu), torch.tensor(batch))[1], expected)


def test_a_32_bit_trace_keeps_its_precision():
    def decode(theta):
        with hk.use_backend("jax"):
            return hk.viterbi(build(theta, hk.Normal), OBS[0])

    path, scores = jax.jit(decode)(THETA)
    assert (path.dtype, scores.dtype) == (jnp.int32, jnp.float32)
    assert_close(path, hk.viterbi(build(THETA, hk.Normal), OBS[0]).path)


def test_invalid_parameters_under_jit_give_nan():
    total = jax.jit(scalars(hk.Normal)["total"])
    assert jnp.isnan(total(THETA * [1, 1, 1, -1, 1]))
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda theta: hk.baum_welch(build(theta, hk.Normal), OBS[0]))(THETA)


@pytest.mark.parametrize("family", [hk.Normal, Laplace])
def test_new_lengths_compile_nothing_in_jax(family, caplog, monkeypatch):
    # Otherwise earlier tests decide when programs are freed, and when a conversion is compiled.
    monkeypatch.setattr("hmmkit_jax.programs.MAX_COMPILATIONS", np.inf)
    monkeypatch.setattr("hmmkit_jax.is_familiar", lambda array: False)
    hmm, rng = build(THETA, family), np.random.default_rng(0)

    def run(n_steps):
        for call in (hk.logdensityof, hk.forward_backward, hk.viterbi, hk.logdensity_and_gradient):
            call(hmm, rng.normal(size=n_steps), seq_ends=[n_steps // 3, n_steps])

    with hk.use_backend("jax"):
        run(800)
        with jax.log_compiles():
            for n_steps in (801, 777, 1000):
                run(n_steps)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("call", scalars(None))
def test_torch_gradients(call, in_torch):
    function, theta = scalars(in_torch)[call], torch.tensor(THETA, requires_grad=True)
    function(theta).backward()
    expected = differences(function, THETA)
    assert_close(theta.grad, expected)
    assert_close(torch.func.grad(function)(theta), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torch_hessians_by_every_route(in_torch):
    total, theta, func = scalars(in_torch)["total"], torch.tensor(THETA), torch.func
    expected = second_differences(total)
    assert_close(torch.autograd.functional.hessian(total, theta), expected, 1e-5)
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            assert_close(outer(inner(total))(theta), expected, 1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torch_func_takes_models_and_batches(in_torch):
    hmm = hk.HMM([1, 0], [[0.9, 0.1], [0, 1]], [in_torch(0.0, 1.0), in_torch(0.5, 2.0)])
    expected = [on_numpy(hk.logdensity_and_gradient, hmm, row) for row in OBS]
    gradients = torch.func.vmap(torch.func.grad(hk.logdensityof), (None, 0))(hmm, torch.tensor(OBS))
    for k, (_, gradient) in enumerate(expected):
        for found, leaf in zip(tree.flatten(gradients)[0], tree.flatten(gradient)[0], strict=True):
            assert_close(found[k], leaf)
    forward_mode = torch.func.jacfwd(
        lambda t: hk.logdensityof(hk.HMM(hmm.init, t, hmm.dists), OBS[0])
    )
    assert_close(forward_mode(torch.tensor(hmm.trans)), expected[0].gradient.trans)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize("family", [hk.Normal, Laplace])
def test_torch_compile(family):
    function, theta = scalars(family)["total"], torch.tensor(THETA, requires_grad=True)
    torch.compiler.reset()
    compiled = torch.compile(lambda theta: 2 * function(theta * 1), backend="aot_eager")
    compiled(theta).backward()
    assert_close(theta.grad, 2 * differences(function, THETA))
    assert_close(compiled(theta + 0.1), 2 * function(THETA + 0.1))


class Neural:
    def __init__(self, net):
        self.net = net

    def logdensityof(self, obs_seq):
        return -((obs_seq[:, 0] - self.net(obs_seq[:, 1:])[:, 0]) ** 2) / 2

    def fit_(self, obs_seq, weights):
        optimizer = torch.optim.SGD(self.net.parameters(), lr=0.05)
        optimizer.zero_grad()
        (-(weights @ self.logdensityof(obs_seq)) / weights.sum()).backward()
        optimizer.step()


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_networks_and_parameters_train(dtype):
    torch.manual_seed(0)
    nets = [torch.nn.Linear(2, 1) for _ in range(2)]
    init = torch.nn.Parameter(torch.tensor([0.5, 0.5]))
    hmm = hk.HMM(init, [[0.9, 0.1], [0.1, 0.9]], [*map(Neural, nets)])
    obs_seq = torch.randn(100, 3)
    with hk.use_backend("torch", dtype=dtype):
        hk.logdensityof(hmm, obs_seq).backward()
        gradient = hk.logdensity_and_gradient(hmm, obs_seq).gradient
        weight = nets[0].weight.detach().clone()
        fit = hk.baum_welch(hmm, obs_seq, max_iterations=5)
    assert_close(gradient.dists[0].net.weight, nets[0].weight.grad.numpy(), 1e-4)
    assert_close(gradient.init, init.grad.numpy(), 1e-4)
    assert (fit.loglikelihood_evolution.diff() > 0).all()
    assert torch.equal(nets[0].weight, weight)


def test_a_parameter_hidden_in_a_closure_still_gets_its_gradient():
    def total(mu):
        dist = type("Closed", (), {"logdensityof": lambda self, x: -((x - mu) ** 2)})()
        return hk.logdensityof(hk.HMM([1], [[1]], [dist]), hk.namespace(mu).ones(3))

    assert torch.func.grad(total)(torch.tensor(0.0)) == 6
    assert jax.grad(total)(0.0) == 6
    mu = torch.tensor(0.0, requires_grad=True)
    total(mu).backward()
    assert mu.grad == 6
