"""Moments of the whitened norm of activations, with a hand-written backward pass.

Shapes: S sites, B tokens, d channels, Q orders.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

# A channel is dead when whitening leaves it less variance than this, where a live one has 1.
DEAD_VARIANCE = 1e-3
# Small sites are stacked to share the cost of each call, up to what stays in the processor's cache.
CACHED_ELEMENTS = 2**17
FLOPS_PER_ELEMENT = 20  # Forward and backward together.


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
        """w, the factor that whitens a squared deviation, or 0 for a dead channel. NaN stays, so that it shows."""
        if self.eps_inside_root:
            precision, dead = (variance + self.eps).reciprocal_(), DEAD_VARIANCE * self.eps
        else:
            precision, dead = (variance.sqrt() + self.eps).pow_(-2), DEAD_VARIANCE * self.eps**2
        return precision.masked_fill_(variance <= dead, 0)

    def precision_decay(self, variance: Tensor, precision: Tensor) -> Tensor:
        """−(dw/dv)/w. Taken relative to w because w² overflows for tiny variances."""
        if self.eps_inside_root:
            return precision
        return torch.where(variance > 0, precision.sqrt() * variance.rsqrt(), 0)


class Moments(NamedTuple):
    powers: Tensor  # S, Q: the mean over tokens of (‖h̃‖²/d)^(q/2).
    dimension: Tensor  # S, 1: d, counting live channels only.
    mean_squares: Tensor  # S, d: of each channel, before whitening.
    largest: Tensor  # The largest |h| on this rank, if it was asked for.


class _WhitenedMoments(torch.autograd.Function):
    """Keeps one activation-sized tensor for the backward pass, and makes one there.

    Work on activation-sized tensors goes stack by stack, and all else is done for every site at once. Sums
    over tokens are written as products with a row vector, which is the fastest form that they have.
    """

    @staticmethod
    def forward(
        ctx: Any, orders: Tensor, mask: Tensor | None, whitening: Whitening, largest: bool, *sites: Tensor
    ) -> tuple[Tensor, ...]:
        width, tokens = sites[0].shape[-1], sites[0].shape[:-1].numel()
        # Over several ranks all go together: that takes the fewest collectives, and the same ones on every rank.
        size = len(sites) if whitening.process_group else max(1, CACHED_ELEMENTS // max(1, tokens * width))
        present = orders.new_ones(1, tokens) if mask is None else mask.T.to(orders.dtype)
        count = whitening.total(present.sum()).clamp_min(1)
        share = present / count  # 1, B
        shares, stacks, small, extremes = share.expand(size, 1, -1), [], [], [orders.new_zeros(())]
        for start in range(0, len(sites), size):
            some = sites[start : start + size]
            h = (torch.stack(some) if len(some) > 1 else some[0]).reshape(len(some), tokens, width).to(orders.dtype)
            if mask is not None:
                h = h.masked_fill(~mask, 0)  # Filled, not multiplied: padding may hold NaN.
            mean = whitening.total(shares[: len(some)].bmm(h))  # S, 1, d
            if largest:
                extremes += torch.aminmax(h)
            centred = h - mean if mask is None else (h - mean).mul_(mask)
            squares = centred * centred
            variance = whitening.total(shares[: len(some)].bmm(squares))
            precision = whitening.precision(variance)
            stacks.append(centred)
            small.append((mean, variance, precision, precision.bmm(squares.mT)))

        mean, variance, precision, squared_norm = map(torch.cat, zip(*small, strict=True))
        dimension = (precision != 0).sum(2)  # S, 1
        # Powers are taken of r²/d, which is near 1, so that they cannot overflow.
        divisor = dimension.clamp_min(1)[..., None]
        energy = squared_norm / divisor  # S, 1, B
        logarithm = energy.clamp_min(torch.finfo(energy.dtype).tiny).log_()
        reduced = (logarithm * (orders[:, None] / 2 - 1)).exp_().mul_(share)  # S, Q, B
        powers = whitening.total((reduced * energy).sum(2))

        ctx.save_for_backward(variance, precision, precision / divisor, reduced, orders, count, mask, *stacks)
        ctx.whitening, ctx.shape, ctx.size = whitening, sites[0].shape, size
        extras = dimension, variance.addcmul(mean, mean)[:, 0], torch.stack(extremes).abs().max()
        ctx.mark_non_differentiable(*extras)
        return powers, *extras

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        variance, precision, scale, reduced, orders, count, mask, *stacks = ctx.saved_tensors
        whitening: Whitening = ctx.whitening
        if whitening.process_group is not None:
            # Data-parallel training averages gradients over ranks, but each holds only a share of this one.
            upstream = upstream * whitening.process_group.size()
        gradients: list[Tensor] = []
        with torch.autocast(scale.device.type, enabled=False):
            pulls = (upstream * orders)[:, None].bmm(reduced)  # S, 1, B
            by_mean = -scale / count
            factors = (
                each.split(ctx.size)
                for each in (pulls, scale, by_mean, by_mean * whitening.precision_decay(variance, precision))
            )
            for centred, pull, weights, of_mean, of_variance in zip(stacks, *factors, strict=True):
                if whitening.stop_gradient:
                    gradient = (pull.mT * weights).mul_(centred)
                else:
                    through_mean = whitening.total(pull.bmm(centred)).mul_(of_mean)
                    gradient = centred * centred
                    through_variance = whitening.total(pull.bmm(gradient)).mul_(of_variance)
                    torch.addcmul(through_variance, pull.mT, weights, out=gradient)
                    torch.addcmul(through_mean, gradient, centred, out=gradient)
                    if mask is not None:
                        gradient *= mask
                gradients += gradient.view(-1, *ctx.shape).unbind()
        return None, None, None, None, *gradients


def whitened_moments(
    sites: list[Tensor], orders: Tensor, mask: Tensor | None, whitening: Whitening, *, largest: bool = False
) -> Moments:
    """The sites share one shape (..., d), and `mask` (...) is false at padding. Works in the dtype of `orders`."""
    keep = None if mask is None else mask.reshape(-1, 1).to(orders.device, torch.bool)
    with torch.autocast(orders.device.type, enabled=False):
        return Moments(*_WhitenedMoments.apply(orders, keep, whitening, largest, *sites))  # type: ignore[no-untyped-call]
