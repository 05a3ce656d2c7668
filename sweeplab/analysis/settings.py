"""Telling settings apart. Trials that differ only in their seeds are replicates of one setting."""

from collections.abc import Iterable

import polars as pl

BASELINE = "baseline"


def is_seed(column: str) -> bool:
    return column.rpartition(".")[2] == "seed"


def is_learning_rate(column: str) -> bool:
    return column.rpartition(".")[2] in ("lr", "learning_rate")


def labels(frame: pl.DataFrame, columns: list[str], otherwise: str = "") -> pl.Series:
    """Such as "arm=tail, optimizer.lr=0.03", for each row."""
    if not columns:
        return pl.repeat(otherwise, frame.height, dtype=pl.String, eager=True)
    rows = frame[columns].iter_rows(named=True)
    return pl.Series([", ".join(f"{name}={value}" for name, value in row.items()) for row in rows], dtype=pl.String)


def telling(frame: pl.DataFrame, varied: Iterable[str], given: Iterable[str] = ()) -> list[str]:
    """Without seeds, and without columns that follow from the given ones and the arms."""
    known, found = list(given), list[str]()
    for column in varied:
        groups = frame[known].n_unique() if known else 1
        if not is_seed(column) and column not in known and frame[[*known, column]].n_unique() > groups:
            found.append(column)
            known += [column] * (column.rpartition(".")[2] == "arm")
    return found


def setting_labels(frame: pl.DataFrame, varied: Iterable[str], otherwise: str) -> pl.Series:
    return labels(frame, telling(frame, varied), otherwise)


def replicates(frame: pl.DataFrame, varied: Iterable[str]) -> pl.Series:
    """What pairs a trial with those of other settings: all its seeds, its parent's too."""
    return labels(frame, [column for column in varied if is_seed(column)])


def design(frame: pl.DataFrame, varied: list[str], otherwise: str) -> pl.DataFrame:
    """For each row: its setting, replicate and arm, and the rest of its setting with and without the learning rate.

    Where a grid varies the regularizer's preset in place of arms, those are the arms.
    """
    column = next((name for name in ("arm", "regularizer.preset") if name in varied), None)
    others = telling(frame, varied, [column] if column else [])
    rate = next((name for name in others if is_learning_rate(name) and frame[name].dtype.is_numeric()), None)
    return frame.select(
        "trial_id",
        setting=setting_labels(frame, varied, otherwise),
        replicate=replicates(frame, varied),
        arm=pl.col(column).cast(pl.String).fill_null(BASELINE) if column else pl.lit(BASELINE),
        context=labels(frame, others),
        context_without_lr=labels(frame, [name for name in others if name != rate]),
        lr=pl.col(rate).cast(pl.Float64) if rate else pl.lit(None, pl.Float64),
    )
