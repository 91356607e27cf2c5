"""Data in parts: on disk, in a list, and on a Dask cluster. The reference is the data whole."""

import os
import signal
import tracemalloc

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from scipy import sparse

import hmmkit as hk
from hmmkit import learner, memory, tree
from hmmkit.streaming import partitions

INIT, TRANS = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]
NORMALS = [hk.Normal(0, 1), hk.Normal(3, 1)]
HMM = hk.HMM(INIT, TRANS, NORMALS)
ENDS = np.cumsum([1, 300, 40, 7, 500, 2, 150, 200])
X = np.random.default_rng(0).normal(size=(ENDS[-1], 2))
OPTIONS = {"max_iterations": 4, "atol": -np.inf}
MODELS = {
    "normal": (HMM, None),
    "stationary": (hk.HMM("stationary", TRANS, NORMALS, trans_prior=hk.DirichletPrior(3)), None),
    "sparse": (hk.HMM(INIT, sparse.csr_array(TRANS), [hk.Poisson(1), hk.Poisson(5)]), None),
    "counts": (hk.HMM(INIT, TRANS, [hk.NegativeBinomial(2, p) for p in (0.4, 1e-4)]), None),
    "vectors": (hk.HMM(INIT, TRANS, [hk.MvNormal([m, 0], np.eye(2)) for m in (0, 3)]), None),
    "many symbols": (
        hk.HMM(INIT, TRANS, [hk.Categorical(hk.rand_prob_vec(k, 5000)) for k in (0, 1)]),
        None,
    ),
    "compound": (
        hk.HMM(
            INIT,
            TRANS,
            [
                hk.Product([hk.MixtureModel(NORMALS), hk.ZeroInflated(hk.Gamma(a, 1), 0.3)])
                for a in (2, 9)
            ],
        ),
        None,
    ),
    "periodic": (
        hk.PeriodicHMM(INIT, [TRANS] * 3, [[hk.Beta(2, 5), hk.Beta(5, 2)]] * 3),
        np.arange(ENDS[-1]),
    ),
    "regression": (
        hk.ControlledEmissionHMM(INIT, TRANS, [hk.LinearRegression([b, 1]) for b in (2, -2)]),
        X,
    ),
    "semi-Markov": (
        hk.HSMM(INIT, [[0, 1], [1, 0]], NORMALS, [hk.Poisson(4), hk.Geometric(0.2)]),
        None,
    ),
}


def draw(name):
    hmm, controls = MODELS[name]
    obs_seq = 1.0 * hk.rand(0, hmm, ENDS[-1] if controls is None else controls).obs_seq
    obs_seq[np.random.default_rng(1).random(obs_seq.shape) < 0.05] = np.nan
    return hmm, obs_seq, controls


def numbers(fit):
    arrays = tree.flatten((fit.hmm, fit.loglikelihood_evolution, fit.loglikelihood))[0]
    return np.concatenate([np.ravel(hk.to_numpy(array)) for array in arrays])


def assert_same_fit(hmm, obs_seq, controls, *parted, seq_ends=None, **options):
    whole = hk.baum_welch(hmm, obs_seq, controls, seq_ends=ENDS, **OPTIONS, **options)
    found = hk.baum_welch(hmm, *parted, seq_ends=seq_ends, **OPTIONS, **options)
    assert numbers(found) == pytest.approx(numbers(whole), rel=1e-10, abs=1e-10)
    total = hk.logdensityof(hmm, *parted, seq_ends=seq_ends)
    assert float(total) == pytest.approx(
        float(hk.logdensityof(hmm, obs_seq, controls, seq_ends=ENDS)), rel=1e-13
    )


@pytest.fixture
def mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PART_VALUES", 350)

    def on_disk(array):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.npy"
        return None if array is None else np.save(path, array) or np.load(path, mmap_mode="r")

    return on_disk


@pytest.mark.parametrize("name", MODELS)
def test_memory_mapped_arrays(name, mapped):
    hmm, obs_seq, controls = draw(name)
    assert len(partitions.as_partitions(mapped(obs_seq), mapped(controls), ENDS)) > 3
    assert_same_fit(
        hmm, obs_seq, controls, mapped(obs_seq), mapped(controls), seq_ends=mapped(ENDS)
    )


