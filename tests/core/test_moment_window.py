import math

import pytest
import torch
from torch.nn.functional import softplus

from sweeplab.core import MomentWindow
from sweeplab.core.moment_window import log_gaussian_moment


def reference_input(tokens, channels):
    i, j = torch.arange(1.0, tokens + 1).double()[:, None], torch.arange(1.0, channels + 1).double()
    return i * torch.sin(i * j)


def heavy_tailed(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    scale = torch.randn(*shape[:-1], 1, generator=generator).exp()
    return (torch.randn(*shape, generator=generator) * scale).to(dtype).requires_grad_()


def by_autograd(h, preset, orders, stop_gradient):
    """The formula, written down plainly."""
    d, mean, variance = h.shape[1], h.mean(0), h.var(0, unbiased=False)
    if stop_gradient:
        mean, variance = mean.detach(), variance.detach()
    radius = ((h - mean) / ((variance + 1e-6).sqrt() if preset == "tail" else variance.sqrt() + 1e-5)).norm(dim=1)
    slack, total = math.sqrt(math.log(math.e * d)), 0
    for q in orders:
        m, g = (radius**q).mean() ** (1 / q), (2 ** (q / 2) * math.gamma((d + q) / 2) / math.gamma(d / 2)) ** (1 / q)
        if preset == "tail":
            total += softplus((m / g).log() - 0.05, beta=50)
        else:
            total += softplus(g / slack - m) + softplus(m - slack * g)
    return total


@pytest.mark.parametrize(
    ("order", "d", "expected"),
    [(4, 64, 8.0617806493), (8, 64, 8.1830717246), (4, 4096, 64.0078110699), (8, 4096, 64.0234284469)],
)
def test_gaussian_moments(order, d, expected):
    assert float(log_gaussian_moment(order, d).exp()) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("options", "shape", "expected"),
    [
        ({"preset": "published", "orders": [2]}, (6, 4), 0.691391163531),
        ({"preset": "published"}, (6, 4), 0.691391163531),
        ({"preset": "published", "cap": None}, (6, 4), 1.909471507102),
        ({"preset": "published", "orders": (2, 4, 8), "cap": None}, (32, 16), 0.357061645770),
        ({}, (32, 16), 0.207186480296),
    ],
)
def test_reference_values(options, shape, expected):
    assert float(MomentWindow(**options)(reference_input(*shape))) == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize("stop_gradient", [False, True])
@pytest.mark.parametrize("preset", ["tail", "published"])
def test_fused_backward_equals_autograd(preset, stop_gradient):
    h, orders = heavy_tailed(40, 12), (1, 2, 3, 8)
    fused = MomentWindow(preset, orders=orders, cap=None, stop_gradient=stop_gradient)(h)
    plain = by_autograd(h, preset, orders, stop_gradient)
    torch.testing.assert_close(fused, plain)
    torch.testing.assert_close(torch.autograd.grad(fused, h), torch.autograd.grad(plain, h), atol=1e-12, rtol=1e-9)


def test_gradcheck_under_a_mask():
    mask = torch.arange(12).view(3, 4) % 5 > 0
    assert torch.autograd.gradcheck(lambda h: MomentWindow()(h, mask), heavy_tailed(3, 4, 6))


def test_padding_changes_nothing_even_if_it_is_nan():
    h = heavy_tailed(4, 10, 8)
    mask = torch.arange(10).expand(4, 10) < torch.tensor([[10], [3], [7], [0]])
    padded, bare = MomentWindow()(torch.where(mask[..., None], h, math.nan), mask.long()), MomentWindow()(h[mask])
    torch.testing.assert_close(padded, bare)
    torch.testing.assert_close(torch.autograd.grad(padded, h), torch.autograd.grad(bare, h))


@pytest.mark.parametrize("preset", ["tail", "published"])
def test_dead_channels_hide_no_tail(preset):
    h, window = heavy_tailed(50, 8), MomentWindow(preset, cap=None, stop_gradient=False)
    padded, bare = window(torch.cat([h, torch.full((50, 24), 0.3).double()], dim=1)), window(h)
    torch.testing.assert_close(padded, bare)
    torch.testing.assert_close(torch.autograd.grad(padded, h), torch.autograd.grad(bare, h))


@pytest.mark.parametrize("preset", ["tail", "published"])
@pytest.mark.parametrize("kept", [0, 1])
def test_no_variance_costs_nothing(preset, kept):
    h = heavy_tailed(5, 8, dtype=torch.float32)
    penalty = MomentWindow(preset)(h, torch.arange(5) < kept)
    assert penalty == 0
    assert not torch.autograd.grad(penalty, h)[0].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_neither_overflows_nor_rounds(dtype):
    h = heavy_tailed(256, 1024, dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16):
        penalty = MomentWindow()(h)
    assert penalty.item() == pytest.approx(MomentWindow()(h.double()).item(), rel=1e-4)
    assert torch.autograd.grad(penalty, h)[0].isfinite().all()


def test_nan_activations_show_in_the_penalty():
    h = heavy_tailed(10, 4).detach()
    h[3, 1] = math.nan
    assert MomentWindow()(h).isnan()


def test_several_sites_give_their_mean_and_are_left_unchanged():
    sites, window = list(heavy_tailed(3, 20, 8).detach()), MomentWindow(weight=2)
    before = [site.clone() for site in sites]
    torch.testing.assert_close(window(sites), sum(map(window, sites)) / 3)
    torch.testing.assert_close(sites, before)


def test_the_cap_follows_the_width():
    assert MomentWindow("published").active_orders(4096) == (2,)
    assert MomentWindow("published", c0=2).active_orders(64) == (2, 4)
    assert MomentWindow(cap=4).active_orders(64) == (4,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MomentWindow("tails"), "preset"),
        (lambda: MomentWindow(orders=[]), "orders"),
        (lambda: MomentWindow(cap=2)(torch.ones(4, 4)), "cap=None"),
        (lambda: MomentWindow()(torch.ones(2, 3, 4), torch.ones(3, 2)), "mask"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
