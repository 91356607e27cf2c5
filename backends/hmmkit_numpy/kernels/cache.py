"""Compiled kernels on disk, in the user's cache folder and never in the package.

Each file is named by everything that its code depends on, so any number of installs and processes
can share the folder. A file that is missing, damaged or cannot be written only costs a compilation.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.misc.appdirs import user_cache_dir

MAX_BYTES = 2**28  # past this, the files that have gone unused the longest are removed
SUFFIX = ".nbc"
_VERSIONS = sys.version, numba.__version__, llvmlite.__version__, np.__version__


def folder() -> Path:
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR, "hmmkit")
    # An empty XDG_CACHE_HOME gives a relative path, and a home that is unknown stays "~".
    path = Path(os.path.expanduser("~/.cache"), user_cache_dir("hmmkit", appauthor=False))
    if not path.is_absolute():
        raise FileNotFoundError("This user has no home folder.")
    return path


def _checksum(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> bytes | None:
    contents = path.read_bytes()
    if contents[:32] != _checksum(path, contents[32:]):
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return contents[32:]


def _write(path: Path, payload: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_stem(uuid.uuid4().hex)
    try:
        partial.write_bytes(_checksum(path, payload) + payload)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _prune(folder: Path) -> None:
    files, total = {path: path.stat() for path in folder.glob(f"*{SUFFIX}")}, 0
    for path in sorted(files, key=lambda path: -files[path].st_mtime):
        total += files[path].st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


class KernelCache(caching.NullCache):  # type: ignore[misc]
    """Takes the place of Numba's cache for one kernel, whose `name` changes with its source."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _path(self, signature: tuple[Any, ...], codegen: Any) -> Path:
        settings = numba.config.OPT, numba.config.BOUNDSCHECK
        key = repr((_VERSIONS, settings, codegen.magic_tuple(), [*map(str, signature)]))
        return folder() / f"{self.name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}{SUFFIX}"

    def load_overload(self, signature: tuple[Any, ...], context: Any) -> Any:
        context.refresh()
        try:
            payload = _read(self._path(signature, context.codegen()))
        except OSError:
            return None
        if payload is None:
            return None
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: tuple[Any, ...], result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses, which hold in this process alone
            return
        with contextlib.suppress(OSError):
            path = self._path(signature, result.codegen)
            _write(path, serialize.dumps(result._reduce()))
            _prune(path.parent)
