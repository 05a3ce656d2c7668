"""Spikes: steps at least 7 deviations from the centre of the `window` steps before them.

The detector `sigma` uses the mean and the standard deviation. A large spike inflates both, and so hides
later ones; `mad` uses the median and the median absolute deviation, which it does not.
"""

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy import stats

SIGNALS = ("loss", "grad_norm")
DETECTORS = ("sigma", "mad")
DEVIATIONS = 7
MAD_TO_SIGMA = 1.482602218505602  # For Gaussian noise.
ROUNDING = 1e-9  # Relative. A constant signal has no spread, and must not spike on rounding error.
VALUES_AT_ONCE = 2**18


def choose_window(steps: int) -> int:
    """A twelfth of the longest run, between 20 steps and the usual 1,000."""
    return min(max(steps // 12, 20), 1000)


def _sorted_median(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of each row. NumPy's vectorised sort is faster than the partition that np.median uses."""
    rows.sort(axis=1)
    return (rows[:, (rows.shape[1] - 1) // 2] + rows[:, rows.shape[1] // 2]) / 2


def _median_and_mad(values: pl.Series, position: pl.Series, window: int) -> tuple[pl.Series, pl.Series]:
    """Of the window before each eligible step, refreshed every tenth of a window."""
    eligible = position.to_numpy().astype(np.int64) - window
    ends = np.flatnonzero((eligible >= 0) & (eligible % max(1, window // 10) == 0))
    median, mad = np.full(len(values), np.nan), np.full(len(values), np.nan)
    array, block = values.to_numpy(), max(1, VALUES_AT_ONCE // window)
    for some in (ends[start : start + block] for start in range(0, len(ends), block)):
        windows = sliding_window_view(array, window)[some - window]
        median[some] = _sorted_median(windows)
        mad[some] = _sorted_median(np.abs(windows - median[some, None]))
    return pl.Series(median, nan_to_null=True).forward_fill(), pl.Series(mad, nan_to_null=True).forward_fill()


def mark_spikes(steps: pl.DataFrame, signal: str, window: int) -> pl.DataFrame:
    """The finite steps of a signal, with a column for each detector: true at a spike, null if not eligible."""
    value = pl.col("value")
    frame = (
        steps.select("trial_id", "step", value=pl.col(signal).cast(pl.Float64))
        .filter(value.is_finite())
        .sort("trial_id", "step")
        .with_columns(
            position=pl.int_range(pl.len()).over("trial_id"),
            mean=value.rolling_mean(window).shift().over("trial_id"),
            deviation=value.rolling_std(window).shift().over("trial_id"),
        )
    )
    median, mad = _median_and_mad(frame["value"], frame["position"], window)

    def is_spike(centre: pl.Expr, spread: pl.Expr) -> pl.Expr:
        distance = (value - centre).abs()
        far = (distance >= DEVIATIONS * spread) & (distance > ROUNDING * centre.abs())
        return pl.when(pl.col("position") >= window).then(far)

    sigma = is_spike(pl.col("mean"), pl.col("deviation"))
    return frame.select(
        "trial_id", "step", "value", sigma=sigma, mad=is_spike(pl.lit(median), pl.lit(mad) * MAD_TO_SIGMA)
    )


def spike_rates(steps: pl.DataFrame, window: int) -> pl.DataFrame:
    """A row for each trial, signal and detector. With no eligible step the rate is null, not zero.

    `steps` has the columns trial_id and step, and loss or grad_norm, in any order of rows.
    """
    trials, counts = steps.select(pl.col("trial_id").unique(maintain_order=True)), []
    for signal in (signal for signal in SIGNALS if signal in steps):
        marks = mark_spikes(steps, signal, window).group_by("trial_id")
        for detector in DETECTORS:
            found = marks.agg(spikes=pl.col(detector).sum(), eligible_steps=pl.col(detector).count())
            counts.append(
                trials.join(found, on="trial_id", how="left", maintain_order="left").select(
                    "trial_id",
                    pl.lit(signal).alias("signal"),
                    pl.lit(detector).alias("detector"),
                    pl.lit(window, pl.Int64).alias("window"),
                    pl.col("spikes", "eligible_steps").fill_null(0).cast(pl.Int64),
                )
            )
    eligible = pl.col("eligible_steps")
    return pl.concat(counts).with_columns(rate=pl.when(eligible > 0).then(pl.col("spikes") / eligible))


def divergence(steps: pl.DataFrame, window: int) -> pl.DataFrame:
    """Whether each trial's loss stopped being finite, or ended above all of its first `window` values."""
    if "loss" not in steps:
        return steps.select(pl.col("trial_id").unique(), diverged=pl.lit(None, pl.Boolean))
    loss = pl.col("loss").cast(pl.Float64).sort_by("step").drop_nulls()
    blew_up = (loss.tail(window).median() > loss.head(window).max()).fill_null(False)
    return steps.group_by("trial_id").agg(diverged=~loss.is_finite().all() | blew_up)


def rates_by_setting(rates: pl.DataFrame) -> pl.DataFrame:
    """The mean rate over seeds with its 95% t interval, never without divergence and validation loss.

    The seed is the unit. Spikes come in bursts, so pooling steps would make the interval far too narrow.
    """
    rate, diverged = pl.col("rate"), pl.col("diverged")
    summary = rates.group_by("setting", "signal", "detector", maintain_order=True).agg(
        pl.col("window").first(),
        trials=pl.len(),
        seeds=rate.count(),
        rate=rate.mean(),
        error=rate.std() / rate.count().sqrt(),
        diverged=pl.when(diverged.count() > 0).then(diverged.sum()),
        valid_loss=pl.col("valid_loss").mean(),
    )
    quantiles = pl.Series(stats.t.ppf(0.975, summary["seeds"].to_numpy().astype(float) - 1), nan_to_null=True)
    # Seeds that agree exactly, as when none spikes, say nothing of the spread.
    reach = pl.when(pl.col("error") > 0).then(pl.col("error") * quantiles)
    return summary.with_columns(rate_low=(rate - reach).clip(0), rate_high=rate + reach).drop("error")
