"""Greedy selection of rows by pivoted Cholesky of the kernel. Shapes: M rows, N of them chosen."""

import copy

import torch
from torch import Tensor

from sweeplab.core.sketch.problem import Problem

REFILLS = 6
# A row whose Schur diagonal is below this repeats the chosen ones, to rounding error.
SPANNED = 1e-13
# Once the factor has left the cache, one pass over it serves the likeliest next pivots together, and those
# are taken for as long as their gain is nearly the best.
CACHED_ELEMENTS = 2**22
LIKELY_PIVOTS = 32
NEARLY_BEST = 0.8


class Greedy:
    """The chosen rows S, with the factor F (|S|, M) for which FᵀF is K's projection onto them.

    It only ever grows, so that its prefixes serve every N of a ladder.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.chosen = problem, list[int]()
        self.factor = problem.masses.new_empty(0, problem.m)
        self.coordinates = problem.masses.new_empty(0)  # Of the target, in the factor's orthonormal system.
        self._restart(0, 0)

    def _restart(self, kept: int, room: int) -> None:
        """Go on from the first `kept` rows, in arrays of our own."""
        self.chosen = self.chosen[:kept]
        self._make_room(room)
        self._take_stock()

    def _make_room(self, room: int) -> None:
        size, factor, coordinates = len(self.chosen), self.factor, self.coordinates
        self.factor, self.coordinates = factor.new_empty(room, self.problem.m), factor.new_empty(room)
        self.factor[:size], self.coordinates[:size] = factor[:size], coordinates[:size]

    def _take_stock(self) -> None:
        factor = self.factor[: len(self.chosen)]
        self._residual = self.problem.target - self.coordinates[: len(factor)] @ factor
        self._schur = 1 - torch.linalg.vector_norm(factor, dim=0).square()
        self._projected = 0  # The rows onto which the likely pivots have been projected.
        self._likely: Tensor
        self._projections: Tensor

    def _pivot(self, gain: Tensor) -> tuple[int, Tensor]:
        """The next row, and its column of K less the projection onto the chosen rows."""
        factor = self.factor[: len(self.chosen)]
        if factor.numel() <= CACHED_ELEMENTS:
            column = self.problem.kernel(pivot := int(gain.argmax()))
        else:
            if not self._projected or gain[self._likely].max() < NEARLY_BEST * gain.max():
                self._likely, self._projected = gain.topk(LIKELY_PIVOTS).indices, len(factor)
                self._projections = factor[:, self._likely].T @ factor
            pivot = int(self._likely[best := gain[self._likely].argmax()])
            column, factor = self.problem.kernel(pivot) - self._projections[best], factor[self._projected :]
        return pivot, column.addmv_(factor.T, factor[:, pivot], alpha=-1)

    def _fill(self, n: int) -> None:
        """Add the row that lowers the mean squared error most, until there are n or none helps."""
        for slot in range(len(self.chosen), n):
            gain = (self._residual * self._schur.rsqrt()).masked_fill_(self._schur < SPANNED, 0)
            if gain.max() < 1e-15:
                return
            pivot, column = self._pivot(gain)
            self.factor[slot], self.coordinates[slot] = column.div_(self._schur[pivot].sqrt()), gain[pivot]
            self._residual.addcmul_(column, gain[pivot], value=-1)
            self._schur.addcmul_(column, column, value=-1)
            self._schur[pivot] = 0
            self.chosen.append(pivot)

    def _weights(self) -> Tensor:
        """The least-squares z on the chosen rows, which may have negative entries."""
        size = len(self.chosen)
        triangle, coordinates = self.factor[:size, self.chosen], self.coordinates[:size, None]
        solution: Tensor = torch.linalg.solve_triangular(triangle, coordinates, upper=True)
        return solution[:, 0]

    def _drop(self, slot: int) -> None:
        """Remove one row, and rotate the later ones so that the factor is triangular again."""
        del self.chosen[slot]
        for row, pivot in enumerate(self.chosen[slot:], start=slot):
            pair = slice(row, row + 2)
            upper, lower = self.factor[pair, pivot].tolist()
            rotation = self.factor.new_tensor([[upper, lower], [-lower, upper]]) / abs(complex(upper, lower))
            self.factor[pair] = rotation @ self.factor[pair]
            self.coordinates[pair] = rotation @ self.coordinates[pair]

    def sketch(self, n: int) -> tuple[Tensor, Tensor]:
        """At most n rows and positive z for them. The result does not depend on what was asked for before."""
        if n > len(self.factor):
            self._make_room(n)
            self._fill(n)
        (branch := copy.copy(self))._restart(n, n)
        for refills in range(REFILLS, 0, -1):
            filled = len(branch.chosen)
            while (z := branch._weights()).min() <= 0:
                branch._drop(int(z.argmin()))
            if len(branch.chosen) == filled or refills == 1:
                break
            branch._take_stock()
            branch._fill(n)
        return torch.tensor(branch.chosen, device=z.device), z
