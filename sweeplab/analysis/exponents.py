"""The ε-exponent: the slope of ln ε against ln N, beside the theory's and that of sampling."""

import math
from typing import Any

import polars as pl
from scipy import stats

KEYS = ("source", "method", "d", "p")
SAMPLING_SLOPE = -0.5
EXACT_BELOW = 1e-6
SMALLEST_N = 32
ENOUGH_SIZES = 4  # With fewer values of N in the preferred range, the range is widened.
FEWEST_SIZES = 3

_FITS = pl.Schema(
    {
        **dict.fromkeys(["slope", "slope_low", "slope_high", "theory_slope"], pl.Float64()),
        **dict.fromkeys(["alpha", "alpha_low", "alpha_high", "intercept", "r_squared"], pl.Float64()),
        **dict.fromkeys(["points", "n_min", "n_max"], pl.Int64()),
        "widened": pl.Boolean(),
        "verdict": pl.String(),
    }
)


def theory_slope(d: float, p: float) -> float | None:
    """From N ∝ ε^(−2(d−1)/(d+2p)), by Li, Lin and Woodruff."""
    return -(d + 2 * p) / (2 * (d - 1)) if d > 1 else None


def choose_points(sketches: pl.DataFrame) -> pl.DataFrame:
    """Adds `left_out`: why a point stays out of the regression, or null. Needs KEYS, n, m and epsilon."""
    n, m, epsilon = pl.col("n"), pl.col("m").fill_null(math.inf), pl.col("epsilon")
    unusable = (
        pl.when(~(epsilon.is_finite() & (epsilon >= 0) & n.is_finite() & (n > 0)).fill_null(False))
        .then(pl.lit("no usable ε or N"))
        .when((epsilon < EXACT_BELOW) & (n < m))
        .then(pl.lit("exact"))
        .when(n >= m / 4)
        .then(pl.lit("N ≥ M/4, where rows run out"))
    )
    outside = pl.when(n < SMALLEST_N).then(pl.lit(f"N < {SMALLEST_N}")).when(n > m / 12).then(pl.lit("N > M/12"))
    points = sketches.with_columns(left_out=unusable, outside=outside)
    preferred = n.filter(pl.col("left_out").is_null() & pl.col("outside").is_null())
    strict = preferred.n_unique().over(KEYS) >= ENOUGH_SIZES
    left_out = pl.coalesce("left_out", pl.when(strict).then("outside"))
    return points.with_columns(left_out=left_out, widened=left_out.is_null() & pl.col("outside").is_not_null()).drop(
        "outside"
    )


def _verdict(low: float, high: float, theory: float | None) -> str:
    if high >= SAMPLING_SLOPE:
        return "no better than sampling"
    # The theory is an upper bound on N, so a steeper slope meets it too.
    return "meets the theory" if theory is not None and low <= theory else "beats sampling only"


def _between_seeds(used: pl.DataFrame) -> float:
    """The interval's reach by the spread of the seeds' own slopes, which a common line's residuals understate."""
    x, y = pl.col("n").log(), pl.col("epsilon").log()
    ladders = (
        used.group_by("replicate").agg(slope=pl.cov(x, y) / x.var(), sizes=x.n_unique())
        if "replicate" in used
        else None
    )
    slopes = [] if ladders is None else ladders.filter(pl.col("sizes") >= FEWEST_SIZES)["slope"].to_list()
    return float(stats.t.ppf(0.975, len(slopes) - 1) * stats.sem(slopes)) if len(slopes) > 2 else 0


def _fit(points: pl.DataFrame, d: float, p: float) -> dict[str, Any]:
    theory, used = theory_slope(d, p), points.filter(pl.col("left_out").is_null())
    used = used.unique(["n", "epsilon"], maintain_order=True)  # A method that ignores its seed has no replicates.
    if p % 2 == 0 and (points["left_out"] == "exact").any():
        return {"theory_slope": theory, "points": 0, "verdict": "exact"}
    if used["n"].n_unique() < FEWEST_SIZES:
        return {"theory_slope": theory, "points": used.height, "verdict": "too few points"}
    line = stats.linregress(used["n"].log().to_numpy(), used["epsilon"].log().to_numpy())
    reach = 0 if math.isnan(line.stderr) else stats.t.ppf(0.975, used.height - 2) * line.stderr
    reach = max(reach, _between_seeds(used))
    slope, low, high = line.slope, line.slope - reach, line.slope + reach
    alphas = {name: -1 / each if each < 0 else None for name, each in [("", slope), ("_low", low), ("_high", high)]}
    return {
        "slope": slope,
        "slope_low": low,
        "slope_high": high,
        "theory_slope": theory,
        **{f"alpha{name}": alpha for name, alpha in alphas.items()},
        "intercept": line.intercept,
        "r_squared": line.rvalue**2,
        "points": used.height,
        "n_min": int(min(used["n"])),
        "n_max": int(max(used["n"])),
        "widened": used["widened"].any(),
        "verdict": _verdict(low, high, theory),
    }


def fit_exponents(points: pl.DataFrame) -> pl.DataFrame:
    """A row for each source, method, d and p of `choose_points`, with 95% intervals. Seeds are replicates."""
    groups = points.sort(KEYS).partition_by(KEYS, as_dict=True)
    keys = pl.DataFrame(list(groups), schema=points.select(KEYS).schema, orient="row")
    return keys.hstack(pl.DataFrame([_fit(group, d, p) for (_, _, d, p), group in groups.items()], schema=_FITS))
