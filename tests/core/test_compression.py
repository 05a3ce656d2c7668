import copy

import pytest
import torch
from torch import nn

from sweeplab.core import compress, find_blocks, load_compressed, save_compressed
from sweeplab.core.activations import Components, Spread
from sweeplab.core.compression.folding import matching_pursuit
from sweeplab.core.evaluation import logits_of
from sweeplab.core.models.network import Architecture, Network


def build(kind):
    import transformers

    torch.manual_seed(0)
    tokens, images = torch.randint(50, (64, 8)), torch.randn(64, 3, 8, 8)
    if kind == "llama":
        sizes = {"hidden_size": 8, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)).eval(), tokens
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_inner=64, n_head=2, n_layer=2)
        return transformers.GPT2LMHeadModel(config).eval(), tokens
    if kind == "convolution":
        wide = [nn.Conv2d(8, 64, 1), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 8, 1, bias=False)]
        return nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.Sequential(*wide), nn.Sequential(*copy.deepcopy(wide))
        ).eval(), images
    model = Network(Architecture(kind, width=8, heads=2, expansion=16 if kind == "gmlp" else 8), (8,), 50)
    for name, parameter in model.named_parameters():
        if name.endswith("gate.weight"):
            parameter.data.normal_(0, 0.1)
    return model.eval(), tokens


def error(model, dense, inputs):
    with torch.no_grad():
        return float((logits_of(model(inputs)) - logits_of(dense(inputs))).norm())


@pytest.mark.parametrize("kind", ["transformer", "gmlp", "llama", "gpt2", "convolution"])
def test_blocks_get_smaller_stay_close_and_load_again(kind, tmp_path):
    dense, inputs = build(kind)
    model, crude, cut = (copy.deepcopy(dense) for _ in range(3))
    narrowed = compress(model, inputs.split(16), 0.5, d=4)
    assert [(each.m, len(each.kept), len(each.sketch.indices)) for each in narrowed] == [(64, 32, 10)] * 2
    for block in find_blocks(model):
        layers = (model.get_submodule(name) for name in (*block.producers, block.down))
        sizes = [max(tensor.shape) for layer in layers for tensor in layer.parameters()]
        assert max(sizes) == (64 if kind == "gmlp" else 32)
    compress(crude, inputs.split(16), 0.5, d=4, fold="weighted")
    compress(cut, inputs.split(16), 1 / 64, method="omp")
    assert error(model, dense, inputs) < 0.6 * min(error(cut, dense, inputs), error(crude, dense, inputs))

    save_compressed(model, tmp_path / "file")
    assert error(load_compressed(build(kind)[0], tmp_path / "file"), model, inputs) == 0
    model.register_buffer("extra", torch.ones(1))
    save_compressed(model, tmp_path / "file")
    with pytest.raises(ValueError, match="for another model: it has no extra"):
        load_compressed(build(kind)[0], tmp_path / "file")


@pytest.mark.parametrize(
    ("method", "fold"), [("omp", "least-squares"), ("magnitude", "least-squares"), ("minimax", "basis")]
)
def test_a_block_of_low_rank_loses_nothing(method, fold):
    torch.manual_seed(0)
    dense, inputs = nn.Sequential(nn.Linear(3, 40), nn.Dropout(), nn.Linear(40, 5)), torch.randn(200, 3)
    compress(model := copy.deepcopy(dense), [inputs], 0.25, method=method, fold=fold, d=4)
    assert model.training and model[0].out_features == model[2].in_features == 10
    torch.testing.assert_close(model.eval()(inputs), dense.eval()(inputs), atol=5e-3, rtol=0)


def test_omp_chooses_as_a_search_by_least_squares_does():
    torch.manual_seed(0)
    h, weight = (torch.randn(100, 12) @ torch.randn(12, 12) + 3).double(), torch.randn(4, 12).double()
    centred, chosen = h - h.mean(0), [5]

    def missed(columns):
        return (
            centred[:, columns] @ torch.linalg.pinv(centred[:, columns]) @ centred @ weight.T - centred @ weight.T
        ).norm()

    while len(chosen) < 8:
        chosen.append(min(set(range(12)) - set(chosen), key=lambda column: missed([*chosen, column])))
    assert matching_pursuit(Spread.of(h.split(30)), weight, [5], 8) == chosen


def test_streamed_components_are_those_of_a_full_svd():
    torch.manual_seed(0)
    h = (torch.randn(500, 60) * 0.8 ** torch.arange(60)) @ torch.randn(60, 100) + 0.5
    _, values, right = torch.linalg.svd(h, full_matrices=False)
    vectors, shares = components = Components.of(Spread.of((h * 1e10).split(64)), 8)
    torch.testing.assert_close(vectors[:, :4] @ vectors[:, :4].T, right[:4].T @ right[:4], atol=1e-4, rtol=0)
    torch.testing.assert_close(shares, values[:8].square() / values.square().sum(), atol=1e-5, rtol=1e-4)
    assert components.needed_for(float(shares[:3].sum())) == 3
