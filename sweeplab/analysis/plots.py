"""The report's figures."""

import io
import math
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from sweeplab.analysis.exponents import SAMPLING_SLOPE

MOST_SETTINGS = 40
MOST_SOURCES = 4
MOST_PANELS = 12
# Users' labels are text, not TeX. Text stays text in the file too, where a browser draws any script.
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9, "svg.hashsalt": "sweeplab"}


def _svg(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()


def _shortened(label: str) -> str:
    return label if len(label) <= 60 else label[:59] + "…"


@matplotlib.rc_context(_STYLE)
def spike_rates(rates: pl.DataFrame, trials: pl.DataFrame) -> bytes:
    """Each setting's mean rate with its interval, over the rates of its seeds."""
    settings = rates["setting"].unique(maintain_order=True).head(MOST_SETTINGS).to_list()
    panels = rates.partition_by("signal", "detector", as_dict=True)
    figure = Figure(figsize=(10, 1.2 + 0.35 * len(settings)), layout="constrained")
    row_of_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, ((signal, detector), panel) in zip(row_of_axes, panels.items(), strict=True):
        for place, row in enumerate(panel.head(MOST_SETTINGS).iter_rows(named=True)):
            seeds = trials.filter(signal=signal, detector=detector, setting=row["setting"]).drop_nulls("rate")
            for diverged, marker in ((False, "C0."), (True, "C3x")):
                values = 1000 * seeds.filter(pl.col("diverged").fill_null(False) == diverged)["rate"].to_numpy()
                axes.plot(values, np.full(len(values), place + 0.2), marker, alpha=0.5)
            if row["rate"] is not None:
                axes.plot(1000 * row["rate"], place, "ko", markersize=4)
            if row["rate_high"] is not None:
                axes.plot([1000 * row["rate_low"], 1000 * row["rate_high"]], [place, place], "k")
        right = max(1, axes.get_xlim()[1])
        axes.set(title=f"{signal}, {detector}", xlabel="spikes per 1,000 steps", xlim=(-right / 25, right))
    row_of_axes[0].set_yticks(range(len(settings)), map(_shortened, settings))
    row_of_axes[0].set_ylim(len(settings) - 0.4, -0.6)
    return _svg(figure)


def _draw_fit(axes: Axes, fit: dict[str, Any], points: pl.DataFrame, colour: str, label: str) -> None:
    points = points.filter(pl.col("epsilon") > 0, pl.col("left_out").ne_missing("exact"))
    used = pl.col("left_out").is_null() & (fit["slope"] is not None)
    for some, face in ((points.filter(used), colour), (points.filter(~used), "none")):
        axes.plot(some["n"], some["epsilon"], "o", markersize=4, color=colour, markerfacecolor=face)
    if fit["slope"] is None:
        axes.plot([], [], "o", color=colour, markerfacecolor="none", label=f"{label}: {fit['verdict']}")
        return
    ends = np.array([fit["n_min"], fit["n_max"]])
    line = np.exp(fit["intercept"]) * ends ** fit["slope"]
    axes.plot(ends, line, color=colour, label=f"{label}: {fit['slope']:.2f}")
    for slope, style in ((fit["theory_slope"], "--"), (SAMPLING_SLOPE, ":")):
        if slope is not None:
            axes.plot(ends, line[0] * (ends / ends[0]) ** slope, style, color="grey", linewidth=0.8)


@matplotlib.rc_context(_STYLE)
def exponents(fits: pl.DataFrame, points: pl.DataFrame) -> bytes:
    """ε against N for one source: a panel for each d and p, and a colour for each method."""
    panels = list(fits.sort("d", "p").partition_by("d", "p", as_dict=True).items())[:MOST_PANELS]
    methods = fits["method"].unique(maintain_order=True).to_list()
    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(3.3 * columns, 2.7 * rows), layout="constrained")
    for place, ((d, p), panel) in enumerate(panels, start=1):
        axes = figure.add_subplot(rows, columns, place, xscale="log", yscale="log")
        for fit in panel.iter_rows(named=True):
            own = points.filter(d=d, p=p, method=fit["method"])
            _draw_fit(axes, fit, own, f"C{methods.index(fit['method']) % 10}", _shortened(fit["method"]))
        if not any(np.size(line.get_xydata()) for line in axes.lines):  # A log axis needs some range.
            axes.set(xlim=(1, 10), ylim=(0.1, 1))
        axes.xaxis.set_major_locator(LogLocator(base=2))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter(NullFormatter())
        axes.set(title=f"d = {d:g}, p = {p:g}", xlabel="N", ylabel="ε")
        axes.legend(fontsize=8, frameon=False)
    return _svg(figure)
