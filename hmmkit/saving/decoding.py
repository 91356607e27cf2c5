"""From parsed JSON back to objects. No code that builds or sets a user's object is run."""

from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import tree
from ..registry import register
from ..selection import untyped
from . import built_in
from .arrays import SPARSE_LAYOUTS, from_entries
from .classes import UserClasses

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_SPARSE = {f"{layout}_{kind}" for layout in SPARSE_LAYOUTS for kind in ("array", "matrix")}
_OBJECT_KEYS = {"hmmkit", "parameters", "class", "origin", "fields", "member", "attributes", "id"}


class _Located(ValueError):
    """Its message says where in the model the fault is."""


class Decoder:
    def __init__(self, classes: UserClasses) -> None:
        self.classes = classes
        self.shared: dict[int, Any] = {}

    def decode(self, node: Any, where: str) -> Any:
        if isinstance(node, list):
            return [self.decode(item, f"{where}[{k}]") for k, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        try:
            if "same_as" in node:
                if node["same_as"] not in self.shared:
                    raise ValueError(f"nothing before it has the id {node['same_as']}.")
                return self.shared[node["same_as"]]
            value = self._tagged(node, where)
            if "id" in node:
                self.shared[node["id"]] = value
            return value
        except _Located:
            raise
        except KeyError as error:
            raise _Located(f"{where} lacks the entry {error}.") from error
        except Exception as error:  # an edited file can fail in any way, in SciPy and Torch too
            raise _Located(f"at {where}, {error}") from error

    def _tagged(self, node: dict[str, Any], where: str) -> Any:
        if "hmmkit" in node or "class" in node:
            return self._object(node, where)
        if "array" in node:
            return self._array(node, where)
        if "scalar" in node:
            return from_entries(node["scalar"], node["dtype"], [])[()]
        if "sparse" in node:
            return self._sparse(node, where)
        if "float" in node:
            return float(node["float"])
        if "dict" in node:
            return dict(self.decode(node["dict"], where))
        if "range" in node:
            return range(*node["range"])
        if "bytes" in node:
            return bytes.fromhex(node["bytes"])
        if "namespace" in node:
            return SimpleNamespace(**self._fields(node["namespace"], where))
        for tag, collection in _COLLECTIONS.items():
            if tag in node:
                return collection(self.decode(node[tag], where))
        raise ValueError(f"the entries {list(node)} make no value of this format.")

    def _fields(self, fields: dict[str, Any], where: str) -> dict[str, Any]:
        return {name: self.decode(node, f"{where}.{name}") for name, node in fields.items()}

    def _array(self, node: dict[str, Any], where: str) -> Any:
        if node["dtype"] == "object":
            return np.fromiter(self.decode(node["array"], where), object).reshape(node["shape"])
        array = from_entries(node["array"], node["dtype"], node["shape"])
        return untyped(array) if node.get("untyped") else array

    def _sparse(self, node: dict[str, Any], where: str) -> Any:
        from scipy import sparse

        if node["sparse"] not in _SPARSE:
            raise ValueError(f"{node['sparse']!r} is not a sparse matrix of SciPy's.")
        values = self.decode(node["values"], where)
        places = [from_entries(node[key], "int64", [len(values)]) for key in ("rows", "columns")]
        return getattr(sparse, node["sparse"])(sparse.coo_array((values, places), node["shape"]))

    def _object(self, node: dict[str, Any], where: str) -> Any:
        if unknown := node.keys() - _OBJECT_KEYS:
            raise ValueError(f"the entry {min(unknown)!r} is not part of this format.")
        state = {}
        if "hmmkit" in node:
            made = built_in.build(node["hmmkit"], self._fields(node["parameters"], where))
            if both := node["parameters"].keys() & node.get("attributes", ()):
                raise ValueError(f"{min(both)} is both a parameter and an attribute.")
        if "class" in node:
            cls: Any = self.classes.find(node["class"], node["origin"])
            if issubclass(cls, Enum):
                return cls.__members__[node["member"]]
            if "hmmkit" in node:
                if not issubclass(cls, type(made)):
                    raise ValueError(f"{cls.__name__} must be a subclass of {node['hmmkit']}.")
                state = vars(made)
            made = self._blank(register(cls), node, where)
        return tree.restore_(made, state | self._fields(node.get("attributes", {}), where))

    def _blank(self, cls: Any, node: dict[str, Any], where: str) -> Any:
        fields = self._fields(node.get("fields", {}), where)
        names = cls._fields if issubclass(cls, tuple) else ()
        if fields.keys() != set(names):
            raise ValueError(f"{cls.__name__} has the fields {list(names)}, not {list(fields)}.")
        if issubclass(cls, tuple):
            return tuple.__new__(cls, map(fields.get, names))
        return object.__new__(cls)
