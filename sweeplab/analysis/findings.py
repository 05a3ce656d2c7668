"""What the tables of a study say, in plain sentences."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from sweeplab.analysis.compression import GOAL, MATCHED
from sweeplab.analysis.paired import WORTH_FINDING
from sweeplab.analysis.study import Study

MOST_LINES = 200
INTERPOLATES = 0.01  # A training error below which the conjecture applies.
Row = dict[str, Any]


@dataclass(frozen=True)
class Section:
    """One kind of analysis of one stage. A line is a name and what was found for it."""

    title: str
    lines: list[tuple[str, str]]
    notes: list[str] = field(default_factory=list)


def _lines(frame: pl.DataFrame, describe: Callable[[Row], tuple[str, str]]) -> list[tuple[str, str]]:
    more = [(f"{frame.height - MOST_LINES:,} more", "in the Parquet tables")] * (frame.height > MOST_LINES)
    return [describe(row) for row in frame.head(MOST_LINES).iter_rows(named=True)] + more


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _estimate(row: Row, name: str, style: str, factor: float = 1) -> str:
    value, low, high = (row[name + end] for end in ("", "_low", "_high"))
    return f"{factor * value:{style}}" + ("" if high is None else f" [{factor * low:{style}}, {factor * high:{style}}]")


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))


def _verdict_line(row: Row) -> tuple[str, str]:
    parts = []
    if row["ratio"] is not None:
        p = "" if row["p_corrected"] is None else f", corrected p = {row['p_corrected']:.2g}"
        ratio = _estimate(row, "ratio", ".2f") + " [too few spikes for an interval]" * (row["ratio_high"] is None)
        parts.append(f"Spikes: {ratio} times the baseline's over {_count(row['pairs'], 'pair')}{p}.")
    elif row["rate"] is not None:
        parts.append(f"Spikes: {1000 * row['rate']:.1f} per 1,000 steps against none.")
    parts.append(f"Diverged: {row['diverged']} against {row['diverged_baseline']} of {row['seeds']}.")
    for name, words, style in (
        ("loss", "Loss", ".4g"),
        ("grad_norm_variance", "Gradient-norm variance", ".3g"),
        ("moment_ratio_8", "m₈/g₈", ".3g"),
    ):
        if row[name] is not None:
            parts.append(f"{words}: {row[name]:{style}} against {row[name + '_baseline']:{style}}.")
    for bound in ("lower", "upper", "margin"):
        rates = [row[f"{bound}_violation_rate{side}"] for side in ("", "_baseline")]
        if None not in rates and max(rates) > 0.005:
            parts.append(
                f"Steps past the {bound}{' bound' * (bound != 'margin')}: {rates[0]:.0%} against {rates[1]:.0%}."
            )
    if row["verdict"] in ("too few seeds", "no detectable effect") and (row["seeds_needed"] or 0) > row["pairs"]:
        parts.append(f"To find a {1 - WORTH_FINDING:.0%} cut would take about {row['seeds_needed']:,} seeds.")
    return _joined(row["arm"], row["context"]), f"{row['verdict']}, since {row['reason']}.\n{' '.join(parts)}"


def _verdicts(verdicts: pl.DataFrame) -> Section:
    what = "gradient" if verdicts["signal"][0] == "grad_norm" else "loss"
    note = (
        f"Spikes are {what} spikes by the sigma detector. Means are over the pairs in which neither run diverged."
        " Loss is the validation loss, or the last training loss where there is none."
    )
    return Section(
        f"each arm against {verdicts['baseline'][0]}, paired by seed", _lines(verdicts, _verdict_line), [note]
    )


def _rate_line(row: Row) -> tuple[str, str]:
    rate = "no rate, since no run is longer than the window"
    if row["rate"] is not None:
        rate = f"{_estimate(row, 'rate', '.1f', 1000)} over {_count(row['seeds'], 'seed')}"
    loss = (
        "no validation loss"
        if row["valid_loss"] is None
        else f"validation loss {row['valid_loss']:.4g}".replace("nan", "not finite")
    )
    return row["setting"], f"{rate}; {row['diverged']} of {row['trials']} diverged; {loss}"


def _rates(rates: pl.DataFrame) -> Section:
    signal = "grad_norm" if rates.filter(signal="grad_norm")["rate"].count() else rates["signal"][-1]
    shown, what = rates.filter(signal=signal, detector="sigma"), "gradient" if signal == "grad_norm" else "loss"
    notes = ["Runs that diverge look calm: a lower rate means nothing where some did."] * bool(shown["diverged"].sum())
    title = f"{what} spikes per 1,000 steps, at 7σ of the previous {shown['window'][0]} steps"
    return Section(title, _lines(shown, _rate_line), notes)


def _learning_rates(losses: pl.DataFrame) -> Section:
    best = losses.group_by("context", "arm", maintain_order=True).agg(pl.all().sort_by("loss").first(), rates=pl.len())

    def describe(row: Row) -> tuple[str, str]:
        return _joined(
            row["arm"], row["context"]
        ), f"{row['sensitivity']:.3g} over {row['rates']} rates; lowest loss {row['loss']:.4g}, at {row['lr']:g}"

    note = (
        "The mean loss over learning rates, less the lowest: less is better. A run counts as no worse than its start."
    )
    return Section("sensitivity to the learning rate", _lines(best, describe), [note])


def _exponents(fits: pl.DataFrame) -> Section:
    several = fits["source"].n_unique() > 1

    def describe(row: Row) -> tuple[str, str]:
        name = _joined(row["source"] * several, f"{row['method']}, d={row['d']:g}, p={row['p']:g}")
        if row["slope"] is None:
            return name, row["verdict"]
        theory = "" if row["theory_slope"] is None else f" against {row['theory_slope']:.2f} in theory"
        return name, f"{_estimate(row, 'slope', '.2f')}{theory}: {row['verdict']}" + " *" * row["widened"]

    notes = ["ε holds on the span of the basis only, and not for every real activation."]
    if fits["widened"].any():
        notes.append("* Fitted partly outside 32 ≤ N ≤ M/12, for lack of points inside, so the slope may be biased.")
    if "too few points" in fits["verdict"]:
        notes.append("A slope needs a ladder of N below M/4, such as n = { geomspace = [32, 256, 5] }.")
    return Section("the slope of ln ε against ln N, where sampling gives −0.50", _lines(fits, describe), notes)


def _compression(points: pl.DataFrame) -> Section:
    several, narrow = points["source"].n_unique() > 1, points.filter(pl.col("ratio") < 1)

    def describe(row: Row) -> tuple[str, str]:
        against = (
            "with no dense model to compare" if row["reference"] is None else f"against {row['reference']:.4g} dense"
        )
        gains = f"{row['bandwidth_gain']:.2f} times fewer activation bytes, {row['speedup']:.2f} times as fast"
        text = f"{row['metric']} {_estimate(row, 'quality', '.4g')} {against}; {gains}" + ": reached" * bool(
            row["reached"]
        )
        return _joined(row["source"] * several, row["method"], f"ratio={row['ratio']:g}"), text

    reached = narrow["reached"].sum()
    outcome = f"reached by {reached} of {narrow.height} settings" if reached else "not reached"
    notes = [
        f"Matched: a mean within {MATCHED:.0%} of the dense perplexity, or {100 * MATCHED:g} point of its accuracy."
    ]
    if narrow["reference"].has_nulls():
        outcome = outcome if reached else "not shown"
        notes.append("Fine-tuning improves the dense model too. Add ratio = 1 to the grid to compare with that.")
    return Section(f"{GOAL} times lower bandwidth at matched quality was {outcome}", _lines(narrow, describe), notes)


def _generalization(settings: pl.DataFrame) -> Section:
    def describe(row: Row) -> tuple[str, str]:
        distance = f"train against test {_estimate(row, 'distance', '.3f')} (chance gives {row['distance_floor']:.3f})"
        calibration = f"feature calibration {row['calibration']:.3f} (chance {row['calibration_floor']:.3f})"
        mark = " †" * (row["train_error"] > INTERPOLATES)
        errors = f"training error {row['train_error']:.1%}{mark}, test error {row['test_error']:.1%}"
        return row["setting"], f"{distance}; {calibration}; {errors}"

    notes = [
        "Total variation: of (label, prediction) between train and test,"
        " and on test data between (class, prediction) and (class, label)."
    ]
    if (settings["train_error"] > INTERPOLATES).any():
        notes.append("† Does not fit its training set, which the conjecture assumes.")
    return Section("distributional generalization", _lines(settings, describe), notes)


def _best(best: pl.DataFrame) -> Section:
    row, notes = best.row(0, named=True), []
    if row["edges"]:
        notes.append(f"It lies at the edge of the grid in {' and '.join(row['edges'])}: a better one may lie beyond.")
    if row["seeds"] == 1:
        notes.append("With one seed, it may be best by chance.")
    elif row["rivals"]:
        notes.append(
            f"Its interval overlaps that of {_count(row['rivals'], 'other setting')}, so it may be best by chance."
        )
    line = row["setting"], f"{_estimate(row, 'mean', '.4g')} over {_count(row['seeds'], 'seed')}"
    return Section(f"the setting with the {'highest' if row['maximize'] else 'lowest'} {row['metric']}", [line], notes)


def _means(study: Study, stage: str) -> Section:
    means, best = study.of(stage, "means"), study.of(stage, "best")
    shown = means.filter(metric=(best if best.height else means)["metric"][0])
    shown = shown.sort(
        "mean", descending=bool(best.height and best["maximize"][0]), nulls_last=True, maintain_order=True
    )

    def describe(row: Row) -> tuple[str, str]:
        mean = "" if row["mean"] is None else f"{_estimate(row, 'mean', '.4g')} over {_count(row['seeds'], 'seed')}"
        left_out = {"missing or not finite": row["broken"], "stopped early": row["stopped"]}
        return row["setting"], _joined(mean, *(f"{count} {why}" for why, count in left_out.items() if count))

    notes = [] if best.height else ["To name the best setting, give --minimize or --maximize and a column."]
    return Section(f"the mean of {shown['metric'][0]}", _lines(shown, describe), notes)


_DESCRIBED = {
    "verdicts": _verdicts,
    "spike_rates": _rates,
    "learning_rates": _learning_rates,
    "exponents": _exponents,
    "compression": _compression,
    "generalization": _generalization,
    "best": _best,
}


def sections(study: Study) -> Iterator[tuple[str, str, Section]]:
    """With the stage and the name of the table. Intervals in brackets are 95%."""
    for stage in dict.fromkeys(
        stage
        for name in ("cost", "spikes", "exponents")
        if name in study.tables
        for stage in study.tables[name]["stage"]
    ):
        for name, describe in _DESCRIBED.items():
            if (frame := study.of(stage, name)).height:
                yield stage, name, describe(frame)
        special = any(study.of(stage, name).height for name in ("verdicts", "exponents", "compression"))
        if (
            study.of(stage, "means").height
            and not special
            and (study.of(stage, "best").height or not study.of(stage, "spikes").height)
        ):
            yield stage, "means", _means(study, stage)
    if "cost" in study.tables:
        lines = _lines(
            study.tables["cost"],
            lambda row: (row["stage"], f"{row['cpu_hours']:,.3f} CPU-hours and {row['gpu_hours']:,.3f} GPU-hours"),
        )
        yield "", "cost", Section("Cost", lines, ["Of finished trials only, without start-up and failed attempts."])
