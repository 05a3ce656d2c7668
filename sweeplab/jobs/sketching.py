"""A trial of the `sketch` job: the fit, and its measurements. Shapes: B tokens, M channels."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sweeplab.core.sketch.fit import Sketcher
from sweeplab.core.sketch.position import orthonormal
from sweeplab.core.sketch.sketch import Sketch
from sweeplab.jobs.bases import basis_of
from sweeplab.jobs.groups import SketchMethod
from sweeplab.jobs.sketch import Source, rows_to_keep
from sweeplab.sweep.context import Context

FILE = "sketch.safetensors"
RANDOM_DIRECTIONS = 4096


class Fit(NamedTuple):
    d: int | None
    variance: float | None
    p: float
    n: int | None
    ratio: float | None
    epsilon: float | None
    method: SketchMethod
    refit: bool
    seed: int


_recent: list[tuple[Tensor, float, Sketcher]] = []
RECENT = 4


def _sketcher(basis: Tensor, p: float) -> Sketcher:
    """A process runs a stage's trials in turn, so the rungs of a ladder can share their work."""
    for known, order, sketcher in _recent:
        if order == p and known.equal(basis):
            return sketcher
    _recent[:] = [(basis, p, Sketcher(basis, p)), *_recent[: RECENT - 1]]
    return _recent[0][2]


def _errors(sketch: Sketch, vectors: Tensor) -> Tensor:
    """The relative error (B,) of the p-th power of the norm of each of the vectors (B, M)."""
    sizes = vectors.abs().double()
    powers = sizes.div_(sizes.amax(1, keepdim=True)).pow_(sketch.p)
    return torch.abs(powers[:, sketch.indices] @ sketch.weights / powers.sum(1) - 1)


def _on_random_directions(sketch: Sketch, basis: Tensor) -> float:
    rows = orthonormal(basis)
    points = torch.randn(RANDOM_DIRECTIONS, rows.shape[1], generator=torch.Generator().manual_seed(2**32 - 2)).to(rows)
    return max(float(_errors(sketch, block @ rows.T).max()) for block in points.split(128))


def measure(context: Context, source: Source, fit: Fit) -> dict[str, Any]:
    if (basis := basis_of(context, source, fit.d, fit.variance)) is None:
        # A result and not a failure, like the parent's divergence: no retry could change it.
        return {"epsilon": None, "note": "the model's activations are all zero or not finite"}
    (m, d), started = basis.matrix.shape, time.perf_counter()
    n = None if fit.epsilon else rows_to_keep(fit.n, fit.ratio, m)
    sketch = _sketcher(basis.matrix, fit.p).fit(n, fit.method, epsilon=fit.epsilon, seed=fit.seed, refit=fit.refit)
    seconds = time.perf_counter() - started
    sketch.save(context.artifacts / FILE)
    real = None if basis.held_out is None else _errors(sketch, basis.held_out)
    return {
        "d": d,
        "n": n or len(sketch.indices),
        "m": m,
        "epsilon": sketch.epsilon,
        "random_epsilon": _on_random_directions(sketch, basis.matrix),
        "held_out_error": None if real is None else float(real.nanmedian()),
        "held_out_max_error": None if real is None else float(real.nan_to_num(0).max()),
        "explained_variance": basis.explained_variance,
        "rows": len(sketch.indices),
        "largest_weight": float(sketch.weights.max()),
        "seconds": seconds,
    }
