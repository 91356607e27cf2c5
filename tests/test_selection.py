"""Choosing a backend, and what a choice may and may not touch."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import hmmkit as hk
from hmmkit.on_device import DeviceRecursions
from hmmkit.selection import resolve
from hmmkit_torch import TorchBackend

HMM = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [hk.Normal(0, 1), hk.Normal(2, 1)])
OBS = [0.1, 2.2, 1.9, -0.3]


def python(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.check_output(command, env=environment, text=True, timeout=300)


@pytest.mark.parametrize(("make", "kind"), [(jnp.array, jax.Array), (torch.tensor, torch.Tensor)])
def test_the_arrays_decide(make, kind):
    alpha, _ = hk.forward(HMM, make(OBS))
    assert isinstance(alpha, kind)
    assert "float32" in str(alpha.dtype)
    model = hk.HMM(HMM.init, HMM.trans, [hk.Normal(make(0.0), 1), hk.Normal(2, 1)])
    assert isinstance(hk.viterbi(model, OBS).path, kind)
    assert isinstance(hk.rand(0, model, 3).obs_seq, kind)
    assert isinstance(hk.baum_welch(model, OBS, max_iterations=1).hmm.dists[1].mu, kind)


def test_mixed_libraries_need_a_choice():
    model = hk.HMM(jnp.array([0.5, 0.5]), HMM.trans, HMM.dists)
    with pytest.raises(TypeError, match=r"mix jax and torch.*use_backend"):
        hk.forward(model, torch.tensor(OBS))
    with hk.use_backend("torch", dtype=torch.float64):
        assert hk.logdensityof(model, torch.tensor(OBS)).item() == pytest.approx(
            hk.logdensityof(HMM, OBS).item()
        )


def test_choosing_jax_turns_on_64_bits_for_as_long_as_it_lasts():
    with hk.use_backend("jax"):
        assert hk.logdensityof(HMM, OBS).dtype == jnp.ones(1).dtype == jnp.float64
    assert jnp.ones(1).dtype == jnp.float32
    hk.set_backend("jax")
    try:
        assert hk.logdensityof(HMM, OBS).dtype == jnp.ones(1).dtype == jnp.float64
    finally:
        hk.set_backend(None)
    assert jnp.ones(1).dtype == jnp.float32


def test_a_block_does_not_reach_other_threads():
    seen = []
    with hk.use_backend("torch"):
        thread = threading.Thread(target=lambda: seen.append(hk.forward(HMM, OBS).alpha))
        thread.start()
        thread.join()
    assert isinstance(seen[0], np.ndarray)


def test_the_environment_can_choose():
    code = "import hmmkit as hk; print(repr(hk.logdensityof(hk.Normal(), [0.0])))"
    assert "tensor([-0.9189], dtype=torch.float64)" in python(code, HMMKIT_BACKEND="torch:cpu")


@pytest.mark.parametrize("name", ["jax", "torch"])
def test_a_missing_device_says_what_to_install(name):
    with pytest.raises(ValueError, match=r"no device 'cuda:99'.*pip install"):
        hk.set_backend(name, device="cuda:99")


def test_with_numpy_alone():
    output = python("""
import sys
class Absent:
    def find_spec(name, path, target=None):
        if name in ("jax", "torch"):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Absent)
import hmmkit as hk, hmmkit_conformance
hmm = hk.HMM([1], [[1]], [hk.Normal(0, 1)])
print(hk.available_backends(), hmmkit_conformance.compare_backends(hmm, [0.0, 1.0]).passed)
try:
    hk.set_backend("torch")
except ImportError as error:
    print(error)
""")
    assert "['numpy'] True" in output
    assert "`pip install torch`" in output


def test_one_library_does_not_import_the_other():
    code = "import sys, torch, hmmkit as hk; hk.Normal().logdensityof(torch.ones(2)); "
    assert python(code + "print('jax' in sys.modules)").strip() == "False"


@pytest.fixture
def gpus(monkeypatch):
    """Torch's view of two GPUs, of which `gpus.current` is the current one."""
    gpus, empty = SimpleNamespace(current=0), torch.empty

    def pretend(*size, device=None, **options):
        asked = torch.device(device or "cpu")
        if asked.type != "cuda":
            return empty(*size, device=device, **options)
        index = gpus.current if asked.index is None else asked.index
        return SimpleNamespace(device=torch.device("cuda", index))

    monkeypatch.setattr(torch, "empty", pretend)
    return gpus


def test_a_block_keeps_the_gpu_that_was_current_when_it_began(gpus):
    for first in (0, 1):
        gpus.current = first
        with hk.use_backend("torch", device="cuda"):
            gpus.current = 1 - first
            assert resolve().device == torch.device("cuda", first)


@pytest.mark.parametrize(("name", "expected"), [("torch:cuda", [0, 1]), ("torch:cuda:1", [1, 1])])
def test_a_choice_for_the_process_follows_the_current_gpu(gpus, name, expected):
    hk.set_backend(name)
    try:
        assert [resolve().device.index for gpus.current in (0, 1)] == expected
    finally:
        hk.set_backend(None)


def test_rocm_does_not_get_the_kernels_for_nvidia(gpus, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert type(TorchBackend("cuda").recursions) is DeviceRecursions
