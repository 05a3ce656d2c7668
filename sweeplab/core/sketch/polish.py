"""The minimax polish: moving the weights to flatten the peaks that an adversary finds. Shapes: T peaks, N rows."""

import torch
from torch import Tensor

from sweeplab.core.sketch.distortion import peaks
from sweeplab.core.sketch.problem import Problem

ROUNDS = 10
CLIMBERS = 160  # For each sign, at least.
CLIMB = (20, 0.8, 0.1)
SCREENED = 4
NEWTON_STEPS = 3
ORDER = 40
PROXIMITY = 0.3


def _newton(shares: Tensor, metric: Tensor, z: Tensor) -> Tensor:
    """Lower a high norm of the error at the peaks. Staying near z in K's metric keeps new ones from rising."""
    start, error = z, shares @ z - 1
    height = error.abs().max()
    total = (error / height).pow(ORDER).sum()
    metric = metric * (PROXIMITY / height**2)

    def objective(z: Tensor) -> Tensor:
        return ((shares @ z - 1) / height).pow(ORDER).sum() / (ORDER * total) + (z - start) @ metric @ (z - start) / 2

    for _ in range(NEWTON_STEPS):
        error = (shares @ z - 1) / height
        curvature = error.pow(ORDER - 2) / total
        gradient = (curvature * error / height) @ shares + metric @ (z - start)
        felt = curvature > 1e-4 * curvature.max()
        scaled = shares[felt] * ((ORDER - 1) * curvature[felt]).sqrt_().div_(height)[:, None]
        free = (z > 0) | (gradient < 0)
        factor, failed = torch.linalg.cholesky_ex(metric.addmm(scaled.T, scaled)[free][:, free])
        if failed:
            break
        step, before = torch.zeros_like(z), objective(z)
        step[free] = torch.cholesky_solve(gradient[free, None], factor)[:, 0]
        tried = ((z - length * step).clamp_min_(0) for length in (1, 0.5, 0.2, 0.05))
        z = next((each for each in tried if objective(each) < before), z)
    return z


def polish(problem: Problem, chosen: Tensor, z: Tensor, random: torch.Generator) -> Tensor:
    """The iterate that is best on all the peaks found: judged on fewer, the polish would do harm."""
    metric = problem.kernel(chosen, chosen) / (problem.masses @ problem.target)  # The mean squared change of the error.
    climbers, iterates = max(CLIMBERS, len(chosen) // 2), [z]
    shares = z.new_empty(0, len(chosen))
    for remaining in range(ROUNDS, -1, -1):
        starts = problem.random_points(SCREENED * 2 * climbers, random)
        starts = torch.cat([starts, problem.directions[chosen]])
        found = peaks(problem, chosen, iterates[-1], starts, [(climbers, *CLIMB)])
        shares = torch.cat([shares, problem.shares(found, chosen)])
        if remaining:
            iterates.append(_newton(shares, metric, iterates[-1]))
    return min(iterates, key=lambda z: float((shares @ z - 1).abs().max()))
