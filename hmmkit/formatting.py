"""Reprs that read like the call that would build the object."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .registry import owner, peek, to_numpy

WIDTH = 88


def _show_value(value: Any) -> str:
    if isinstance(value, list):
        items = [*map(repr, value[:6]), "...", repr(value[-1])] if len(value) > 10 else None
        return _enclose("[", items or list(map(repr, value)), "]")
    if type(value) is dict:
        return _enclose("{", [f"{key!r}: {_show_value(item)}" for key, item in value.items()], "}")
    if not (isinstance(value, float | np.ndarray | np.generic) or owner(value)):
        return repr(value)
    if peek(value) is None:
        return repr(value)
    numbers: Any = {"float_kind": lambda x: f"{x:.10g}" if 1e5 <= abs(x) < 1e10 else f"{x:.5g}"}
    return np.array2string(
        to_numpy(value),
        WIDTH - 16,
        separator=", ",
        formatter=numbers,
        threshold=100,
    )


def _enclose(opening: str, items: list[str], closing: str) -> str:
    line = opening + ", ".join(items) + closing
    if len(line) <= WIDTH - 12 and "\n" not in line:
        return line
    body = "".join(f"\n{item}," for item in items).replace("\n", "\n    ")
    return f"{opening}{body}\n{closing}"


def show(name: str, fields: dict[str, Any]) -> str:
    items = []
    for key, value in fields.items():
        text = _show_value(value)
        if text.startswith("[["):
            text = text.replace("\n", "\n" + " " * (len(key) + 1))
        items.append(f"{key}={text}")
    return _enclose(f"{name}(", items, ")")


def tabulate(heads: Sequence[str], rows: Sequence[Sequence[Any]], number: str) -> str:
    """Text is aligned left, and numbers right. NaN is left blank."""

    def cell(value: Any) -> str:
        return (
            ("" if np.isnan(value) else number.format(value))
            if isinstance(value, float)
            else str(value)
        )

    lines = [list(heads), *([*map(cell, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    aligners = [str.ljust if isinstance(value, str) else str.rjust for value in rows[0]]
    return "\n".join(
        "  ".join(align(text, width) for align, text, width in zip(aligners, line, widths)).rstrip()
        for line in lines
    )
