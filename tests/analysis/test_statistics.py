import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from sweeplab.analysis.compression import frontier
from sweeplab.analysis.exponents import choose_points, fit_exponents
from sweeplab.analysis.generalization import generalization, total_variation
from sweeplab.analysis.runs import run_facts
from sweeplab.analysis.spikes import mark_spikes, rates_by_setting, spike_rates


def run(values, trial="t"):
    return pl.DataFrame({"trial_id": trial, "step": range(len(values)), "loss": values})


def counts(steps, window):
    return {row["detector"]: row["spikes"] for row in spike_rates(steps, window).iter_rows(named=True)}


@given(st.integers(0, 10**6), st.integers(2, 45), st.sampled_from([1, 1e6, 1e12, 1e30]))
def test_detectors_equal_their_definitions(seed, window, outlier):
    random = np.random.default_rng(seed)
    runs = {name: 3 + random.standard_cauchy(random.integers(1, 200)) for name in "abc"}
    runs["a"][len(runs["a"]) // 4] *= outlier
    steps = pl.concat(run(values, name) for name, values in runs.items()).sample(fraction=1, shuffle=True, seed=seed)
    marks = mark_spikes(steps, "loss", window)
    for name, values in runs.items():
        sigma, mad = [None] * min(window, len(values)), [None] * min(window, len(values))
        for step in range(window, len(values)):
            before = values[step - window : step]
            sigma.append(abs(values[step] - before.mean()) >= 7 * before.std(ddof=1))
            if (step - window) % max(1, window // 10) == 0:
                median, spread = np.median(before), stats.median_abs_deviation(before, scale="normal")
            mad.append(abs(values[step] - median) >= 7 * spread)
        assert marks.filter(trial_id=name)["sigma"].to_list() == sigma
        assert marks.filter(trial_id=name)["mad"].to_list() == mad


def test_a_large_spike_hides_later_ones_from_sigma_only():
    values = np.random.default_rng(0).normal(size=400)
    values[200], values[210:290:10] = 1000, 30
    assert counts(run(values), 100) == {"sigma": 1, "mad": 9}


def test_a_constant_run_has_no_spike_and_a_short_one_no_rate():
    assert counts(run([0.1] * 200), 20) == {"sigma": 0, "mad": 0}
    short = spike_rates(pl.concat([run([1.0] * 20), run([np.nan] * 50, "broken")]), 20)
    assert short["eligible_steps"].to_list() == [0] * 4 and short["rate"].is_null().all()


def test_divergence_includes_a_finite_blow_up():
    falling = np.linspace(5, 2, 100)
    runs = [run(falling, "fine"), run([*falling, np.inf], "infinite"), run([*falling, *[265] * 20], "blown up")]
    runs += [run([5.0, 1e4, *[265] * 99], "at once"), run([*falling[:50], np.nan, None, *falling[50:]], "gaps")]
    facts = run_facts(pl.concat(runs).reverse(), 20)
    assert dict(facts["trial_id", "diverged_step"].rows()) == {
        "fine": None,
        "gaps": None,
        "infinite": 99,
        "blown up": 99,
        "at once": 0,
    }
    assert facts["diverged"].equals(facts["diverged_step"].is_not_null(), check_names=False)


def test_the_interval_takes_the_seed_as_its_unit():
    rates = [0.01, 0.02, 0.015, 0.03]
    fixed = {"setting": "a", "signal": "loss", "detector": "mad", "window": 50, "valid_loss": 2.0}
    trials = pl.DataFrame(fixed | {"rate": [*rates, None], "diverged": [False] * 4 + [True]})
    row = rates_by_setting(trials).row(0, named=True)
    assert (row["trials"], row["seeds"], row["diverged"]) == (5, 4, 1)
    assert (row["rate_low"], row["rate_high"]) == pytest.approx(stats.ttest_1samp(rates, 0).confidence_interval())


def fitted(n, epsilon, p=1.0, m=3072.0):
    sketches = pl.DataFrame({"source": "s", "method": "x", "d": 4, "p": p, "n": n, "m": m, "epsilon": epsilon})
    points = choose_points(sketches)
    return fit_exponents(points).row(0, named=True), points["left_out"].to_list()


@pytest.mark.parametrize(
    ("slope", "verdict"),
    [(-1.3, "meets the theory"), (-0.75, "beats sampling only"), (-0.45, "no better than sampling")],
)
def test_a_known_slope_is_recovered(slope, verdict):
    n = np.tile([32, 64, 128, 256], 3)
    epsilon = 2 * n**slope * np.random.default_rng(0).lognormal(0, 0.02, len(n))
    fit, _ = fitted(n, epsilon)
    assert fit["slope"] == pytest.approx(np.polyfit(np.log(n), np.log(epsilon), 1)[0])
    assert fit["slope_low"] < slope < fit["slope_high"]
    assert (fit["alpha"], fit["theory_slope"], fit["verdict"]) == (-1 / fit["slope"], -1, verdict)


def test_points_outside_the_range_are_left_out_with_their_reason():
    n = np.array([16, 32, 64, 128, 256, 512, 768, 100])
    fit, reasons = fitted(n, [9.0, *1 / n[1:5], 1e-4, 1e-5, np.nan])
    assert fit["slope"] == pytest.approx(-1) and not fit["widened"]
    assert reasons == ["N < 32", *[None] * 4, "N > M/12", "N ≥ M/4, where rows run out", "no usable ε or N"]


def test_a_narrow_layer_widens_the_range_and_says_so():
    n = np.array([8, 16, 32, 48, 96])
    fit, _ = fitted(n, 1 / n, m=192.0)
    assert (fit["points"], fit["widened"]) == (3, True)


def test_no_slope_is_fitted_to_two_ratios_or_to_an_exact_sketch():
    for fit, verdict in [
        (fitted([768, 1536], [0.01, 0.001])[0], "too few points"),
        (fitted([32, 64, 128, 256], [0.3, 0.05, 1e-3, 1e-15], p=2.0)[0], "exact"),
        (fitted([64, 3072], [0.1, 0.0], p=2.0)[0], "too few points"),
    ]:
        assert (fit["slope"], fit["verdict"]) == (None, verdict)


@pytest.mark.parametrize("spread_of_slopes", [0, 0.1])
def test_the_slopes_interval_covers(spread_of_slopes):
    random, n, seeds = np.random.default_rng(0), np.array([32, 54, 91, 152, 256]), 4
    slopes = -1 + spread_of_slopes * random.standard_normal((300, seeds, 1))
    epsilon = (n / 90.0) ** slopes * random.lognormal(0, 0.05, (300, seeds, len(n)))
    source, seed, rung = (index.ravel() for index in np.indices(epsilon.shape))
    columns = {"source": source, "replicate": seed, "n": n[rung], "epsilon": epsilon.ravel()}
    fits = fit_exponents(choose_points(pl.DataFrame(columns | {"method": "x", "d": 4, "p": 1, "m": 3072})))
    assert ((fits["slope_low"] < -1) & (fits["slope_high"] > -1)).mean() >= 0.93


def test_seeds_that_a_method_ignores_do_not_narrow_its_interval():
    n, epsilon = [32, 64, 128, 256], [0.03, 0.017, 0.007, 0.004]
    assert fitted(n * 5, epsilon * 5)[0] == fitted(n, epsilon)[0]


def test_the_sampling_floor():
    counts = np.random.default_rng(1).multinomial(2000, np.full(100, 0.01), 2)
    distance, floor, high = total_variation(*counts)
    assert floor == pytest.approx(0.125, abs=0.005) and 0.1 < distance < high


def test_generalization_by_hand():
    cells = [
        ("train", 0, 0, 0, 70),
        ("train", 0, 1, 1, 30),
        ("test", 0, 0, 0, 50),
        ("test", 0, 0, 1, 20),
        ("test", 0, 1, 0, 30),
    ]
    counts = pl.DataFrame(cells, ["split", "feature", "label", "prediction", "count"], orient="row")
    row = generalization(counts.with_columns(trial_id=pl.lit("t"))).row(0, named=True)
    assert [row[name] for name in ("train_error", "test_error", "distance", "calibration")] == pytest.approx(
        [0, 0.5, 0.5, 0.1]
    )


def test_a_tuned_model_must_match_a_dense_one_that_was_tuned_too():
    ratio, fixed = np.array([1, 0.8, 0.5, 0.25]), {"source": "s", "method": "m", "dense_perplexity": 50.0}
    sizes = {
        "activation_bytes": 100 * ratio,
        "dense_activation_bytes": 100,
        "inference_seconds": 1,
        "dense_inference_seconds": 1,
    }
    rows = pl.DataFrame(fixed | sizes | {"ratio": ratio, "perplexity": [30, 30, 30.2, 40.0]}, strict=False)
    assert frontier(rows)["reached"].to_list() == [False, False, True, True]
    tuned = rows.with_columns(untuned_perplexity=60.0)
    assert frontier(tuned)["reached"].to_list() == [False, False, True, False]
    assert frontier(tuned[1:])["reached"].to_list() == [False, None, None]
