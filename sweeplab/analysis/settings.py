"""Telling settings apart. Trials that differ only in their seeds are replicates of one setting."""

from collections.abc import Iterable

import polars as pl


def is_seed(column: str) -> bool:
    return column.rpartition(".")[2] == "seed"


def setting_labels(frame: pl.DataFrame, varied: Iterable[str], otherwise: str) -> pl.Series:
    """A label such as "arm=tail, optimizer.lr=0.03" for each row.

    It leaves out seeds, and columns that add nothing to the ones before them, such as those set by an arm.
    """
    telling: list[str] = []
    groups = 1
    for column in varied:
        if not is_seed(column) and (more := frame[[*telling, column]].n_unique()) > groups:
            telling.append(column)
            groups = more
    if not telling:
        return pl.repeat(otherwise, frame.height, dtype=pl.String, eager=True)
    rows = frame[telling].iter_rows(named=True)
    return pl.Series([", ".join(f"{name}={value}" for name, value in row.items()) for row in rows])
