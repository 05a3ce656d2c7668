"""Changes of coordinates. A sketch's distortion depends only on the span of the basis, so all are free."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

LEWIS_STEPS = 12


def orthonormal(basis: Tensor) -> Tensor:
    """Orthonormal columns (M, rank) with the span of `basis` (M, d), in float64.

    The rank is judged at the precision in which the basis came, but no coarser than float32.
    """
    single = basis.is_floating_point() and basis.dtype != torch.float64
    columns = basis.double()
    columns = columns / columns.abs().amax(0).clamp_min(torch.finfo(torch.float64).tiny)
    _, values, right = torch.linalg.svd(columns, full_matrices=False)
    kept = values > values[0] * (1e-6 if single else 1e-12)
    # Mapped row by row, since the SVD's own left vectors would turn tiny rows into rounding noise.
    rows: Tensor = columns @ (right[kept].T / values[kept])
    return rows


def lewis_position(rows: Tensor, p: float) -> Tensor:
    """Coordinates in which a ↦ Σ|row·a|^p is nearly round, and ‖row‖^p is the row's Lewis weight."""
    step = min(1.0, 2 / p)  # Full steps diverge from p = 4 on.
    weights = rows.square().sum(1, keepdim=True)
    for _ in range(0 if p == 2 else LEWIS_STEPS):
        weighted = rows * weights.clamp_min(1e-250) ** (1 / 2 - 1 / p)
        factor = torch.linalg.cholesky(weighted.T @ weighted, upper=True)
        rows = torch.linalg.solve_triangular(factor, rows, upper=True, left=False)
        weights = weights ** (1 - step) * rows.norm(dim=1, keepdim=True) ** (p * step)
    return rows


def directions_and_masses(rows: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """Unit rows vᵢ (M, d) and masses mᵢ (M,) that sum to 1, with Σ|rowᵢ·a|^p ∝ Σ mᵢ|vᵢ·a|^p."""
    lengths = rows.norm(dim=1)
    masses = (lengths / lengths.max()) ** p
    return normalize(rows, dim=1, eps=1e-300), masses / masses.sum()