@pytest.mark.parametrize("backend", ["numpy", "jax", "torch"])
def test_parts_in_each_form(backend):
    hmm, obs_seq, _ = draw("normal")
    first, second, third, last = np.split(obs_seq, ENDS[[0, 2, 4]])
    parts = [list(first), (second, [300, 340]), hk.sequences([third[:7], third[7:]])]
    parts.append({"obs_seq": last, "seq_ends": ENDS[5:] - ENDS[4]})
    with hk.use_backend(backend):
        assert_same_fit(hmm, obs_seq, None, hk.Partitions(parts), fixed="init")


@pytest.mark.parametrize("dtype", ["float32", ">f8", "int8"])
def test_files_of_other_types(dtype, mapped):
    obs_seq = hk.rand(0, HMM, ENDS[-1]).obs_seq.astype(dtype)
    whole, found = (
        hk.baum_welch(HMM, x, seq_ends=ENDS.astype("uint16"), **OPTIONS)
        for x in (obs_seq, mapped(obs_seq))
    )
    assert found.hmm.trans.dtype == whole.hmm.trans.dtype
    assert numbers(found) == pytest.approx(
        numbers(whole), rel=1e-4 if dtype == "float32" else 1e-10
    )


def test_a_collapse_meets_the_same_floor(mapped):
    hmm, obs_seq, _ = draw("normal")
    obs_seq[400:700] = 9.0
    hmm = hk.HMM(INIT, TRANS, [hk.Normal(1, 2), hk.Normal(9, 0.1)])
    with pytest.warns(hk.CollapseWarning, match="state 1"):
        assert_same_fit(hmm, obs_seq, None, mapped(obs_seq), seq_ends=ENDS)


def test_a_model_with_no_statistics_reads_a_file_whole_and_refuses_parts(mapped):
    hmm, obs_seq = hk.HMM(INIT, TRANS, [hk.Normal(), hk.Laplace(3, 1)]), draw("normal")[1]
    assert_same_fit(hmm, obs_seq, None, mapped(obs_seq), seq_ends=ENDS)
    with pytest.raises(TypeError, match=r"none for dists\[1\], which is Laplace"):
        hk.baum_welch(hmm, hk.Partitions([obs_seq]))


