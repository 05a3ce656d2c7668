"""Exact sketches for even p, where Σ|v·a|^p is a polynomial in a whose coefficients can be matched."""

import itertools
import math

import torch
from torch import Tensor


def is_exact(d: int, p: float, n: int) -> bool:
    """Whether n rows suffice for an exact sketch: one for each monomial of degree p in d variables."""
    return p % 2 == 0 and n >= math.comb(d + int(p) - 1, int(p))


def match_moments(directions: Tensor, masses: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Rows and positive z with the same degree-p moments as all the rows have under their masses."""
    from scipy.optimize import nnls

    powers = itertools.combinations_with_replacement(range(directions.shape[1]), int(p))
    monomials = torch.stack([directions[:, list(power)].prod(1) for power in powers])
    monomials /= monomials.norm(dim=1, keepdim=True).clamp_min(1e-8)
    solution, _ = nnls(monomials.cpu().numpy(), (monomials @ masses).cpu().numpy())
    weights = torch.as_tensor(solution, device=masses.device)
    chosen = weights.nonzero()[:, 0]
    return chosen, weights[chosen]
