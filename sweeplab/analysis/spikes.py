"""Spikes: steps at least 7 deviations from the centre of the `window` steps before them.

The detector `sigma` uses the mean and the standard deviation. A large spike inflates both, and so hides
later ones; `mad` uses the median and the median absolute deviation, which it does not.
"""

import numpy as np
import polars as pl
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from sweeplab.analysis.intervals import means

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


def count_spikes(trials: pl.Series, marks: dict[str, pl.DataFrame], window: int) -> pl.DataFrame:
    """From the `mark_spikes` of each signal."""
    counts = []
    for signal, marked in marks.items():
        found = marked.group_by("trial_id").agg(pl.col(DETECTORS).sum(), eligible_steps=pl.col("sigma").count())
        counts += [
            trials.to_frame("trial_id")
            .join(found, on="trial_id", how="left", maintain_order="left")
            .select(
                "trial_id",
                signal=pl.lit(signal),
                detector=pl.lit(detector),
                window=pl.lit(window, pl.Int64),
                spikes=pl.col(detector).fill_null(0).cast(pl.Int64),
                eligible_steps=pl.col("eligible_steps").fill_null(0).cast(pl.Int64),
            )
            for detector in DETECTORS
        ]
    eligible = pl.col("eligible_steps")
    return pl.concat(counts).with_columns(rate=pl.when(eligible > 0).then(pl.col("spikes") / eligible))


def spike_rates(steps: pl.DataFrame, window: int) -> pl.DataFrame:
    """A row for each trial, signal and detector. With no eligible step the rate is null, not zero.

    `steps` has the columns trial_id and step, and loss or grad_norm, in any order of rows.
    """
    marks = {signal: mark_spikes(steps, signal, window) for signal in SIGNALS if signal in steps}
    return count_spikes(steps["trial_id"].unique(maintain_order=True), marks, window)


def rates_by_setting(rates: pl.DataFrame) -> pl.DataFrame:
    """The mean rate over seeds with its 95% t interval, never without divergence and validation loss."""
    diverged = pl.col("diverged")
    beside = pl.col("window").first(), pl.len().alias("trials"), pl.when(diverged.count() > 0).then(diverged.sum())
    summary = means(rates, ["setting", "signal", "detector"], "rate", *beside, pl.col("valid_loss").mean())
    return summary.with_columns(pl.col("rate_low").clip(0))