@pytest.mark.parametrize(
    ("dists", "value", "message"),
    [
        (NORMALS, np.inf, r"obs_seq\[{}\] is inf"),
        ([hk.Gamma(2, 1)] * 2, -1.0, r"obs_seq\[{}\] = -1.0 \(step 5 of sequence"),
        ([hk.Gamma(1, 1)] * 2, 0.0, r"obs_seq\[{}\] is 0.0, but a Gamma"),
        ([hk.Categorical([0, 1])] * 2, 4.0, r"obs_seq\[{}\] is 4.0, but a symbol"),
    ],
)
def test_messages_count_from_the_start_of_the_file_or_name_the_part(dists, value, message, mapped):
    hmm, obs_seq = hk.HMM(INIT, TRANS, dists), np.ones(ENDS[-1])
    obs_seq[1005] = value
    with pytest.raises(ValueError, match=message.format(1005) + " 7" * (value < 0)):
        hk.baum_welch(hmm, mapped(obs_seq), seq_ends=ENDS)
    parts = hk.Partitions([obs_seq[:1000], (obs_seq[1000:], [100, 200])])
    with pytest.raises(ValueError, match=r"^In parts\[1\]: .*" + message.format(5)):
        hk.baum_welch(hmm, parts)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hk.Partitions([]), "parts is empty"),
        (lambda: hk.Partitions(np.ones(3)), "a list of parts"),
        (lambda: hk.logdensityof(HMM, hk.Partitions([[], []])), "Every part is empty"),
        (
            lambda: hk.logdensityof(HMM, hk.Partitions([[1.0], ([], [2])])),
            r"parts\[1\].*at least one step",
        ),
        (lambda: hk.logdensityof(HMM, hk.Partitions([{"x": [1.0]}])), "needs obs_seq"),
        (lambda: hk.logdensityof(HMM, hk.Partitions([[1.0]]), seq_ends=[1]), "holds its own"),
        (lambda: hk.viterbi(HMM, hk.Partitions([[1.0]])), "Only logdensityof and baum_welch"),
        (lambda: hk.baum_welch(HMM, hk.Partitions([[1.0]]), tied="sigma"), "needs an M-step"),
        (lambda: hk.baum_welch(HMM, hk.Partitions([[1.0]]), state_seq=[0]), "no state_seq"),
        (lambda: hk.batches(np.ones(4), seq_ends=[3, 2, 4], n_steps=2), r"seq_ends\[1\] is 2"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_batches_hold_whole_sequences_once_each():
    steps = np.arange(ENDS[-1])
    in_order, shuffled = (
        list(hk.batches(steps, -steps, seq_ends=ENDS, n_steps=350, rng=r)) for r in (None, 1)
    )
    assert [batch["seq_ends"].tolist() for batch in in_order] == [
        [1, 301, 341, 348],
        [500],
        [2, 152],
        [200],
    ]
    assert (
        np.concatenate([batch["control_seq"] for batch in in_order]).tolist() == (-steps).tolist()
    )
    firsts = [batch["obs_seq"][0] for batch in shuffled]
    assert firsts != sorted(firsts) == [0, 348, 848, 1000]


def test_memory_does_not_grow_with_the_number_of_sequences(mapped, monkeypatch):
    monkeypatch.setattr(partitions, "PART_VALUES", 20_000)
    peaks = []
    for n_sequences in (10_000, 10_000, 100_000):
        obs_seq = np.random.default_rng(0).integers(2, size=4 * n_sequences).astype(np.int8)
        data = {"obs_seq": mapped(obs_seq), "seq_ends": mapped(4 * np.arange(1, n_sequences + 1))}
        tracemalloc.start()
        hk.baum_welch(
            hk.HMM(INIT, TRANS, [hk.Bernoulli(0.2), hk.Bernoulli(0.7)]), **data, max_iterations=1
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


HUGE = np.broadcast_to(0.0, 10**13)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: hk.forward(HMM, HUGE),
            r"160.0 TB \(10,000,000,000,000 x 2 values\).*OnlineFilter",
        ),
        (lambda: hk.forward_backward(HMM, HUGE), "160.0 TB.*hk.batches"),
        (lambda: hk.viterbi(HMM, da.zeros(10**13, chunks=10**12)), "80.0 TB.*hk.batches"),
        (lambda: hk.viterbi(HMM, HUGE), "80.0 TB.*hk.batches"),
        (lambda: hk.pseudo_residuals(HMM, HUGE), "hk.batches"),
        (lambda: hk.baum_welch(hk.HMM([1], [[1]], [hk.Laplace()]), HUGE), "hk.batches"),
        (lambda: hk.sample_states(0, HMM, [0.0], n_samples=10**13), "Draw fewer"),
        (lambda: hk.rand(0, HMM, 10**13), "shorter sequences"),
        (lambda: hk.rand(0, hk.Normal(), 10**13), "Draw fewer"),
        (lambda: hk.forecast(HMM, [0.0], horizon=10**13), "shorter horizon"),
        (lambda: hk.markov_sequence(0, TRANS, 10**13), "Draw fewer"),
        (lambda: hk.rand_trans_mat(0, 10**7), "sparse"),
        (lambda: hk.stick_breaking.transition_matrix(0, 10**7, 1.0), "Draw fewer"),
        (lambda: hk.OnlineFilter(HMM, lag=10**13).update(0.0), "shorter lag"),
        (lambda: hk.lagged([1.0], 10**13), "80.0 TB"),
    ],
)
def test_what_cannot_fit_is_refused_with_its_size_and_a_remedy(call, message):
    with pytest.raises(MemoryError, match=message):
        call()


def test_xi_is_refused_where_only_it_is_too_large(monkeypatch):
    class ReadsXi(hk.HMM):
        def fit_(self, fb, *data):
            return fb.xi

    monkeypatch.setattr(memory, "CAPACITY", 3000)
    with pytest.raises(MemoryError, match=r"xi would take 3.2 kB.*transition_counts"):
        hk.baum_welch(ReadsXi(INIT, TRANS, NORMALS), np.zeros(100))


