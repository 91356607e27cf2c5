"""Imports, memory, threads, forks and interrupts."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hmmkit as hk

SETUP = """
import numpy as np, hmmkit as hk
hmm = hk.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [hk.Normal(0, 1), hk.Normal(1, 1)])
obs_seq = hk.rand(0, hmm, 400_000).obs_seq
"""


def python(code, **variables):
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.check_output(command, env=environment, text=True, timeout=300)


def spread_model(n_states):
    trans = 0.9 * np.eye(n_states) + 0.1 / n_states
    return hk.HMM(trans[0], trans, [hk.Normal(k, 1) for k in range(n_states)])


def test_importing_loads_nothing_heavy():
    loaded = python("import sys, hmmkit; print(*sys.modules)").split()
    assert not {"numba", "scipy", "tqdm", "jax", "torch", "hmmkit_numpy"} & set(loaded)


def test_the_core_imports_no_framework_and_no_backend():
    forbidden = re.compile(r"^\s*(import|from) (jax|torch|triton|numba|hmmkit_\w+)\b", re.MULTILINE)
    files = Path(hk.__file__).parent.rglob("*.py")
    assert [file.name for file in files if forbidden.search(file.read_text())] == []


def test_a_second_process_compiles_nothing_for_any_number_of_states():
    def script(counts):
        return textwrap.dedent(f"""
            import numpy as np, hmmkit as hk
            from numba.core import event
            with event.install_recorder("numba:compile") as recorder:
                for n in {counts}:
                    dists = [hk.Normal(k, 1) for k in range(n)]
                    hmm = hk.HMM(hk.rand_prob_vec(0, n), hk.rand_trans_mat(0, n), dists)
                    obs_seq = hk.rand(0, hmm, 500 + n).obs_seq
                    hk.viterbi(hk.baum_welch(hmm, obs_seq, max_iterations=2).hmm, obs_seq)
            print(len(recorder.buffer))
        """)

    python(script("[2]"))
    assert python(script("range(2, 13)")).strip() == "0"


def test_an_edit_to_what_a_formula_reads_meets_no_stale_kernel(tmp_path):
    (tmp_path / "formulas.py").write_text("def scaled(xp, x, shift): return FACTOR * x + shift")
    code = f"""
import sys; sys.path.append({str(tmp_path)!r})
import formulas, hmmkit_numpy, numpy as np
formulas.FACTOR = FACTOR_HERE
print(hmmkit_numpy.NumpyBackend().tabulate(formulas.scaled, [np.ones(16)], [np.ones(1)])[0, 0])
"""
    assert [float(python(code.replace("FACTOR_HERE", factor))) for factor in "23"] == [3, 4]


def test_with_numba_disabled_the_portable_recursions_give_julias_results():
    code = """
import hmmkit as hk
from hmmkit_conformance import run_suite
from hmmkit_strict import StrictBackend
for backend, match in [
    ("numpy", "julia/categorical"),
    ("numpy", "julia/negative_binomial"),
    ("numpy", "julia/periodic"),
    ("numpy", "formulas/stationary"),
    (StrictBackend, "hard/missing-steps"),
]:
    report = run_suite([backend], ["cpu"], ["float64"], kernels=[True], match=match)
    assert report.passed, report
    assert all(engine.startswith("portable") for engine in report.engines), report
hmm = hk.HMM([1], [[1]], [hk.Normal()])
print(hk.OnlineFilter(hmm).update(0.0)[0])
"""
    path = os.pathsep.join(sys.path)
    assert float(python(code, NUMBA_DISABLE_JIT="1", PYTHONPATH=path)) == 1


def test_with_kernels_off_none_is_loaded():
    code = """
from hmmkit_conformance import run_suite
from hmmkit_numpy.kernels.cache import KernelCache
KernelCache.load_overload = None
for match in ("julia/negative_binomial", "julia/periodic", "julia/switch", "formulas/stationary"):
    report = run_suite(["numpy"], precisions=["float64"], kernels=[False], match=match)
    print(report.passed)
"""
    assert python(code).split() == ["True"] * 4


@pytest.mark.parametrize("call", [hk.logdensityof, lambda *a: hk.baum_welch(*a, max_iterations=1)])
def test_no_table_of_all_steps_is_held(call):
    hmm = spread_model(16)
    obs_seq = hk.rand(0, hmm, 2_000_000).obs_seq
    call(hmm, obs_seq[:200_000])
    tracemalloc.start()
    try:
        call(hmm, obs_seq)
        assert tracemalloc.get_traced_memory()[1] < 16 * obs_seq.nbytes / 2
    finally:
        tracemalloc.stop()


def test_threads_do_not_disturb_each_other():
    def work(n_states):
        hmm = spread_model(n_states)
        with hk.use_backend("numpy", dtype="float32" if n_states % 2 else "float64"):
            return hk.forward_backward(hmm, hk.rand(0, hmm, 150_000).obs_seq).gamma.tobytes()

    jobs = [2, 3, 4, 5] * 3
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, jobs)) == list(map(work, jobs))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_forked_workers_can_follow_a_threaded_call():
    code = """
import multiprocessing
def score(_):
    return hk.logdensityof(hmm, obs_seq)
here = score(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(score, range(4)) == [here] * 4)
"""
    assert python(SETUP + code).strip() == "True"


def test_the_number_of_threads_changes_no_bit():
    code = SETUP + "print(hk.baum_welch(hmm, obs_seq, max_iterations=2).hmm.trans.tobytes())"
    setting = "import os; os.environ['NUMBA_NUM_THREADS'] = '{}'"
    assert python(setting.format(1) + code) == python(setting.format(3) + code)


def test_a_thread_may_outlive_the_main_one():
    code = """
import threading
here = hk.logdensityof(hmm, obs_seq)
def later():
    threading.main_thread().join()
    print(hk.logdensityof(hmm, obs_seq) == here)
threading.Thread(target=later).start()
"""
    assert python(SETUP + code).strip() == "True"


def test_ctrl_c_stops_a_fit_and_leaves_the_library_usable():
    hmm = spread_model(4)
    obs_seq = hk.rand(0, hmm, 400_000).obs_seq
    before = hk.baum_welch(hmm, obs_seq, max_iterations=1).loglikelihood
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            hk.baum_welch(hmm, obs_seq, atol=-np.inf, max_iterations=100_000)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert hk.baum_welch(hmm, obs_seq, max_iterations=1).loglikelihood == before
