"""The suite passes, can fail, and can be run by an outsider."""

import json
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import hmmkit as hk
from hmmkit.recursions import Recursions
from hmmkit.trellis import Chain
from hmmkit_conformance import check_distribution, run_suite, test_suite
from hmmkit_conformance.__main__ import main
from hmmkit_conformance.agreement import Laplace
from hmmkit_numpy import KernelRecursions, NumpyBackend

EXAMPLE = Path(__file__).parents[1] / "docs" / "examples" / "strict_backend"


def is_in_turn(check, configuration):
    """The whole suite takes too long to run at every change, and is `python -m hmmkit_conformance`.

    Here every check runs on every backend in float64 with kernels. Of the other configurations,
    which differ in the recursions or the precision and not in the check, each takes its share.
    """
    backend, _, precision, kernels = configuration
    if kernels and (precision == "float64" or backend == "numpy"):
        return True
    turn = zlib.crc32(f"{check.group} {check.name}".encode())
    if kernels:
        return len(check.precisions) == 1 or turn % 2 == (backend == "jax")
    portable = [(name, p) for name in ("numpy", "jax", "torch") for p in check.precisions]
    slow = "hard/optimum" in check.name or "hard/labels" in check.name  # hundreds of whole fits
    return not slow and (backend, precision) == portable[turn // 2 % len(portable)]


@pytest.mark.parametrize(
    ("check", "configuration"), [case for case in test_suite.CASES if is_in_turn(*case.values)]
)
def test_conformance(check, configuration):
    test_suite.test_conformance(check, configuration)


def faulty(alter):
    """A backend whose recursions get `alter(trellis)`."""

    class Altered(Recursions):
        def __getattribute__(self, name):
            if name == "suiting":
                return lambda semi_markov: self
            recursion = getattr(KernelRecursions(vars(Altered)["host"]), name)
            return lambda trellis, *rest: recursion(alter(trellis), *rest)

        host = NumpyBackend()

    return type("Faulty", (NumpyBackend,), {"name": "faulty", "recursions": Altered(None)})


def transposed(trellis):
    return trellis._replace(chain=Chain(trellis.chain.init, trellis.chain.trans.T, {}))


def single_precision(trellis):
    return trellis._replace(table=lambda steps: trellis.table(steps).astype(np.float32))


def floored(trellis):
    return trellis._replace(chain=Chain(*(np.maximum(p, 1e-100) for p in trellis.chain[:2]), {}))


class TiesGoUp(NumpyBackend):
    class recursions(KernelRecursions):
        def decode(self, trellis):
            chain = Chain(trellis.chain.init[::-1], trellis.chain.trans[::-1, ::-1], {})
            mirrored = trellis._replace(chain=chain, table=lambda s: trellis.table(s)[::-1])
            path, scores = super().decode(mirrored)
            return trellis.n_states - 1 - path, scores

    recursions = recursions(NumpyBackend())


@pytest.mark.parametrize(
    ("backend", "caught_by", "fooled"),
    [
        (faulty(transposed), "julia/normal_n3", "julia/normal_n1-"),
        (faulty(single_precision), "julia/normal_n3", "hard/viterbi-legal-path"),
        (faulty(floored), "hard/revival-logdensity", "julia/normal_n3"),
        (TiesGoUp, "julia/ties_twins", "julia/normal_n3"),
    ],
)
def test_a_planted_fault_is_caught(backend, caught_by, fooled):
    def run(match):
        return run_suite([backend], precisions=["float64"], kernels=[True], match=match)

    failures = run(caught_by).failures
    assert failures
    assert all("is off by" in result.reason or "differs" in result.reason for result in failures)
    assert run(fooled).passed  # so the backend is faulty in that way only


def test_the_command_prints_a_table_and_writes_json(tmp_path, capsys):
    file = tmp_path / "report.json"
    assert main(["--backend", "numpy", "--match", "julia/none", "--json", str(file)]) == 1
    assert "0 passed" in capsys.readouterr().out
    chosen = ["--match", "julia/poisson", "--kernels", "on", "--workers", "0"]
    assert main([*chosen, "--json", str(file)]) == 0
    assert "decoding julia/poisson" in capsys.readouterr().out
    ran = [row for row in json.loads(file.read_text())["results"] if row["status"] == "passed"]
    assert {row["configuration"].split()[0] for row in ran} == {"numpy", "jax", "torch"}


@pytest.mark.parametrize(
    "asked",
    [["--device", "cuda:99"], ["--backend", "jax", "--device", "cuda:99"], ["--backend", "nope"]],
)
def test_what_was_asked_for_and_is_missing_fails(asked, capsys):
    assert main([*asked, "--device", "cpu", "--match", "hard/missing-steps", "--workers=0"]) == 1
    assert asked[-1] in capsys.readouterr().out.partition("Failed:")[2]


def test_the_report_lists_the_seeds_that_it_leaves_out(monkeypatch):
    seeds, fit_hmm = [], hk.fit_hmm

    def quick(*arguments, rng, **options):
        seeds.append(rng)
        return fit_hmm(*arguments, rng=rng, n_starts=1, **options)

    monkeypatch.setattr(hk, "fit_hmm", quick)
    report = run_suite(["numpy"], match="hard/labels")
    assert seeds == [0, 1, 2, 3, 4, 0, 1]
    assert "hard/labels-three-levels: with kernels off, the seeds after the first 2" in str(report)


CRASHING = """
import os, hmmkit_numpy

class Crashing(hmmkit_numpy.NumpyBackend):
    name, compiles_by_shape = "crashing", True

    def computing(self):
        open(f"{__file__}.{os.getpid()}", "w").close()
        return super().computing()

    def gammaln(self, x):
        os._exit(9)
"""


def test_workers_are_renewed_and_a_death_fails_only_its_check(tmp_path, monkeypatch):
    (tmp_path / "crashing.py").write_text(CRASHING)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("hmmkit_conformance.suite.BATCH", 4)
    backend = __import__("crashing").Crashing
    selection = {"kernels": [False], "groups": ["decoding"], "match": "julia/s", "workers": 2}
    report = run_suite([backend], precisions=["float64"], **selection)
    alone = run_suite(["numpy"], precisions=["float64"], **selection | {"workers": 0})
    assert [r.check for r in report.results] == [r.check for r in alone.results]
    assert {r.check: r.reason for r in report.failures} == {
        "decoding julia/student_t": "its worker process died (exit code 9)"
    }
    assert len(list(tmp_path.glob("crashing.py.*"))) == 3  # two batches, and the rest of one


def test_the_example_backend_passes_as_a_package_of_its_own(tmp_path):
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    command = [sys.executable, "-m", "hmmkit_conformance", "--backend", "strict"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    # Each operation is slow in this library, so its portable runs leave out the long fits.
    for selection in (
        ["--kernels=on", "--dtype=float64"],
        ["--kernels=off", "--dtype=float64", "--match=against-numpy", "--workers=0"],
        ["--kernels=off", "--match=all-paths", "--workers=0"],
    ):
        subprocess.run([*command, *selection], env=environment, cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "dist",
    [
        Laplace(1.0, 2.0),
        hk.Normal(1e6, 1e-3),
        hk.Gamma(0.4, 2),
        hk.Poisson(3),
        hk.Poisson(1e6),
        hk.Categorical([0.2, 0.8, 0]),
        hk.MvNormal([0, 1], [[1, 0.5], [0.5, 1]]),
    ],
)
def test_check_distribution_passes_sound_ones(dist):
    report = check_distribution(dist)
    assert report.passed, report


SOUND = Laplace(0.0, 2.0)
FLAWS = {
    "follow the density": {"logdensityof": lambda self, x: SOUND.logdensityof(x) + np.log(2)},
    "draws follow": {"rand": lambda self, rng, n: rng.laplace(0, 4, n)},
    "rand is seeded": {"rand": lambda self, rng, n: np.random.default_rng().laplace(0, 2, n)},
    "each step alone": {"logdensityof": lambda self, x: SOUND.logdensityof(x - x.mean())},
    "as counts": {"fit_": lambda self, x, weights: Laplace.fit_(self, x, weights**0)},
    "raises the weighted": {"fit_": lambda self, x, weights: Laplace(0.0, 1.0)},
}


@pytest.mark.parametrize("check", FLAWS)
def test_check_distribution_finds_each_flaw(check):
    report = check_distribution(type("Flawed", (Laplace,), FLAWS[check])(0.0, 2.0))
    assert any(check in result.check for result in report.failures), report
