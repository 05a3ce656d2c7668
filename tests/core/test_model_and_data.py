import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from sweeplab.core.data import preparing
from sweeplab.core.data.samples import Corpus, Images
from sweeplab.core.evaluation import check_causal, forward_flops
from sweeplab.core.models.layers import FeedForward, SpatialGate
from sweeplab.core.models.network import Architecture, Network
from sweeplab.core.sites import norm_layers

DESIGNS = [
    {"kind": "transformer"},
    {"kind": "transformer", "qk_norm": True, "norm": "rmsnorm"},
    {"kind": "gmlp", "activation": "softsign"},
    {"kind": "gmlp", "split_gate": False},
    {"kind": "mlp", "norm": "none", "activation": "relu"},
    {"kind": "cnn"},
]


def network(design, shape, outputs):
    torch.manual_seed(0)
    model = Network(Architecture(width=16, **design), shape, outputs).double()
    for gate in (module for module in model.modules() if isinstance(module, SpatialGate)):
        gate.weight.data.normal_()
    return model


@pytest.mark.parametrize("design", DESIGNS)
def test_language_models_are_causal_and_use_their_context(design):
    model, tokens = network(design, (8,), 256), torch.randint(255, (3, 8))
    differs = (model(tokens) - model(tokens + (torch.arange(8) == 5))).abs().amax(dim=(0, 2)) > 1e-12
    assert differs.tolist() == [False] * 5 + [True] * 3
    torch.testing.assert_close(model(tokens[:, :4]), model(tokens)[:, :4])


@pytest.mark.parametrize("design", DESIGNS)
def test_classifiers_see_every_pixel_and_keep_images_apart(design):
    model, images = network(design, (3, 8, 12), 5), torch.randn(2, 3, 8, 12).double().requires_grad_()
    logits = model(images)
    (gradient,) = torch.autograd.grad(logits[0, 0], images)
    assert logits.shape == (2, 5) and gradient[0].all() and not gradient[1].any()


def test_a_model_that_looks_ahead_is_refused():
    from transformers import AutoModelForCausalLM, BertConfig, GPT2Config

    sizes, tokens = (
        {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1},
        torch.arange(8)[None],
    )
    torch.manual_seed(0)
    check_causal(AutoModelForCausalLM.from_config(GPT2Config(**sizes)), tokens)
    with pytest.raises(ValueError, match="not causal"):
        check_causal(AutoModelForCausalLM.from_config(BertConfig(**sizes)), tokens)


@pytest.mark.parametrize("split", [True, False])
def test_a_fresh_gmlp_block_acts_as_an_ffn(split):
    block = FeedForward(8, 32, torch.nn.GELU(), SpatialGate(6, torch.nn.LayerNorm(16) if split else None, causal=False))
    x = torch.randn(3, 6, 8)
    torch.testing.assert_close(
        block(x), block.down(block.activation(block.up(x))[..., : 16 if split else 32]), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("norm", ["layernorm", "rmsnorm", "none"])
def test_six_layers_have_thirteen_sites(norm):
    assert len(norm_layers(network({"layers": 6, "norm": norm, "qk_norm": True}, (8,), 256))) == 13


def test_qk_norm_makes_attention_blind_to_the_scale_of_queries():
    model, tokens = network({"qk_norm": True, "layers": 1}, (8,), 256), torch.randint(255, (3, 8))
    before, projection = model(tokens), model.blocks[0].mixer.body.query_key_value
    projection.weight.data[:32] *= 100
    projection.bias.data[:32] *= 100
    torch.testing.assert_close(model(tokens), before, atol=1e-4, rtol=0)


def test_flops_are_those_of_the_textbook():
    width, length = 16, 8
    layer = 2 * 12 * width**2 + 4 * length * width
    assert forward_flops(network({}, (8,), 256), torch.zeros(1, 8).long()) == length * (2 * layer + 2 * width * 256)


def test_batches_are_windows_of_the_text_that_depend_on_seed_and_step():
    corpus = Corpus(np.arange(200, dtype=np.uint8), sequence=7)
    inputs, targets = corpus.batch(16, seed=1, step=2)
    assert inputs.shape == (16, 7) and (inputs.diff() == 1).all() and targets.equal(inputs + 1)
    assert inputs.equal(corpus.batch(16, seed=1, step=2).inputs)
    assert not inputs.equal(corpus.batch(16, seed=2, step=1).inputs)
    assert corpus[:180].batch(5000, 0, 0).targets.max() == 179


def test_a_corpus_larger_than_memory(tmp_path):
    with (tmp_path / "tokens").open("wb") as file:
        file.truncate(2**40)  # Sparse.
    (tmp_path / "tokens.json").write_text('{"dtype": "<u2", "shape": []}')
    corpus = Corpus(preparing.mapped(tmp_path, "tokens"), 32)
    assert len(corpus) == 2**39 and corpus.batch(8, 0, 1).inputs.shape == corpus.spread(256).inputs.shape == (8, 32)


def test_rows_of_text_become_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "ROWS_AT_ONCE", 2)
    pq.write_table(pa.table({"text": ["é\n", "", None, "b"]}), tmp_path / "t.parquet")
    preparing.prepare_text(tmp_path, tmp_path / "t.parquet", "text", None)
    assert preparing.mapped(tmp_path, "tokens").tobytes().decode() == "é\n\nb\n"


def test_noise_is_planted_in_one_class():
    classes = np.arange(30_000) % 3
    noisy = Images(np.zeros((len(classes), 3, 1, 1), np.uint8), classes, classes, 3).with_noise(2, 0, 0.3, [0])
    assert (noisy.labels == classes)[classes != 2].all() and set(noisy.labels[classes == 2]) == {0, 2}
    assert (noisy.labels[classes == 2] == 0).mean() == pytest.approx(0.3, abs=0.02)
