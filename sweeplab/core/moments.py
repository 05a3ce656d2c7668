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
    """Keeps one activation-sized tensor for the backward pass, and makes one there."""

    @staticmethod
    def forward(
        ctx: Any, orders: Tensor, mask: Tensor | None, whitening: Whitening, *sites: Tensor
    ) -> tuple[Tensor, Tensor]:
        width = sites[0].shape[-1]
        centred = torch.stack([site.reshape(-1, width) for site in sites]).to(orders.dtype)  # S, B, d
        if mask is None:
            count = centred.new_full((), centred.shape[1])
        else:
            count = mask.sum().to(centred.dtype)
            centred.masked_fill_(~mask, 0)  # Filled, not multiplied: padding may hold NaN.
        count = whitening.total(count).clamp_min(1)
        centred -= whitening.total(centred.sum(1, keepdim=True)) / count
        if mask is not None:
            centred *= mask

        squares = centred.square()
        variance = whitening.total(squares.sum(1, keepdim=True)) / count  # S, 1, d
        precision = whitening.precision(variance)
        live = ~(variance * precision <= DEAD_VARIANCE)  # NaN counts as live, so that it shows.
        precision = precision * live
        dimension = live.sum(2)  # S, 1
        # Powers are taken of r²/d, which is near 1, so that they cannot overflow.
        scale = precision / dimension.clamp_min(1)[..., None]
        energy = scale @ squares.mT  # S, 1, B
        reduced = energy.clamp_min(torch.finfo(energy.dtype).tiny).pow(orders[:, None] / 2 - 1)  # S, Q, B
        moments = whitening.total((reduced * energy).sum(2)) / count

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
            pull = ((upstream * orders / count)[..., None] * reduced).sum(1)[..., None]  # S, B, 1
            gradient = centred * pull
            if not whitening.stop_gradient:
                through_mean = gradient.sum(1, keepdim=True)
                through_variance = (gradient * centred).sum(1, keepdim=True)
                through = whitening.total(torch.stack([through_mean, through_variance])) / count
                decay = whitening.precision_decay(variance, precision)
                gradient.addcmul_(centred, through[1] * decay, value=-1).sub_(through[0])
                if mask is not None:
                    gradient *= mask
            gradient *= scale
        return None, None, None, *(site.view(ctx.shape) for site in gradient)


def whitened_moments(
    sites: list[Tensor], orders: Tensor, mask: Tensor | None, whitening: Whitening
) -> tuple[Tensor, Tensor]:
    """The mean over tokens of (‖h̃‖²/d)^(q/2), shape (S, Q), and d, the live channels, shape (S, 1).

    The sites share one shape (..., d). `mask` has shape (...) and is false at padding. The work is done in
    the dtype of `orders`.
    """
    keep = None if mask is None else mask.reshape(-1, 1).to(orders.device, torch.bool)
    with torch.autocast(orders.device.type, enabled=False):
        moments, dimension = _WhitenedMoments.apply(orders, keep, whitening, *sites)  # type: ignore[no-untyped-call]
    return moments, dimension
