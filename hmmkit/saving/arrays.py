"""Numbers and arrays in strict JSON, exact to the bit."""

import math
import re
from typing import Any

import numpy as np

NOT_FINITE = ("inf", "-inf", "nan", "-nan")
SPARSE_LAYOUTS = ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")
_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|str|object")
_ENTRY_TYPES = {"b": (bool,), "i": (int,), "u": (int,), "f": (int, float), "U": (str,)}


def spell(number: float) -> float | str:
    if math.isnan(number):
        return "-nan" if math.copysign(1, number) < 0 else "nan"
    return number if math.isfinite(number) else str(number)


def dtype_name(array: Any) -> str | None:
    """None if the format has no such dtype."""
    name = "str" if array.dtype.kind == "U" else str(array.dtype.name)
    return name if _DTYPE.fullmatch(name) else None


def to_entries(array: Any) -> Any:
    """Nested lists."""
    if array.dtype.kind != "f":
        return array.tolist()
    doubles = array.astype(np.float64)
    if array.dtype.itemsize < 8:  # 0.1 reads better than 0.10000000149011612
        short = array.astype(str).astype(np.float64)
        doubles = np.where(short.astype(array.dtype) == array, short, doubles)
    entries = np.array([*map(spell, doubles.ravel().tolist())], dtype=object)
    return entries.reshape(array.shape).tolist()


def from_entries(entries: Any, dtype: str, shape: list[int]) -> Any:
    """NumPy alone would round 1.5 to an integer, and read null as NaN."""
    if not _DTYPE.fullmatch(dtype) or dtype == "object":
        raise ValueError(f"{dtype!r} is not a dtype of this format.")
    kind, objects = np.dtype(dtype).kind, np.array(entries, dtype=object)
    if list(objects.shape) != shape and (objects.size or 0 not in shape):
        raise ValueError(f"its entries have shape {list(objects.shape)}, not {shape}.")
    for entry in objects.flat:
        if type(entry) not in _ENTRY_TYPES[kind] and not (kind == "f" and entry in NOT_FINITE):
            raise ValueError(f"{entry!r} is not a {dtype}.")
    with np.errstate(over="raise"):
        return objects.reshape(shape).astype(dtype)