def test_a_gradient_fit_is_refused_only_if_it_holds_all_the_marginals(monkeypatch):
    monkeypatch.setattr(memory, "CAPACITY", 15_000)
    mixtures = hk.HMM(INIT, TRANS, [hk.MixtureModel(NORMALS), hk.Normal(-2, 1)])
    data = {"obs_seq": X[:, 0], "seq_ends": ENDS, "max_iterations": 2}
    with pytest.raises(MemoryError, match=r"19.2 kB.*baum_welch"):
        hk.fit_gradient(mixtures, **data)
    for fit, guess in ((hk.fit_gradient, HMM), (hk.baum_welch, mixtures)):
        assert fit(guess, **data).loglikelihood > hk.logdensityof(guess, X[:, 0], seq_ends=ENDS)


# Dask


def test_a_dask_array_needs_no_cluster():
    hmm, obs_seq, controls = draw("regression")
    lazy = da.from_array(obs_seq, chunks=333), da.from_array(controls, chunks=(100, 1))
    assert_same_fit(hmm, obs_seq, controls, *lazy, seq_ends=ENDS)


def test_dask_frames_and_masks_count_as_their_contents():
    hmm, obs_seq, controls = draw("regression")
    table = pd.DataFrame({"y": obs_seq, "a": X[:, 0], "b": X[:, 1]}, np.arange(len(X)) * 3)
    frame, gaps = dd.from_pandas(table, npartitions=3), np.isnan(obs_seq)
    masked = da.ma.masked_array(da.from_array(np.where(gaps, 99, obs_seq), chunks=500), gaps)
    expected = hk.forward(hmm, obs_seq, controls, seq_ends=ENDS).alpha
    for lazy in (frame["y"], frame[["y"]], masked, dask.delayed(obs_seq)):
        assert_same_fit(hmm, obs_seq, controls, lazy, frame[["a", "b"]], seq_ends=ENDS)
        found = hk.forward(hmm, lazy, frame[["a", "b"]], seq_ends=ENDS).alpha
        assert found == pytest.approx(expected, abs=1e-13)


def test_a_bare_list_of_delayed_parts_is_told_what_it_needs():
    with pytest.raises(TypeError, match=r"hk\.Partitions"):
        hk.baum_welch(HMM, [dask.delayed(X[:, 0])] * 2)


def check_cluster_fits(client):
    for name in ("normal", "compound", "semi-Markov"):
        hmm, obs_seq, controls = draw(name)
        assert_same_fit(
            hmm,
            obs_seq,
            controls,
            da.from_array(obs_seq, chunks=(333, 1)[: obs_seq.ndim]),
            seq_ends=ENDS,
        )
    with pytest.raises(ValueError, match=r"In parts\[1\]: obs_seq\[2\] is inf"):
        hk.logdensityof(HMM, hk.Partitions([client.submit(np.ones, 3), [0, 1, np.inf]]))


def check_that_only_sums_travel(client, monkeypatch):
    def load(seed):
        return hk.rand(seed, HMM, 100_000).obs_seq

    returned, map_parts = [], partitions.cluster.map_parts

    def watched(job, parts):
        results = map_parts(job, parts)
        returned.append(sum(np.size(leaf) for leaf in tree.flatten(results)[0]))
        return results

    parts = hk.Partitions(map(dask.delayed(load), range(4)))
    with monkeypatch.context() as patch:
        patch.setattr(partitions.cluster, "map_parts", watched)
        hk.baum_welch(HMM, parts, **OPTIONS)
    assert max(returned) < 600
    assert sum(bool(keys) for keys in client.has_what().values()) == 2


def check_a_killed_worker(client, monkeypatch):
    hmm, obs_seq, _ = draw("normal")
    parts = hk.Partitions(map(dask.delayed, hk.batches(obs_seq, seq_ends=ENDS, n_steps=100)))
    hk.logdensityof(hmm, parts)
    victim = max(client.has_what().items(), key=lambda item: len(item[1]))[0]
    pids, improve, calls = client.run(os.getpid), learner.Learner.improve, []

    def improve_and_kill(self):
        calls.append(self.data)
        if isinstance(self.data, partitions.PartitionedData) and calls.count(self.data) == 3:
            os.kill(pids[victim], signal.SIGKILL)
        return improve(self)

    monkeypatch.setattr(learner.Learner, "improve", improve_and_kill)
    assert_same_fit(hmm, obs_seq, None, parts)
    assert victim not in client.nthreads()


def test_on_a_cluster(monkeypatch):
    """One test, since each cluster takes seconds to start."""
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        check_cluster_fits(client)
        check_that_only_sums_travel(client, monkeypatch)
        check_a_killed_worker(client, monkeypatch)
