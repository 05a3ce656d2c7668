"""Spikes: steps at least 7 deviations from the centre of the `window` steps before them.

The detector `sigma` uses the mean and the standard deviation. A large spike inflates both, and so hides
later ones; `mad` uses the median and the median absolute deviation, which it does not.
"""

from concurrent.futures import ThreadPoolExecutor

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
VALUES_AT_ONCE = 2**16


def choose_window(steps: int) -> int:
    """A twelfth of the longest run, between 20 steps and the usual 1,000."""
    return min(max(steps // 12, 20), 1000)


def _median_and_mad(windows: NDArray[np.float64]) -> NDArray[np.float64]:
    """Of each row, by one sort. NumPy's is vectorised, and faster than the partition that np.median uses."""
    windows.sort(axis=1)
    width = windows.shape[1]
    middle = sorted({(width - 1) // 2, width // 2})
    windows -= (median := windows[:, middle].mean(1))[:, None]
    # The k + 1 values nearest the median lie side by side, so the k-th distance is at one end of such a stretch.
    distances = [np.maximum(-windows[:, : width - k], windows[:, k:]).min(1) for k in middle]
    return np.stack([median, np.mean(distances, axis=0)])


def _robust(values: pl.Series, position: pl.Series, window: int) -> tuple[pl.Series, pl.Series]:
    """The median and MAD of the window before each eligible step, refreshed every tenth of a window."""
    refreshed = (position >= window) & ((position - window) % max(1, window // 10) == 0)
    ends, array, block = refreshed.arg_true().to_numpy(), values.to_numpy(), max(1, VALUES_AT_ONCE // window)
    blocks = (sliding_window_view(array, window)[ends[at : at + block] - window] for at in range(0, len(ends), block))
    median, mad = np.hstack([np.full((2, 1), np.nan), *map(_median_and_mad, blocks)])
    latest = refreshed.cum_sum()
    return pl.Series(median).gather(latest), pl.Series(mad).gather(latest)


def mark_spikes(steps: pl.DataFrame, signal: str, window: int) -> pl.DataFrame:
    """The finite steps of a signal, with a column for each detector: true at a spike, null if not eligible."""
    value = pl.col("value")
    frame = (
        steps.select("trial_id", "step", value=pl.col(signal).cast(pl.Float64))
        .filter(value.is_finite())
        .sort("trial_id", "step")
        .with_columns(run=pl.col("trial_id").rle_id().set_sorted())
        .with_columns(
            position=pl.int_range(pl.len()).over("run"),
            mean=value.rolling_mean(window).shift().over("run"),
            deviation=value.rolling_std(window).shift().over("run"),
        )
    )
    median, mad = _robust(frame["value"], frame["position"], window)

    def is_spike(centre: pl.Expr, spread: pl.Expr) -> pl.Expr:
        distance = (value - centre).abs()
        far = (distance >= DEVIATIONS * spread) & (distance > ROUNDING * centre.abs())
        return pl.when(pl.col("position") >= window).then(far)

    sigma = is_spike(pl.col("mean"), pl.col("deviation"))
    return frame.select(
        "trial_id", "step", "value", sigma=sigma, mad=is_spike(pl.lit(median), pl.lit(mad) * MAD_TO_SIGMA)
    )


def mark_signals(steps: pl.DataFrame, window: int) -> dict[str, pl.DataFrame]:
    """`mark_spikes` for each signal that there is."""
    signals = [signal for signal in SIGNALS if signal in steps]
    with ThreadPoolExecutor() as threads:
        return dict(zip(signals, threads.map(lambda signal: mark_spikes(steps, signal, window), signals), strict=True))


def count_spikes(trials: pl.Series, marks: dict[str, pl.DataFrame], window: int) -> pl.DataFrame:
    """From `mark_signals`."""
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
    return count_spikes(steps["trial_id"].unique(maintain_order=True), mark_signals(steps, window), window)


def rates_by_setting(rates: pl.DataFrame) -> pl.DataFrame:
    """The mean rate over seeds with its 95% t interval, never without divergence and validation loss."""
    diverged = pl.col("diverged")
    beside = pl.col("window").first(), pl.len().alias("trials"), pl.when(diverged.count() > 0).then(diverged.sum())
    summary = means(rates, ["setting", "signal", "detector"], "rate", *beside, pl.col("valid_loss").mean())
    return summary.with_columns(pl.col("rate_low").clip(0))
