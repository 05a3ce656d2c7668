"""Reading a table that did not come from a sweep: logged steps, or measured sketches. It need not fit in memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import polars as pl

from sweeplab.analysis.spikes import SIGNALS
from sweeplab.sweep.errors import BadInput, suggestion

SKETCH_COLUMNS = ("d", "p", "n", "epsilon")
_STEPS = ["trial_id", "arm", "seed"], ["step", *SIGNALS, "valid_loss", "lr"], ["trial_id", "step"]
_SKETCHES = ["source", "method", "seed"], [*SKETCH_COLUMNS, "m"], ["d", "p", "n"]
_MISSING = ["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"]
_CSV = "A CSV must be UTF-8, with commas between cells, LF or CRLF line ends, and the column names in its first row"


def _scan(path: Path) -> pl.LazyFrame:
    match path.suffix.lower():
        case ".csv":
            return pl.scan_csv(path, infer_schema=False, glob=False)
        case ".parquet":
            return pl.scan_parquet(path, glob=False)
        case ".arrow":
            return pl.scan_ipc(path, glob=False)
    raise BadInput(f"{path} is neither a sweep folder nor a table. Give a .parquet, .arrow or .csv file.")


def _first(rows: pl.LazyFrame, condition: pl.Expr) -> dict[str, object] | None:
    return next(rows.filter(condition).head(1).collect(engine="streaming").iter_rows(named=True), None)


def _named(path: Path, raw: pl.LazyFrame, renames: Mapping[str, str]) -> dict[str, pl.Expr]:
    """The columns by our names, whatever their letter case."""
    names = raw.collect_schema().names()
    columns = {name.strip().lower(): pl.nth(index) for index, name in reversed(list(enumerate(names)))}
    ours = list(dict.fromkeys(name for kind in (_STEPS, _SKETCHES) for name in kind[0] + kind[1]))
    renamed = {}
    for our, their in renames.items():
        if our not in ours:
            raise BadInput(f"--column {our}={their}: no column {our!r} is needed. {suggestion(our, ours)}")
        if their not in names and their.strip().lower() not in columns:
            raise BadInput(f"--column {our}={their}: {path} has no such column. {suggestion(their, names)}")
        renamed[our] = pl.nth(names.index(their)) if their in names else columns[their.strip().lower()]
    for name in (name for name in ours if name in columns and name not in renamed):
        if sum(each.strip().lower() in (name, f"{name}_duplicated_0") for each in names) > 1:
            raise BadInput(f"{path}: two columns are called {name}. Rename one, or choose with --column {name}=NAME.")
    return columns | renamed


def _checked(path: Path, renames: Mapping[str, str]) -> pl.LazyFrame:
    columns = _named(path, raw := _scan(path), renames)
    if {"trial_id", "step"} <= columns.keys() and columns.keys() & set(SIGNALS):
        texts, numbers, keys = _STEPS
    elif set(SKETCH_COLUMNS) <= columns.keys():
        texts, numbers, keys = _SKETCHES
    else:
        needed = "It needs trial_id, step and loss or grad_norm; or d, p, n and epsilon"
        remedy = f"Map other names as in --column loss=train_loss. {_CSV}"
        raise BadInput(f"{path}: the columns are {raw.collect_schema().names()}. {needed}. {remedy}.")
    raw = raw.select(**{name: columns[name] for name in texts + numbers if name in columns})
    schema = raw.collect_schema()
    written = [name for name, dtype in schema.items() if name in texts or not dtype.is_numeric()]
    cells = (pl.col(name).cast(pl.String).str.strip_chars() for name in written)
    raw = raw.with_columns(
        pl.when(~cell.is_in([""] if name in texts else _MISSING)).then(cell).alias(name)
        for name, cell in zip(written, cells, strict=True)
    )
    for name in (name for name in numbers if name in written):
        cell = pl.col(name)
        if row := _first(
            raw.with_row_index("row", 1), cell.is_not_null() & cell.cast(pl.Float64, strict=False).is_null()
        ):
            place = f"{path}: column {name}, row {row['row']} below the header"
            raise BadInput(f"{place}: {row[name]!r} is not a number. Write it as in 1234.5, or leave it empty.")
    table = raw.cast({name: pl.Float64 for name in numbers if name in schema}).filter(
        pl.any_horizontal(pl.all().is_not_null())
    )
    if not _first(table, pl.lit(True)):
        raise BadInput(f"{path}: this table has no rows. Check that it is the right file.")
    if row := _first(
        table,
        pl.any_horizontal(
            pl.col(key).is_null() if key in texts else ~pl.col(key).is_finite().fill_null(False) for key in keys
        ),
    ):
        raise BadInput(f"{path}: the row {row} lacks one of {', '.join(keys)}. Fill it in, or remove the row.")
    return table


def read_own_table(path: Path, renames: Mapping[str, str], scratch: Path) -> pl.LazyFrame:
    """With our column names and types. `renames` maps those names to the file's. A CSV is parsed into `scratch`."""
    try:
        table = _checked(path, renames)
        if path.suffix.lower() != ".csv":
            return table
        table.sink_parquet(scratch / "table.parquet", compression="lz4")
        return pl.scan_parquet(scratch / "table.parquet")
    except (pl.exceptions.PolarsError, OSError) as error:
        raise BadInput(f"{path}: this table cannot be read: {str(error).splitlines()[0]}. {_CSV}.") from None


def whole_trials(path: Path, table: pl.LazyFrame, lengths: pl.DataFrame, size: int) -> Iterator[pl.DataFrame]:
    """Batches of about `size` rows. `lengths` has each trial_id with its `len`."""
    for some in lengths.sort("trial_id").with_columns(batch=pl.col("len").cum_sum() // size).partition_by("batch"):
        ours = pl.col("trial_id").is_between(pl.lit(some["trial_id"][0]), pl.lit(some["trial_id"][-1]))
        steps = (
            table.filter(ours)
            .select("trial_id", "step", pl.selectors.by_name(SIGNALS, require_all=False))
            .collect(engine="streaming")
            .sort("trial_id", "step")
        )
        if (twice := steps.filter(pl.col("step").diff() == 0, pl.col("trial_id") == pl.col("trial_id").shift())).height:
            trial, step = twice["trial_id", "step"].row(0)
            raise BadInput(f"{path}: trial {trial!r} has step {step:.0f} twice. Keep one row for each step.")
        yield steps
