"""The moment-window regularizer: a penalty on the moments of whitened activation norms."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import softplus

from sweeplab.core.moments import Whitening, whitened_moments

REPORTED_ORDERS = (4, 8)
VIOLATIONS = ("lower_violations", "upper_violations", "margin_violations")
LARGEST = "activation_max"


def log_gaussian_moment(order: float | Tensor, dimension: float | Tensor) -> Tensor:
    """ln g_q in float64, where g_q = (E‖x‖^q)^(1/q) for a standard Gaussian x in d dimensions."""
    q, d = torch.as_tensor(order, dtype=torch.float64), torch.as_tensor(dimension, dtype=torch.float64)
    return math.log(2) / 2 + (torch.lgamma((d + q) / 2) - torch.lgamma(d / 2)) / q


@functools.lru_cache(maxsize=64)
def _constants(
    orders: tuple[float, ...], width: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The orders (Q,), and ln(g_q/√d) for each count of live channels d from 0 to `width`, (width + 1, Q).

    A table, because reading the count back from a GPU would make it synchronise.
    """
    with torch.inference_mode(False):  # Cached tensors must stay usable in training.
        q = torch.tensor(orders, dtype=torch.float64, device="cpu")
        d = torch.arange(width + 1, dtype=torch.float64, device="cpu").clamp_min(1)[:, None]
        return q.to(device, dtype), (log_gaussian_moment(q, d) - d.log() / 2).to(device, dtype)


def _fitted(mask: Tensor | None, site: Tensor) -> Tensor | None:
    """The mask for a site that has flattened its tokens, or has split each one into heads."""
    tokens = site.shape[:-1]
    if mask is None or (len(tokens) == 1 and tokens.numel() == mask.numel()):
        return mask
    if tokens[: mask.ndim] != mask.shape:
        raise ValueError(f"mask must have shape {tuple(tokens)}, not {tuple(mask.shape)}")
    return mask.reshape(mask.shape + (1,) * (len(tokens) - mask.ndim)).expand(tokens)


