"""`fit_sketch`: checks a basis, and hands it to one of the methods."""

import functools
import math
import operator
import typing
from typing import Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sweeplab.core.sketch.distortion import distortion
from sweeplab.core.sketch.exact import is_exact, match_moments, nonnegative
from sweeplab.core.sketch.greedy import Greedy
from sweeplab.core.sketch.polish import polish
from sweeplab.core.sketch.position import orthonormal
from sweeplab.core.sketch.problem import Problem
from sweeplab.core.sketch.published import published
from sweeplab.core.sketch.sampling import sample
from sweeplab.core.sketch.sketch import Sketch
from sweeplab.core.sketch.swaps import anneal

Method: TypeAlias = Literal[
    "minimax", "greedy", "published", "published-adam", "magnitude", "uniform", "leverage", "lewis"
]
METHODS = typing.get_args(Method)
BASELINES = METHODS[4:]
CLOSE_ENOUGH = 1.05  # The search for the fewest rows ends when it knows them within this factor.


class Sketcher:
    """Fits any number of sketches to one basis (M, d) and p. They share their work, but not their results."""

    def __init__(self, basis: ArrayLike | Tensor, p: float) -> None:
        self._as_numpy = not isinstance(basis, Tensor)
        matrix = basis.detach() if isinstance(basis, Tensor) else torch.from_numpy(np.array(basis))
        if matrix.ndim != 2 or matrix.is_complex():
            raise ValueError(f"basis must be a real (M, d) matrix, not {matrix.dtype} of {tuple(matrix.shape)}")
        if not matrix.isfinite().all():
            raise ValueError("basis holds NaN or infinite values")
        if not 1 <= p < math.inf:
            raise ValueError(f"p must be a finite number of at least 1, not {p!r}")
        self._live = (matrix != 0).any(1).nonzero()[:, 0]
        if not len(self._live):
            raise ValueError("basis has no nonzero row, so there is nothing to sketch")
        self._problem = Problem(orthonormal(matrix[self._live]), p)
        self._magnitudes = matrix[self._live[self._problem.usable]].double().norm(dim=1)

    @functools.cached_property
    def _greedy(self) -> Greedy:
        return Greedy(self._problem)

    def _baseline(self, n: int, method: Method, random: torch.Generator) -> tuple[Tensor, Tensor]:
        problem, masses = self._problem, self._problem.masses
        if method == "magnitude":  # With one common weight, which makes the mean right.
            chosen = self._magnitudes.topk(n).indices
            return chosen, masses[chosen] / masses[chosen].sum()
        scores = {"uniform": torch.ones_like(masses), "leverage": problem.rows.square().sum(1), "lewis": masses}
        chosen, weights = sample(scores[method], n, random)
        return chosen, weights * masses[chosen]

    def _solve(self, n: int, method: Method, seed: int, refit: bool) -> tuple[Tensor, Tensor]:
        problem, random = self._problem, torch.Generator().manual_seed(seed)
        if n >= problem.m:
            return torch.arange(problem.m, device=problem.masses.device), problem.masses
        if method in BASELINES:
            chosen, z = self._baseline(n, method, random)
            return chosen, nonnegative(problem.kernel(chosen, chosen), problem.target[chosen]) if refit else z
        if problem.d == 1:  # Any row is a multiple of every other.
            return problem.masses.argmax()[None], problem.masses.sum()[None]
        if is_exact(problem.d, problem.p, n):
            return match_moments(problem.directions, problem.masses, problem.p)
        if method.startswith("published"):
            return published(problem, n, random, adam=method == "published-adam")
        chosen, z = self._greedy.sketch(n)
        if method == "minimax":
            chosen, z = anneal(problem, chosen, z, n, random)
            z = polish(problem, chosen, z, random)
        return chosen, z

    def _with_rows(self, n: int, method: Method, seed: int, refit: bool) -> Sketch:
        problem = self._problem
        if n >= len(self._live):
            indices, weights, measure = (
                self._live,
                problem.masses.new_ones(len(self._live)),
                functools.partial(float, 0),
            )
        else:
            with torch.inference_mode():  # It makes each of the many small operations cheaper.
                chosen, z = self._solve(n, method, seed, refit)
            order = chosen.argsort()
            chosen, z = chosen[order][z[order] > 0], z[order][z[order] > 0]
            indices, weights = self._live[problem.usable[chosen]], z / problem.masses[chosen]
            measure = functools.partial(distortion, problem, chosen, z)
        if self._as_numpy:
            return Sketch(indices.numpy(), weights.numpy(), problem.p, measure)
        return Sketch(indices, weights, problem.p, measure)

    def _with_error(self, epsilon: float, method: Method, seed: int, refit: bool) -> Sketch:
        """By doubling, then bisection. ε does not always fall with N, so a smaller sketch may exist."""
        too_few, enough = self._problem.d - 1, 2 * self._problem.d
        while (best := self._with_rows(enough, method, seed, refit)).epsilon > epsilon:
            too_few, enough = enough, 2 * enough
        while (enough := len(best.indices)) > max(too_few + 1, CLOSE_ENOUGH * too_few):
            middle = (too_few + enough) // 2
            if (sketch := self._with_rows(middle, method, seed, refit)).epsilon > epsilon:
                too_few = middle
            else:
                best = sketch
        return best

    def fit(
        self,
        n: int | None = None,
        method: Method = "minimax",
        *,
        epsilon: float | None = None,
        seed: int = 0,
        refit: bool = False,
    ) -> Sketch:
        """As `fit_sketch`."""
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        if (n is None) == (epsilon is None):
            raise ValueError("give either n, the number of rows, or a target epsilon")
        if epsilon is not None:
            if not epsilon > 0:
                raise ValueError(f"epsilon must be positive, not {epsilon!r}")
            return self._with_error(epsilon, method, seed, refit)
        if (n := operator.index(n or 0)) < self._problem.d:
            raise ValueError(f"n = {n} rows cannot span d = {self._problem.d} dimensions: raise n or lower d")
        return self._with_rows(n, method, seed, refit)


def fit_sketch(
    basis: ArrayLike | Tensor,
    p: float,
    n: int | None = None,
    method: Method = "minimax",
    *,
    epsilon: float | None = None,
    seed: int = 0,
    refit: bool = False,
) -> Sketch:
    """Choose at most n of the M rows of `basis` (M, d), and weights, to keep Lp norms on its span.

    With `epsilon` in place of n, it keeps about the fewest rows that reach it. `minimax` is the most accurate
    method and `greedy` the fastest fit; these and `published` are exact for even p once n ≥ C(d+p−1, p). The
    baselines `magnitude`, `uniform`, `leverage` and `lewis` get least-squares weights with `refit`. The work
    is done on the basis's device. For a ladder of n, use one `Sketcher`.
    """
    return Sketcher(basis, p).fit(n, method, epsilon=epsilon, seed=seed, refit=refit)
