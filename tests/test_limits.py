import itertools
import subprocess
import sys

import numpy as np
import pytest

import hmmkit as hk
from hmmkit import memory

OBS_SEQ = np.random.default_rng(0).normal(size=200)
GIGABYTE = (125, 10**6)  # as a shape of doubles
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hk.compare_states(OBS_SEQ, range(1, 10**6)), "at most 100 numbers"),
        (lambda: hk.compare_states(OBS_SEQ, range(10**12)), "at most 100 numbers"),
        (lambda: hk.compare_states(OBS_SEQ, itertools.repeat(2)), "at most 100 numbers"),
        (lambda: hk.compare_states(OBS_SEQ, [2, 10**6]), "n_states .* at most 1,000"),
        (lambda: hk.compare_states(OBS_SEQ, [1, 2], n_starts=10**9), "at most 100,000"),
        (lambda: hk.fit_hmm(OBS_SEQ, 10**6), "n_states .* at most 1,000"),
        (lambda: hk.fit_hmm(OBS_SEQ, 2, n_starts=10**9), "n_starts .* at most 100,000"),
        (lambda: hk.fit_hmm(np.ones((2, 10**5)), 2, hk.MvNormal), "at most 5,000 columns"),
        (lambda: hk.fit_hdp_hmm(np.ones((2, 10**5)), 2, hk.MvNormal), "at most 5,000 columns"),
        (lambda: hk.fit_hdp_hmm(OBS_SEQ, 10**6), "max_states .* at most 1,000"),
        (lambda: hk.fit_hdp_hmm(OBS_SEQ, 5, n_samples=10**10), "n_samples .* at most 1,000,000"),
        (lambda: hk.fit_hdp_hmm(OBS_SEQ, 5, n_warmup=10**10), "n_warmup .* at most 10,000,000"),
    ],
)
def test_counts_far_past_any_use_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hk.fit_hdp_hmm(OBS_SEQ, 5, n_samples=10**6), "paths would take 1.6 GB"),
        (lambda: hk.fit_hmm(OBS_SEQ, 1000, n_starts=1000), "models of the search"),
        (lambda: hk.fit_hmm([0, 10**6], 10, hk.Categorical), "models of the search"),
        (lambda: hk.compare_states(np.arange(10.0**5), [1, 1000]), "marginals"),
    ],
)
def test_fits_that_would_fill_the_memory_are_refused(call, message, monkeypatch):
    monkeypatch.setattr(memory, "CAPACITY", 10**9)
    with pytest.raises(MemoryError, match=f"{message}.*this machine's memory is 1.0 GB"):
        call()


@pytest.mark.parametrize("fit", [hk.baum_welch, hk.fit_gradient])
def test_a_huge_max_iterations_means_no_limit(fit):
    guess = hk.HMM([1], [[1]], [hk.Normal(1, 2)])
    found = fit(guess, OBS_SEQ, max_iterations=10**30)
    assert found.converged and found.hmm.dists[0].mu == pytest.approx(OBS_SEQ.mean(), abs=1e-5)


@on_linux
def test_resource_limits_that_are_set_after_import():
    script = """
import mmap, resource
import hmmkit as hk

held = mmap.mmap(-1, 2 * 10**9, flags=mmap.MAP_PRIVATE)  # which leaves less than 1.6 GB of 3
for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (3 * 10**9, before[1]))
    try:
        hk.rand(0, hk.Normal(), 2 * 10**8)
    except MemoryError as error:
        print(error)
    resource.setrlimit(kind, before)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    by_space, by_data = done.stdout.splitlines()
    assert "1.6 GB" in by_space and "(RLIMIT_AS, ulimit -v) is 3.0 GB, of which" in by_space
    assert "1.6 GB" in by_data and "(RLIMIT_DATA, ulimit -d) is 3.0 GB, of which" in by_data


V1, V2 = "cgroup cgroup rw,cpu,memory", "cgroup2 cgroup2 rw,nsdelegate"


@on_linux
@pytest.mark.parametrize(
    ("membership", "root", "kind", "others", "file", "text"),
    [
        ("0::/", "/", V2, {}, "memory.max", "{}"),
        ("0::/job/step", "/", V2, {"job/step/memory.max": "max"}, "job/memory.max", "{}"),
        ("0::/job/step", "/", V2, {"job/memory.max": 10**12}, "job/step/memory.max", "{}"),
        ("4:cpu,memory:/a/b", "/", V1, {}, "a/memory.limit_in_bytes", "{}"),
        ("4:memory:/docker/id/a", "/docker/id", V1, {}, "a/memory.limit_in_bytes", "{}"),
        ("4:memory:/pod/id", "/pod/id", V1, {}, "memory.stat", "hierarchical_memory_limit {}"),
    ],
)
def test_container_limits(membership, root, kind, others, file, text, tmp_path, monkeypatch):
    def write(path, content):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")

    monkeypatch.setattr(memory, "PROCESS", tmp_path / "self")
    write("self/cgroup", f"5:pids:/elsewhere\n{membership}")
    write("self/mountinfo", f"36 27 0:32 {root} {tmp_path}/mount rw shared:9 - {kind}")
    write("self/status", "VmSize:\t 9000000 kB\nRssAnon:\t  500000 kB")
    for path, content in others.items():
        write(f"mount/{path}", content)

    write(f"mount/{file}", text.format(1600 * 10**6))
    memory.require_room("It", GIGABYTE)
    write(f"mount/{file}", text.format(1400 * 10**6))
    with pytest.raises(MemoryError, match=r"container's .* is 1.4 GB, of which 512.0 MB is in use"):
        memory.require_room("It", GIGABYTE)


def test_small_calls_read_no_limits(monkeypatch):
    monkeypatch.delattr(memory, "_limits")
    assert hk.forward(hk.HMM([1], [[1]], [hk.Normal()]), OBS_SEQ).alpha.shape == (200, 1)


def test_optimisers_refuse_what_they_could_never_finish(monkeypatch):
    monkeypatch.setattr(memory, "CAPACITY", 10**9)
    with pytest.raises(MemoryError, match=r"matrices of BFGS.*lbfgs"):
        hk.minimize(np.sum, np.ones(10**4), method="bfgs")
    with pytest.raises(ValueError, match=r"at most 100,000.*JAX or Torch"):
        hk.minimize(np.sum, np.ones(10**6))


def test_horizons_plots_and_ranges(monkeypatch):
    monkeypatch.setattr(memory, "CAPACITY", 10**10)
    hmm = hk.HMM([1], [[1]], [hk.DiagNormal(np.zeros(1000), np.ones(1000))])
    for call in (
        lambda: hk.forecast(hmm, np.zeros((3, 1000)), horizon=10**7),
        lambda: hk.logdensityof(hmm, range(10**12)),
        lambda: hk.rand(0, hk.MixtureModel([hk.Normal()] * 1000), 10**6),
    ):
        with pytest.raises(MemoryError, match="this machine's memory"):
            call()
    with pytest.raises(ValueError, match=r"horizon .* at most 1,000,000"):
        hk.forecast(hk.HMM([1], [[1]], [hk.Normal()]), OBS_SEQ, horizon=10**6 + 1)
    for call in (lambda x: hk.sequences([x]), lambda x: hk.logdensityof(hmm, x)):
        with pytest.raises(MemoryError, match="would take"):
            call(range(10**30))
    with pytest.raises(ValueError, match=r"max_lag .* at most 10,000"):
        hk.plot.autocorrelation(np.arange(10**5), max_lag=10**9)
    with pytest.raises(ValueError, match=r"order .* at most 10,000"):
        hk.lagged(OBS_SEQ, 10**6)
