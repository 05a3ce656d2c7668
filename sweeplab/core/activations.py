"""Streaming a layer's activations, and finding the subspace that they mostly lie in. Shapes: B tokens, M channels."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn


class _Seen(Exception):
    """Ends a forward pass at the layer of interest."""


def arguments_of(
    model: nn.Module, layer: nn.Module, batches: Iterable[Tensor], *, output: bool = False
) -> Iterator[Tensor]:
    """The layer's input, or its `output`, for each batch. The rest of the model is not run."""

    def see(_: nn.Module, inputs: tuple[Tensor, ...], result: Any = None) -> None:
        seen.append((result[0] if isinstance(result, tuple) else result) if output else inputs[0])
        raise _Seen

    for batch in batches:
        seen: list[Tensor] = []
        hook = layer.register_forward_hook(see) if output else layer.register_forward_pre_hook(see)
        with hook, torch.no_grad(), contextlib.suppress(_Seen):
            model(batch)
        if not seen:
            raise ValueError("the model does not run this layer")
        yield seen[0]


def as_tokens(activations: Tensor, channel_axis: int = -1) -> Tensor:
    """As (B, M), in at least float32."""
    return (
        activations.movedim(channel_axis, -1).flatten(0, -2).to(torch.promote_types(activations.dtype, torch.float32))
    )


@dataclass(frozen=True)
class Spread:
    """The mean (M,) and covariance (M, M) of activations. Its size does not grow with their number."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, batches: Iterable[Tensor]) -> Self:
        """Of batches (B, M)."""
        count, shift = 0, None
        for batch in batches:
            if shift is None:  # About the mean, so that subtracting it at the end cancels few digits.
                shift, total = batch.mean(0), torch.zeros_like(batch[0], dtype=torch.float64)
                products = total.new_zeros(len(total), len(total))
            shifted = batch - shift
            count, total = count + len(batch), total + shifted.sum(0)
            products += shifted.T @ shifted
        if shift is None:
            raise ValueError("there are no calibration samples")
        offset = total / count
        return cls(shift + offset, products.div_(count).addr_(offset, offset, alpha=-1))

    @property
    def mean_squares(self) -> Tensor:
        return self.covariance.diagonal() + self.mean.square()


class Components(NamedTuple):
    """The top right singular vectors (M, k) of activations, and the share (k,) of their squared norm in each."""

    vectors: Tensor
    shares: Tensor

    @classmethod
    def of(cls, spread: Spread, count: int) -> "Components":
        """By randomized SVD. Nothing is centred, since a sketch acts on the activations as they are."""
        moments = (spread.covariance.addr(spread.mean, spread.mean) / spread.mean_squares.sum()).float()
        with torch.random.fork_rng(devices=[moments.device] if moments.is_cuda else []):
            torch.manual_seed(0)
            vectors, values, _ = torch.svd_lowrank(moments, q=min(count + 32, len(moments)), niter=2)
        # A channel that is always 0 must get a row of zeros, and not one of rounding errors.
        return cls((vectors * (moments.diagonal() > 0)[:, None])[:, :count], values[:count])

    def needed_for(self, variance: float) -> int:
        """The fewest components that explain this share."""
        if (count := int((self.shares.cumsum(0) < variance - 1e-6).sum()) + 1) > len(self.shares):
            raise ValueError(
                f"{len(self.shares)} components explain only {self.shares.sum():.1%}: ask for less variance"
            )
        return count

    def basis(self, d: int) -> Tensor:
        """(M, d), scaled so that a row's length follows its channel's size."""
        if d > len(self.shares):
            raise ValueError(f"d = {d} is more than the {len(self.shares)} components that there are")
        return self.vectors[:, :d] * self.shares[:d].sqrt()
