"""Refusing at once a request that could only end in swapping, or in the process being killed."""

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Windows has no `sysconf`, and itself refuses to allocate what it could not hold.
CAPACITY = (
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
)
SMALL = 2**25  # bytes; reading the process's limits would slow down calls that need less
PROCESS = Path("/proc/self")
IN_BATCHES = (
    "Take some sequences at a time with hk.batches, or follow a long one with hk.OnlineFilter."
)
FEWER_CONTROLS = "Pass fewer controls at a time."


class _Limit(NamedTuple):
    name: str
    size: float  # in bytes
    used: float = 0


def _size(n_bytes: float) -> str:
    if n_bytes >= 1e21:
        return "over a million PB"
    power = min(int(math.log10(max(n_bytes, 1))) // 3, 5)
    return f"{n_bytes / 1000**power:,.1f} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def _matches(pattern: str, path: Path) -> list[tuple[str, ...]]:
    """The groups of each line that matches. Which files exist depends on how Linux was set up."""
    try:
        text = path.read_text(errors="surrogateescape")
    except OSError:
        return []
    return [match.groups() for match in re.finditer(pattern, text, re.MULTILINE)]


def _cgroup_folders(membership: str, mount: str) -> Iterator[Path]:
    """Of the process's cgroup and those above it, as far up as they are mounted."""
    for (group,) in _matches(rf"^\d+:{membership}:(.*)$", PROCESS / "cgroup"):
        for root, folder in _matches(
            rf"^\S+ \S+ \S+ (\S+) (\S+) .* - {mount}", PROCESS / "mountinfo"
        ):
            if Path(group).is_relative_to(root):
                own = Path(group).relative_to(root)
                yield from (folder / level for level in (own, *own.parents))


def _cgroup_limits() -> list[int]:
    found = []
    for folder in _cgroup_folders("", "cgroup2 "):
        found += _matches(r"^(\d+)$", folder / "memory.max")
    for folder in _cgroup_folders(r"[\w,]*\bmemory\b[\w,]*", r"cgroup .*\bmemory\b"):
        found += _matches(r"^(\d+)$", folder / "memory.limit_in_bytes")
        # Version 1 also tells of the cgroups above, which a container does not mount.
        found += _matches(r"^hierarchical_memory_limit (\d+)$", folder / "memory.stat")
    return [int(size) for (size,) in found]


def _limits() -> Iterator[_Limit]:
    """They are read anew each time, since they can change while the process runs."""
    yield _Limit("this machine's memory", CAPACITY)
    if sys.platform == "linux":
        import resource

        status = _matches(r"^(\w+):\s+(\d+) kB$", PROCESS / "status")
        used = {field: 1024 * int(size) for field, size in status}
        for name, kind, field in (
            ("the address-space limit (RLIMIT_AS, ulimit -v)", resource.RLIMIT_AS, "VmSize"),
            ("the data limit (RLIMIT_DATA, ulimit -d)", resource.RLIMIT_DATA, "VmData"),
        ):
            if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield _Limit(name, size, used.get(field, 0))
        for size in _cgroup_limits():
            yield _Limit("the container's memory limit (cgroup)", size, used.get("RssAnon", 0))


def require_room(
    what: str, shape: tuple[int, ...], remedy: str = IN_BATCHES, precision: str = "float64"
) -> None:
    """Raise `MemoryError` if an array of this shape would pass the tightest limit on memory."""
    n_bytes = math.prod(map(int, shape)) * (4 if precision == "float32" else 8)
    if n_bytes <= SMALL and n_bytes <= CAPACITY:
        return
    name, size, used = min(_limits(), key=lambda limit: limit.size - limit.used)
    if n_bytes > size - used:
        sizes = " x ".join(f"{length:,}" for length in shape)
        in_use = f", of which {_size(used)} is in use" if used else ""
        raise MemoryError(
            f"{what} would take {_size(n_bytes)} ({sizes} values), but {name} is "
            f"{_size(size)}{in_use}. {remedy}"
        )


def at_most(count: int, name: str, most: int) -> int:
    """`count`, unless it asks for far more time than any real use does."""
    if count > most:
        raise ValueError(f"{name} is {count:,}, but it can be at most {most:,}.")
    return count
