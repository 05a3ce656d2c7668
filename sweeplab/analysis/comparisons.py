"""Each arm against the baseline: paired by seed, and never pooled across the other varied parameters.

`trials` has a row for each trial, with the columns of `settings.design` and of `runs.run_facts`, and valid_loss
and penalty_gradient_share. `rates` are those of `spikes.spike_rates`.
"""

import math
from collections.abc import Iterator
from typing import Any

import polars as pl
from scipy import stats

from sweeplab.analysis.paired import FEWEST_PAIRS, LEVEL, Values, divergence_test, permutation_p, ratio_of_means
from sweeplab.analysis.runs import BOUNDS, MOMENT

NEGLIGIBLE_SHARE = 1e-3  # Of the task's gradient.
WORSE_LOSS = 0.05  # An arm whose loss is higher by this share cannot win, significant or not.
RESCALED = 1.1  # In RMS, either way.
TRIMMED = 0.98  # Of the baseline's m₈/g₈.
AVERAGED = ("loss", "grad_norm_variance", "activation_rms", MOMENT, *(f"{bound}_violation_rate" for bound in BOUNDS))


def _with_loss(trials: pl.DataFrame) -> pl.DataFrame:
    """The validation loss where there is one, and otherwise the last training loss."""
    return trials.with_columns(loss="valid_loss" if trials["valid_loss"].count() else "final_loss")


def _pairs(trials: pl.DataFrame, baseline: str) -> Iterator[tuple[dict[str, str], pl.DataFrame]]:
    """Columns of the baseline's trial end in _baseline."""
    keys = ["context", "replicate"]
    distinct = trials.filter(trials[["arm", *keys]].is_unique())
    both = distinct.filter(pl.col("arm") != baseline).join(
        distinct.filter(arm=baseline), on=keys, suffix="_baseline", maintain_order="left"
    )
    for (context, arm), pairs in both.partition_by("context", "arm", as_dict=True).items():
        yield {"context": context, "arm": arm, "baseline": baseline}, pairs


def _sound(pairs: pl.DataFrame, column: str) -> tuple[Values, Values]:
    """Where both runs have a value and neither diverged, since broken runs look calm."""
    names = [column, f"{column}_baseline"]
    kept = pairs.filter(pl.all_horizontal(pl.col(names).is_finite()), ~pl.col("diverged"), ~pl.col("diverged_baseline"))
    return kept[names[0]].to_numpy(), kept[names[1]].to_numpy()


def _corrected(p_values: list[float | None]) -> list[float | None]:
    """By Benjamini and Hochberg, over the tests that could be made."""
    made = [p for p in p_values if p is not None]
    adjusted = iter(stats.false_discovery_control(made).tolist() if made else ())
    return [None if p is None else next(adjusted) for p in p_values]


def _mean(values: Values) -> float | None:
    return float(values.mean()) if len(values) else None


def _spike_row(pairs: pl.DataFrame) -> dict[str, Any]:
    arm, baseline = _sound(pairs, "rate")
    rates = {"pairs": len(arm), "rate": _mean(arm), "rate_baseline": _mean(baseline)}
    return rates | ratio_of_means(arm, baseline)._asdict() | {"p_value": permutation_p(arm, baseline)}


def _arm_row(pairs: pl.DataFrame) -> dict[str, Any]:
    sides = ("", "_baseline")
    times = [pairs.select(pl.coalesce(f"diverged_step{s}", f"last_step{s}")).to_series().to_numpy() for s in sides]
    p_divergence, outlasts = divergence_test(times, [pairs[f"diverged{side}"].to_numpy() for side in sides])
    averages = {
        f"{name}{side}": _mean(values)
        for name in AVERAGED
        for side, values in zip(sides, _sound(pairs, name), strict=True)
    }
    return {
        "seeds": pairs.height,
        **{f"diverged{side}": pairs[f"diverged{side}"].sum() for side in sides},
        **averages,
        "penalty_gradient_share": pairs["penalty_gradient_share"].fill_nan(None).mean(),
        "outlasts": outlasts,
        "p_divergence": p_divergence,
        **dict.fromkeys(["p_loss", "p_loss_alone"], permutation_p(*_sound(pairs, "loss"))),
        "p_rms": permutation_p(*_sound(pairs, "activation_rms")),
    }


