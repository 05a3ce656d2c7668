"""Means over seeds with their intervals. The seed is the unit: pooling steps would make them far too narrow."""

from collections.abc import Sequence

import polars as pl
from scipy import stats


def means(frame: pl.DataFrame, by: Sequence[str], value: str, *more: pl.Expr) -> pl.DataFrame:
    """For each group: `seeds` with a value, and its mean with the 95% t interval, as VALUE, VALUE_low, VALUE_high."""
    column = pl.col(value)
    summary = frame.group_by(by, maintain_order=True).agg(
        *more, column.mean(), seeds=column.count(), error=column.std() / column.count().sqrt()
    )
    quantiles = pl.Series(stats.t.ppf(0.975, summary["seeds"].to_numpy().astype(float) - 1), nan_to_null=True)
    # Seeds that agree exactly, as when none spikes, say nothing of the spread.
    reach = pl.when(pl.col("error") > 0).then(pl.col("error") * quantiles)
    return summary.with_columns((column - reach).alias(f"{value}_low"), (column + reach).alias(f"{value}_high")).drop(
        "error"
    )
