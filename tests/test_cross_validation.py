"""`compare_backends` and the suite take no engine as the truth, and name the one that is wrong."""

import json

import numpy as np
import pytest

import hmmkit as hk
import hmmkit_numpy.recursions
from hmmkit.recursions import Recursions
from hmmkit_conformance import agreement, compare_backends, run_suite, textbook
from hmmkit_conformance.agreement import CALLS, Inputs, Laplace
from hmmkit_conformance.cases import build_model, read_case
from hmmkit_conformance.check import Comparison
from hmmkit_conformance.configurations import find_configurations

KERNELS = "CPU kernels"
NUMPY, JAX, TORCH = (f"portable recursions in {name}" for name in ("numpy", "jax", "torch"))
HMM = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], [Laplace(0.0, 1.0), hk.Normal(3, 1)])


@pytest.fixture(autouse=True)
def on_the_cpu_alone(monkeypatch):
    def find(backends, devices, *others):
        return find_configurations(backends, devices or ["cpu"], *others)

    for module in ("suite", "voting"):
        monkeypatch.setattr(f"hmmkit_conformance.{module}.find_configurations", find)


def compared():
    return compare_backends(HMM, hk.rand(0, HMM, 90).obs_seq, seq_ends=[40, 90])


def only(monkeypatch, call):
    monkeypatch.setattr(agreement, "CALLS", {call: CALLS[call]})


def tempered(trellis):
    return trellis._replace(table=lambda steps: 1.01 * trellis.table(steps))


def plant(monkeypatch, engines, alter=tempered):
    """These engines run on `alter(trellis)`."""
    complete, arrays = hmmkit_numpy.recursions.complete, Recursions.arrays

    def portable(self, trellis, size):
        is_faulty = f"portable recursions in {self.backend.name}" in engines
        return arrays(self, alter(trellis) if is_faulty else trellis, size)

    monkeypatch.setattr(Recursions, "arrays", portable)
    if KERNELS in engines:
        monkeypatch.setattr(
            hmmkit_numpy.recursions, "complete", lambda trellis, job: complete(alter(trellis), job)
        )


def failing(report):
    return {result.configuration for result in report.failures}


def columns_of(report, engines):
    return {column for engine in engines for column in report.engines[engine]}


def test_a_sound_model_passes_and_the_report_says_what_is_shared():
    report = compared()
    assert report.passed, report
    assert len({result.configuration for result in report.results if result.error is not None}) == 6
    assert json.loads(report.to_json())["engines"] == {
        KERNELS: [f"{name} cpu float64 kernels" for name in ("numpy", "jax", "torch")],
        NUMPY: ["numpy cpu float64 portable"],
        JAX: ["jax cpu float64 portable"],
        TORCH: ["torch cpu float64 portable"],
    }
    (row,) = (line for line in str(report).splitlines() if line.startswith("engine"))
    assert row.split()[1:] == ["[1]", "[2]", "[1]", "[3]", "[1]", "[4]"]
    assert "one source" in str(report)
    assert "Odd one out" not in str(report)


@pytest.mark.parametrize("engines", [[KERNELS], [NUMPY], [JAX, TORCH], [NUMPY, JAX, TORCH]])
def test_the_faulty_engines_are_named_even_if_they_are_most(engines, monkeypatch):
    plant(monkeypatch, engines)
    report = compared()
    assert report.odd_ones_out == dict.fromkeys(CALLS, engines), report
    assert failing(report) == columns_of(report, engines)
    assert json.loads(report.to_json())["odd_ones_out"]["forward"] == engines
    assert f"forward: {', '.join(engines)}" in str(report).partition("Odd one out:")[2]


@pytest.mark.parametrize(
    ("engines", "named", "reason"),
    [
        ([KERNELS], [KERNELS], "these run one source"),  # three columns, but one vote
        ([TORCH], [TORCH], f"against {KERNELS}, {NUMPY}, {JAX}"),
        ([JAX, TORCH], [], "no majority"),
    ],
)
def test_on_data_too_long_for_the_oracle_the_engines_vote(engines, named, reason, monkeypatch):
    monkeypatch.setattr(textbook, "MAX_STEPS", 50)
    only(monkeypatch, "forward")
    plant(monkeypatch, engines)
    report = compared()
    assert not report.passed
    assert report.odd_ones_out == {"forward": named}
    assert all(reason in result.reason for result in report.failures), report


def refuse(trellis):
    raise ValueError("planted")


@pytest.mark.parametrize("engine", [KERNELS, JAX])
def test_an_engine_that_raises_is_a_finding(engine, monkeypatch):
    only(monkeypatch, "forward")
    plant(monkeypatch, [engine], refuse)
    report = compared()
    assert report.odd_ones_out == {"forward": [engine]}
    assert {result.reason for result in report.failures} == {"ValueError: planted"}


def test_data_that_every_engine_refuses_raise(monkeypatch):
    monkeypatch.setattr("hmmkit.registry.installed_names", lambda: ["numpy", "torch"])
    with pytest.raises(ValueError, match=r"obs_seq\[1\]"):
        compare_backends(hk.HMM([1], [[1]], [hk.Categorical([1, 0])]), [0, 1])


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_code_that_depends_on_the_library_is_blamed_on_that_library(library, monkeypatch):
    class Varying:
        def logdensityof(self, obs_seq):
            return -obs_seq * obs_seq * (1 + 1e-6 * (library in str(type(obs_seq))))

    only(monkeypatch, "logdensityof")
    report = compare_backends(hk.HMM([1], [[1]], [Varying()]), [0.5, 1.5])
    assert {column.split()[0] for column in failing(report)} == {library}
    assert report.odd_ones_out == {
        "logdensityof": [f"{library} cpu float64 kernels", f"portable recursions in {library}"]
    }


@pytest.mark.parametrize("name", ["ragged", "sparse", "periodic", "controlled", "dirichlet_prior"])
def test_the_oracle_bears_out_right_answers_and_no_others(name):
    case = read_case("julia", name)
    obs_seq, seq_ends = np.array(case["obs_seq"], float), [0, *case["seq_ends"]]
    obs_seq[-3:] = np.nan  # padding, and the first sequence is empty
    inputs = Inputs(build_model(case["model"]), obs_seq, case.get("control_seq"), seq_ends)
    for call in CALLS.keys() - {"baum_welch"}:
        found, right, wrong = CALLS[call](inputs), Comparison("float64"), Comparison("float64")
        textbook.audit(call, inputs, found, right)
        assert right.error is not None and not right.failures
        if call != "logdensity_and_gradient":  # which is judged by a new E-step
            textbook.audit(call, inputs, {k: (1.01 * v, t) for k, (v, t) in found.items()}, wrong)
            assert wrong.failures


@pytest.mark.parametrize("engine", [KERNELS, NUMPY])
def test_the_suite_blames_only_the_faulty_engine(engine, monkeypatch):
    monkeypatch.setattr("hmmkit.registry.installed_names", lambda: ["numpy"])
    plant(monkeypatch, [engine])
    match = "against-numpy/poisson"
    report = run_suite(["numpy"], precisions=["float64"], groups=["decoding"], match=match)
    assert report.odd_ones_out == {f"decoding {match}": [engine]}, report
