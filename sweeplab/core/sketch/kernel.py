"""The kernel K(u, v) = E |u·g|^p |v·g|^p over Gaussian g, for unit u and v, scaled so that K(u, u) = 1.

It is proportional to ₂F₁(−p/2, −p/2; ½; ρ²), with ρ = |u·v|. The mean squared error of weights z against
masses m over the sphere is then proportional to (z − m)ᵀK(z − m), with no sampling.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

SPLINE_PIECES = 4096
BLOCK = 256  # Blocks of K this wide stay in the processor's cache.


@functools.lru_cache(maxsize=16)
def _spline(p: float, device: torch.device) -> Tensor:
    """Cubic coefficients (4, pieces) of K against the angle, in which it is smooth even at ρ = 1."""
    from scipy.interpolate import CubicSpline
    from scipy.special import hyp2f1

    values = hyp2f1(-p / 2, -p / 2, 0.5, np.cos(np.linspace(0, math.pi / 2, SPLINE_PIECES + 1)) ** 2)
    spline = CubicSpline(np.arange(SPLINE_PIECES + 1), values / values[0], bc_type="clamped")
    return torch.as_tensor(spline.c, device=device)


def kernel(cosines: Tensor, p: float) -> Tensor:
    """K at each of the given u·v."""
    rho = cosines.clamp(-1, 1)
    squared = rho * rho
    if p == 1:
        return (1 - squared).sqrt_().addcmul_(rho, rho.asin()).mul_(2 / math.pi)
    if p == 3:
        root = (1 - squared).sqrt_().mul_(4 + 11 * squared)
        return root.addcmul_(rho.asin().mul_(rho), 9 + 6 * squared).mul_(2 / (15 * math.pi))
    if p % 2 == 0:
        series = [1.0]  # It ends after p/2 + 1 terms.
        for k in range(int(p) // 2):
            series.append(series[-1] * (k - p / 2) ** 2 / ((k + 0.5) * (k + 1)))
        value = torch.zeros_like(rho)
        for coefficient in reversed(series):
            value.mul_(squared).add_(coefficient / sum(series))
        return value
    place = rho.abs_().acos_().mul_(SPLINE_PIECES / (math.pi / 2))
    piece = place.long().clamp_max_(SPLINE_PIECES - 1)
    place -= piece
    value = torch.zeros_like(place)
    for coefficients in _spline(p, place.device):
        value.mul_(place).add_(coefficients.take(piece))
    return value


def kernel_product(directions: Tensor, masses: Tensor, p: float) -> Tensor:
    """K·m for unit rows (M, d), from the blocks on and above the diagonal, never holding all of K."""
    size = BLOCK if directions.is_cpu else 16 * BLOCK
    blocks = [slice(start, start + size) for start in range(0, len(masses), size)]
    product = torch.zeros_like(masses)
    for index, rows in enumerate(blocks):
        for columns in blocks[index:]:
            block = kernel(directions[rows] @ directions[columns].T, p)
            product[rows].addmv_(block, masses[columns])
            if columns != rows:
                product[columns].addmv_(block.T, masses[rows])
    return product
