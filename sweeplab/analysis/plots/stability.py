"""Figures of training runs."""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from sweeplab.analysis.plots.canvas import MOST_PANELS, Plot, logarithmic, panels, shortened
from sweeplab.analysis.runs import MOMENT
from sweeplab.analysis.spikes import SIGNALS

MOST_SETTINGS = 40
DEFAULT_MARGIN = 0.05
LINEAR_RATES = 30  # Per 1,000 steps. Beyond it the axis is logarithmic.


def spike_rates(rates: pl.DataFrame, trials: pl.DataFrame) -> Plot:
    settings = rates["setting"].unique(maintain_order=True).to_list()
    kinds, shown = rates.partition_by("signal", "detector", as_dict=True), settings[:MOST_SETTINGS]
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(shown)), layout="constrained")
    row_of_axes = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    place = (
        pl.col("setting").replace_strict(shown, range(len(shown)), default=None, return_dtype=pl.Int64).alias("place")
    )
    for axes, ((signal, detector), panel) in zip(row_of_axes, kinds.items(), strict=True):
        seeds = trials.filter(signal=signal, detector=detector).with_columns(place).drop_nulls(["rate", "place"])
        for diverged, marker in ((False, "C0."), (True, "C3x")):
            some = seeds.filter(diverged=diverged)
            axes.plot(1000 * some["rate"], some["place"] + 0.25, marker, alpha=0.5, rasterized=some.height > 1000)
        means = panel.with_columns(place).drop_nulls(["rate", "place"])
        axes.plot(1000 * means["rate"], means["place"], "ko", markersize=4)
        means = means.drop_nulls("rate_high")
        axes.hlines(means["place"], 1000 * means["rate_low"], 1000 * means["rate_high"], "k")
        right = max(1, axes.get_xlim()[1])
        if right > LINEAR_RATES:  # A few wrecked runs would squash all the others.
            axes.set_xscale("symlog", linthresh=1)
            axes.xaxis.set_major_formatter("{x:g}")
        left = -0.2 if right > LINEAR_RATES else -right / 25
        axes.set(title=f"{signal}, {detector}", xlabel="spikes per 1,000 steps", xlim=(left, right))
    row_of_axes[0].set_yticks(range(len(shown)), map(shortened, shown))
    row_of_axes[0].set_ylim(len(shown) - 0.4, -0.6)
    caption = "Black: the mean and its 95% interval. Dots: single seeds. Red crosses: seeds that diverged."
    return Plot(
        "spike-rates", figure, caption + f" Only the first {len(shown)} settings are drawn." * (shown != settings)
    )


def _groups(runs: pl.DataFrame) -> list[tuple[str, pl.DataFrame]]:
    """Every run is in some panel: one for each setting if they are few, else for each arm, else one for all."""
    for column in ("setting", "arm"):
        if 1 < runs[column].n_unique() <= MOST_PANELS:
            return [(name, some) for (name,), some in runs.partition_by(column, as_dict=True).items()]
    return [("all runs", runs)]


def _draw_runs(axes: Axes, outlines: pl.DataFrame) -> None:
    """Each stretch as a stroke from its lowest value to its highest, so that no peak is thinned away."""
    lines = [
        np.column_stack([run["step"].to_numpy().repeat(2), run["low", "high"].to_numpy().ravel()])
        for run in outlines.partition_by("trial_id")
    ]
    alpha = max(0.1, max(1, len(lines)) ** -0.4)
    # On the layer of the marks, so that they become one image with it. Each image costs a canvas of the whole figure.
    axes.add_collection(LineCollection(lines, linewidths=0.5, alpha=alpha, rasterized=True, zorder=2))
    axes.autoscale_view()


def curves(runs: pl.DataFrame, outlines: pl.DataFrame, spikes: pl.DataFrame) -> Iterator[Plot]:
    for signal in (signal for signal in reversed(SIGNALS) if signal in outlines["signal"]):
        # Drawing fails on the largest floats.
        drawn, groups = (
            outlines.filter(signal=signal).with_columns(pl.col("low", "high").clip(-1e30, 1e30)),
            _groups(runs),
        )
        figure, all_axes = panels(len(groups))
        for axes, (name, group) in zip(all_axes, groups, strict=True):
            _draw_runs(axes, own := drawn.join(group, on="trial_id", how="semi", maintain_order="left"))
            marks = spikes.filter(signal=signal).join(group, on="trial_id", how="semi") if spikes.height else None
            for sigma, style in ((False, "C1."), (True, "C3o")) if marks is not None else ():
                some = marks.filter(sigma=sigma)  # type: ignore[union-attr]
                axes.plot(some["step"], some["value"].clip(-1e30, 1e30), style, markersize=2.5, rasterized=True)
            if own.height and min(own["low"]) > 0:
                logarithmic(axes, "y")
            axes.set(title=shortened(name), xlabel="step", ylabel=signal)
        caption = f"{signal} in every run. Red: spikes by sigma. Orange: by mad only. Each panel has its own scale."
        yield Plot(signal.replace("_", "-"), figure, caption)


def moments(runs: pl.DataFrame, outlines: pl.DataFrame) -> Plot:
    figure, all_axes = panels(len(groups := _groups(runs)), sharey=True)
    for axes, (name, group) in zip(all_axes, groups, strict=True):
        _draw_runs(axes, outlines.filter(signal=MOMENT).join(group, on="trial_id", how="semi", maintain_order="left"))
        axes.axhline(math.exp(DEFAULT_MARGIN), color="C3", linestyle="--", linewidth=0.8)
        for width in group["model.width"].drop_nulls().unique():
            slack = math.sqrt(1 + math.log(width))
            axes.axhspan(1 / slack, slack, color="C2", alpha=0.08)
        axes.set(title=shortened(name), xlabel="step", ylabel="m₈/g₈")
    caption = (
        "The 8th moment of the whitened activation norm over a Gaussian's, as a mean over sites. Green: the published"
        " window at the model's width, for a = b = 1. Dashed: where the tail preset starts to push, by default."
    )
    return Plot("moments", figure, caption)


def learning_rates(losses: pl.DataFrame) -> Plot:
    contexts, arms = losses.partition_by("context")[:MOST_PANELS], losses["arm"].unique(maintain_order=True).to_list()
    figure, all_axes = panels(len(contexts))
    for axes, context in zip(all_axes, contexts, strict=True):
        lines = {}
        for arm in context.sort("lr").partition_by("arm"):
            colour, broken = f"C{arms.index(arm['arm'][0]) % 10}", arm.filter(pl.col("diverged") > 0)
            (lines[shortened(arm["arm"][0])],) = axes.plot(arm["lr"], arm["loss"], "o-", color=colour, markersize=3)
            axes.plot(broken["lr"], broken["loss"], "x", color=colour, markersize=9)
        if min(context["lr"]) > 0:
            logarithmic(axes, "x")
        rates = context["lr"].unique().sort()
        axes.set_xticks(rates.gather_every(-(-len(rates) // 7)))
        axes.set(title=shortened(context["context"][0]), xlabel="learning rate", ylabel="loss")
        axes.legend(lines.values(), lines.keys())
    return Plot(
        "learning-rates",
        figure,
        "The mean loss over seeds. A cross: some seeds diverged, and count as no worse than their start.",
    )
