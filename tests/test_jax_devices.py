"""JAX on a machine whose default device is a GPU, as far as a CPU can stand in for one."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import hmmkit as hk
from hmmkit.selection import resolve
from hmmkit_jax import JaxBackend, launching, operations

TRANS, OBS_SEQ = np.array([[0.9, 0.1], [0.2, 0.8]]), np.linspace(0, 3, 12)


def model(mu=0.0):
    return hk.HMM([0.5, 0.5], TRANS, [hk.Normal(mu, 1.0), hk.Normal(3.0, 1.0)])


def on_the_cpu(array):
    return jax.device_put(array, jax.devices("cpu")[0])


class Launched(Exception):
    pass


@pytest.fixture
def beside_a_gpu(monkeypatch):
    """A backend that has been given the kernels, and fails if it launches one."""
    kernels = pytest.importorskip("hmmkit_triton")

    def run_on_stream(*_):
        raise Launched("a kernel was launched")

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(launching, "is_possible", lambda device: True)
    monkeypatch.setattr(launching, "run_on_stream", run_on_stream)
    monkeypatch.setattr(kernels, "recursions_for", kernels.TritonRecursions)
    with hk.use_backend(type("BesideAGpu", (JaxBackend,), {})):
        yield


def test_a_program_takes_the_kernels_only_if_it_is_lowered_for_a_gpu(beside_a_gpu):
    def results(mu, obs_seq):
        total = jax.value_and_grad(lambda mu: hk.logdensityof(model(mu), obs_seq))(mu)
        return total, hk.viterbi(model(mu), obs_seq)

    with hk.use_backend("numpy"):
        total, gradient = hk.logdensity_and_gradient(model(), OBS_SEQ)
        expected = [total, gradient.dists[0].mu, *hk.viterbi(model(), OBS_SEQ)]
    traced = jax.jit(results).trace(0.0, OBS_SEQ)
    assert "python_gpu_callback" in traced.lower(lowering_platforms=("cuda",)).as_text()
    for found, right in zip(jax.tree.leaves(traced.lower().compile()(0.0, OBS_SEQ)), expected):
        np.testing.assert_allclose(found, right, rtol=1e-10)


def test_work_that_is_placed_on_the_cpu_stays_there(beside_a_gpu):
    class Hidden:
        """Its array is in a closure, where hmmkit does not see it."""

        def logdensityof(self, obs_seq):
            return 0 * obs_seq + shift

    def total(obs_seq):
        return hk.logdensityof(model(), obs_seq)

    shift = on_the_cpu(-1.0)
    with hk.use_backend("numpy"):
        expected = total(OBS_SEQ)
    for device in ("cpu", jax.devices("cpu")[0]):
        with jax.default_device(device):
            assert resolve().host is not None
            assert jax.jit(total)(OBS_SEQ) == pytest.approx(expected)
    assert resolve().host is None
    assert jax.vmap(total)(on_the_cpu(OBS_SEQ[None]))[0] == pytest.approx(expected)
    assert jax.value_and_grad(total)(on_the_cpu(OBS_SEQ))[0] == pytest.approx(expected)
    assert hk.logdensityof(hk.HMM([1.0], [[1.0]], [Hidden()]), OBS_SEQ) == pytest.approx(-12)


@pytest.mark.parametrize("known_early", [True, False])
def test_no_callback_reads_a_devices_buffers_in_place(known_early, monkeypatch):
    def draw(key, trans):
        return hk.markov_sequence(key, trans, 20), hk.rand_prob_vec(key, 3)

    def unreadable(*_):
        raise RuntimeError("This buffer is not in host memory.")

    def as_on_another_platform(*arrays, cpu, default):
        return by_platform(*arrays, tpu=cpu, default=default)

    in_place, by_platform = operations.buffer_callback, jax.lax.platform_dependent
    monkeypatch.setattr(
        operations, "buffer_callback", lambda _, *a, **k: in_place(unreadable, *a, **k)
    )
    if not known_early:
        monkeypatch.setattr(jax.lax, "platform_dependent", as_on_another_platform)
    key = jax.random.key(0)
    expected = draw(key, TRANS)
    with hk.use_backend(type("OnADevice", (JaxBackend,), {"on_cpu": not known_early})):
        for found, right in zip(jax.jit(jax.vmap(draw))(key[None], TRANS[None]), expected):
            np.testing.assert_array_equal(found[0], right)  # to the last bit of float64


def test_uncommitted_arrays_follow_the_others():
    script = """
import jax, jax.numpy as jnp, hmmkit as hk
jax.config.update("jax_num_cpu_devices", 2)
jax.default_backend = lambda: "gpu"
shares, second = jnp.eye(2), jax.devices()[1]
def place(diagonal):
    return hk.stick_breaking.add_diagonal(shares, diagonal)[0, 0]
diagonal = jax.device_put(jnp.ones(2), second)
assert place(diagonal).devices() == jax.grad(place)(diagonal).devices() == {second}
assert not place(jnp.ones(2)).committed
"""
    subprocess.run([sys.executable, "-c", script], check=True)