def _verdict(row: dict[str, Any], family: int) -> tuple[str, str]:
    """And its reason. `family` is the number of tests that were corrected together."""
    if (share := row["penalty_gradient_share"]) is not None and share < NEGLIGIBLE_SHARE and not row["diverged"]:
        return "inactive", f"its gradient is {share:.1g} of the task's"
    if row["seeds"] < FEWEST_PAIRS:
        return "too few seeds", f"a test takes at least {FEWEST_PAIRS} pairs"
    tests = [
        (row["p_divergence"], row["outlasts"] > 0, "it diverges less", "it diverges more"),
        (row["p_loss"], (row["loss"] or 0) < (row["loss_baseline"] or 0), "its loss is lower", "its loss is higher"),
        (row["p_corrected"], (row["rate"] or 0) < (row["rate_baseline"] or 0), "it spikes less", "it spikes more"),
    ]
    found = [(good, gain if good else harm) for p, good, gain, harm in tests if p is not None and p < LEVEL]
    if harms := [reason for good, reason in found if not good]:
        return "harms", " and ".join(harms)
    worse = row["loss"] is not None and row["loss"] > row["loss_baseline"] + WORSE_LOSS * abs(row["loss_baseline"])
    if found and (row["diverged"] or worse):
        return (
            "no detectable effect",
            f"{found[0][1]}, but {'some of its runs diverged' if row['diverged'] else 'its mean loss is higher'}",
        )
    if found:
        return "helps", " and ".join(reason for _, reason in found)
    if share is not None and (row["p_rms"] or 1) < LEVEL and row[MOMENT] is not None:
        growth = row["activation_rms"] / row["activation_rms_baseline"]
        if abs(math.log(growth)) > math.log(RESCALED) and row[MOMENT] > TRIMMED * row[f"{MOMENT}_baseline"]:
            return "only rescales activations", f"their RMS is {growth:.2f} times the baseline's, with tails no lighter"
    if row["pairs"] < FEWEST_PAIRS:
        return "too few seeds", f"only {row['pairs']} pairs have rates and did not diverge"
    if min(row["p_value"] or 1, row["p_loss_alone"] or 1) < LEVEL < family * 2.0 ** (1 - row["pairs"]):
        return (
            "too few seeds",
            f"to stand out among {family} tests takes {math.floor(math.log2(family / LEVEL)) + 2} pairs",
        )
    return "no detectable effect", "no test is significant"


def compare_arms(trials: pl.DataFrame, rates: pl.DataFrame, baseline: str) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A row for each arm, context, signal and detector; and one with the verdict for each arm and context.

    A verdict rests on three tests: of gradient spikes by `sigma` (loss spikes if there is no gradient norm), of
    the loss, and of divergence. All of those are corrected together. Each other signal and detector is a family
    of its own.
    """
    trials, signal = (
        _with_loss(trials),
        "grad_norm" if rates.filter(signal="grad_norm")["rate"].count() else rates["signal"][0],
    )
    arms, rows = [keys | _arm_row(pairs) for keys, pairs in _pairs(trials, baseline)], list[dict[str, Any]]()
    if not arms:
        return pl.DataFrame(), pl.DataFrame()
    for (name, detector), some in rates.partition_by("signal", "detector", as_dict=True).items():
        rated = trials.join(some["trial_id", "rate"], on="trial_id", how="left", maintain_order="left")
        own = [
            keys | {"signal": name, "detector": detector} | _spike_row(pairs) for keys, pairs in _pairs(rated, baseline)
        ]
        cells = [(row, "p_value", "p_corrected") for row in own]
        if decides := (name, detector) == (signal, "sigma"):
            cells += [(arm, test, test) for arm in arms for test in ("p_loss", "p_divergence")]
        raw: list[Any] = [row[test] for row, test, _ in cells]
        for (row, _, column), p in zip(cells, _corrected(raw), strict=True):
            row[column] = p
        for arm, row in zip(arms, own, strict=True) if decides else ():
            arm |= row
            arm["verdict"], arm["reason"] = _verdict(arm, sum(p is not None for p in raw))
        rows += own

    def frame(rows: list[dict[str, Any]]) -> pl.DataFrame:
        return pl.DataFrame(rows, infer_schema_length=None).cast({pl.Null: pl.Float64}).cast({"seeds_needed": pl.Int64})

    return frame(rows), frame(arms).drop("outlasts", "p_rms", "p_loss_alone")


def learning_rate_losses(trials: pl.DataFrame) -> pl.DataFrame:
    """The mean loss at each learning rate, where a run counts as no worse than its start. With `sensitivity`.

    That is the mean over learning rates, less the best of them (Wortsman et al., arXiv:2309.14322).
    """
    capped = pl.min_horizontal(pl.when(~pl.col("diverged")).then(pl.col("loss").fill_nan(None)), "first_loss")
    keys = ["context_without_lr", "arm"]
    losses = (
        _with_loss(trials)
        .drop_nulls("lr")
        .group_by(*keys, "lr", maintain_order=True)
        .agg(capped.mean().alias("loss"), seeds=pl.len(), diverged=pl.col("diverged").sum())
    )
    loss = pl.col("loss")
    # Only arms that have every rate can be compared.
    whole = losses.drop_nulls("loss").filter(pl.len().over(keys) == pl.col("lr").n_unique().over(keys[0]))
    return whole.with_columns(sensitivity=(loss.mean() - loss.min()).over(keys)).rename({keys[0]: "context"})
