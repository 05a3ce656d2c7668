"""From what jobs return and log to Arrow tables, losing no value to a clash of types."""

import datetime
import enum
import reprlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

Row: TypeAlias = dict[str, Any]
Rows: TypeAlias = list[Row] | pa.Table

_STORED_AS_IS = {int, float, str, bool, bytes, type(None), datetime.date, datetime.datetime, datetime.timedelta}
_CLASH = (pa.ArrowException, OverflowError, TypeError, UnicodeError)


def _value(value: Any, column: str) -> Any:
    """The value in built-in types, so that the worker can receive it without importing the job's libraries."""
    if type(value) in _STORED_AS_IS:
        return value
    if hasattr(value, "tolist"):  # NumPy and torch, scalars included.
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_value(item, column) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _value(item, column) for key, item in value.items()} or None
    if isinstance(value, enum.Enum):
        return _value(value.value, column)
    if isinstance(value, PurePath | str):
        return str(value)
    problem = f"column {column!r} holds a {type(value).__name__}, which a table cannot store"
    raise TypeError(f"{problem}. Give numbers, text or lists, and save other things under context.artifacts")


def _own_name(column: str) -> str:
    return f"result.{column}" if column.startswith("trial_") else column


def to_row(values: Mapping[Any, Any], prefix: str = "") -> Row:
    """One row, in which nested dicts have become dotted names."""
    row: Row = {}
    for key, value in values.items():
        name = _own_name(f"{prefix}{key}")
        if type(value) not in _STORED_AS_IS and isinstance(value, Mapping):
            row |= to_row(value, f"{name}.")
        else:
            row[name] = _value(value, name)
    return row


def to_rows(returned: Any) -> Rows:
    """What a job returned, as at least one row, so that every finished trial shows in the results."""
    if returned is None or isinstance(returned, Mapping):
        return [to_row(returned or {})]
    if isinstance(returned, list | tuple) and all(isinstance(row, Mapping) for row in returned):
        return [to_row(row) for row in returned] or [{}]
    if hasattr(returned, "__arrow_c_stream__"):  # Arrow, polars and pandas.
        table = pa.table(returned).replace_schema_metadata()
        names = [_own_name(name) for name in table.column_names]
        if len(set(names)) < len(names):
            raise TypeError(f"the returned table repeats a column name: {names}")
        pq.write_table(table, pa.MockOutputStream())  # A type that Parquet lacks must fail this trial alone.
        return table.rename_columns(names) if table.num_rows and names else [{}]
    raise TypeError(f"a job returns a dict, a list of dicts or a table, not {reprlib.repr(returned)}")


def _as_text(values: list[Any]) -> pa.Array:
    texts = [None if value is None else str(value).encode(errors="backslashreplace") for value in values]
    return pa.array(texts, pa.string())


def _column(values: list[Any]) -> pa.Array:
    try:
        return pa.array(values)
    except _CLASH:
        return _as_text(values)


def to_table(rows: list[Row]) -> pa.Table:
    """The rows as a table with every column that any of them has. A column of mixed types becomes text."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: _column([row.get(name) for row in rows]) for name in names})


def stack(tables: list[pa.Table]) -> pa.Table:
    """The tables one below another, under the same rules as `to_table`."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except _CLASH:
        pass
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        try:
            pa.concat_tables([t.select([name]) for t in tables if name in t.schema.names], promote_options="permissive")
        except _CLASH:
            tables = [
                t.set_column(t.schema.names.index(name), name, _as_text(t[name].to_pylist()))
                if name in t.schema.names
                else t
                for t in tables
            ]
    return pa.concat_tables(tables, promote_options="permissive")
