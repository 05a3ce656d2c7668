"""Measuring ε, the worst relative error of a sketch over the span of its basis.

Shapes: M rows, d dimensions, K directions. `excess` (M,) is each row's weight less 1, so that the signed
error in direction a is Σ excessᵢ|rowᵢ·a|^p / Σ|rowᵢ·a|^p.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sweeplab.core.sketch.position import directions_and_masses, lewis_position

SCREENED = 8192
# Successive halving: (climbers for each sign, steps, first and last step length as shares of a bump's width).
HEATS = ((512, 16, 0.8, 0.3), (160, 24, 0.5, 0.1), (40, 48, 0.25, 0.02), (8, 120, 0.1, 2e-4))
MOMENTUM = 0.7
# Below this error, float32 cannot tell directions apart.
SINGLE_PRECISION_FLOOR = 1e-4
CACHED_ELEMENTS = 2**17


class _Landscape:
    """The signed error as a function of direction."""

    def __init__(self, directions: Tensor, masses: Tensor, excess: Tensor, p: float, dtype: torch.dtype):
        self.p, self.columns = p, directions.T.to(dtype).contiguous()
        weighted = masses[:, None] * directions
        self.pulls = torch.cat([excess[:, None] * weighted, weighted], dim=1).to(dtype)
        self.block = max(32, CACHED_ELEMENTS // len(masses)) if masses.is_cpu else SCREENED

    def _slopes(self, products: Tensor) -> Tensor:
        """The derivative of |t|^p/p at each t."""
        if self.p == 1:
            return products.sign_()
        if self.p == 3:
            return products.abs().mul_(products)
        return products.abs().pow_(self.p - 1).copysign_(products)

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The error (K,) at each point, and the direction (K, d) in which it grows."""
        points = points.to(self.columns.dtype)
        sums = [self._slopes(block @ self.columns) @ self.pulls for block in points.split(self.block)]
        gradients = torch.cat(sums).unflatten(1, (2, -1))  # Of the numerator, then of the denominator.
        numerator, denominator = (gradients * points[:, None]).sum(2).T  # Both are homogeneous in a.
        error = numerator / denominator
        uphill = (gradients[:, 0] - error[:, None] * gradients[:, 1]) / denominator[:, None]
        return error, normalize(uphill, eps=1e-30)


def _climb(landscape: _Landscape, points: Tensor, signs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Follow sign · error uphill by steps of these lengths. Returns each path's best height and point."""
    peaks, heights = points, torch.full_like(signs, -torch.inf)
    velocity = torch.zeros_like(points)
    for length in lengths.tolist():
        error, uphill = landscape(points)
        higher = signs * error > heights
        heights, peaks = (torch.where(higher, signs * error, heights), torch.where(higher[:, None], points, peaks))
        velocity = velocity.lerp(signs[:, None] * uphill, 1 - MOMENTUM)
        points = normalize(points + length * velocity)
    return heights, peaks


def distortion(rows: Tensor, weights: Tensor, p: float) -> float:
    """ε for orthonormal `rows` (M, d) under `weights` (M,), which are zero outside the sketch.

    Exact for p = 2. Otherwise it is the error in the worst direction that a search finds, a lower bound.
    """
    excess, d = weights - 1, rows.shape[1]
    if not excess.any():
        return 0.0
    if p == 2:
        return float(torch.linalg.eigvalsh(rows.T @ (excess[:, None] * rows)).abs().max())
    directions, masses = directions_and_masses(lewis_position(rows, p), p)
    random = torch.randn(SCREENED, d, dtype=rows.dtype, generator=torch.Generator().manual_seed(0))
    points = torch.cat([normalize(random).to(rows.device), directions])

    exact = landscape = _Landscape(directions, masses, excess, p, torch.float64)
    if p <= 8 and exact(points[:64])[0].abs().max() > SINGLE_PRECISION_FLOOR:
        landscape = _Landscape(directions, masses, excess, p, torch.float32)
    error = landscape(points)[0].double()
    # Overestimates and underestimates climb apart, since one kind may start lower and end higher.
    heights, points = torch.stack([error, -error]), points.expand(2, -1, -1)
    bump_width = min(1.0, 4 * int(weights.count_nonzero()) ** (-1 / max(d - 1, 1)))
    for climbers, steps, first, last in HEATS:
        best = heights.topk(climbers, dim=1).indices
        starts = points.take_along_dim(best[..., None], dim=1).flatten(0, 1)
        signs = rows.new_tensor([1, -1]).repeat_interleave(climbers)
        lengths = bump_width * first * (last / first) ** torch.linspace(0, 1, steps)
        heights, points = _climb(landscape, starts, signs, lengths)
        heights, points = heights.view(2, -1), points.view(2, -1, d)
    return float(exact(points.flatten(0, 1))[0].abs().max())
