"""From lists, columns and frames to arrays. pandas, polars and Dask are never imported."""

from collections.abc import Hashable, Iterator, Sized
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from .backend import Array
from .cells import among_numbers, is_text
from .domains import position, stacked_if_mixed
from .memory import require_room
from .objects import Objects, is_absent, is_frame
from .quoting import quote
from .registry import owner

_SEVERAL = "For several sequences, `obs_seq, seq_ends = hk.sequences(list_of_them)` joins them."
_INDICATORS = "hk.sequences(data, controls=...) gives each category an indicator column"


def as_array(values: Any, name: str) -> Array:
    """A backend's array as it is, and anything else as NumPy's, with NaN for what is missing.

    A categorical column gives its values, unless `name` says that it is a control.
    """
    if type(values) is np.ndarray:
        array = values
    elif isinstance(values, Objects) or owner(values):
        return values
    elif is_lazy(values) and hasattr(type(values), "compute"):
        require_room(name, values.shape if hasattr(type(values), "chunksize") else ())
        return as_array(values.compute(), name)
    elif is_frame(values):
        return _from_frame(values, name)
    elif isinstance(values, Iterator):
        return as_array(list(values), name)
    elif is_lazy(values[0] if isinstance(values, list | tuple) and values else values):
        raise TypeError(f"{name} holds Dask's parts. Pass hk.Partitions(a_list_of_them) instead.")
    elif isinstance(values, list | tuple) and values and owner(values[0]):
        _shape_of_rows(values, name)
        return stacked_if_mixed(values)
    else:
        refuse_categorical_control(values, name)
        array = as_held(values, name)
    kind = array.dtype.kind
    if kind == "f":
        return array
    if kind in "biu":
        would_wrap = kind == "u" and array.max(initial=0) > np.iinfo(np.int64).max
        return array.astype(np.float64 if would_wrap else np.int64, copy=False)
    return _from_objects(array, name)


def as_controls(control_seq: Any, hmm: Any) -> Array:
    """A periodic model only looks its controls up, so its hours may be categorical."""
    if getattr(hmm, "period", None) and is_categorical(control_seq):
        control_seq = as_held(control_seq, "control_seq")
    return as_array(control_seq, "control_seq")


def is_lazy(value: Any) -> bool:
    """Whether it is one of Dask's arrays, frames, delayed values or futures."""
    return type(value).__module__.partition(".")[0] in ("dask", "distributed")


def is_series(values: Any) -> bool:
    return hasattr(type(values), "to_frame")


def is_categorical(column: Any) -> bool:
    """By its dtype, in pandas, polars or Arrow."""
    dtype = getattr(column, "dtype", None)
    arrow_type = getattr(column, "type", None) if dtype is None else None
    kind = type(getattr(dtype, "pyarrow_dtype", arrow_type or dtype)).__name__
    return kind in ("CategoricalDtype", "Categorical", "Enum", "DictionaryType")


def refuse_categorical_control(column: Any, name: str) -> None:
    """Taken as amounts, its labels would make the result depend on how they were chosen."""
    if name.startswith("control_seq") and is_categorical(column):
        raise TypeError(
            f"{name} is categorical, so it is not one number. {_INDICATORS}. If its values are "
            "amounts, convert it to numbers, as with astype(float)."
        )


def has_no_steps(values: Any) -> bool:
    if not isinstance(values, Sized) or is_lazy(values):
        return False
    return getattr(values, "shape", None) != () and not len(values)


def columns_of(frame: Any) -> list[tuple[Any, Any]]:
    if hasattr(frame, "items"):
        return list(frame.items())
    return [(label, frame[label]) for label in frame.columns]


