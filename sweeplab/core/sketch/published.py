"""The published recipe: leverage sampling, then weights fitted on random and adversarial points, and swaps.

Shapes: K points, M rows, N of them chosen.
"""

import torch
from torch import Tensor

from sweeplab.core.sketch.distortion import peaks
from sweeplab.core.sketch.exact import nonnegative
from sweeplab.core.sketch.problem import Problem
from sweeplab.core.sketch.sampling import sample

ROUNDS = 30
POINTS, POINTS_PER_ROW = 4096, 8
CLIMB = (24, 20, 0.8, 0.1)
SWAPPED = 0.15
ADAM_STEPS = 150


def _adam(gram: Tensor, target: Tensor, z: Tensor) -> Tensor:
    """Projected Adam on the mean squared error, from z."""
    z = z.clone()
    optimizer, rate = torch.optim.Adam([z], betas=(0.9, 0.99), eps=1e-30), 0.1 * float(z.mean())
    for step in range(ADAM_STEPS):
        optimizer.param_groups[0]["lr"], z.grad = rate * (1 - step / ADAM_STEPS), gram @ z - target
        optimizer.step()
        z.clamp_min_(0)
    return z


def published(problem: Problem, n: int, random: torch.Generator, *, adam: bool) -> tuple[Tensor, Tensor]:
    """The round's sketch that is best on all the points."""
    chosen, weights = sample(problem.rows.square().sum(1), n, random)
    z, rounds = weights * problem.masses[chosen], []
    points = problem.random_points(max(POINTS, POINTS_PER_ROW * n), random)
    shares = problem.shares(points).T.float().contiguous()  # M, K
    for remaining in range(ROUNDS, 0, -1):
        own = shares[chosen].double()
        gram, target = own @ own.T, own.sum(1)
        z = _adam(gram, target, z) if adam else nonnegative(gram, target)
        rounds.append((chosen[z > 0], z[z > 0]))
        found = peaks(problem, *rounds[-1], problem.random_points(512, random), [CLIMB])
        shares = torch.cat([shares, problem.shares(found).T.float()], dim=1)

        # Swap the lightest rows for those that agree best with what is still missing.
        kept = z.topk(min(int((z > 0).sum()), n - max(1, round(SWAPPED * n * remaining / ROUNDS)))).indices
        missing = 1 - z.float() @ shares[chosen]
        chosen, z = chosen[kept], z[kept]
        for count in map(len, torch.arange(n - len(chosen)).tensor_split(min(8, n - len(chosen)))):
            agreement = (shares @ missing).index_fill_(0, chosen, -torch.inf)
            added = agreement.topk(count).indices
            chosen, z = torch.cat([chosen, added]), torch.cat([z, z.new_zeros(count)])
            new = shares[added] - shares[added].mean(1, keepdim=True)
            missing -= torch.linalg.pinv(new @ new.T, hermitian=True) @ (new @ missing) @ new
    return min(rounds, key=lambda each: float((each[1] @ shares[each[0]].double() - 1).abs().max()))
