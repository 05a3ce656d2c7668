import numpy as np
import polars as pl
import pytest

from sweeplab.analysis.comparisons import AVERAGED, compare_arms, learning_rate_losses
from sweeplab.analysis.paired import permutation_p, ratio_of_means
from sweeplab.analysis.settings import design


def arm(name, rate, random, lr=0.1, **changes):
    seeds = len(rate)
    fixed = dict.fromkeys(AVERAGED[1:], 1.0) | {
        "diverged": False,
        "last_step": 600.0,
        "first_loss": 5.0,
        "final_loss": 2.0,
    }
    unknown = {
        name: pl.Series([None] * seeds, dtype=pl.Float64) for name in ("diverged_step", "penalty_gradient_share")
    }
    own = {"trial_id": [f"{name}-{lr}-{seed}" for seed in range(seeds)], "arm": name, "seed": range(seeds), "lr": lr}
    return pl.DataFrame(fixed | unknown | own | {"rate": rate, "valid_loss": random.normal(2, 0.01, seeds)} | changes)


def designed(*arms):
    rows = pl.concat(arms, how="vertical_relaxed")
    return design(rows, ["arm", "seed", "lr"], "stage").hstack(rows.drop("trial_id", "arm", "lr"))


def verdicts(*arms):
    trials = designed(*arms)
    rates = trials.select("trial_id", "rate", signal=pl.lit("grad_norm"), detector=pl.lit("sigma"))
    return compare_arms(trials.drop("rate"), rates, "baseline")[1]


def bursty(random, shape, mean=6.0):
    """Counts whose variance is three times their mean, as spikes per step."""
    return random.poisson(random.gamma(3, mean / 3, shape)) / 550


@pytest.mark.parametrize(
    ("verdict", "factor", "changes"),
    [
        ("helps", 0.2, {}),
        ("harms", 5, {}),
        ("harms", 0, {"valid_loss": 3.0}),
        ("harms", 0, {"diverged": True, "diverged_step": 50.0}),
        ("no detectable effect", 0.2, {"diverged": [True] + [False] * 11}),
        ("no detectable effect", 0.2, {"valid_loss": [9.0] + [1.99] * 11}),
        ("no detectable effect", 1, {}),
        ("inactive", 0.2, {"penalty_gradient_share": 1e-7}),
        ("only rescales activations", 1, {"penalty_gradient_share": 0.1, "activation_rms": 2.0}),
    ],
)
def test_verdicts_and_that_a_broken_arm_never_wins(verdict, factor, changes):
    random = np.random.default_rng(0)
    rate = bursty(random, 12, 20)
    found = verdicts(
        arm("baseline", rate, random),
        arm("other", factor * rate + bursty(random, 12, 0.1) * (factor > 0), random, **changes),
    )
    assert found["verdict"].item() == verdict, found["reason"].item()


def test_too_few_seeds_says_how_many_it_takes():
    random = np.random.default_rng(0)
    rate = bursty(random, 6, 20)
    for seeds, reason in ((5, "at least 6 pairs"), (6, "takes 7 pairs")):
        row = verdicts(arm("baseline", rate[:seeds], random), arm("other", rate[:seeds] / 5, random)).row(0, named=True)
        assert row["verdict"] == "too few seeds" and reason in row["reason"]


def test_arms_are_paired_by_seed_and_never_pooled_across_learning_rates():
    random = np.random.default_rng(0)
    rate = random.lognormal(0, 2, 10)
    arms = [
        arm(name, factor * rate, random, lr).reverse() for name, lr, factor in [("other", 1, 0.9), ("other", 2, 1.1)]
    ]
    found = verdicts(arm("baseline", rate, random, 1), arm("baseline", rate, random, 2), *arms)
    assert found["context", "verdict"].rows() == [("lr=1", "helps"), ("lr=2", "harms")]
    assert found["ratio"].to_list() == pytest.approx([0.9, 1.1])


@pytest.mark.parametrize("seeds", [6, 10, 30])
@pytest.mark.parametrize("true_ratio", [1, 0.6])
def test_intervals_cover_with_overdispersed_counts(seeds, true_ratio):
    random = np.random.default_rng(seeds)
    found = [ratio_of_means(bursty(random, seeds, 6 * true_ratio), bursty(random, seeds)) for _ in range(1000)]
    assert np.mean([low is None or low < true_ratio < high for _, low, high, _ in found]) >= 0.93
    assert np.mean([each.ratio_low is None for each in found]) < 0.01


def test_without_an_effect_false_positives_stay_within_five_percent():
    random, runs = np.random.default_rng(0), 300
    allowed = 0.05 + 2 * np.sqrt(0.05 * 0.95 / runs)
    assert np.mean([(permutation_p(*bursty(random, (2, 6))) or 1) < 0.05 for _ in range(runs)]) <= allowed
    found = (
        verdicts(*(arm(name, bursty(random, 9), random) for name in ("baseline", "a", "b"))) for _ in range(runs // 2)
    )
    assert np.mean([each["verdict"].is_in(["helps", "harms"]).any() for each in found]) <= allowed


def test_learning_rate_sensitivity():
    random = np.random.default_rng(0)
    arms = [
        arm("baseline", [0.0], random, lr, valid_loss=loss)
        for lr, loss in [(1, 3.0), (2, 2.0), (4, 265.0), (8, np.nan)]
    ]
    assert learning_rate_losses(designed(*arms))["sensitivity"].to_list() == [(3 + 2 + 5 + 5) / 4 - 2] * 4
