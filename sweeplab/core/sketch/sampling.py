"""Importance sampling of rows: the baseline that a fitted sketch has to beat."""

import torch
from torch import Tensor


def _inclusion(scores: Tensor, n: int) -> Tensor:
    """Probabilities min(1, c·score), with c such that they sum to n."""
    ranked = scores.sort(descending=True).values
    remaining = ranked.flip(0).cumsum(0).flip(0)[:n]
    # The right c for k rows that are certain to be taken is (n − k) over the other rows' total.
    factors = torch.arange(n, 0, -1, device=scores.device) / remaining
    return (scores * factors.max()).clamp_max(1)


def sample(scores: Tensor, n: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """n distinct rows by systematic sampling in random order, with weights that make sums unbiased."""
    order = torch.randperm(len(scores), generator=random).to(scores.device)
    probabilities = _inclusion(scores.clamp_min(1e-200), n)
    marks = (torch.arange(n) + torch.rand(1, dtype=torch.float64, generator=random)).to(scores.device)
    places = torch.searchsorted(probabilities[order].cumsum(0), marks, right=True)
    chosen = order[places.clamp_max(len(scores) - 1)].unique()
    return chosen, 1 / probabilities[chosen]
