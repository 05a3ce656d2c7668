"""Annealed swaps of rows, to lower the mean squared error. Shapes: M rows, N slots for them."""

import math

import torch
from torch import Tensor

from sweeplab.core.sketch.greedy import SPANNED
from sweeplab.core.sketch.problem import Problem

TRIES = 6000
FEWEST_PASSES, MOST_PASSES = 6, 100
FIRST_TEMPERATURE = 0.75  # In units of the loss per slot.
SLOTS_AT_ONCE = 16
EMPTY = -1


class _Slots:
    """Rows S with their least-squares z, kept up to date by rank-2 changes to H, the inverse of K_SS."""

    def __init__(self, problem: Problem, chosen: Tensor, n: int) -> None:
        self.problem, self.rows = problem, chosen.tolist() + [EMPTY] * (n - len(chosen))
        self.columns = problem.masses.new_zeros(n, problem.m)  # K_S
        for start in range(0, len(chosen), SLOTS_AT_ONCE):
            some = chosen[start : start + SLOTS_AT_ONCE]
            self.columns[start : start + len(some)] = problem.kernel(some)
        self.total = problem.masses @ problem.target

    def refactor(self) -> float:
        """Clear the rounding errors of the updates. Returns the loss, or infinity if they have misled us."""
        rows = torch.tensor(self.rows, device=self.total.device)
        full = rows != EMPTY
        factor, failed = torch.linalg.cholesky_ex(self.columns[:, rows] * full + torch.diag(~full), upper=False)
        if failed:
            return math.inf
        target = self.problem.target[rows] * full
        self.inverse = torch.cholesky_inverse(factor) * full
        self.z = torch.cholesky_solve(target[:, None], factor)[:, 0]
        self.residual = self.problem.target - self.z @ self.columns
        self.schur = 1 - torch.linalg.solve_triangular(factor, self.columns, upper=False).square_().sum(0)
        return float(self.total - self.z @ target) if (self.z[full] > 0).all() else math.inf

    def _swap(self, slot: int, reach: Tensor, noise: Tensor, later: slice, reaches: Tensor) -> None:
        """Offer the slot to every row. `reach` is its row of H·K_S, and `reaches` those of the `later` slots."""
        inverse = self.inverse[slot].clone()
        pivot, weight = (1.0, 0.0) if self.rows[slot] == EMPTY else (float(inverse[slot]), float(self.z[slot]))
        residual, schur = (
            self.residual.add(reach, alpha=weight / pivot),
            self.schur.addcmul(reach, reach, value=1 / pivot),
        )
        gain = residual.square().div_(schur).add_(noise).masked_fill_((residual <= 0) | (schur < SPANNED), -math.inf)
        row = int(gain.argmax())
        if row == self.rows[slot] or gain[row] == -math.inf:
            return
        remaining = float(schur[row])
        weight_of_row = float(residual[row]) / remaining
        mix = (self.inverse @ self.columns[:, row].contiguous()).add_(inverse, alpha=-float(reach[row]) / pivot)
        mix[slot] = 0
        z = self.z.add(inverse, alpha=-weight / pivot).add_(mix, alpha=-weight_of_row)
        z[slot] = weight_of_row
        if z.min() < 0:
            return
        own = self.problem.kernel(row)
        fresh = own.addmv(self.columns.T, mix, alpha=-1)  # What the row adds to the others.
        mix[slot], self.columns[slot], self.rows[slot], self.z = -1, own, row, z
        self.residual, self.schur = (
            residual.add_(fresh, alpha=-weight_of_row),
            schur.addcmul_(fresh, fresh, value=-1 / remaining),
        )
        change = torch.stack([inverse / -pivot, mix / remaining], dim=1)
        self.inverse.addmm_(change, torch.stack([inverse, mix]))
        reaches.addmm_(change[later], torch.stack([reach, -fresh]))

    def sweep(self, temperature: float, random: torch.Generator) -> None:
        n, m = self.columns.shape
        gumbel = torch.empty(2 * m, dtype=torch.float64).exponential_(generator=random).log_().to(self.z) * -temperature
        offsets = torch.randint(m, (n,), generator=random).tolist()
        for start in range(0, n, SLOTS_AT_ONCE):
            stop = min(n, start + SLOTS_AT_ONCE)
            reaches = self.inverse[start:stop] @ self.columns
            for index, slot in enumerate(range(start, stop)):
                noise = gumbel[offsets[slot] : offsets[slot] + m]
                self._swap(slot, reaches[index], noise, slice(slot + 1, stop), reaches[index + 1 :])


def _equal_arcs(problem: Problem, n: int) -> Tensor:
    """In the plane: rows that cut the mass into equal arcs. Single swaps are slow to even out their spacing."""
    order = (torch.atan2(*problem.directions.T) % math.pi).argsort()
    marks = (torch.arange(n).to(problem.masses) + 0.3) / n
    rows: Tensor = order[torch.searchsorted(problem.masses[order].cumsum(0), marks)].unique()
    return rows


def anneal(problem: Problem, chosen: Tensor, z: Tensor, n: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """The best set of up to n rows that the swaps pass through, and its z."""
    slots = _Slots(problem, chosen, n)
    loss = lowest = slots.refactor()
    for remaining in torch.linspace(1, 0, min(max(TRIES // n, FEWEST_PASSES), MOST_PASSES)).tolist():
        if not 0 < loss < math.inf:
            break
        slots.sweep(FIRST_TEMPERATURE * remaining**2 * lowest / n, random)
        if (loss := slots.refactor()) < lowest:
            lowest, chosen, z = loss, chosen.new_tensor(slots.rows)[slots.z > 0], slots.z[slots.z > 0]
    if problem.d == 2 and (arcs := _Slots(problem, rows := _equal_arcs(problem, n), len(rows))).refactor() < lowest:
        return rows, arcs.z
    return chosen, z
