import csv
import math
import runpy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import hyp2f1

from sweeplab.core import Sketch, Sketcher, fit_sketch
from sweeplab.core.sketch import greedy, position
from sweeplab.core.sketch.fit import BASELINES, METHODS
from sweeplab.core.sketch.kernel import kernel


def random_basis(m, d, seed=0):
    random = np.random.default_rng(seed)
    return random.standard_normal((m, d)) * random.lognormal(size=(m, 1))


def worst_error(basis, sketch, directions):
    powers = np.abs(basis @ directions.T) ** sketch.p
    return np.abs(sketch.weights @ powers[sketch.indices] / powers.sum(0) - 1).max()


def circle(count):
    angles = np.arange(count) * math.pi / count
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


@pytest.mark.parametrize("p", [1, 1.1, 1.5, 2, 3, 4, 5, 6])
def test_kernel_is_the_hypergeometric_function(p):
    cosines = np.linspace(-1, 1, 1001)
    expected = hyp2f1(-p / 2, -p / 2, 0.5, cosines**2) / hyp2f1(-p / 2, -p / 2, 0.5, 1)
    np.testing.assert_allclose(kernel(torch.tensor(cosines), p), expected, atol=1e-10)


@pytest.mark.parametrize(("d", "p"), [(4, 2), (8, 2), (16, 2), (4, 4), (3, 6)])
def test_even_p_is_exact_with_a_row_for_each_monomial(d, p):
    basis, n = random_basis(800, d), math.comb(d + p - 1, p)
    sketch = fit_sketch(basis, p, n)
    assert len(sketch.indices) <= n
    assert worst_error(basis, sketch, random_basis(500, d, seed=1)) < 1e-10
    assert sketch.epsilon < 1e-10


@pytest.mark.parametrize("n", [3, 8, 21, 32])
def test_on_the_circle_minimax_nears_the_known_optimum_and_never_claims_to_beat_it(n):
    assert 0.999 <= fit_sketch(circle(2048), 1, n).epsilon / math.tan(math.pi / (4 * n)) ** 2 < 1.1


@pytest.mark.parametrize("method", ["greedy", "leverage"])
@pytest.mark.parametrize("p", [1, 1.5, 2, 3, 5])
def test_epsilon_equals_an_exhaustive_search_in_the_plane(p, method):
    basis = random_basis(200, 2)
    sketch = fit_sketch(basis, p, 2 if p == 2 else 6, method)
    assert sketch.epsilon == pytest.approx(worst_error(basis, sketch, circle(50_000)), rel=2e-3)


@given(
    st.integers(1, 5), st.integers(0, 30), st.sampled_from([1, 2, 2.5, 3, 4]), st.sampled_from(["greedy", *BASELINES])
)
def test_a_sketch_is_well_formed_despite_zero_and_repeated_rows(d, spare, p, method):
    rows = random_basis(20, d, seed=spare)
    basis = np.vstack([rows, np.zeros((5, d)), rows[:10], -2 * rows[:5]])
    sketch = fit_sketch(basis, p, d + spare, method, refit=spare % 2)
    assert 0 < len(sketch.indices) <= d + spare
    assert (np.diff(sketch.indices) > 0).all() and basis[sketch.indices].any(axis=1).all()
    assert (sketch.weights > 0).all() and np.isfinite(sketch.weights).all()
    assert sketch.epsilon >= worst_error(basis, sketch, random_basis(200, d)) - 1e-6


def test_only_the_span_matters():
    basis = random_basis(300, 4)
    mixed = basis @ np.random.default_rng(1).standard_normal((4, 7)) * np.geomspace(1e-8, 1e8, 7)
    assert fit_sketch(mixed, 1, 20, "greedy").indices.tolist() == fit_sketch(basis, 1, 20, "greedy").indices.tolist()


def test_enough_rows_keep_everything():
    sketch = fit_sketch(random_basis(10, 3), 3, 50)
    assert (sketch.indices.tolist(), sketch.weights.tolist(), sketch.epsilon) == (list(range(10)), [1] * 10, 0)


