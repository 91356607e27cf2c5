"""All that hmmkit asks of Dask. It runs on the current `Client`, or else on Dask's threads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..reading import is_lazy
from ..selection import one_thread


def is_table(value: Any) -> bool:
    """Whether it is one of Dask's arrays, frames or series."""
    return is_lazy(value) and hasattr(type(value), "shape")


def unlabelled(lazy: Any) -> Any:
    """A frame or a series as an array, which can be cut by position."""
    return lazy.to_dask_array(lengths=True) if hasattr(type(lazy), "to_dask_array") else lazy


def holds_lazy(part: Any) -> bool:
    items = part.values() if isinstance(part, Mapping) else part if type(part) is tuple else ()
    return is_lazy(part) or any(map(is_lazy, items))


def persist(parts: Iterable[Any]) -> Sequence[Any]:
    """On the workers. If one dies, Dask computes its parts again on another."""
    import dask

    delayed = (dask.delayed(_same)(part) for part in parts)
    return dask.persist(*delayed)  # type: ignore[no-any-return]


def _same(part: Any) -> Any:
    return part


class _Task:
    """An object, so that Dask does not look inside the model that `job` holds."""

    def __init__(self, job: Callable[[int, Any], Any]) -> None:
        self.job = job

    def __call__(self, number: int, part: Any) -> Any:
        with one_thread():  # Dask has already given each core a task
            return self.job(number, part)


def map_parts(job: Callable[[int, Any], Any], parts: Sequence[Any]) -> Sequence[Any]:
    """`job(number, part)` for each, where it lies."""
    import dask

    task = dask.delayed(_Task(job), pure=False)
    return dask.compute(*map(task, range(len(parts)), parts), optimize_graph=False)  # type: ignore[no-any-return]
