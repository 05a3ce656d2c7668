"""Measuring ε, the worst relative error of a sketch over the span of its basis.

Shapes: M rows, d dimensions, K directions.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sweeplab.core.sketch.problem import Problem

SCREENED = 8192
# Successive halving: (climbers for each sign, steps, first and last step length as shares of a bump's width).
Heat = tuple[int, int, float, float]
HEATS: Sequence[Heat] = ((512, 16, 0.8, 0.3), (160, 24, 0.5, 0.1), (40, 48, 0.25, 0.02), (8, 120, 0.1, 2e-4))
MOMENTUM = 0.7
# Below this error, float32 cannot tell directions apart.
SINGLE_PRECISION_FLOOR = 3e-5
CACHED_ELEMENTS = 2**17


class _Landscape:
    """The signed error Σ (zᵢ − mᵢ)|vᵢ·a|^p / Σ mᵢ|vᵢ·a|^p, as a function of the direction a."""

    def __init__(self, problem: Problem, z: Tensor, dtype: torch.dtype) -> None:
        directions, masses = problem.directions, problem.masses
        self.p, self.columns = problem.p, directions.T.to(dtype).contiguous()
        self.pulls = torch.cat([(z - masses)[:, None] * directions, masses[:, None] * directions], dim=1).to(dtype)
        self.block = max(32, CACHED_ELEMENTS // len(masses)) if masses.is_cpu else SCREENED

    def _slopes(self, products: Tensor) -> Tensor:
        """The derivative of |t|^p/p at each t."""
        if self.p == 1:
            return products.sign_()
        if self.p == 2:
            return products
        if self.p == 3:
            return products.abs().mul_(products)
        return products.abs().log_().mul_(self.p - 1).exp_().copysign_(products)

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


def _spread_out(problem: Problem, chosen: Tensor, z: Tensor) -> Tensor:
    return torch.zeros_like(problem.masses).index_copy_(0, chosen, z)


def errors(problem: Problem, chosen: Tensor, z: Tensor, points: Tensor) -> Tensor:
    """The signed error (K,) at each point."""
    return problem.shares(points, chosen) @ z - 1


def peaks(problem: Problem, chosen: Tensor, z: Tensor, points: Tensor, heats: Sequence[Heat]) -> Tensor:
    """Directions of large error, found by climbing from the worst of these points."""
    single = problem.p <= 8 and errors(problem, chosen, z, points[:64]).abs().max() > SINGLE_PRECISION_FLOOR
    landscape = _Landscape(problem, _spread_out(problem, chosen, z), torch.float32 if single else torch.float64)
    error = landscape(points)[0].double()
    # Overestimates and underestimates climb apart, since one kind may start lower and end higher.
    heights, points = torch.stack([error, -error]), points.expand(2, -1, -1)
    bump_width = min(1.0, 4 * len(chosen) ** (-1 / max(problem.d - 1, 1)))
    for climbers, steps, first, last in heats:
        best = heights.topk(climbers, dim=1).indices
        starts = points.take_along_dim(best[..., None], dim=1).flatten(0, 1)
        signs = z.new_tensor([1, -1]).repeat_interleave(climbers)
        lengths = bump_width * first * (last / first) ** torch.linspace(0, 1, steps)
        heights, points = _climb(landscape, starts, signs, lengths)
        heights, points = heights.view(2, -1), points.view(2, -1, problem.d)
    return points.flatten(0, 1)


def distortion(problem: Problem, chosen: Tensor, z: Tensor) -> float:
    """Exact for p = 2. Otherwise it is the error in the worst direction that a search finds, a lower bound."""
    if problem.p == 2:
        excess = _spread_out(problem, chosen, z) / problem.masses - 1
        return float(torch.linalg.eigvalsh(problem.rows.T @ (excess[:, None] * problem.rows)).abs().max())
    # No fit draws from this seed, so that none has seen these points.
    points = torch.cat([problem.random_points(SCREENED, torch.Generator().manual_seed(2**32 - 1)), problem.directions])
    return float(errors(problem, chosen, z, peaks(problem, chosen, z, points, HEATS)).abs().max())
