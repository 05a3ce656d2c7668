"""Distributional generalization: whether a classifier's outputs on training and test data are spread alike."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sweeplab.analysis.intervals import means

COLUMNS = ("split", "feature", "label", "prediction", "count")
DRAWS = 200


def total_variation(first: NDArray[np.float64], second: NDArray[np.float64]) -> tuple[float, float, float]:
    """Between two arrays of counts; then the mean and 95th percentile of what chance gives at these sizes."""
    sizes, pooled, random = (first.sum(), second.sum()), first + second, np.random.default_rng(0)
    drawn = [random.multinomial(size, pooled / pooled.sum(), DRAWS) / size for size in sizes]
    chance = np.abs(drawn[0] - drawn[1]).sum(1) / 2
    return (
        float(np.abs(first / sizes[0] - second / sizes[1]).sum() / 2),
        float(chance.mean()),
        float(np.quantile(chance, 0.95)),
    )


def _distance(name: str, first: pl.DataFrame, second: pl.DataFrame) -> dict[str, float]:
    """Each frame has two columns that make the cell, and `count`."""
    named = [each.rename(dict(zip(each.columns, ["x", "y", "count"], strict=True))) for each in (first, second)]
    summed = [each.group_by("x", "y").sum() for each in named]
    cells = summed[0].join(summed[1], on=["x", "y"], how="full", coalesce=True).sort("x", "y").fill_null(0)
    figures = total_variation(cells["count"].to_numpy(), cells["count_right"].to_numpy())
    return dict(zip((name, f"{name}_floor", f"{name}_floor_high"), figures, strict=True))


def generalization(counts: pl.DataFrame) -> pl.DataFrame:
    """A row for each trial. `counts` has trial_id and COLUMNS; `feature` is a coarse one, such as the true class.

    `distance` is between train and test, of (label, prediction). `calibration` is on test data, between
    (feature, prediction) and (feature, label).
    """
    rows = []
    for (trial,), own in counts.partition_by("trial_id", as_dict=True).items():
        train, test = own.filter(split="train"), own.filter(split="test")
        if train.height and test.height:
            wrong = (pl.col("count") * (pl.col("label") != pl.col("prediction"))).sum() / pl.col("count").sum()
            rows.append(
                {"trial_id": trial, "train_error": train.select(wrong).item(), "test_error": test.select(wrong).item()}
                | _distance("distance", *(each["label", "prediction", "count"] for each in (train, test)))
                | _distance("calibration", *(test["feature", column, "count"] for column in ("prediction", "label")))
            )
    return pl.DataFrame(rows)


def by_setting(trials: pl.DataFrame) -> pl.DataFrame:
    """Means over seeds of the rows of `generalization`, which have been given a `setting`."""
    return means(trials, ["setting"], "distance", pl.exclude("trial_id", "setting", "distance").mean())
