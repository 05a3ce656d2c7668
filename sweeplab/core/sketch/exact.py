"""Weights by nonnegative least squares. For even p they can be exact, since Σ|v·a|^p is then a polynomial in a."""

import itertools
import math

import torch
from scipy.optimize import nnls
from torch import Tensor


def nonnegative(gram: Tensor, target: Tensor) -> Tensor:
    """The z ≥ 0 that minimises zᵀ·gram·z − 2 zᵀ·target."""
    ridge = torch.diag(gram.diagonal() * 1e-12)  # Repeated rows make it singular.
    factor = torch.linalg.cholesky(gram + ridge, upper=True)
    projected = torch.linalg.solve_triangular(factor.T, target[:, None], upper=False)[:, 0]
    solution, _ = nnls(factor.cpu().numpy(), projected.cpu().numpy(), maxiter=30 * len(target))
    return torch.as_tensor(solution, device=target.device)


def is_exact(d: int, p: float, n: int) -> bool:
    """Whether n rows suffice for an exact sketch: one for each monomial of degree p in d variables."""
    return p % 2 == 0 and n >= math.comb(d + int(p) - 1, int(p))


def match_moments(directions: Tensor, masses: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Rows and positive z with the same degree-p moments as all the rows have under their masses."""
    powers = itertools.combinations_with_replacement(range(directions.shape[1]), int(p))
    monomials = torch.stack([directions[:, list(power)].prod(1) for power in powers])
    monomials /= monomials.norm(dim=1, keepdim=True).clamp_min(1e-8)
    solution, _ = nnls(monomials.cpu().numpy(), (monomials @ masses).cpu().numpy())
    weights = torch.as_tensor(solution, device=masses.device)
    chosen = weights.nonzero()[:, 0]
    return chosen, weights[chosen]