def as_held(values: Any, name: str) -> Array:
    """As a NumPy array, in which text and other objects are still what they were."""
    if isinstance(values, range):
        length = max((values.stop - values.start) // values.step, 0)  # `len` could overflow
        require_room(name, (length,), "Pass fewer steps at a time.")
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    if isinstance(values, np.ma.MaskedArray):
        gap: Any = np.nan if values.dtype.kind in "biuf" else None
        return np.where(np.ma.getmaskarray(values), gap, values.data)
    if not isinstance(values, list | tuple):
        array = np.asarray(values)
        # polars turns small integers with nulls into float32, which would set the precision.
        narrowed = array.dtype == np.float32 and is_series(values) and "32" not in str(values.dtype)
        return array.astype(np.float64) if narrowed else array
    if values and (is_series(values[0]) or is_frame(values[0])):
        kind = type(values[0]).__name__
        raise TypeError(f"{name}[0] is a {kind}, but it must be one step. {_SEVERAL}")
    try:
        array = np.asarray(values)
    except ValueError:
        gap = np.full(_shape_of_rows(values, name), np.nan)
        values = [gap if is_absent(row) else row for row in values]
        array = np.asarray(values)
    # Beside text, NumPy turns numbers and NaN into text too.
    return np.array(values, dtype=object) if array.dtype.kind in "US" else array


def _shape_of_rows(rows: Any, name: str) -> tuple[int, ...]:
    """The one that all have, but for those that are missing as a whole."""
    present = [
        (t, tuple((row if owner(row) else as_held(row, f"{name}[{t}]")).shape))
        for t, row in enumerate(rows)
        if not is_absent(row)
    ]
    first, shape = present[0]
    for t, other in present:
        if other != shape:
            raise ValueError(
                f"{name}[{t}] has shape {other}, but {name}[{first}] has shape {shape}. {_SEVERAL}"
            )
    return shape


def _from_frame(frame: Any, name: str) -> Array:
    """Column by column, since each has a dtype and a mark for gaps of its own."""
    columns = [as_array(values, f"{name}[{quote(label)}]") for label, values in columns_of(frame)]
    return np.column_stack(columns) if columns else np.empty((len(frame), 0))


def _from_objects(array: Array, name: str) -> Array:
    if array.ndim == 0 and hasattr(array.item(), "is_partitioned"):
        raise TypeError(
            "Only logdensityof and baum_welch take Partitions. Make this call on each part, or on "
            "a sample of the sequences."
        )
    if array.ndim == 0 and array.item() is not None:
        raise TypeError(
            f"{name} must be an array or a list, not {type(array.item()).__name__}. For a dict of "
            "columns or for text, use hk.sequences."
        )
    numbers, whole = [], True
    for k, value in enumerate(array.flat):
        number = np.nan if is_absent(value) else value
        if not _is_real(number):
            raise _not_a_number(array, k, name)
        whole = whole and isinstance(number, Integral | np.bool_) and abs(int(number)) < 2**63
        numbers.append(number)
    return np.array(numbers, dtype=np.int64 if whole else np.float64).reshape(array.shape)


def _is_real(value: Any) -> bool:
    if isinstance(value, np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, Real | Decimal) or (hasattr(value, "__float__") and not np.ndim(value))


def _not_a_number(array: Array, k: int, name: str) -> TypeError:
    """Entry k is the first. One bad cell turns a whole column into text, so it may be innocent."""
    cells = array.ravel().tolist() if array.dtype.kind in "SUT" else [*array.flat]
    cell, reason = cells[k], "it must be a real number, or NaN or None if missing"
    if not is_text(cell):
        others = "Convert dates and the like, or leave them out with hk.sequences(data, columns)."
        remedy = _SEVERAL if np.ndim(cell) else others
    elif fault := among_numbers(one for one in cells if isinstance(one, Hashable)):
        cell, reason = fault.cell, fault.reason
        remedy = f"{fault.remedy}. For categories, use hk.sequences."
        k = next(k for k, one in enumerate(cells) if one is cell)
    elif name.startswith("control_seq"):
        remedy = f"It is text: {_INDICATORS}."
    else:
        remedy = "It is text: hk.sequences(data) numbers categories from 0."
    where = position(name, np.unravel_index(k, array.shape))
    return TypeError(f"{where} is {quote(cell)}, but {reason}. {remedy}")
