"""A saved model comes back to the bit, or the error says why it cannot."""

import enum
import errno
import itertools
import json
import os
import pickle
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import sparse, stats

import hmmkit as hk
from hmmkit import tree
from hmmkit.saving.built_in import CLASSES
from hmmkit.selection import is_untyped

FORMAT_1 = Path(__file__).parent / "saved" / "format-1.json"
INIT, TRANS, SWAP = [0.25, 0.75], [[0.9, 0.1], [1 / 3, 2 / 3]], [[0, 1], [1, 0]]
OBS = np.array([1.0, 0, 2, 3, 1, 0])


class Pair(NamedTuple):
    low: float
    high: float


class Mode(enum.Enum):
    FAST = 1


@dataclass(frozen=True, slots=True)
class Shifted:
    shift: float

    def logdensityof(self, obs_seq):
        return -abs(obs_seq - self.shift) - np.log(2)


class Labelled(hk.Normal):
    def __init__(self, label):
        super().__init__(1.0, 2.0)
        self.label = label


class Sticky(hk.AbstractHMM):
    def __init__(self, stay):
        self.stay = stay

    def initialization(self):
        return np.array(INIT)

    def transition_matrix(self, control_seq):
        return np.array([[self.stay, 1 - self.stay], [1 - self.stay, self.stay]])

    def obs_distributions(self, control_seq):
        return normals()


OWN = [Pair, Mode, Shifted, Labelled, Sticky]


def normals():
    return [hk.Normal(0.1, 1), hk.Normal(2, 1 / 3)]


def model(dists=None, **attributes):
    hmm = hk.HMM(INIT, TRANS, dists or normals())
    vars(hmm).update(attributes)
    return hmm


