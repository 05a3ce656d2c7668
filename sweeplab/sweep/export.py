"""Writing a table to a file that the user names."""

import json
import secrets
from pathlib import Path

import polars as pl

from sweeplab.sweep.errors import BadInput

SUFFIXES = (".parquet", ".arrow", ".csv")
# A spreadsheet runs a cell that starts like this, unless an apostrophe comes first. Plain numbers are safe.
_FORMULA = r"^[\s]*[=+\-@]|^[\t\r]"
_NUMBER = r"^[+\-]?\d+(\.\d+)?([eE][+\-]?\d+)?$"


def _inert(texts: pl.Series) -> pl.Series:
    risky = texts.str.contains(_FORMULA) & ~texts.str.contains(_NUMBER)
    return ("'" + texts).zip_with(risky.fill_null(False), texts).alias(texts.name)


def _csv_column(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested():
        texts = [None if value is None else json.dumps(value, default=str) for value in column.to_list()]
        return pl.Series(column.name, texts, pl.String)
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    if column.dtype == pl.Duration:
        return column.dt.total_seconds(fractional=True)
    return _inert(column.cast(pl.String)) if column.dtype in (pl.String, pl.Categorical, pl.Enum) else column


def export(frame: pl.DataFrame, path: Path) -> None:
    """Write Parquet, Arrow or CSV, by the name's ending. An older file is replaced only by a whole one."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise BadInput(f"--out {path}: the name must end in {' or '.join(SUFFIXES)}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".draft-{secrets.token_hex(8)}")
    try:
        with draft.open("wb") as file:
            if suffix == ".parquet":
                frame.write_parquet(file)
            elif suffix == ".arrow":
                frame.write_ipc(file, compat_level=pl.CompatLevel.oldest())
            else:
                safe = pl.DataFrame([_csv_column(column) for column in frame.iter_columns()])
                safe.columns = _inert(pl.Series(frame.columns, dtype=pl.String)).to_list()
                safe.write_csv(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