def test_torch_gives_the_same_sketch_as_tensors():
    basis = random_basis(300, 4)
    ours, theirs = fit_sketch(torch.tensor(basis, requires_grad=True), 3, 20), fit_sketch(basis, 3, 20)
    torch.testing.assert_close(ours.indices, torch.tensor(theirs.indices))
    torch.testing.assert_close(ours.weights, torch.tensor(theirs.weights))


@pytest.mark.parametrize("method", ["uniform", "leverage", "lewis"])
def test_sampling_is_seeded_and_unbiased(method):
    basis, totals = random_basis(30, 3), np.zeros(30)
    sketcher = Sketcher(basis, 1)
    for seed in range(1500):
        sketch = sketcher.fit(12, method, seed=seed)
        assert len(sketch.indices) == 12
        totals[sketch.indices] += sketch.weights
    lengths = np.linalg.norm(basis, axis=1)
    assert totals @ lengths / 1500 == pytest.approx(lengths.sum(), rel=0.03)
    assert fit_sketch(basis, 1, 12, method, seed=seed).indices.tolist() == sketch.indices.tolist()


@pytest.mark.parametrize(
    ("basis", "p", "n", "method", "message"),
    [
        (np.full((5, 2), np.nan), 1, 3, "greedy", "NaN"),
        (np.zeros((5, 2)), 1, 3, "greedy", "no nonzero row"),
        (np.ones(5), 1, 3, "greedy", "matrix"),
        (np.eye(5), 0.5, 5, "greedy", "at least 1"),
        (np.eye(5), 1, 4, "greedy", "raise n"),
        (np.eye(5), 1, 5, "best", "minimax, greedy"),
    ],
)
def test_bad_arguments(basis, p, n, method, message):
    with pytest.raises(ValueError, match=message):
        fit_sketch(basis, p, n, method)


def test_greedy_matches_the_published_recipe_on_a_real_layer(data):
    basis, ratios = np.load(data / "bases" / "distilgpt2-l2.npy"), []
    for row in csv.DictReader((data / "bases" / "reference.csv").read_text().splitlines()):
        if row["p"] != "2" and row["n"] in ("32", "256"):
            epsilon = fit_sketch(basis[:, : int(row["d"])], int(row["p"]), int(row["n"]), "greedy").epsilon
            assert epsilon < float(row["sampling"])
            ratios.append(epsilon / float(row["published"]))
    assert np.exp(np.log(ratios).mean()) < 1.05


@pytest.mark.parametrize(("d", "p", "method"), [(16, 1, "greedy"), (16, 3, "leverage"), (8, 1.5, "minimax")])
def test_epsilon_agrees_with_an_independent_adversary(data, d, p, method):
    oracle = runpy.run_path(str(data.parent / "lp_oracle.py"))["distortion"]
    basis = np.load(data / "bases" / "resnet50-s3b2.npy")[:, :d]
    sketch = fit_sketch(basis, p, 64, method)
    assert sketch.epsilon == pytest.approx(oracle(basis, sketch.indices, sketch.weights, p), rel=0.05)


@pytest.mark.parametrize(("d", "p", "n"), [(4, 1, 32), (8, 3, 64)])
def test_on_a_real_layer_each_method_reaches_its_reference(data, d, p, n):
    rows = csv.DictReader((data / "bases" / "reference.csv").read_text().splitlines())
    reference = next(row for row in rows if (row["d"], row["p"], row["n"]) == (str(d), str(p), str(n)))
    sketcher = Sketcher(np.load(data / "bases" / "distilgpt2-l2.npy")[:, :d], p)
    assert sketcher.fit(n).epsilon < min(1.1 * float(reference["prototype"]), float(reference["published"]) / 1.25)
    for method in ("published", "published-adam"):
        assert 0.75 < sketcher.fit(n, method).epsilon / float(reference["published"]) < 1.15


