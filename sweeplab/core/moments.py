"""Moments of the whitened norm of activations, with a hand-written backward pass.

Shapes: S sites, B tokens, d channels, Q orders.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

# A channel is dead when whitening leaves it less variance than this, where a live one has 1.
DEAD_VARIANCE = 1e-3
# Small sites are stacked to share the cost of each call, up to what stays in the processor's cache.
CACHED_ELEMENTS = 2**17


@dataclass(frozen=True)
class Whitening:
    """How channels are standardised, and over which ranks the statistics are taken."""

    eps: float
    eps_inside_root: bool
    stop_gradient: bool
    process_group: "dist.ProcessGroup | None"

    def total(self, partial: Tensor) -> Tensor:
        """Turn a sum over this rank's tokens into the sum over every rank's."""
        if self.process_group is not None:
            dist.all_reduce(partial, group=self.process_group)
        return partial

    def precision(self, variance: Tensor) -> Tensor:
        """w, the factor that whitens a squared deviation."""
        if self.eps_inside_root:
            return (variance + self.eps).reciprocal()
        return (variance.sqrt() + self.eps).pow(-2)

    def precision_decay(self, variance: Tensor, precision: Tensor) -> Tensor:
        """−(dw/dv)/w. Taken relative to w because w² overflows for tiny variances."""
        if self.eps_inside_root:
            return precision
        return torch.where(variance > 0, precision.sqrt() * variance.rsqrt(), 0)


class _WhitenedMoments(torch.autograd.Function):
    """Keeps one activation-sized tensor for the backward pass, and makes one there.

    Sums over tokens are written as products with a row vector, which is the fastest form that they have.
    """

    @staticmethod
    def forward(
        ctx: Any, orders: Tensor, mask: Tensor | None, whitening: Whitening, *sites: Tensor
    ) -> tuple[Tensor, Tensor]:
        stacked = torch.stack(sites) if len(sites) > 1 else sites[0][None]
        h = stacked.flatten(1, -2).to(orders.dtype)  # S, B, d
        if mask is not None:
            h = h.masked_fill(~mask, 0)  # Filled, not multiplied: padding may hold NaN.
        present = h.new_ones(1, h.shape[1]) if mask is None else mask.T.to(h.dtype)
        count = whitening.total(present.sum()).clamp_min(1)
        share = (present / count).expand(len(sites), 1, -1)  # S, 1, B
        centred = h - whitening.total(share @ h)
        if mask is not None:
            centred *= mask

        squares = centred.square()
        variance = whitening.total(share @ squares)  # S, 1, d
        precision = whitening.precision(variance)
        live = ~(variance * precision <= DEAD_VARIANCE)  # NaN counts as live, so that it shows.
        dimension = live.sum(2)  # S, 1
        # Powers are taken of r²/d, which is near 1, so that they cannot overflow.
        scale = precision * live / dimension.clamp_min(1)[..., None]
        energy = scale @ squares.mT  # S, 1, B
        logarithm = energy.clamp_min(torch.finfo(energy.dtype).tiny).log_()
        reduced = (logarithm * (orders[:, None] / 2 - 1)).exp_().mul_(share)  # S, Q, B
        moments = whitening.total((reduced * energy).sum(2))

        ctx.save_for_backward(centred, variance, precision, scale, reduced, orders, count, mask)
        ctx.whitening, ctx.shape = whitening, sites[0].shape
        ctx.mark_non_differentiable(dimension)
        return moments, dimension

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        centred, variance, precision, scale, reduced, orders, count, mask = ctx.saved_tensors
        whitening: Whitening = ctx.whitening
        if whitening.process_group is not None:
            # Data-parallel training averages gradients over ranks, but each holds only a share of this one.
            upstream = upstream * whitening.process_group.size()
        with torch.autocast(centred.device.type, enabled=False):
            pull = (upstream * orders)[:, None] @ reduced  # S, 1, B
            if whitening.stop_gradient:
                gradient = (pull.mT * scale).mul_(centred)
            else:
                gradient = centred.square()
                sums = whitening.total(torch.stack([pull @ centred, pull @ gradient]))
                through_mean, through_variance = sums * (-scale / count)
                through_variance *= whitening.precision_decay(variance, precision)
                torch.addcmul(through_variance, pull.mT, scale, out=gradient)
                torch.addcmul(through_mean, gradient, centred, out=gradient)
                if mask is not None:
                    gradient *= mask
        return None, None, None, *(site.view(ctx.shape) for site in gradient)


def whitened_moments(
    sites: list[Tensor], orders: Tensor, mask: Tensor | None, whitening: Whitening
) -> tuple[Tensor, Tensor]:
    """The mean over tokens of (‖h̃‖²/d)^(q/2), shape (S, Q), and d, the live channels, shape (S, 1).

    The sites share one shape (..., d). `mask` has shape (...) and is false at padding. The work is done in
    the dtype of `orders`.
    """
    keep = None if mask is None else mask.reshape(-1, 1).to(orders.device, torch.bool)
    # Over several ranks all go together: that takes the fewest collectives, and the same ones on every rank.
    size = len(sites) if whitening.process_group else max(1, CACHED_ELEMENTS // max(1, sites[0].numel()))
    with torch.autocast(orders.device.type, enabled=False):
        groups = [
            _WhitenedMoments.apply(orders, keep, whitening, *sites[start : start + size])  # type: ignore[no-untyped-call]
            for start in range(0, len(sites), size)
        ]
    moments, dimension = (torch.cat(each) for each in zip(*groups, strict=True))
    return moments, dimension
