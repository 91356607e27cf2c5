"""From objects to what JSON can hold. Whatever would not come back whole is refused."""

import math
import sys
from enum import Enum
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from .. import tree
from ..quoting import quote
from ..registry import owner, peek
from ..selection import is_untyped
from ..sparse import SparseMatrix, is_sparse
from . import built_in
from .arrays import dtype_name, spell, to_entries
from .classes import origin_of

# Their attributes are their own business, and change between releases.
_LIBRARIES = {"jax", "numpy", "pandas", "polars", "scipy", "torch"}


class ListNode(dict[str, Any]):
    """Written as a bare list, unless it needs an id."""


class Encoder:
    def __init__(self) -> None:
        # By identity. Holding the value keeps another from taking its address.
        self.seen: dict[int, tuple[Any, dict[str, Any] | None]] = {}
        self.n_shared = 0
        self.classes: dict[str, type] = {}

    def encode(self, value: Any, where: str) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": spell(value)}
        if isinstance(value, np.generic):
            return self._array(value, where)
        if type(value) is tuple:
            return {"tuple": self._items(value, where)}
        if id(value) in self.seen:
            return self._again(value, where)
        self.seen[id(value)] = value, None
        node = self._shareable(value, where)
        self.seen[id(value)] = value, node
        return node

    def _again(self, value: Any, where: str) -> dict[str, Any]:
        """Parameters that are tied by sharing an object stay tied."""
        node = self.seen[id(value)][1]
        if node is None:
            _refuse(where, "it refers back to an object that holds it")
        if "id" not in node:
            node["id"] = self.n_shared = self.n_shared + 1
        return {"same_as": node["id"]}

    def _shareable(self, value: Any, where: str) -> dict[str, Any]:
        cls = type(value)
        if cls is list:
            return ListNode(list=self._items(value, where))
        if cls in (set, frozenset):
            return {cls.__name__: self._items(sorted(value, key=repr), where)}
        if cls is dict:
            return {"dict": [self._pair(key, item, where) for key, item in value.items()]}
        if cls is range:
            return {"range": [value.start, value.stop, value.step]}
        if cls is bytes:
            return {"bytes": value.hex()}
        if cls is SimpleNamespace:
            return {"namespace": self._fields(vars(value), where)}
        if cls is np.ndarray or owner(value):
            return self._array(value, where)
        if is_sparse(value):
            return self._sparse(value, where)
        return self._object(value, where)

    def _items(self, items: Any, where: str) -> list[Any]:
        return [self.encode(item, f"{where}[{k}]") for k, item in enumerate(items)]

    def _pair(self, key: Any, item: Any, where: str) -> list[Any]:
        return [self.encode(key, f"a key of {where}"), self.encode(item, f"{where}[{quote(key)}]")]

    def _fields(self, fields: dict[str, Any], where: str) -> dict[str, Any]:
        return {name: self.encode(value, f"{where}.{name}") for name, value in fields.items()}

    def _array(self, value: Any, where: str) -> dict[str, Any]:
        array = peek(value)
        if array is None:
            _refuse(where, "it is being traced, and has no values yet")
        dtype = dtype_name(array) or _refuse(where, f"its dtype is {array.dtype}")
        if isinstance(value, np.generic):
            return {"scalar": to_entries(array), "dtype": dtype}
        entries = self._items(array.flat, where) if dtype == "object" else to_entries(array)
        node = {"array": entries, "dtype": dtype, "shape": list(array.shape)}
        return node | {"untyped": True} if is_untyped(value) else node

    def _sparse(self, value: Any, where: str) -> dict[str, Any]:
        matrix = value.to_scipy() if isinstance(value, SparseMatrix) else value
        if matrix.ndim != 2:
            _refuse(where, "it is sparse, but not a matrix")
        entries = matrix.tocoo()
        return {
            "sparse": type(matrix).__name__,
            "shape": [*map(int, matrix.shape)],
            "rows": entries.row.tolist(),
            "columns": entries.col.tolist(),
            "values": self._array(entries.data, where),
        }

    def _object(self, value: Any, where: str) -> dict[str, Any]:
        cls = type(value)
        name = built_in.nearest_name(cls)
        is_ours = name is not None and built_in.CLASSES[name] is cls
        node = {} if is_ours else self._user_class(cls, where)
        if isinstance(value, Enum):
            if value.name not in cls.__members__:
                _refuse(where, "it is a combination of flags")
            return node | {"member": value.name}
        if isinstance(value, tuple):
            node["fields"] = self._fields(dict(zip(cls._fields, value)), where)
        held = tree.state_of(value)
        if name is not None:
            try:
                parameters, held = built_in.take_apart(name, value, held)
            except (ValueError, TypeError) as error:
                if is_ours:  # a subclass may give the attributes a meaning of its own
                    raise ValueError(f"Cannot save {where}: {error}") from error
            else:
                node |= {"hmmkit": name, "parameters": self._fields(parameters, where)}
        return node | {"attributes": self._fields(held, where)} if held else node

    def _user_class(self, cls: type, where: str) -> dict[str, Any]:
        if not _is_plain(cls):
            _refuse(where, f"it is of type {cls.__name__}, which is more than plain data")
        if self.classes.setdefault(origin_of(cls), cls) is not cls:
            _refuse(where, f"the model holds two different classes named {origin_of(cls)}")
        return {"class": cls.__name__, "origin": origin_of(cls)}


def _is_plain(cls: type) -> bool:
    """Whether it is the user's, and its attributes are all there is to an instance."""
    packages = [base.__module__.partition(".")[0] for base in cls.__mro__]
    # Classes that are made at run time claim modules such as `types`, which do not list them.
    listed = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    if (listed and packages[0] in {"hmmkit", *sys.stdlib_module_names}) or _LIBRARIES & {*packages}:
        return False
    if issubclass(cls, Enum) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        return True
    try:
        object.__new__(cls)  # it refuses a class that keeps its state in C
    except TypeError:
        return False
    return True


def _refuse(where: str, reason: str) -> NoReturn:
    raise TypeError(
        f"Cannot save {where}: {reason}. Keep numbers, text, arrays and containers of them in "
        "attributes and rebuild the rest in methods, or use pickle."
    )
