"""The GPU kernels are used only once they have compiled, and matched the portable recursions."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import jax
import numpy as np
import pytest
import torch
from interpreted import InterpretedJax, InterpretedTorch, SmallChunks

import hmmkit as hk
from hmmkit.on_device import DeviceRecursions
from hmmkit_triton import TritonRecursions, checks, recursions_for
from hmmkit_triton.kernels import marginals, messages, paths, repairs
from hmmkit_triton.launches import Launches

KERNELS = {
    messages: ["sweep"],
    repairs: ["chase", "transfer", "link"],
    marginals: ["posterior", "count_moves", "score_sequences"],
    paths: ["point_back", "compose", "trace"],
}
OBS_SEQ = np.array([0.3, 2.0, 1.1])


@pytest.fixture(autouse=True)
def wide_programs(monkeypatch):
    monkeypatch.setattr(TritonRecursions, "tuning", SmallChunks.tuning)


def new_device(base=InterpretedTorch):
    """A kind of backend on which there is no verdict yet."""

    class Device(base):
        @cached_property
        def recursions(self):
            return recursions_for(self)

    return Device


def model(n_states=3):
    trans = hk.rand_trans_mat(0, n_states)
    return hk.HMM(trans[0], trans, [hk.Normal(k, 1) for k in range(n_states)])


def plant(monkeypatch, module, name, replacement):
    """`replacement(launch, *arguments, **options)` runs in place of a kernel."""
    kernel = getattr(module, name)

    class Planted:
        def __getitem__(self, grid):
            return lambda *given, **options: replacement(kernel[grid], *given, **options)

    monkeypatch.setattr(module, name, Planted())


def fail_to_compile(launch, *arguments, **options):
    raise RuntimeError("Failed to find C compiler.")


def check_one_variant(backend):
    checks.check(backend, checks.Variant("loglikelihoods", 2, False, False, False))


def test_sound_kernels_pass_a_check_that_launches_them_all(monkeypatch):
    launched = set()
    for module, names in KERNELS.items():
        for name in names:

            def noted(launch, *arguments, name=name, **options):
                launched.add(name)
                launch(*arguments, **options)

            plant(monkeypatch, module, name, noted)
    device = new_device()
    assert isinstance(device().recursions, TritonRecursions)
    assert launched == {name for names in KERNELS.values() for name in names}
    launched.clear()
    assert isinstance(device().recursions, TritonRecursions)
    assert not launched


@pytest.mark.parametrize("name", KERNELS[repairs])
def test_the_check_depends_on_each_repair(name, monkeypatch):
    def faulty(launch, *arguments, **options):
        launch(arguments[0] * 1.01, *arguments[1:], **options)  # the table is a little off

    def idle(launch, *arguments, **options):
        pass

    plant(monkeypatch, repairs, name, idle if name == "link" else faulty)
    with pytest.raises(ArithmeticError, match="disagree"):
        checks.check(InterpretedTorch(), checks.Variant("filter", 4, False, True, True))


def wrong_scores(launch, *arguments, **options):
    launch(*arguments, **options)
    arguments[2][-1] += 1e-4


@pytest.mark.parametrize(
    ("module", "name", "fault", "cause"),
    [
        (messages, "sweep", fail_to_compile, "C compiler"),
        (marginals, "score_sequences", wrong_scores, "disagree"),
    ],
)
def test_unfit_kernels_give_way_with_one_warning(module, name, fault, cause, monkeypatch):
    plant(monkeypatch, module, name, fault)
    device = new_device()
    with pytest.warns(RuntimeWarning, match=cause) as caught, hk.use_backend(device):
        totals = [float(hk.logdensityof(model(), OBS_SEQ)) for _ in range(2)]
        assert type(device().recursions) is DeviceRecursions
    assert len(caught) == 1
    assert totals == pytest.approx([hk.logdensityof(model(), OBS_SEQ)] * 2, rel=1e-12)


def test_a_triton_that_does_not_load_gives_way(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("hmmkit_triton.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(RuntimeWarning, match="triton"):
        assert type(new_device()().recursions) is DeviceRecursions


def test_threads_share_one_check_for_each_precision(monkeypatch):
    checked, device = [], new_device()
    monkeypatch.setattr(
        checks, "check_every_kernel", lambda b: (checked.append(b.precision), check_one_variant(b))
    )
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(lambda p: device(None, p).recursions, ["float64", "float32"] * 4)]
    assert sorted(checked) == ["float32", "float64"]
    assert all(isinstance(recursions, TritonRecursions) for recursions in found)


def test_first_use_inside_vmap_and_autocast(monkeypatch):
    monkeypatch.setattr(checks, "check_every_kernel", check_one_variant)
    with hk.use_backend(new_device(), dtype="float32"), torch.autocast("cpu"):
        totals = torch.func.vmap(lambda x: hk.logdensityof(model(), x))(torch.tensor(OBS_SEQ)[None])
    assert float(totals[0]) == pytest.approx(hk.logdensityof(model(), OBS_SEQ), rel=1e-5)


def test_first_use_inside_jit_and_a_later_size_that_does_not_compile(monkeypatch):
    monkeypatch.setattr(checks, "check_every_kernel", check_one_variant)
    widths = []

    def small_only(launch, *arguments, **options):
        widths.append(options["WIDTH"])
        (launch if options["WIDTH"] < 8 else fail_to_compile)(*arguments, **options)

    def total(hmm):
        return float(jax.jit(lambda x: hk.logdensityof(hmm, x))(OBS_SEQ))

    plant(monkeypatch, messages, "sweep", small_only)
    large, small = model(5), model(2)
    expected = [hk.logdensityof(hmm, OBS_SEQ) for hmm in (large, large, small)]
    with hk.use_backend(new_device(InterpretedJax)):
        with pytest.warns(RuntimeWarning, match="this kind and size") as caught:
            totals = [total(large), total(large)]
        assert (len(caught), widths.count(8)) == (1, 1)
        widths.clear()
        totals.append(total(small))
    assert set(widths) == {2}
    assert totals == pytest.approx(expected, rel=1e-12)


def test_a_launch_that_fails_after_its_check_gives_way(monkeypatch):
    monkeypatch.setattr(checks, "check_every_kernel", check_one_variant)
    run = Launches.run

    def fails_for_one_sequence(launches, n_sequences):
        (run if n_sequences > 1 else fail_to_compile)(launches, n_sequences)

    monkeypatch.setattr(Launches, "run", fails_for_one_sequence)
    with pytest.warns(RuntimeWarning, match="C compiler"), hk.use_backend(new_device()):
        total = float(hk.logdensityof(model(), OBS_SEQ))
    assert total == pytest.approx(hk.logdensityof(model(), OBS_SEQ), rel=1e-12)
