"""Choosing channels by what the next layer needs, and rebuilding that layer's output from them.

Shapes: M channels, N of them kept, O outputs, d dimensions. `weight` is the next layer's, (O, M). A fold gives
its new weight (O, N), and an offset (O,) for its bias.
"""

import torch
from torch import Tensor

from sweeplab.core.activations import Spread

RIDGE = 1e-4  # Times the kept channels' mean variance.
EXPLAINED = 1e-6  # A channel with less of its variance left than this repeats the chosen ones.


def matching_pursuit(spread: Spread, weight: Tensor, start: list[int], n: int) -> list[int]:
    """Output-aware OMP: after the channels in `start`, add the one that explains most of the output, up to n."""
    covariance, chosen = spread.covariance, list[int]()
    target, variance = covariance @ weight.T, covariance.diagonal().clone()  # M, O; and M.
    floor, norms = EXPLAINED * variance + 1e-12 * variance.mean(), target.square().sum(1)
    factor, coordinates = covariance.new_zeros(n, len(variance)), covariance.new_zeros(n, len(weight))
    for slot in range(n):
        gain = torch.where(variance > floor, norms / variance, 0).index_fill_(
            0, variance.new_tensor(chosen, dtype=torch.long), -1
        )
        chosen.append(pivot := start[slot] if slot < len(start) else int(gain.argmax()))
        if variance[pivot] > floor[pivot]:
            earlier, loads, root = factor[:slot], factor[:slot, pivot], variance[pivot].sqrt()
            coordinate = (target[pivot] - loads @ coordinates[:slot]) / root
            column, overlap = torch.stack([loads, coordinates[:slot] @ coordinate]) @ earlier
            column = (covariance[pivot] - column) / root
            norms -= column * (2 * (target @ coordinate - overlap) - column * coordinate.square().sum())
            variance -= column.square()
            factor[slot], coordinates[slot] = column, coordinate
    return chosen


def least_squares(spread: Spread, weight: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression with an intercept. `spread` starts with the M wide channels, and `kept` indexes it."""
    m, own = weight.shape[1], spread.covariance[kept[:, None], kept]
    own.diagonal().add_(RIDGE * own.diagonal().mean() + torch.finfo(own.dtype).tiny)
    folded: Tensor = torch.linalg.solve(own, spread.covariance[kept, :m] @ weight.T).T
    return folded, weight @ spread.mean[:m] - folded @ spread.mean[kept]


def weighted(weight: Tensor, kept: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each kept channel stands for as many as its weight says. For comparison only: it keeps norms, not outputs."""
    return weight[:, kept] * weights, torch.zeros_like(weight[:, 0])


def through_basis(weight: Tensor, kept: Tensor, weights: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate the d coordinates from the kept channels, and rebuild the wide activation from those."""
    root = weights.sqrt()
    return weight @ basis @ (torch.linalg.pinv(basis[kept] * root[:, None]) * root), torch.zeros_like(weight[:, 0])
