import numpy as np
import pytest
import torch

from sweeplab.core.activations import principal_basis
from sweeplab.core.text import Corpus
from sweeplab.core.transformer import Transformer


def test_the_transformer_is_causal():
    torch.manual_seed(0)
    model, tokens = Transformer(width=16, layers=2, heads=2, expansion=2, sequence=8), torch.randint(255, (3, 8))
    changed = tokens + (torch.arange(8) == 5)
    differs = (model(tokens) - model(changed)).abs().amax(dim=(0, 2)) > 1e-6
    assert differs.tolist() == [False] * 5 + [True] * 3


def test_batches_are_windows_of_the_text_that_depend_on_seed_and_step():
    corpus = Corpus(np.arange(200, dtype=np.uint8), sequence=7)
    batch = corpus.batch(16, seed=1, step=2)
    assert batch.shape == (16, 8) and (batch.diff() == 1).all()
    assert batch.equal(corpus.batch(16, seed=1, step=2))
    assert not batch.equal(corpus.batch(16, seed=2, step=1))


def test_held_out_text_is_never_trained_on():
    train, valid = Corpus(np.arange(200, dtype=np.uint8), sequence=7).split(20)
    assert train.batch(5000, 0, 0).max() == 179
    assert (valid.spread(1000).min(), valid.spread(1000).max()) == (180, 199)


def test_the_principal_basis_is_that_of_a_full_svd():
    torch.manual_seed(0)
    activations = (torch.randn(500, 60) * 0.8 ** torch.arange(60)) @ torch.randn(60, 100)
    _, values, right = torch.linalg.svd(activations, full_matrices=False)
    basis, explained = principal_basis(activations * 1e25, 4)
    torch.testing.assert_close(basis @ basis.T, right[:4].T @ right[:4], atol=1e-4, rtol=0)
    assert explained == pytest.approx(float(values[:4].square().sum() / values.square().sum()), rel=1e-4)
