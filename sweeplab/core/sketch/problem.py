"""A basis and a p in the form that the methods share. Shapes: M rows, d dimensions, K directions."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sweeplab.core.sketch.kernel import kernel, kernel_product
from sweeplab.core.sketch.position import directions_and_masses, lewis_position

NEGLIGIBLE = 1e-30  # The weight z/m of a row with less mass would overflow float32.


class Problem:
    """Find few rows and positive z with Σ zⱼ|vⱼ·a|^p close to Σ mᵢ|vᵢ·a|^p, for unit rows v and masses m.

    Only the `usable` rows of the orthonormal `rows` take part, and the methods number those.
    """

    def __init__(self, rows: Tensor, p: float) -> None:
        directions, masses = directions_and_masses(lewis_position(rows, p), p)
        self.usable = (masses > NEGLIGIBLE).nonzero()[:, 0]
        self.rows, self.directions, self.masses = rows[self.usable], directions[self.usable], masses[self.usable]
        self.p, (self.m, self.d) = p, self.directions.shape

    @functools.cached_property
    def target(self) -> Tensor:
        """K·m."""
        return kernel_product(self.directions, self.masses, self.p)

    def kernel(self, rows: Tensor | int, columns: Tensor | slice = slice(None)) -> Tensor:
        return kernel(self.directions[rows] @ self.directions[columns].T, self.p)

    def random_points(self, count: int, random: torch.Generator) -> Tensor:
        """On the sphere. They are drawn on the CPU, so that a seed means the same on any device."""
        return normalize(torch.randn(count, self.d, generator=random)).to(self.directions)

    def shares(self, points: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """|vⱼ·a|^p / Σ mᵢ|vᵢ·a|^p, of shape (K, columns). Its product with z is 1 plus the signed error."""
        blocks = (
            (block @ self.directions.T).abs_().pow_(self.p) for block in points.split(64 if points.is_cpu else 4096)
        )
        return torch.cat([powers[:, columns] / (powers @ self.masses)[:, None] for powers in blocks])
