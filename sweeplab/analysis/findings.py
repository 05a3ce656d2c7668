"""What the tables of a study say, in plain sentences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl

FEWEST_SEEDS = 6


@dataclass(frozen=True)
class Section:
    """One kind of analysis of one stage."""

    table: str
    stage: str
    title: str
    lines: list[str]  # The headline of each setting or fit.
    notes: list[str]


def _stability_line(row: dict[str, Any]) -> str:
    if row["rate"] is None:
        rate = "no rate, since no run is longer than the window"
    else:
        interval = f" [{1000 * row['rate_low']:.1f}, {1000 * row['rate_high']:.1f}]" if row["rate_high"] else ""
        rate = f"{1000 * row['rate']:.1f}{interval} over {row['seeds']} seed{'s' * (row['seeds'] != 1)}"
    diverged = "divergence unknown" if row["diverged"] is None else f"{row['diverged']} of {row['trials']} diverged"
    loss = "no validation loss" if row["valid_loss"] is None else f"validation loss {row['valid_loss']:.3f}"
    return f"{row['setting']}: {rate}; {diverged}; {loss}"


def _stability(stage: str, rates: pl.DataFrame) -> Section:
    signal = "grad_norm" if "grad_norm" in rates["signal"] else "loss"
    shown = rates.filter(signal=signal, detector="sigma")
    what = "gradient" if signal == "grad_norm" else "loss"
    title = f"{stage}: {what} spikes per 1,000 steps [95% interval], at 7σ of the previous {shown['window'][0]} steps"
    notes = []
    if shown["diverged"].sum():
        notes.append("Runs that diverge look calm: a lower rate means nothing where some did.")
    if shown.height > 1 and min(shown["seeds"]) < FEWEST_SEEDS:
        notes.append(f"Too few seeds to compare settings: that takes at least {FEWEST_SEEDS} of each.")
    elif shown.height > 1:
        notes.append("Each interval describes one setting. They are not a test of the difference between settings.")
    return Section("spike_rates", stage, title, [_stability_line(row) for row in shown.iter_rows(named=True)], notes)


def _exponent_line(row: dict[str, Any], with_source: bool) -> str:
    name = f"{row['source']}, " * with_source + f"{row['method']}, d={row['d']:g}, p={row['p']:g}"
    if row["slope"] is None:
        return f"{name}: {row['verdict']}"
    theory = "" if row["theory_slope"] is None else f" against {row['theory_slope']:.2f} in theory"
    interval = f"[{row['slope_low']:.2f}, {row['slope_high']:.2f}]"
    return f"{name}: {row['slope']:.2f} {interval}{theory}: {row['verdict']}" + (" *" if row["widened"] else "")


def _exponents(stage: str, fits: pl.DataFrame) -> Section:
    title = f"{stage}: the slope of ln ε against ln N [95% interval], where sampling gives −0.50"
    lines = [_exponent_line(row, fits["source"].n_unique() > 1) for row in fits.iter_rows(named=True)]
    notes = ["ε holds on the span of the basis only, and not for every real activation."]
    if fits["widened"].any():
        notes.append("* Fitted partly outside 32 ≤ N ≤ M/12, for lack of points inside, so the slope may be biased.")
    if "too few points" in fits["verdict"]:
        notes.append("A slope needs a ladder of N below M/4, such as n = { geomspace = [32, 256, 5] }.")
    return Section("exponents", stage, title, lines, notes)


def sections(tables: dict[str, pl.DataFrame]) -> Iterator[Section]:
    for name, describe in (("spike_rates", _stability), ("exponents", _exponents)):
        for frame in tables[name].partition_by("stage") if name in tables else ():
            yield describe(frame["stage"][0], frame)
