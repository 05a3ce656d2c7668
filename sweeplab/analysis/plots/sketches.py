"""Figures of sketches and of compression."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from sweeplab.analysis.compression import GOAL
from sweeplab.analysis.exponents import SAMPLING_SLOPE
from sweeplab.analysis.plots.canvas import MOST_PANELS, Plot, logarithmic, panels, shortened

MOST_SOURCES = 4


def _draw_fit(axes: Axes, fit: dict[str, Any], points: pl.DataFrame, colour: str, *, guides: bool) -> tuple[str, Any]:
    """Returns its entry in the legend."""
    points = points.filter(pl.col("epsilon") > 0, pl.col("n") > 0, pl.col("left_out").ne_missing("exact"))
    used, label = pl.col("left_out").is_null() & (fit["slope"] is not None), shortened(fit["method"])
    for some, face in ((points.filter(used), colour), (points.filter(~used), "none")):
        (marks,) = axes.plot(
            some["n"],
            some["epsilon"],
            "o",
            markersize=3.5,
            color=colour,
            markerfacecolor=face,
            rasterized=some.height > 100,
        )
    if fit["slope"] is None:
        return f"{label}: {fit['verdict']}", marks
    ends = np.array([fit["n_min"], fit["n_max"]])
    line = np.exp(fit["intercept"]) * ends ** fit["slope"]
    for slope, style in ((fit["theory_slope"], "--"), (SAMPLING_SLOPE, ":")):
        if slope is not None and guides:
            axes.plot(ends, line[0] * (ends / ends[0]) ** slope, style, color="black", linewidth=0.8)
    return f"{label}: {fit['slope']:.2f}", axes.plot(ends, line, color=colour)[0]


def exponents(all_fits: pl.DataFrame, all_points: pl.DataFrame) -> Iterator[Plot]:
    """ε against N for each source: a panel for each d and p, and a colour for each method."""
    sources, methods = all_fits.partition_by("source"), all_fits["method"].unique(maintain_order=True).to_list()
    for index, fits in enumerate(sources[:MOST_SOURCES]):
        source, cells = (
            fits["source"][0],
            fits.sort("d", "p", "slope", nulls_last=True).partition_by("d", "p", as_dict=True),
        )
        figure, all_axes = panels(min(len(cells), MOST_PANELS))
        for axes, ((d, p), cell) in zip(all_axes, cells.items(), strict=False):
            points = all_points.filter(source=source, d=d, p=p)
            entries = dict(
                _draw_fit(
                    axes,
                    fit,
                    points.filter(method=fit["method"]),
                    f"C{methods.index(fit['method']) % 10}",
                    guides=not rank,
                )
                for rank, fit in enumerate(cell.iter_rows(named=True))
            )
            if not any(np.size(line.get_xydata()) for line in axes.lines):  # A log axis needs some range.
                axes.set(xlim=(1, 10), ylim=(0.1, 1))
            logarithmic(axes, "xy")
            axes.xaxis.set_major_locator(LogLocator(base=2))
            axes.set(title=f"d = {d:g}, p = {p:g}", xlabel="N", ylabel="ε")
            axes.legend(entries.values(), entries.keys(), fontsize=7)
        caption = (
            f"{source}. Solid: each fit, with its slope. Dashed: the theory's slope. Dotted: sampling's, −½."
            " Hollow points were left out, for the reasons in exponent_points.parquet. Exact sketches are not drawn."
        )
        if len(sources) > MOST_SOURCES or len(cells) > MOST_PANELS:
            caption += f" Only the first {MOST_SOURCES} sources and {MOST_PANELS} panels of each are drawn."
        yield Plot(f"exponents-{index + 1}", figure, caption)


def frontier(all_points: pl.DataFrame) -> Iterator[Plot]:
    for index, points in enumerate(all_points.partition_by("source", "metric")[:MOST_SOURCES]):
        figure, (by_bytes, by_time) = panels(2, sharey=True)
        for axes, gain, words in (
            (by_bytes, "bandwidth_gain", "activation bytes"),
            (by_time, "speedup", "inference time"),
        ):
            methods = points.sort(gain).partition_by("method")
            lines = [
                axes.plot(1 / each[gain], each["quality"], "o-", markersize=4, color=f"C{place % 10}")[0]
                for place, each in enumerate(sorted(methods, key=lambda each: each["method"][0]))
            ]
            for reference in points["reference"].drop_nulls()[:1]:
                axes.axhline(reference, color="black", linestyle=":", linewidth=0.8)
            axes.set_xlabel(f"{words}, as a share of the dense model's")
        by_bytes.axvline(1 / GOAL, color="black", linestyle="--", linewidth=0.8)
        by_bytes.set_ylabel(points["metric"][0])
        by_time.legend(lines, map(shortened, points["method"].unique().sort()))
        yield Plot(
            f"compression-{index + 1}",
            figure,
            f"{points['source'][0]}. Dotted: the dense model. Dashed: {GOAL} times lower bandwidth.",
        )
