"""Copies to and from an accelerator. Each makes the host wait until the device is idle."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from hmmkit.backend import Array, Arrays

from .operations import in_transform

MAX_KEPT_BYTES = 2**28
MAX_KEPT_FLOATS = 2**16  # in one array; larger ones are results, which do not come again


class _Copies:
    """Uploads by their contents, and read-backs by the memory that they came from."""

    def __init__(self) -> None:
        self.uploads: dict[Any, Array] = {}
        self.size = 0
        self.read_backs: WeakKeyDictionary[Any, dict[Any, Array]] = WeakKeyDictionary()

    def upload(self, tensor: Array, array: Array, device: torch.device) -> Array:
        key = device, array.dtype, array.shape, array.tobytes()
        if (kept := self.uploads.get(key)) is None:
            if self.size > MAX_KEPT_BYTES:
                self.uploads, self.size = {}, 0
            kept = self.uploads[key] = tensor.to(device)
            self.size += array.nbytes + 2**12  # so that their number is bounded too
        return kept

    def read_back(self, tensor: Array, known: Array = None) -> Array:
        views = self.read_backs.setdefault(tensor.untyped_storage(), {})
        key = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        if key not in views:
            views[key] = tensor.numpy(force=True) if known is None else known
        return views[key]


_copies: ContextVar[_Copies | None] = ContextVar("hmmkit_torch_copies", default=None)


@contextlib.contextmanager
def copying_once() -> Iterator[None]:
    token = _copies.set(_Copies())
    try:
        yield
    finally:
        _copies.reset(token)


def in_a_fit() -> bool:
    return _copies.get() is not None


def shared(array: Array) -> Array:
    """A CPU tensor, on the same memory where Torch allows that."""
    shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if shareable else array.copy())


def upload(array: Array, device: torch.device) -> Array:
    copies, is_result = _copies.get(), array.dtype.kind == "f" and array.size > MAX_KEPT_FLOATS
    if copies is None or is_result or in_transform():
        return shared(array).to(device)
    return copies.upload(shared(array), array, device)


def upload_together(arrays: Sequence[Any], precision: str, device: torch.device) -> Arrays:
    """Floats, as parts of one tensor."""
    arrays = [np.array(array, precision) for array in arrays]
    flat = torch.from_numpy(np.concatenate([array.ravel() for array in arrays])).to(device)
    parts = flat.split([array.size for array in arrays])
    tensors = tuple(part.view(array.shape) for part, array in zip(parts, arrays))
    if copies := _copies.get():  # so that checking a parameter needs no read-back
        for tensor, array in zip(tensors, arrays):
            copies.read_back(tensor, array)
    return tensors


def read_back(tensor: Array) -> Array:
    copies = None if tensor.is_cpu else _copies.get()
    return tensor.numpy(force=True) if copies is None else copies.read_back(tensor)
