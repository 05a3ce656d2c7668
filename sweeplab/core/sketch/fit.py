"""`fit_sketch`: checks a basis, and hands it to one of the methods."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sweeplab.core.sketch.distortion import distortion
from sweeplab.core.sketch.exact import is_exact, match_moments
from sweeplab.core.sketch.greedy import greedy
from sweeplab.core.sketch.position import directions_and_masses, orthonormal
from sweeplab.core.sketch.sampling import sample


@dataclass(frozen=True, eq=False)
class Sketch:
    """Rows `indices`, ascending, and positive `weights`, with Σⱼ wⱼ|u_{iⱼ}·a|^p close to Σᵢ|uᵢ·a|^p.

    Both are torch tensors if the basis was one, and NumPy arrays otherwise.
    """

    indices: Any
    weights: Any
    p: float
    _measure: Callable[[], float] = field(repr=False)

    @functools.cached_property
    def epsilon(self) -> float:
        """The worst relative error over the basis's span: exact for p = 2, else an adversary's lower bound."""
        return self._measure()


def _fit_greedy(rows: Tensor, p: float, n: int, seed: int) -> tuple[Tensor, Tensor]:
    directions, masses = directions_and_masses(rows, p)
    usable = (masses > 1e-30).nonzero()[:, 0]  # The weight z/m of any other row would overflow float32.
    directions, masses = directions[usable], masses[usable]
    if is_exact(rows.shape[1], p, n):
        chosen, carried = match_moments(directions, masses, p)
    else:
        chosen, carried = greedy(directions, masses, p, n)
    return usable[chosen], carried / masses[chosen]


def _fit_leverage(rows: Tensor, p: float, n: int, seed: int) -> tuple[Tensor, Tensor]:
    return sample(rows.square().sum(1).clamp_min(1e-200), n, seed)


_METHODS = {"greedy": _fit_greedy, "leverage": _fit_leverage}


def fit_sketch(
    basis: ArrayLike | Tensor, p: float, n: int, method: Literal["greedy", "leverage"] = "greedy", *, seed: int = 0
) -> Sketch:
    """Choose at most n of the M rows of `basis` (M, d), and weights, to keep Lp norms on its span.

    `greedy` is deterministic, and exact for even p once n ≥ C(d+p−1, p). `leverage` samples rows by their
    leverage scores, using `seed`.
    """
    matrix = basis.detach() if isinstance(basis, Tensor) else torch.from_numpy(np.array(basis))
    n = operator.index(n)
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")
    if matrix.ndim != 2 or matrix.is_complex():
        raise ValueError(f"basis must be a real (M, d) matrix, not {matrix.dtype} of {tuple(matrix.shape)}")
    if not matrix.isfinite().all():
        raise ValueError("basis holds NaN or infinite values")
    if not 1 <= p < math.inf:
        raise ValueError(f"p must be a finite number of at least 1, not {p!r}")
    live = (matrix != 0).any(1).nonzero()[:, 0]
    if not len(live):
        raise ValueError("basis has no nonzero row, so there is nothing to sketch")
    rows = orthonormal(matrix[live])
    if n < rows.shape[1]:
        raise ValueError(f"n = {n} rows cannot span d = {rows.shape[1]} dimensions: raise n or lower d")

    every_weight = rows.new_full((len(rows),), float(n >= len(rows)))
    if n < len(rows):
        chosen, fitted = _METHODS[method](rows, p, n, seed)
        every_weight[chosen] = fitted
    indices, weights = live[every_weight > 0], every_weight[every_weight > 0]
    measure = functools.partial(distortion, rows, every_weight, p)
    if isinstance(basis, Tensor):
        return Sketch(indices, weights, p, measure)
    return Sketch(indices.numpy(), weights.numpy(), p, measure)
