"""For any job: means over seeds, the best setting, and the cost."""

import re
from typing import NamedTuple

import polars as pl

from sweeplab.analysis.intervals import means
from sweeplab.analysis.settings import telling

# In order of preference, with whether more is better.
_GOALS = [
    (r"^(val|valid|validation|eval|test)[_./]?(loss|error)$", False),
    (r"(^|[_./])(acc|accuracy|score|reward|f1|auc)$", True),
    (r"(^|[_./])(loss|error|err|perplexity|ppl|mse|rmse|mae)$", False),
]


class Goal(NamedTuple):
    metric: str
    maximize: bool


def goal_of(metrics: list[str]) -> Goal | None:
    """By the usual meaning of a column's name."""
    return next(
        (Goal(name, more) for pattern, more in _GOALS for name in metrics if re.search(pattern, name, re.I)), None
    )


def metric_means(rows: pl.DataFrame, metrics: list[str]) -> pl.DataFrame:
    """A row for each setting and metric. A trial's own rows are averaged first, so that the seed is the unit.

    The mean leaves out trials that were `stopped` early, and `broken` ones, whose value is missing or not finite.
    """
    stopped = pl.col("trial_stopped_step").is_not_null() if "trial_stopped_step" in rows else pl.lit(False)
    long = rows.select(
        "trial_id", "setting", stopped.alias("stopped"), pl.struct(pl.col(metrics).cast(pl.Float64)).alias("all")
    )
    parts = [
        long.select("trial_id", "setting", "stopped", metric=pl.lit(name), mean=pl.col("all").struct[index])
        for index, name in enumerate(metrics)
    ]
    trials = pl.concat(parts).group_by("trial_id", "setting", "stopped", "metric", maintain_order=True).mean()
    finite = trials.with_columns(pl.when(pl.col("mean").is_finite()).then("mean"))
    broken = (pl.col("mean").is_null() & ~pl.col("stopped")).sum().alias("broken")
    return means(finite, ["setting", "metric"], "mean", broken, pl.col("stopped").sum())


def best_setting(rows: pl.DataFrame, summary: pl.DataFrame, varied: list[str], goal: Goal) -> pl.DataFrame:
    """At most one row. A setting with a broken, stopped or diverged trial is never the best.

    `edges` are the parameters at whose lowest or highest value it lies, and `rivals` the number of other settings
    whose intervals overlap its own.
    """
    diverged = rows.filter("diverged")["setting"] if rows.schema.get("diverged") == pl.Boolean else rows["setting"][:0]
    sound = summary.filter(~pl.col("setting").is_in(diverged.implode()), metric=goal.metric, broken=0, stopped=0)
    if rows["setting"].n_unique() < 2 or not sound.height:
        return pl.DataFrame()
    best = sound.sort("mean", descending=goal.maximize, maintain_order=True).head(1)
    point, axes = rows.filter(setting=best["setting"][0]), telling(rows, varied)
    edges = [
        name
        for name in axes
        if rows[name].dtype.is_numeric()
        and rows[name].n_unique() > 2
        and point[name][0] in (rows[name].min(), rows[name].max())
    ]
    low, high = (pl.coalesce(f"mean_{end}", "mean") for end in ("low", "high"))
    ends = best.select(low.alias("low"), high.alias("high")).row(0)
    rivals = sound.filter(low <= ends[1], high >= ends[0]).height - 1
    return best.drop("broken", "stopped").with_columns(
        maximize=goal.maximize, edges=pl.lit(edges, pl.List(pl.String)), rivals=rivals
    )


def cost(seconds: pl.Series, cpus: float, gpus: float) -> pl.DataFrame:
    """Of finished trials that each took so many seconds with these resources. Failed attempts are not counted."""
    hours = float(seconds.sum()) / 3600
    return pl.DataFrame({"trials": len(seconds), "cpu_hours": hours * cpus, "gpu_hours": hours * gpus})
