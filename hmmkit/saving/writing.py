"""Putting bytes at a path, so that neither what was there nor what it is linked to is lost."""

import contextlib
import errno
import os
import re
import shutil
import stat
import sys
import uuid
from pathlib import Path

_STREAMS = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}
_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/(\d+)")


def write(path: Path, content: bytes) -> None:
    try:
        _write(path, content)
    except OSError as error:
        error.filename = str(path)  # and not that of a temporary file
        raise


def _write(path: Path, content: bytes) -> None:
    if match := _DESCRIPTOR.fullmatch(_STREAMS.get(str(path), str(path))):
        # It may be redirected to a file, which opening it by name would start again.
        sys.stdout.flush()
        with open(int(match[1]), "wb", closefd=False) as stream:
            stream.write(content)
        return
    try:
        status = path.stat()
    except FileNotFoundError:
        return _replace(path.resolve(), content)
    if not stat.S_ISREG(status.st_mode):
        path.write_bytes(content)  # a pipe or a device. A directory raises
    elif not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only")
    elif status.st_nlink == 1 and os.access(path.resolve().parent, os.W_OK):
        _replace(path.resolve(), content)
    else:
        _overwrite(path, content)


def _replace(path: Path, content: bytes) -> None:
    """All at once, by a new file."""
    # Not from `tempfile`, whose files only their owner may read.
    temporary = path.with_name(f".hmmkit-{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "xb") as file:
            if path.is_file():
                shutil.copymode(path, temporary)
                _copy_owner(path, temporary)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_owner(source: Path, target: Path) -> None:
    if hasattr(os, "chown"):  # Windows has none
        with contextlib.suppress(OSError):  # only root may give a file away
            os.chown(target, source.stat().st_uid, source.stat().st_gid)


def _overwrite(path: Path, content: bytes) -> None:
    """In place, for a file with several names, or in a folder that takes no new one."""

    def put(data: bytes) -> None:
        with open(path, "r+b") as file:  # the old blocks stay, so a full disk can take them back
            file.write(data)
            file.truncate()
            os.fsync(file.fileno())

    before = path.read_bytes()
    try:
        put(content)
    except BaseException:
        put(before)
        raise
