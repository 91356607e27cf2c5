"""Autocast and reduced precision in products leave hmmkit's float32 results as they are."""

import contextlib
import threading

import numpy as np
import pytest
import torch
from kinds_of_model import CASES, INIT, TRANS
from torch.utils._python_dispatch import TorchDispatchMode

import hmmkit as hk
from hmmkit import tree

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm, aten.baddbmm}
KINDS = ["counts", "symbols", "periodic", "softmax", "vectors", "regressions"]


class Rounding(TorchDispatchMode):
    """What a device may do once it is allowed: few CPUs take the offer."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.overloadpacket in PRODUCTS and arguments[0].dtype == torch.float32:
            arguments = [array.bfloat16().float() for array in arguments]
        return operation(*arguments, **(options or {}))


@contextlib.contextmanager
def fast_products():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with Rounding():
            yield
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def autocast():
    with torch.autocast("cpu"):
        yield
        assert torch.is_autocast_enabled("cpu")


def assert_matches(found, expected):
    for ours, theirs in zip(tree.flatten(found)[0], tree.flatten(expected)[0], strict=True):
        np.testing.assert_allclose(hk.to_numpy(ours), theirs, rtol=1e-4, atol=1e-4)


@pytest.fixture
def in_torch():
    return hk.use_backend("torch", dtype="float32", kernels=False)


@pytest.mark.parametrize("setting", [autocast, fast_products])
@pytest.mark.parametrize("kind", KINDS)
def test_marginals_and_fits(kind, setting, in_torch):
    def results():
        fit = hk.baum_welch(*CASES[kind], max_iterations=1)
        return hk.forward_backward(*CASES[kind]), fit.hmm

    expected = results()
    with in_torch, setting():
        assert_matches(results(), expected)


@pytest.mark.parametrize("forward_too", [True, False])
@pytest.mark.parametrize("setting", [autocast, fast_products])
@pytest.mark.parametrize("kind", KINDS)
def test_backward_passes(kind, setting, forward_too, in_torch):
    hmm, *data = CASES[kind]
    floats, rebuild = tree.split_floats(hmm)
    leaves = [torch.tensor(np.float32(leaf), requires_grad=True) for leaf in floats]
    with in_torch, setting() if forward_too else contextlib.nullcontext():
        total = hk.logdensityof(rebuild(leaves), *data)
    with setting():
        found = torch.autograd.grad(total, leaves, materialize_grads=True)
    assert_matches(found, tree.split_floats(hk.logdensity_and_gradient(hmm, *data).gradient)[0])


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # Torch's own
def test_second_derivatives():
    cov, points = np.array([[1, 0.9], [0.9, 1]]), torch.tensor([[0.3, 0.1], [1.0, 2.0]])

    def total(mu):
        return hk.logdensityof(hk.MvNormal(mu, cov.tolist()), points).sum()

    with autocast():
        for hessian in (torch.func.hessian(total), torch.func.jacrev(torch.func.grad(total))):
            assert_matches(hessian(torch.zeros(2)), -2 * np.linalg.inv(cov))


class Network:
    def __init__(self, seen):
        self.record = lambda *values: seen.add(values)

    def logdensityof(self, obs_seq):
        square, column = torch.ones(1, 1), obs_seq[:, None]
        with torch.autocast("cpu"):
            asked_for = column @ square
        self.record((column @ square).dtype, asked_for.dtype, *settings_in_another_thread())
        return -(obs_seq**2)


def settings_in_another_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(torch.get_float32_matmul_precision()))
    thread.start()
    thread.join()
    return found


def test_a_users_method_gets_autocast_only_by_asking_and_other_threads_keep_their_settings():
    seen = set()
    with autocast(), fast_products():
        hk.forward(hk.HMM(INIT, TRANS, [Network(seen)] * 2), torch.ones(3))
    assert seen == {(torch.float32, torch.bfloat16, "medium")}