class MomentWindow(nn.Module):
    """Penalises activations whose norm has heavier tails than a Gaussian's.

    With m_q the q-th moment of the whitened norm, g_q a Gaussian's, and L = √ln(ed):

        tail       weight · Σ_q softplus(ln(m_q/g_q) − margin, beta)
        published  weight · Σ_q softplus(a·g_q/L − m_q) + softplus(m_q − b·L·g_q)

    `orders`, `cap`, `eps` and `stop_gradient` default to the preset's values. `cap` is the highest order
    used: a number, None for no cap, or "theory" for max(2, ⌊c0·L⌋). With a `process_group` the statistics
    span its ranks, so that data-parallel training does not depend on how the batch is split.
    """

    def __init__(
        self,
        preset: Literal["tail", "published"] = "tail",
        *,
        orders: Sequence[float] | None = None,
        cap: float | Literal["preset", "theory"] | None = "preset",
        weight: float = 1.0,
        eps: float | None = None,
        stop_gradient: bool | None = None,
        margin: float = 0.05,
        beta: float = 50.0,
        a: float = 1.0,
        b: float = 1.0,
        c0: float = 1.0,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        if preset not in ("tail", "published"):
            raise ValueError(f"preset must be 'tail' or 'published', not {preset!r}")
        published = preset == "published"
        if orders is None:
            orders = (2, 4, 8) if published else (4, 8)
        if cap == "preset":
            cap = "theory" if published else None
        if eps is None:
            eps = 1e-5 if published else 1e-6
        if not orders or not all(1 <= order < math.inf for order in orders):
            raise ValueError(f"orders must hold one or more numbers of at least 1, not {orders!r}")
        if isinstance(cap, str) and cap != "theory":
            raise ValueError(f"cap must be a number, None or 'theory', not {cap!r}")
        if not eps > 0:
            raise ValueError(f"eps must be positive, not {eps!r}")
        self.preset, self.orders, self.cap, self.weight = preset, tuple(sorted(set(orders))), cap, weight
        self.margin, self.beta, self.a, self.b, self.c0 = margin, beta, a, b, c0
        self.whitening = Whitening(
            eps=eps,
            eps_inside_root=not published,
            stop_gradient=published if stop_gradient is None else stop_gradient,
            process_group=process_group,
        )

    def active_orders(self, width: int) -> tuple[float, ...]:
        """The orders that the cap leaves for activations of this width."""
        if self.cap is None:
            return self.orders
        theory = max(2, math.floor(self.c0 * math.sqrt(1 + math.log(width))))
        cap = theory if isinstance(self.cap, str) else self.cap
        if self.orders[0] > cap:
            raise ValueError(f"a cap of {cap} leaves none of the orders {self.orders}; cap=None lifts it")
        return tuple(order for order in self.orders if order <= cap)

    def _of_one_shape(self, sites: list[Tensor], mask: Tensor | None, statistics: bool) -> dict[str, Tensor]:
        """Each site's penalty, and with `statistics` its other figures, each of shape (S,)."""
        first = sites[0]
        width, dtype = first.shape[-1], torch.promote_types(first.dtype, torch.float32)
        active = self.active_orders(width)
        measured = active + tuple(order for order in REPORTED_ORDERS if statistics and order not in active)
        orders, log_gaussians = _constants(measured, width, dtype, first.device)
        moments = whitened_moments(sites, orders, _fitted(mask, first), self.whitening, largest=statistics)

        alive = moments.dimension > 0
        log_gaussian = log_gaussians[moments.dimension[:, 0]]  # ln(g_q/√d)
        log_ratio = torch.where(alive, moments.powers, 1).log() / orders - log_gaussian  # ln(m_q/g_q)
        if self.preset == "published" or statistics:
            d = moments.dimension.clamp_min(1).to(dtype)
            ratio, slack = log_ratio.exp(), (1 + d.log()).sqrt()
            below, above = self.a / slack - ratio, ratio - self.b * slack  # In units of g_q.
        if self.preset == "tail":
            terms = softplus(log_ratio - self.margin, beta=self.beta)
        else:
            gaussian = d.sqrt() * log_gaussian.exp()
            terms = softplus(gaussian * below) + softplus(gaussian * above)
        figures = {"penalty": (terms[:, : len(active)] * alive).sum(1)}
        if not statistics:
            return figures

        with torch.no_grad():
            ratio, energy = torch.where(alive, ratio, math.nan), moments.mean_squares.mean(1)
            outside = ((torch.stack([below, above, log_ratio - self.margin]) > 0) & alive).any(2).to(dtype)
            return figures | {
                **{f"moment_ratio_{order}": ratio[:, measured.index(order)] for order in REPORTED_ORDERS},
                **dict(zip(VIOLATIONS, outside, strict=True)),
                "activation_rms": energy.sqrt(),
                "activation_kurtosis": (moments.mean_squares / energy[:, None]).square().mean(1),
                LARGEST: moments.largest.expand(len(sites)),
            }

    def measure(
        self, h: Tensor | Sequence[Tensor], mask: Tensor | None = None, *, statistics: bool = True
    ) -> dict[str, Tensor]:
        """The `penalty`, and these scalars without gradient, as means over the sites:

        moment_ratio_4, moment_ratio_8      m_q/g_q
        lower_violations, upper_violations  the share of sites with an order outside the published window
        margin_violations                   the share with ln(m_q/g_q) above `margin`, where `tail` pushes back
        activation_rms, activation_max      before whitening; the latter over all sites, but this rank's tokens
        activation_kurtosis                 mean(s⁴)/mean(s²)² of the channels' RMS s, which whitening hides
        """
        sites, by_shape = [h] if isinstance(h, Tensor) else list(h), dict[Any, list[Tensor]]()
        if not sites or any(site.ndim < 2 for site in sites):
            raise ValueError(f"activations must have shape (..., tokens, channels), not {[s.shape for s in sites]}")
        for site in sites:
            by_shape.setdefault((site.shape, site.dtype), []).append(site)
        parts = [self._of_one_shape(alike, mask, statistics) for alike in by_shape.values()]
        figures = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        penalty = figures.pop("penalty").sum() * (self.weight / len(sites))
        if not statistics:
            return {"penalty": penalty}
        largest = figures.pop(LARGEST).max()
        means = torch.stack(list(figures.values())).nanmean(1)
        return {"penalty": penalty, **dict(zip(figures, means, strict=True)), LARGEST: largest}

    def forward(self, h: Tensor | Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
        """The penalty, a scalar in at least float32.

        `h` has shape (..., d). Several sites may be given as a list, which is faster than a call for each,
        and gives the mean of their penalties. `mask` has shape (...), and is false or 0 at padding. A site
        with no live channel, such as a single token, costs 0.
        """
        return self.measure(h, mask, statistics=False)["penalty"]
