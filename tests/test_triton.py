"""The GPU kernels, under Triton's interpreter. No test here needs a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from interpreted import InterpretedJax, InterpretedTorch, SmallChunks

import hmmkit as hk
from hmmkit import tree
from hmmkit_conformance import generated, large, run_suite
from hmmkit_conformance.check import Comparison
from hmmkit_conformance.generated import draw_example
from hmmkit_jax import launching
from hmmkit_triton.plans import Tuning, plan_chunks

RAGGED = (3, 50, 1, 9)


def check(backend, precision, example, *comparers):
    compare = Comparison(precision)
    with hk.use_backend(backend, dtype=precision):
        for comparer in comparers or (generated.compare_likelihood, generated.compare_decoding):
            comparer(example, compare)
    assert not compare.failures


@pytest.mark.parametrize(
    ("kind", "n_states", "separation", "precision"),
    [
        ("dense", 1, 1.0, "float64"),
        ("dense", 5, 1.5, "float32"),
        ("sticky", 3, 0.3, "float64"),
        ("left-to-right", 4, 40.0, "float64"),
        ("periodic", 3, 8.0, "float32"),
        ("tiny", 6, 40.0, "float64"),
    ],
)
def test_chains_match_the_oracle(kind, n_states, separation, precision):
    check(InterpretedTorch, precision, draw_example(1, kind, n_states, RAGGED, separation))


def test_a_matrix_that_takes_several_tiles(monkeypatch):
    monkeypatch.setattr(SmallChunks, "tuning", Tuning(chunk=6, turns=1, warp=2048, values=16))
    example = draw_example(2, "zeros", 35, (80, 2), 12.0)
    assert plan_chunks(82, 35, example.seq_ends, SmallChunks.tuning).tile < 35
    check(InterpretedTorch, "float64", example, generated.compare_decoding)


@pytest.mark.parametrize("form", ["dense", "few", "stepwise"])
def test_kinds_of_move_and_sampled_paths(form):
    example = draw_example(3, "zeros", 3, (20, 1, 5), 2.0, form)
    check(
        InterpretedTorch, "float64", example, generated.compare_decoding, generated.compare_sampling
    )


def test_equal_sequences_need_no_repair():
    example = draw_example(4, "dense", 4, (7,) * 20, 1.0)
    assert plan_chunks(140, 4, example.seq_ends, SmallChunks.tuning).turns == 0
    check(InterpretedJax, "float64", example)


@pytest.mark.parametrize(
    "match",
    ["julia/ties_twins", "hard/impossible", "hard/outlier", "hard/gradient-with-zeros"],
)
def test_conformance(match):
    groups = ["log-likelihood", "decoding"]
    report = run_suite(
        [InterpretedTorch], ["cpu"], ["float64"], kernels=[True], match=match, groups=groups
    )
    assert report.passed, report


def test_the_large_checks_pass_at_a_small_size():
    (one,) = (c for c in large.checks(40) if c.name == "large/periodic-5/viterbi")
    check(InterpretedTorch, "float64", None, lambda _, compare: one.run(compare))


def small_problem():
    hmm = hk.HMM([0.3, 0.7], [[1.0, 0.0], [0.2, 0.8]], [hk.Normal(0.0, 1.0), hk.Normal(2.0, 0.7)])
    return hmm, np.random.default_rng(0).normal(1, 1, 12), np.array([5, 12])


def leaves(model):
    return np.concatenate([np.ravel(hk.to_numpy(leaf)) for leaf in tree.flatten(model)[0]])


def test_inside_jit_with_traced_ends_and_derivatives():
    hmm, obs_seq, seq_ends = small_problem()
    expected = hk.logdensity_and_gradient(hmm, obs_seq, seq_ends=seq_ends)

    def total(hmm, obs_seq, seq_ends):
        return hk.logdensityof(hmm, obs_seq, seq_ends=seq_ends)

    with hk.use_backend(InterpretedJax):
        value, gradient = jax.jit(jax.value_and_grad(total))(hmm, obs_seq, seq_ends)
        slope = jax.grad(lambda x: hk.forward(hmm, x).alpha[3, 0])(obs_seq)
    assert float(value) == pytest.approx(expected.logL, rel=1e-12)
    assert leaves(gradient) == pytest.approx(leaves(expected.gradient), rel=1e-9)
    up, down = (
        hk.forward(hmm, obs_seq + h * (np.arange(12) == 2)).alpha[3, 0] for h in (1e-6, -1e-6)
    )
    assert float(slope[2]) == pytest.approx((up - down) / 2e-6, rel=1e-6)


def test_autograd_and_vmap():
    hmm, obs_seq, _ = small_problem()
    with hk.use_backend(InterpretedTorch):
        totals = torch.func.vmap(lambda x: hk.logdensityof(hmm, x))(
            torch.tensor(obs_seq).view(2, 6)
        )
        gradient = hk.logdensity_and_gradient(hmm, obs_seq).gradient
    assert totals.numpy() == pytest.approx(hk.forward(hmm, obs_seq, seq_ends=[6, 12]).logL)
    assert leaves(gradient) == pytest.approx(leaves(hk.logdensity_and_gradient(hmm, obs_seq)[1]))


@pytest.fixture
def read_backs(monkeypatch):
    """Notes each time that the host waits for a tensor's values, outside the kernels."""
    sizes, launch = [], InterpretedTorch.launch

    def counting(method):
        return lambda tensor, *a, **k: (sizes.append(tensor.numel()), method(tensor, *a, **k))[1]

    def uncounted(*arguments):
        before, results = len(sizes), launch(*arguments)
        del sizes[before:]
        return results

    for name in ("numpy", "item", "tolist", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
    monkeypatch.setattr(InterpretedTorch, "launch", uncounted)
    return sizes


def test_an_iteration_of_baum_welch_reads_back_once(read_backs):
    hmm, obs_seq, seq_ends = small_problem()
    counts, options = [], {"seq_ends": seq_ends, "atol": -np.inf}
    for n in (1, 3):
        read_backs.clear()
        with hk.use_backend(InterpretedTorch):
            fit = hk.baum_welch(hmm, obs_seq, max_iterations=n, **options)
        counts.append(len(read_backs))
    assert counts[1] - counts[0] == 2
    expected = hk.baum_welch(hmm, obs_seq, max_iterations=3, **options)
    assert leaves(fit.hmm) == pytest.approx(leaves(expected.hmm), rel=1e-10)
    assert isinstance(fit.hmm.trans, torch.Tensor)


def test_a_step_of_gradient_fitting_reads_back_once(read_backs, monkeypatch):
    from hmmkit.posterior import Posterior

    counts, with_gradient = [], Posterior.with_gradient

    def counted(*arguments, **options):
        before, result = len(read_backs), with_gradient(*arguments, **options)
        counts.append(len(read_backs) - before)
        return result

    hmm, obs_seq = small_problem()[0], small_problem()[1][:5]
    expected = hk.fit_gradient(hmm, obs_seq, method="adam", max_iterations=2)
    monkeypatch.setattr(Posterior, "with_gradient", counted)
    with hk.use_backend(InterpretedTorch):
        fit = hk.fit_gradient(hmm, obs_seq, method="adam", max_iterations=2)
    assert set(counts) == {1}
    assert leaves(fit.hmm) == pytest.approx(leaves(expected.hmm), rel=1e-6)


def test_inference_never_reads_the_observations_back(read_backs):
    hmm, obs_seq, seq_ends = small_problem()
    with hk.use_backend(InterpretedTorch):
        hk.forward(hmm, obs_seq, seq_ends=seq_ends)
    assert max(read_backs) <= len(seq_ends)


def test_triton_reads_the_type_of_a_jax_buffer():
    from triton.runtime.jit import mangle_type

    interface = {"__cuda_array_interface__": {"data": (256, False)}}
    pointer = launching._Pointer(SimpleNamespace(dtype=np.dtype("float64"), **interface))
    assert (mangle_type(pointer), pointer.data_ptr()) == ("*fp64", 256)


def test_the_kernels_compile_for_a_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), "5:float64"]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()[1:]
    assert len({line.split()[0] for line in lines}) == 10
