"""The regularizer as a library: attached to models that know nothing of it."""

import math

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils.checkpoint import checkpoint

from sweeplab.core import MomentWindow, attach, moment_window


class Model(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant, self.stem = reentrant, nn.Linear(4, 8)
        self.first = nn.Sequential(nn.LayerNorm(8), nn.ReLU(inplace=True), nn.Linear(8, 6))
        self.second = nn.Sequential(nn.RMSNorm(6), nn.Linear(6, 2))

    def forward(self, x):
        x = self.stem(x)
        for block in (self.first, self.second):
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def inputs():
    return torch.randn(3, 10, 4, generator=torch.Generator().manual_seed(0)) ** 3


def gradients(model, objective):
    model.zero_grad()
    objective.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("how", ["plain", "checkpointed", "reentrant", "compiled"])
def test_the_gradient_is_that_of_the_penalty_written_by_hand(how, before):
    plain, window, mask = Model(), MomentWindow(weight=30, margin=-0.1), torch.arange(10).expand(3, 10) < 8
    first = plain.stem(inputs())
    second = plain.first(first)
    sites = [first, second] if before else [plain.first[0](first), plain.second[0](second)]
    expected = gradients(plain, plain.second(second).sum() + sum(window(site, mask) for site in sites) / 2)

    model = Model({"checkpointed": False, "reentrant": True}.get(how))
    regularizer = attach(model, window, before=before)
    forward = torch.compile(model, backend="aot_eager") if how == "compiled" else model
    for _ in range(2):
        found = gradients(model, forward(inputs()).sum() + regularizer.penalty(mask))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_whole_step_can_be_compiled():
    model = Model()
    regularizer = attach(model)

    def objective(x):
        return model(x).sum() + regularizer.penalty()

    expected = gradients(model, objective(inputs()))
    torch.testing.assert_close(gradients(model, torch.compile(objective, backend="aot_eager")(inputs())), expected)


def test_monitoring_gives_the_same_statistics_and_no_penalty():
    model = Model()
    acting, watching = attach(model), attach(model, monitor=True)
    model(inputs())
    assert acting.penalty() > 0 and watching.penalty() == 0
    torch.testing.assert_close(watching.statistics, acting.statistics)
    with pytest.raises(RuntimeError, match="call the model"):
        acting.penalty()


@pytest.mark.parametrize("preset", ["tail", "published"])
def test_statistics_by_their_definitions(preset):
    h = torch.randn(20_000, 16, generator=torch.Generator().manual_seed(0)).double()
    assert MomentWindow(preset).measure(h)["moment_ratio_8"] == pytest.approx(1, abs=0.01)
    h[:, 0] = 5 * h[:, 0] + 1
    h[7] *= -40
    found = {name: float(value) for name, value in MomentWindow(preset).measure(h).items()}
    radius, channels = ((h - h.mean(0)) / h.std(0, correction=0)).norm(dim=1), h.square().mean(0)
    gaussian = (16 * 18 * 20 * 22) ** (1 / 8)
    assert found["moment_ratio_8"] == pytest.approx((radius**8).mean().item() ** (1 / 8) / gaussian, rel=1e-4)
    assert found["moment_ratio_8"] > math.sqrt(1 + math.log(16))
    assert [found[f"{bound}_violations"] for bound in ("lower", "upper", "margin")] == [0, 1, 1]
    assert found["activation_rms"] == pytest.approx(h.square().mean().sqrt().item())
    assert found["activation_kurtosis"] == pytest.approx(float(channels.square().mean() / channels.mean() ** 2))
    assert found["activation_max"] == h.abs().max()
    assert MomentWindow(preset, a=100).measure(h)["lower_violations"] == 1


@pytest.mark.parametrize("preset", ["tail", "published"])
def test_no_value_is_read_back_from_the_device(preset, monkeypatch):
    """Fake tensors have no values, so whatever would make a GPU synchronise raises."""
    monkeypatch.setattr(
        moment_window, "_constants", moment_window._constants.__wrapped__
    )  # Keep fakes out of its cache.
    with FakeTensorMode():
        model = Model()
        regularizer = attach(model, MomentWindow(preset))
        objective = model(torch.ones(3, 10, 4)).sum() + regularizer.penalty(torch.ones(3, 10))
        assert all(isinstance(gradient, FakeTensor) for gradient in gradients(model, objective))


@pytest.mark.gpu
def test_a_gpu_is_never_made_to_synchronise():
    model, x = Model().cuda(), inputs().cuda()
    regularizer = attach(model)
    expected = gradients(model, model(x).sum() + regularizer.penalty())
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = gradients(model, model(x).sum() + regularizer.penalty())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found, expected)


def test_hugging_faces_own_norms_are_found_and_chosen_by_name():
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
    }
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=50, num_hidden_layers=2, **sizes))
    everywhere, chosen = attach(model), attach(model, sites="*.input_layernorm")
    assert len(everywhere.sites.names) == 9
    assert chosen.sites.names == ["model.layers.0.input_layernorm", "model.layers.1.input_layernorm"]
    tokens, mask = torch.randint(50, (2, 12)), torch.arange(12).expand(2, 12) < 9
    model(tokens, attention_mask=mask)
    padded = everywhere.penalty(mask)
    model(tokens[:, :9])
    torch.testing.assert_close(padded, everywhere.penalty())
    with pytest.raises(ValueError, match=r"no norm layer is named 'ln_1'.*model\.norm"):
        attach(model, sites="ln_1")
