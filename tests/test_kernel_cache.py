"""The kernels' disk cache: where it lies, what it survives, and how large it grows."""

import os
import pickle
from pathlib import Path

import numba
import numpy as np
import pytest

from hmmkit_numpy.kernels import cache, compiler


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path / "hmmkit"


def compiles(shift=1, argument=2.0):
    """Whether a new process would have to compile this kernel. Its answer must be right."""
    add = compiler.kernel(lambda x: x + shift, str(shift))
    assert add(argument) == argument + shift
    return bool(add.stats.cache_misses)


def test_each_variant_signature_source_and_version_has_its_own_file(folder, monkeypatch):
    cases = [(1, 2.0), (2, 2.0), (1, 2)]
    assert all(compiles(*case) for case in cases)
    for module, name in ((compiler, "_SOURCES"), (cache, "_VERSIONS")):
        with monkeypatch.context() as other_install:
            other_install.setattr(module, name, "other")
            assert compiles()
    assert not any(compiles(*case) for case in cases)
    assert len(list(folder.iterdir())) == 5


def with_other_code(contents):
    """One flipped bit in the machine code, which unpickles as well as before."""
    at = contents.index(np.float64(1).tobytes()) + 6
    flipped = contents[:at] + bytes([contents[at] ^ 1]) + contents[at + 1 :]
    pickle.loads(flipped[32:])
    return flipped


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:20], lambda b: b[:-9], lambda b: b[::-1], with_other_code],
)
def test_a_damaged_file_is_compiled_again_and_replaced(folder, damage):
    compiles()
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert compiles()
    assert not compiles()


def test_a_file_under_the_name_of_another_is_not_used(folder):
    compiles(1), compiles(2)
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert compiles(1) != compiles(2)


def test_a_file_that_cannot_be_read_or_replaced_is_passed_over(folder):
    compiles()
    (file,) = folder.iterdir()
    file.unlink()
    file.mkdir()
    assert compiles()
    assert list(folder.iterdir()) == [file]


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.touch()
    assert compiles()


def test_a_full_disk_leaves_no_part_of_a_file(folder):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        compiles()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(folder.iterdir())


def test_the_files_unused_the_longest_make_room(folder, monkeypatch):
    compiles(1), compiles(2)
    monkeypatch.setattr(cache, "MAX_BYTES", 1.25 * sum(f.stat().st_size for f in folder.iterdir()))
    (folder / "notes.txt").write_text("This is not a kernel.")
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    assert [compiles(shift) for shift in (1, 3, 1, 3, 2)] == [False, True, False, False, True]
    assert (folder / "notes.txt").exists()


@pytest.mark.parametrize("setting", ["", "~/.cache"])
def test_by_default_it_is_in_the_home_folder(setting, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.expanduser(setting))
    assert cache.folder().is_relative_to(Path.home())


def test_a_users_own_function_is_cached_where_numba_would(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "own_function.py").write_text("def double(x): return 2 * x")
    monkeypatch.syspath_prepend(tmp_path)
    assert numba.njit(__import__("own_function").double, cache=True)(2) == 4
    assert list(tmp_path.glob("__pycache__/*.nbi"))
