"""Greedy selection of rows by pivoted Cholesky of the kernel. Shapes: M rows, N of them chosen."""

import torch
from torch import Tensor

from sweeplab.core.sketch.kernel import kernel, kernel_product

REFILLS = 6
# A row whose Schur diagonal is below this repeats the chosen ones, to rounding error.
SPANNED = 1e-13


class _Selection:
    """The chosen rows S, with the factor F (|S|, M) for which FᵀF is K's projection onto them."""

    def __init__(self, directions: Tensor, masses: Tensor, p: float, n: int) -> None:
        self.directions, self.p, self.n = directions, p, n
        self.target = kernel_product(directions, masses, p)
        self.chosen: list[int] = []
        self.factor = masses.new_empty(n, len(masses))
        self.coordinates = masses.new_empty(n)  # Of the target, in the factor's orthonormal system.

    def fill(self) -> None:
        """Add the row that lowers the mean squared error most, until there are N or none helps."""
        factor, coordinates = self.factor[: len(self.chosen)], self.coordinates[: len(self.chosen)]
        residual = self.target - coordinates @ factor
        schur = 1 - torch.linalg.vector_norm(factor, dim=0).square()
        for slot in range(len(self.chosen), self.n):
            gain = (residual * schur.rsqrt()).masked_fill_(schur < SPANNED, 0)
            coordinate, pivot = gain.max(0)
            if coordinate < 1e-15:
                return
            column = kernel(self.directions @ self.directions[pivot], self.p)
            column.addmv_(self.factor[:slot].T, self.factor[:slot, pivot], alpha=-1).div_(schur[pivot].sqrt())
            self.factor[slot], self.coordinates[slot] = column, coordinate
            residual.addcmul_(column, coordinate, value=-1)
            schur.addcmul_(column, column, value=-1)
            schur[pivot] = 0
            self.chosen.append(int(pivot))

    def weights(self) -> Tensor:
        """The least-squares z on the chosen rows, which may have negative entries."""
        size = len(self.chosen)
        triangle, coordinates = self.factor[:size, self.chosen], self.coordinates[:size, None]
        solution: Tensor = torch.linalg.solve_triangular(triangle, coordinates, upper=True)
        return solution[:, 0]

    def drop(self, slot: int) -> None:
        """Remove one row, and rotate the later ones so that the factor is triangular again."""
        del self.chosen[slot]
        for row, pivot in enumerate(self.chosen[slot:], start=slot):
            pair = slice(row, row + 2)
            upper, lower = self.factor[pair, pivot].tolist()
            rotation = self.factor.new_tensor([[upper, lower], [-lower, upper]]) / abs(complex(upper, lower))
            self.factor[pair] = rotation @ self.factor[pair]
            self.coordinates[pair] = rotation @ self.coordinates[pair]


def greedy(directions: Tensor, masses: Tensor, p: float, n: int) -> tuple[Tensor, Tensor]:
    """At most n rows and positive z for them, with Σ zⱼ|vⱼ·a|^p close to Σ mᵢ|vᵢ·a|^p."""
    selection = _Selection(directions, masses, p, n)
    for _ in range(REFILLS):
        selection.fill()
        filled = len(selection.chosen)
        while (weights := selection.weights()).min() <= 0:
            selection.drop(int(weights.argmin()))
        if len(selection.chosen) == filled:
            break
    return torch.tensor(selection.chosen, device=masses.device), weights
