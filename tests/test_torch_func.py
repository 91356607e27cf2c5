"""`torch.func` on models that hold Python's numbers, lists and NumPy's arrays."""

import numpy as np
import pytest
import torch
from kinds_of_model import CASES
from torch.utils._pytree import tree_leaves, tree_map

import hmmkit as hk
from hmmkit import tree

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # Torch's own


def tensors(kind):
    hmm, *data = CASES[kind]
    return hmm, *(array if array is None else torch.tensor(array[:8]) for array in data)


def total(control_seq):
    return lambda hmm, obs_seq: hk.logdensityof(hmm, obs_seq, control_seq)


def flat(values):
    return np.concatenate([np.ravel(hk.to_numpy(leaf)) for leaf in tree.flatten(values)[0]])


def on_numpy(call, hmm, *data):
    with hk.use_backend("numpy"):
        return call(hmm, *data)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
@pytest.mark.parametrize("kind", CASES)
def test_the_gradient_for_the_model(kind, transform):
    hmm, obs_seq, control_seq = tensors(kind)
    expected = on_numpy(hk.logdensity_and_gradient, hmm, obs_seq, control_seq).gradient
    found = transform(total(control_seq))(hmm, obs_seq)
    np.testing.assert_allclose(flat(found), flat(expected), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kind", [k for k in CASES if k not in ("counts", "symbols", "compounds")])
def test_the_gradient_for_the_data(kind):
    hmm, obs_seq, control_seq = tensors(kind)
    expected = on_numpy(hk.data_gradients, hmm, obs_seq, control_seq).obs_seq
    found = torch.func.grad(total(control_seq), 1)(hmm, obs_seq)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("kind", CASES)
def test_vmap_over_the_data(kind, kernels):
    hmm, obs_seq, control_seq = tensors(kind)
    batch = torch.stack([obs_seq, obs_seq.flip(0)])
    with hk.use_backend("torch", kernels=kernels):
        found = torch.func.vmap(total(control_seq), (None, 0))(hmm, batch)
    expected = [on_numpy(hk.logdensityof, hmm, member, control_seq) for member in batch]
    np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.parametrize("kind", CASES)
def test_vmap_over_models(kind):
    hmm, obs_seq, control_seq = tensors(kind)
    twice = tree_map(lambda leaf: torch.stack([leaf, leaf]), hmm)
    found = torch.func.vmap(total(control_seq), (0, None))(twice, obs_seq)
    np.testing.assert_allclose(found, [on_numpy(hk.logdensityof, hmm, obs_seq, control_seq)] * 2)


@pytest.mark.parametrize("kind", CASES)
def test_the_hessian_for_the_model(kind):
    hmm, obs_seq, control_seq = tensors(kind)
    hessian = torch.func.hessian(total(control_seq))(hmm, obs_seq)
    floats, rebuild = tree.split_floats(hmm)

    def gradient(step):
        """For the last parameter, once it has moved."""
        moved = rebuild([*floats[:-1], floats[-1] + step])
        found = on_numpy(hk.logdensity_and_gradient, moved, obs_seq, control_seq).gradient
        return np.sum(tree.split_floats(found)[0][-1])

    corner = tree_leaves(hessian)[-1].sum()
    assert corner == pytest.approx((gradient(1e-5) - gradient(-1e-5)) / 2e-5, rel=1e-3, abs=1e-3)


def test_the_hessian_for_the_data():
    hmm = hk.HMM([1], [[1]], [hk.Normal(0, 2)])
    found = torch.func.hessian(hk.logdensityof, 1)(hmm, torch.ones(3, dtype=torch.float64))
    np.testing.assert_allclose(found, -np.eye(3) / 4, atol=1e-12)


def test_pythons_numbers_still_leave_the_precision_to_the_data():
    hmm, obs_seq, _ = tensors("plain")
    found = torch.func.vmap(hk.logdensityof, (None, 0))(hmm, obs_seq[None].float())
    assert found.dtype == hk.logdensityof(hmm, obs_seq.float()).dtype == torch.float32
