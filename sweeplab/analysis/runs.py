"""What logged steps say about each run: its spikes, its course, and a few numbers. A batch holds whole trials."""

from typing import NamedTuple

import polars as pl

from sweeplab.analysis.spikes import DETECTORS, SIGNALS, count_spikes, mark_signals

MOMENT = "moment_ratio_8"
BOUNDS = ("lower", "upper", "margin")
COLUMNS = (*SIGNALS, MOMENT, "activation_rms", *(f"{bound}_violations" for bound in BOUNDS))
BLOWN_UP = 5  # Times the first loss.


class Runs(NamedTuple):
    facts: pl.DataFrame  # A row for each trial.
    rates: pl.DataFrame
    spikes: pl.DataFrame  # Every step that either detector marks.
    outlines: pl.DataFrame  # For plots: the lowest and highest value in each stretch of steps.


def run_facts(steps: pl.DataFrame, window: int) -> pl.DataFrame:
    """A run has diverged if a signal is no longer finite at its end, or if its loss ends above where it began.

    That is: the median of its last `window` losses is above all of its first, or all of them are several
    times its very first. A single NaN that the run outlives is a gap in the log.
    """
    columns = (
        pl.col(name).cast(pl.Float64) if name in steps else pl.lit(None, pl.Float64).alias(name) for name in COLUMNS
    )
    ordered, step = (
        steps.select("trial_id", pl.col("step").cast(pl.Float64), *columns).sort("trial_id", "step"),
        pl.col("step"),
    )
    loss, norm = (pl.col(name).filter(pl.col(name).is_finite()) for name in SIGNALS)
    # A signal that never was finite has merely not been logged, unless it is the only one.
    logged = [pl.col(name).is_finite().any() | (sum(each in steps for each in SIGNALS) == 1) for name in SIGNALS]
    broken = pl.any_horizontal(
        ~pl.col(name).drop_nulls().last().is_finite() & was for name, was in zip(SIGNALS, logged, strict=True)
    )
    last, first = loss.tail(window), loss.first()
    blew_up = (last.median() > loss.head(window).max()) | ((last.min() > BLOWN_UP * first) & (first > 0))
    diverged = broken.fill_null(False) | blew_up.fill_null(False)
    sound = pl.col("loss").is_finite() & (~blew_up | (pl.col("loss") <= first))
    return ordered.group_by("trial_id").agg(
        pl.col(MOMENT, "activation_rms").fill_nan(None).tail(pl.len() // 2 + 1).mean(),
        *((pl.col(f"{bound}_violations") > 0).mean().alias(f"{bound}_violation_rate") for bound in BOUNDS),
        diverged=diverged,
        diverged_step=pl.when(diverged).then(step.filter(sound).max().fill_null(step.max())),
        last_step=step.max(),
        first_loss=first,
        final_loss=last.median(),
        grad_norm_variance=norm.var(),
    )


def _outline(values: pl.DataFrame, signal: str, stretch: int) -> pl.DataFrame:
    """`values` has trial_id, step and value, in order."""
    stretches = values.group_by("trial_id", part=pl.int_range(pl.len()) // stretch, maintain_order=True)
    outline = stretches.agg(pl.col("step").mean(), low=pl.col("value").min(), high=pl.col("value").max())
    return outline.drop("part").with_columns(signal=pl.lit(signal))


def read_runs(steps: pl.DataFrame, window: int, stretch: int) -> Runs:
    """`steps` has trial_id, step and any of COLUMNS. An outline has a point for every `stretch` rows."""
    steps = steps.with_columns(pl.col("step").cast(pl.Float64))
    marks = mark_signals(steps, window)
    outlines = [_outline(marked, signal, stretch) for signal, marked in marks.items()]
    if MOMENT in steps:
        moments = steps.select("trial_id", "step", value=pl.col(MOMENT).cast(pl.Float64)).filter(
            pl.col("value").is_finite()
        )
        outlines.append(_outline(moments.sort("trial_id", "step"), MOMENT, stretch))
    spikes = [
        marked.filter(pl.any_horizontal(DETECTORS)).with_columns(signal=pl.lit(name)) for name, marked in marks.items()
    ]
    rates = count_spikes(steps["trial_id"].unique(maintain_order=True), marks, window)
    return Runs(run_facts(steps, window), rates, pl.concat(spikes), pl.concat(outlines))