@pytest.mark.parametrize("method", METHODS[:4])
@pytest.mark.parametrize(("d", "p", "n"), [(1, 1, 1), (3, 2, 4), (3, 7.5, 25)])
def test_the_fitted_methods_are_seeded_and_well_formed_on_awkward_bases(method, d, p, n):
    rows = random_basis(20, d)
    basis = np.vstack([rows, np.zeros((5, d)), rows[:10], 1e-9 * rows[:5]]) @ np.eye(d, d + 1)
    sketch = fit_sketch(basis, p, n, method, seed=1)
    assert 0 < len(sketch.indices) <= n and (np.diff(sketch.indices) > 0).all() and (sketch.weights > 0).all()
    assert 1 > sketch.epsilon >= worst_error(basis, sketch, random_basis(200, d + 1)) - 1e-6
    if d == 3 and p == 2:
        assert fit_sketch(basis, p, n, method, seed=1).weights.tolist() == sketch.weights.tolist()


@pytest.mark.parametrize("cached", [2**22, 0])
def test_a_ladder_gives_the_sketches_of_separate_fits(monkeypatch, cached):
    basis = random_basis(400, 5)
    best = fit_sketch(basis, 3, 90, "greedy").epsilon
    monkeypatch.setattr(greedy, "CACHED_ELEMENTS", cached)
    alone = {n: fit_sketch(basis, 3, n, "greedy") for n in (30, 10, 90, 60)}
    assert alone[90].epsilon < 1.4 * best
    sketcher = Sketcher(basis, 3)
    for n, expected in alone.items():
        np.testing.assert_allclose(sketcher.fit(n, "greedy").weights, expected.weights, rtol=1e-6)


def test_a_target_epsilon_gets_about_the_fewest_rows():
    sketcher = Sketcher(random_basis(500, 3), 1)
    sketch = sketcher.fit(epsilon=0.02, method="greedy")
    assert sketch.epsilon <= 0.02 < sketcher.fit(len(sketch.indices) * 3 // 4, "greedy").epsilon
    assert len(sketcher.fit(epsilon=1e-300, method="uniform").indices) == 500


@pytest.mark.parametrize("method", BASELINES)
def test_refitted_weights_beat_a_baselines_own(method):
    sketcher = Sketcher(random_basis(500, 4), 1)
    assert sketcher.fit(60, method, refit=True).epsilon < 0.7 * sketcher.fit(60, method).epsilon


@pytest.mark.parametrize("p", [1, 3, 6])
def test_lewis_weights_satisfy_their_equation(p):
    basis = torch.tensor(random_basis(200, 4))
    weights = position.lewis_position(position.orthonormal(basis), p).norm(dim=1) ** p
    leverages = position.orthonormal(basis * weights[:, None] ** (1 / 2 - 1 / p)).square().sum(1)
    torch.testing.assert_close(weights, leverages, atol=0.02, rtol=0.02)


def test_a_saved_sketch_loads_as_a_layer_that_keeps_norms(tmp_path):
    basis = random_basis(300, 3)
    fit_sketch(basis, 3, 30, "greedy").save(tmp_path / "file")
    sketch, h = Sketch.load(tmp_path / "file"), torch.tensor(random_basis(50, 3, seed=1) @ basis.T)
    assert list(sketch.layer().state_dict()) == ["indices", "weights"] and 0 < sketch.epsilon < 0.01
    torch.testing.assert_close(
        sketch.layer()(h).abs().pow(3).sum(1), h.abs().pow(3).sum(1), rtol=sketch.epsilon, atol=0
    )


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_on_a_gpu(method):
    basis = torch.tensor(random_basis(500, 4))
    sketch = fit_sketch(basis.cuda(), 1, 40, method)
    assert sketch.weights.is_cuda and sketch.epsilon == pytest.approx(fit_sketch(basis, 1, 40, method).epsilon, rel=0.3)
