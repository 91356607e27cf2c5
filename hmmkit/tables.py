"""From a table, or a list of sequences, to the arrays that every call takes."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .backend import Array
from .categories import Piece, as_indicators, as_numbers, choose_categories
from .cells import among_twins, is_text
from .formatting import show
from .objects import is_absent, is_frame
from .quoting import quote
from .reading import as_held, columns_of, is_categorical, is_series
from .registry import owner, public, to_numpy


@dataclass(frozen=True, eq=False, repr=False)
class JoinedSequences:
    """What `sequences` returns. It unpacks as `obs_seq, seq_ends`."""

    obs_seq: Array
    seq_ends: Array
    control_seq: Array  # None without controls
    control_names: list[Any]  # one for each column of `control_seq`, such as "land=farm"
    categories: dict[Any, list[Any]]  # of each text or categorical column, in order
    ids: Array  # one for each sequence
    rows: Array  # for each step, its position in the table

    def __iter__(self) -> Iterator[Array]:
        return iter((self.obs_seq, self.seq_ends))

    def in_row_order(self, per_step: Any) -> Array:
        """A result with one entry for each step, such as a path, in the order of the table."""
        values = to_numpy(per_step)
        if values.shape[:1] != self.rows.shape:
            raise ValueError(
                f"per_step has shape {values.shape}, but it needs an entry for each of the "
                f"{len(self.rows)} steps."
            )
        return values[np.argsort(self.rows)]

    def __repr__(self) -> str:
        fields = {name: value for name, value in vars(self).items() if name != "rows"}
        return show(type(self).__name__, fields)


_Columns = dict[Any, list[Piece]]  # by label, with a piece for each table


@public
def sequences(
    data: Any,
    columns: Any = None,
    *,
    by: Any = None,
    controls: Any = None,
    categories: Any = None,
    drop_first: bool = False,
) -> JoinedSequences:
    """Join a list of sequences, or split a table by its ids, into the arrays that calls take.

    Parameters
    ----------
    data
        A list of sequences, of which some may be empty; or a frame, Series, array or dict of
        columns.
    columns
        The name of what is observed, for an `obs_seq` of shape (T,), or a list of names, for
        (T, D). By default, all but `by` and `controls`. Categories become symbols from 0.
    by
        The name of a column of ids, or an id for each row.
    controls
        Names of columns, or the values themselves. A text or categorical control becomes one
        indicator column for each category, with NaN in all of them where it is missing.
    categories
        For each such column, its categories in order. Pass those of an earlier result to give new
        data the same symbols and indicators.
    drop_first
        Whether to leave out each control's first indicator. That suits a model with an intercept
        of its own, whose other coefficients are then differences from the first category.

    Returns
    -------
    JoinedSequences
        It unpacks as `obs_seq, seq_ends`, and also has `control_seq`, `control_names`,
        `categories`, `ids`, `rows` and `in_row_order`.

    Examples
    --------
    >>> data = sequences({"y": [0.5, 1.5], "land": ["wood", "farm"]}, "y", controls="land")
    >>> data.control_names, data.control_seq.tolist()
    (['land=farm', 'land=wood'], [[0.0, 1.0], [1.0, 0.0]])
    """
    if isinstance(data, Iterator):
        data = list(data)
    several = isinstance(data, list | tuple) and by is None
    table = _read(data, "data", several)
    lengths = _lengths(table)
    if by is None:
        ids, rows, seq_ends = np.arange(len(lengths)), np.arange(sum(lengths)), np.cumsum(lengths)
    else:
        (id_piece,) = _select(table, by)[by] if _is_single(by) else [_piece(by, "by")]
        ids, rows, seq_ends = _group(id_piece, lengths[0])

    controlling = _read_controls(controls, table, several)
    if columns is None:
        unused = (label for label in table if label not in controlling)
        observed = {k: table[k] for k in unused if not (_is_single(by) and k == by)}
    else:
        observed = _select(table, columns)
    if not observed:
        raise ValueError("No column of data is left to observe. Name one in `columns`.")
    orders = choose_categories(categories, observed, controlling)

    def joined(label: Any, pieces: list[Piece]) -> Array:
        return np.concatenate([as_numbers(piece, orders.get(label)) for piece in pieces])[rows]

    obs_columns = [joined(*column) for column in observed.items()]
    as_vectors = len(obs_columns) > 1 or _are_labels(columns, table)
    obs_seq = np.stack(obs_columns, axis=1) if as_vectors else obs_columns[0]
    control_columns = {label: joined(label, pieces) for label, pieces in controlling.items()}
    if control_columns.keys() & orders.keys():
        control_seq, names = as_indicators(control_columns, orders, drop_first, obs_seq.dtype)
    elif len(control_columns) > 1 or (controlling and _are_labels(controls, table)):
        control_seq, names = np.stack([*control_columns.values()], axis=1), [*controlling]
    else:
        control_seq, names = next(iter(control_columns.values()), None), [*controlling]
    return JoinedSequences(obs_seq, seq_ends, control_seq, names, orders, ids, rows)


# Columns


def _is_single(value: Any) -> bool:
    return isinstance(value, str | bytes) or not (isinstance(value, Iterable) or owner(value))


def _are_labels(asked: Any, table: _Columns) -> bool:
    if not isinstance(asked, list | tuple) or not all(map(_is_single, asked)):
        return False
    are_names = all(isinstance(label, str) for label in asked)
    return len(set(asked)) == len(asked) and (are_names or set(asked) <= table.keys())


def _piece(values: Any, name: str) -> Piece:
    if _is_single(values):
        raise TypeError(
            f"{name} is {quote(values)}, but it must be a sequence of steps. Put a single "
            "sequence in a list, and split a string into letters with list(text)."
        )
    held = list(values) if isinstance(values, Iterator) else values
    array = to_numpy(held) if owner(held) else as_held(held, name)
    if not is_categorical(values):
        return Piece(name, array)
    dtype: Any = getattr(values, "dtype", None)
    lists_them = type(dtype).__name__ in ("CategoricalDtype", "Enum")  # pandas's and polars's
    return Piece(name, array, tuple(dtype.categories) if lists_them else ())


def _pieces(table: Any, name: str) -> dict[Any, Piece]:
    if is_frame(table) or isinstance(table, Mapping):
        labelled = columns_of(table)
        if len(dict(labelled)) < len(labelled):
            raise ValueError(f"{name} has two columns of one name. Rename or drop one.")
        return {label: _piece(values, f"{name}[{quote(label)}]") for label, values in labelled}
    whole = _piece(table, name)
    if whole.values.ndim == 1:
        return {0: whole}
    if whole.values.ndim == 0:
        raise TypeError(f"{name} must be a sequence of steps, not {type(table).__name__}.")
    by_column = enumerate(np.unstack(whole.values, axis=1))
    return {k: Piece(f"{name}[:, {k}]", values) for k, values in by_column}


def _read(data: Any, name: str, several: bool) -> _Columns:
    named = {f"{name}[{k}]": one for k, one in enumerate(data)} if several else {name: data}
    tables = {where: _pieces(one, where) for where, one in named.items()}
    filled = [where for where in tables if any(len(p.values) for p in tables[where].values())]
    if not filled:
        raise ValueError(f"{name} is empty, but it needs at least one step.")
    first = tables[filled[0]]
    for where in filled:
        if differing := [*(tables[where].keys() ^ first.keys())]:
            raise ValueError(
                f"{where} has the columns {quote([*tables[where]])}, but {filled[0]} has "
                f"{quote([*first])}. They differ in {quote(differing[0])}."
            )
    # An empty sequence has no say in the columns or in their types.
    empty = {label: piece._replace(values=piece.values[:0]) for label, piece in first.items()}
    tables = dict.fromkeys(tables, empty) | {where: tables[where] for where in filled}
    columns = {label: [table[label] for table in tables.values()] for label in first}
    names = {named[where].name if is_series(named[where]) else None for where in filled}
    label = names.pop() if len(names) == 1 else None
    return {label: columns[0]} if label and len(columns) == 1 else columns


def _lengths(table: _Columns) -> list[int]:
    first, *others = table.values()
    for pieces in others:
        for piece, model in zip(pieces, first, strict=True):
            if len(piece.values) != len(model.values):
                raise ValueError(
                    f"{piece.name} has {len(piece.values)} rows, but {model.name} has "
                    f"{len(model.values)}."
                )
    return [len(piece.values) for piece in first]


def _select(table: _Columns, asked: Any) -> _Columns:
    labels = [asked] if _is_single(asked) else list(asked)
    for label in labels:
        if label not in table:
            spelt = {str(other).lower(): other for other in table}
            alike = difflib.get_close_matches(str(label).lower(), spelt, 1)
            hint = f" The closest is {quote(spelt[alike[0]])}." if alike else ""
            raise ValueError(
                f"data has no column {quote(label)}. Its columns are {quote([*table])}.{hint}"
            )
    return {label: table[label] for label in labels}


def _read_controls(controls: Any, table: _Columns, several: bool) -> _Columns:
    if controls is None:
        return {}
    if _is_single(controls) or _are_labels(controls, table):
        return _select(table, controls)
    given = _read(controls, "controls", several)
    if (found := _lengths(given)) != (wanted := _lengths(table)):
        k = next((k for k, (a, b) in enumerate(zip(found, wanted)) if a != b), None)
        raise ValueError(
            f"controls has the lengths {quote(found)}, but data has {quote(wanted)}."
            + (f" They first differ at sequence {k}." if k else "")
        )
    return {f"controls[{label!r}]": pieces for label, pieces in given.items()}


# Ids


def _group(ids: Piece, n_rows: int) -> tuple[Array, Array, Array]:
    """The ids in order of first appearance, the rows in order of id, and `seq_ends`."""
    values = ids.values
    if values.shape != (n_rows,):
        raise ValueError(
            f"by must be one column's name, or an id for each of the {n_rows} rows, but its shape "
            f"is {values.shape}."
        )
    numbers: dict[Any, int] = {}
    which = np.array([numbers.setdefault(value, len(numbers)) for value in values.tolist()])
    for value, number in numbers.items():
        is_blank = is_text(value) and not value.strip()
        if is_absent(value) or is_blank or value != value:  # the last for NaT
            raise ValueError(
                f"{ids.name} is missing at row {np.argmax(which == number)}, but every row needs "
                "an id. Fill it in, or drop the row."
            )
    if fault := among_twins(filter(is_text, numbers)):
        row = np.argmax(which == numbers[fault.cell])
        raise ValueError(
            f"{ids.name} holds {quote(fault.cell)} at row {row}, but {fault.reason}. "
            f"{fault.remedy}."
        )
    rows, lengths = np.argsort(which, kind="stable"), np.bincount(which)
    seq_ends = lengths.cumsum()
    return values[rows[seq_ends - lengths]], rows, seq_ends