FAMILIES = [
    *(hk.Bernoulli(0.3), hk.Beta(2, 3), hk.Binomial(5, 0.1), hk.Categorical(INIT), hk.Chi(3)),
    *(hk.Chisq(2), hk.DiagNormal([0, 1], [1, 2]), hk.Dirichlet([1, 2]), hk.Exponential(2)),
    *(hk.DiscreteNonParametric([3, 7], INIT), hk.Gamma(2, 3), hk.Geometric(0.2), hk.Laplace(1, 2)),
    *(hk.InverseGaussian(2, 3), hk.IsoNormal([0, 1], 2), hk.LocationScaleTDist(0, 1, 4)),
    *(hk.LogNormal(1, 2), hk.Multinomial(3, INIT), hk.MvNormal([0, 1], np.eye(2)), hk.Poisson(3)),
    *(hk.NegativeBinomial(2, 0.4), hk.Uniform(1, 2), hk.VonMises(1, 2), hk.Weibull(2, 3)),
    *(hk.Product(normals()), hk.ControlBoundEmission(hk.LinearRegression([1]), OBS)),
]
COMPOUNDS = [hk.MixtureModel(normals(), INIT), hk.ZeroInflated(hk.Poisson(2), 0.2)]
SOFTMAX = hk.SoftmaxTransitions([[0, -np.inf], [0.5, 0]], [[0, 1], [-1, 0]])
REGRESSIONS = [hk.LinearRegression([0.5]), hk.Autoregression([0.2], 1, 2)]
COUNTS = [hk.Poisson(1), hk.Geometric(0.5)]
MODELS = {
    "stationary": hk.HMM("stationary", TRANS, normals(), trans_prior=hk.DirichletPrior(2)),
    "sticks": hk.HMM(INIT, TRANS, COMPOUNDS, trans_prior=hk.StickBreakingPrior(2, 1)),
    "sparse": hk.HMM(INIT, sparse.csr_array([[0.5, 0.5], [0, 1]]), normals()),
    "single": hk.HMM(np.float32(INIT), np.float32(TRANS), [hk.Normal(np.float32(0.1), 1)] * 2),
    "controlled": hk.ControlledEmissionHMM(INIT, SOFTMAX, REGRESSIONS),
    "periodic": hk.PeriodicHMM(INIT, [TRANS, SWAP], [normals(), COUNTS]),
    "semi-Markov": hk.HSMM(INIT, SWAP, normals(), COUNTS, max_duration=4),
    "own parts": model([Shifted(0.5), Labelled("nan")]),
    "own model": Sticky(0.8),
}
ADAPTERS = [
    hk.from_scipy(stats.gamma(2, scale=3), fit="a"),
    hk.from_scipy(stats.binom(5, 0.3)),
    hk.from_scipy(stats.multivariate_normal([0, 1], [[2, 1], [1, 2]])),
    hk.from_scipy(stats.multinomial(3, INIT)),
    hk.from_torch(torch.distributions.Gamma(2.0, 3.0)),
    hk.from_torch(torch.distributions.Categorical(logits=torch.tensor([0.1, 2.0]))),
    hk.from_torch(torch.distributions.MultivariateNormal(torch.zeros(2), torch.eye(2))),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


@pytest.fixture
def reloaded(path):
    def reload(hmm):
        hk.save(hmm, path)
        json.loads(path.read_bytes(), parse_constant=pytest.fail)
        return hk.load(str(path), classes=OWN)

    return reload


def bits(hmm):
    leaves, structure = tree.flatten(hmm)
    arrays = map(hk.to_numpy, leaves)
    values = [(array.dtype, array.shape, array.tobytes()) for array in arrays]
    return type(hmm), dict(zip(tree.leaf_names(structure), values))


@pytest.mark.parametrize("name", MODELS)
def test_models_come_back_exactly(name, reloaded):
    hmm, controls = MODELS[name], np.arange(6) if name in ("controlled", "periodic") else None
    for found in (reloaded(hmm), pickle.loads(pickle.dumps(hmm))):
        assert bits(found) == bits(hmm)
        assert hk.logdensityof(found, OBS, controls) == hk.logdensityof(hmm, OBS, controls)


def test_every_built_in_comes_back(reloaded, path):
    everything = model(parts=[*FAMILIES, *MODELS.values(), *ADAPTERS])
    for found in (reloaded(everything), pickle.loads(pickle.dumps(everything))):
        assert [*map(bits, found.parts)] == [*map(bits, everything.parts)]
    written = path.read_text()
    assert reloaded(hk.OnlineFilter(model(), lag=3)).lag == 3
    assert set(re.findall(r'"hmmkit": "(\w+)"', written + path.read_text())) == set(CLASSES)


@pytest.mark.parametrize("adapter", ADAPTERS, ids=lambda adapter: adapter._name)
def test_adapters_score_as_before(adapter, reloaded):
    found, obs = reloaded(adapter), hk.to_numpy(hk.rand(0, adapter, 3))
    assert found.fixed.keys() == adapter.fixed.keys()
    assert found.logdensityof(obs).tolist() == adapter.logdensityof(obs).tolist()


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_backend_leaves_no_trace(backend, dtype, reloaded):
    with hk.use_backend(backend, dtype=dtype):
        adopt = hk.selection.resolve().adopt_all
        held = [adopt(hmm) for hmm in MODELS.values()]
        for hmm in held:
            assert bits(pickle.loads(pickle.dumps(hmm))) == bits(hmm)
    holder = pickle.loads(pickle.dumps(model(parts=held)))  # outside JAX's 64-bit mode
    assert [*map(bits, holder.parts)] == [*map(bits, held)]
    for hmm in held:
        found = reloaded(hmm)
        assert bits(found) == bits(hmm)
        assert all(isinstance(array, np.ndarray | np.generic) for array in tree.arrays(found))


def test_a_fit_pickles_and_its_model_saves(path, reloaded):
    fit = hk.baum_welch(model(COUNTS), OBS, atol=0.1)
    assert bits(pickle.loads(pickle.dumps(fit))) == bits(fit)
    assert bits(reloaded(fit.hmm)) == bits(fit.hmm)
    with pytest.raises(TypeError, match=r"its model is `\.hmm`"):
        hk.save(fit, path)


def test_lists_still_have_no_say_in_precision(reloaded):
    assert hk.forward(reloaded(model()), np.float32(OBS)).alpha.dtype == np.float32
    assert not is_untyped(reloaded(model(init=np.array(INIT))).init)


def test_any_float_survives(reloaded):
    noise = np.random.default_rng(0).bytes(4000)
    arrays = [np.frombuffer(noise, dtype) for dtype in ("f2", "f4", "f8")]
    hmm = model(noise=[np.append(a[np.isfinite(a)], a.dtype.type(-0.0)) for a in arrays])
    assert bits(reloaded(hmm)) == bits(hmm)


def test_extra_attributes_keep_their_types(reloaded):
    notes = {
        (1, 2): ["nan", "inf", "état \udc80", None, True, 2**70, 1.0, -np.inf, np.nan, b"\0"],
        3: [Pair(0.5, 1), Mode.FAST, {4}, range(3), SimpleNamespace(id=1), np.int8(3)],
        "float": [np.array(["a", "nan"]), np.array([None, [1]], object), np.empty((0, 2), bool)],
    }
    hmm = model(notes=notes, tied=[shared := [1.0], shared])
    hmm.dists[0].name = "calm"
    found = reloaded(hmm)
    assert repr(found.notes) == repr(notes)
    assert found.dists[0].name == "calm"
    assert found.tied[0] is found.tied[1]


def test_loading_runs_nothing_of_the_users(path, monkeypatch):
    hk.save(MODELS["own parts"], path)
    for cls, method in itertools.product(OWN[2:4], ["__init__", "__setattr__", "__setstate__"]):
        monkeypatch.setattr(cls, method, lambda *_: pytest.fail("it ran"), raising=False)
    assert vars(hk.load(path, OWN).dists[1]) == {"mu": 1.0, "sigma": 2.0, "label": "nan"}


def test_classes_are_given_or_registered(path):
    one, other = (type("Twin", (), {"__module__": module}) for module in ("one", "other"))
    hk.save(model(parts=[one(), other()]), path)
    with pytest.raises(ValueError, match=r"Twin \(from one.Twin\) is not known"):
        hk.load(path)
    with pytest.raises(ValueError, match="more than one class is named Twin"):
        hk.load(path, [one])
    assert [*map(type, hk.load(path, [other, one]).parts)] == [one, other]
    hk.register(one), hk.register(other)
    assert [*map(type, hk.load(path).parts)] == [one, other]


class Table(dict):
    pass


@pytest.mark.parametrize(
    "value",
    [
        *(len, lambda: 0, sys.__stdout__, torch.nn.Linear(1, 1), np.random.default_rng(0), Pair),
        *(Path(), Table(), defaultdict(int), np.ma.array([1]), np.array([1j]), stats.norm()),
        hk.from_scipy(stats.wishart(2, np.eye(2))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_saved_is_named(value, path):
    with pytest.raises((TypeError, ValueError), match=re.escape("Cannot save hmm.extra['key']")):
        hk.save(model(extra={"key": value}), path)
    assert not os.listdir(path.parent)


def test_what_would_not_load_is_not_saved(path):
    with pytest.raises(ValueError, match=r"init sums to 1\.1"):
        hk.save(model(init=[0.5, 0.6]), path)
    hmm = model()
    hmm.dists[0].owner = hmm
    with pytest.raises(TypeError, match=r"dists\[0\]\.owner: it refers back"):
        hk.save(hmm, path)


def test_saving_is_atomic_and_keeps_permissions(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    hk.save(model(), path)
    path.chmod(0o640)
    hk.save(model(COUNTS), path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        hk.save(model(), path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (before, 0o640)
    assert os.listdir(path.parent) == [path.name]


def test_a_pipe_gets_the_model_and_stays_a_pipe(path):
    os.mkfifo(pipe := path.with_name("pipe"))
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        hk.save(hk.Normal(1, 2), pipe)
        assert json.load(reader)["model"]["parameters"] == {"mu": 1, "sigma": 2}
    assert pipe.is_fifo()


def test_redirected_output_keeps_what_is_around_the_model(capfd):
    print("before")
    hk.save(hk.Normal(1, 2), "/dev/stdout")
    print("after")
    first, *written, last = capfd.readouterr().out.splitlines()
    assert (first, last, json.loads("".join(written))["hmmkit_format"]) == ("before", "after", 1)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_stay_links_even_if_saving_fails(link, path, monkeypatch):
    hk.save(model(), path)
    link(path, other := path.with_name("other.json"))
    hk.save(hk.Normal(1, 2), other)
    assert (path.samefile(other), hk.load(path).sigma) == (True, 2)
    monkeypatch.setattr(os, "fsync", Mock(side_effect=[OSError(errno.ENOSPC, "full"), None]))
    with pytest.raises(OSError, match=r"full.*other\.json"):
        hk.save(model(), other)
    assert (path.samefile(other), hk.load(path).sigma) == (True, 2)


def test_what_may_not_be_written_is_left(path, monkeypatch):
    with pytest.raises(IsADirectoryError):
        hk.save(model(), path.parent)
    hk.save(hk.Normal(1, 2), path)
    path.chmod(0o444)
    # The rule for ordinary users, in case the tests are run by root.
    monkeypatch.setattr(os, "access", lambda name, mode: bool(os.stat(name).st_mode & 0o200))
    with pytest.raises(PermissionError, match="read-only"):
        hk.save(model(), path)
    assert (hk.load(path).sigma, os.listdir(path.parent)) == (2, [path.name])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_that_an_editor_saved_again(encoding, path):
    hk.save(model(label="état"), path)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    if encoding == "cp1252":
        with pytest.raises(ValueError, match="save it again as UTF-8"):
            hk.load(path)
    else:
        assert (hk.load(path).label, bits(hk.load(path))) == ("état", bits(model()))


EDITS = {
    "cut off": ("\n}\n", ""),
    "format 2, which is newer": ('"hmmkit_format": 1', '"hmmkit_format": 2'),
    "not written by hk.save": ("hmmkit_format", "format"),
    "at hmm.dists[0], Normal's sigma is -1": ('"sigma": 1.0', '"sigma": -1.0'),
    "parameters ['mu', 'sigma'], not ['mu']": (', "sigma": 1.0', ""),
    "Row 0 of trans sums to 1.1": ("0.9, 0.1", "0.9, 0.2"),
    "at hmm.init, None is not a float64": ("0.25", "null"),
    "hmm.init lacks the entry 'dtype'": ('"dtype"', '"type"'),
    "hmmkit has no 'load'": ('"Normal"', '"load"'),
    "'describe' is not a family": ('"gamma"', '"describe"'),
    "xxx...xxx": ('"Normal"', f'"{"x" * 5000}"'),
    "VonMises's kappa is None": ('"kappa": 2.0', '"kappa": null'),
    "multivariate_normal's cov[0, 1] is 7": ("[2.0, 1.0]", "[2.0, 7.0]"),
    "not dict": ('"model": {', '"model": {"dict": []}, "rest": {'),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_damaged_file_is_explained(message, path):
    hk.save(model(extra=[ADAPTERS[0], ADAPTERS[2], hk.VonMises(1, 2)]), path)
    path.write_text(path.read_text().replace(*EDITS[message]))
    with pytest.raises(ValueError, match=re.escape(message)):
        hk.load(path)


def test_format_1_opens():
    """The file is never written again: every release must open it as it is."""
    hmm = hk.load(FORMAT_1, OWN)
    mixture, inflated, gamma, shifted = hmm.dists
    trans = np.array([[0.5, 0.5, 0, 0], [0, 0.5, 0.5, 0], [0, 0, 0.5, 0.5], [0.25, 0, 0, 0.75]])
    assert hmm.trans.toarray().tolist() == trans.tolist()
    assert (hmm.init, hmm.trans_prior.alpha, inflated.p, gamma.a) == ("stationary", 2, 0.2, 2)
    assert (shifted, mixture.components[1].label) == (Shifted(0.5), "état")
    assert hmm.notes == {(1, 2): ["nan", -np.inf, Pair(0.5, 1), Mode.FAST]}
    assert [*map(bits, hmm.parts)] == [*map(bits, [*FAMILIES, *MODELS.values(), ADAPTERS[4]])]

    alpha, obs = np.array([0.2, 0.2, 0.2, 0.4]), [0.5, 2.0, 1.25]
    for x in obs:
        blend = 0.25 * stats.norm.pdf(x) + 0.75 * stats.norm.pdf(x, 1, 2)
        others = stats.gamma.pdf(x, 2, scale=3), stats.laplace.pdf(x, 0.5)
        alpha = alpha @ trans * [blend, 0.8 * stats.expon.pdf(x, scale=2), *others]
    del hmm.parts
    assert hk.logdensityof(hmm, obs) == pytest.approx(np.log(alpha.sum()), rel=1e-12)
