"""Reading a table that did not come from a sweep: logged steps, or measured sketches."""

import io
from pathlib import Path

import polars as pl

from sweeplab.analysis.spikes import SIGNALS
from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.settings import read_text

SKETCH_COLUMNS = ("d", "p", "n", "epsilon")
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]


def _read(path: Path) -> pl.DataFrame:
    try:
        match path.suffix.lower():
            case ".csv":
                return pl.read_csv(io.StringIO(read_text(path)), infer_schema=False)
            case ".parquet":
                return pl.read_parquet(path, glob=False)
            case ".arrow":
                return pl.read_ipc(path.read_bytes())
    except (pl.exceptions.PolarsError, OSError) as error:
        remedy = "Save it again. A CSV needs commas between cells, and the column names in its first row"
        raise BadInput(f"{path}: this table cannot be read: {str(error).splitlines()[0]}. {remedy}.") from None
    raise BadInput(f"{path} is neither a sweep folder nor a table. Give a .parquet, .arrow or .csv file.")


def _cells(column: pl.Series) -> pl.Series:
    return column.cast(pl.String).str.strip_chars().replace(_MISSING, None)


def _numbers(column: pl.Series, path: Path) -> pl.Series:
    if column.dtype.is_numeric():
        return column.cast(pl.Float64)
    cells = _cells(column)
    numbers = cells.cast(pl.Float64, strict=False)
    if len(wrong := (numbers.is_null() & cells.is_not_null()).arg_true()):
        place = f"{path}: column {column.name}, row {wrong[0] + 1} below the header"
        raise BadInput(f"{place}: {cells[wrong[0]]!r} is not a number. Write it as in 1234.5, or leave it empty.")
    return numbers


def read_own_table(path: Path) -> pl.DataFrame:
    """Either trial_id, step and a signal; or d, p, n and epsilon, with source, method and m if it has them."""
    raw = _read(path)
    columns = {column.name.strip().lower(): column for column in reversed(raw.get_columns())}
    if {"trial_id", "step"} <= columns.keys() and columns.keys() & set(SIGNALS):
        texts, numbers, keys = ["trial_id"], ["step", *SIGNALS], ["trial_id", "step"]
    elif set(SKETCH_COLUMNS) <= columns.keys():
        texts, numbers, keys = ["source", "method"], [*SKETCH_COLUMNS, "m"], ["d", "p", "n"]
    else:
        needed = "It needs trial_id, step and loss or grad_norm; or d, p, n and epsilon"
        remedy = "In a CSV they go in the first row, with commas between them"
        raise BadInput(f"{path}: the columns are {raw.columns}. {needed}. {remedy}.")
    table = pl.DataFrame(
        {name: _cells(columns[name]) for name in texts if name in columns}
        | {name: _numbers(columns[name], path) for name in numbers if name in columns}
    ).filter(pl.any_horizontal(pl.all().is_not_null()))
    if not table.height:
        raise BadInput(f"{path}: this table has no rows. Check that it is the right file.")
    if (unplaced := table.filter(pl.any_horizontal(pl.col(keys).is_null()))).height:
        row = unplaced.row(0, named=True)
        raise BadInput(f"{path}: the row {row} lacks one of {', '.join(keys)}. Fill it in, or remove the row.")
    if "step" in table and (twice := table.filter(table[keys].is_duplicated())).height:
        trial, step = twice[keys].row(0)
        raise BadInput(f"{path}: trial {trial!r} has step {step:.0f} twice. Keep one row for each step.")
    return table
