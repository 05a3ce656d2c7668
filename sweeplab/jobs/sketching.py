"""Fitting a sketch to a trained model's activations, and measuring it. Shapes: B tokens, M channels."""

import functools
import os
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from sweeplab.core.activations import principal_basis, recorded
from sweeplab.core.sketch.fit import fit_sketch
from sweeplab.jobs import trained
from sweeplab.jobs.train import Model
from sweeplab.sweep.context import Context

BATCH_TOKENS = 2048
HELD_OUT_TOKENS = 4096


# A stage lists its trials parent by parent, so one process fits many sketches to each set of activations.
@functools.lru_cache(maxsize=1)
def _activations(artifacts: Path, model: Model, layer: int) -> tuple[Tensor, Tensor]:
    """The FFN's activations (B, M) on the calibration text, and on held-out text."""
    device = "cuda" if int(os.environ.get("SWEEPLAB_GPUS", 0)) else "cpu"
    transformer, calibration, held_out = trained.restore(artifacts, model)
    transformer.to(device)

    def on(sequences: Tensor) -> Tensor:
        with torch.no_grad(), recorded([transformer.ffn_activations()[layer]]) as outputs:
            for batch in sequences.split(max(1, BATCH_TOKENS // sequences.shape[1])):
                transformer(batch.to(device))
        return torch.cat(outputs).flatten(0, 1)

    return on(calibration), on(held_out[:: max(1, held_out.numel() // HELD_OUT_TOKENS)])


@functools.lru_cache(maxsize=64)
def _basis(artifacts: Path, model: Model, layer: int, d: int) -> tuple[Tensor, float] | None:
    """None where training has left no activations to speak of."""
    calibration, _ = _activations(artifacts, model, layer)
    return principal_basis(calibration, d) if calibration.isfinite().all() and calibration.any() else None


def measure(
    context: Context, layer: int, d: int, p: float, n: int, method: Literal["greedy", "leverage"], seed: int
) -> dict[str, Any]:
    source = context.parent_artifacts, Model(**context.parent_params["model"]), layer
    if (found := _basis(*source, d)) is None:
        # A result and not a failure, like the parent's divergence: no retry could change it.
        return {"epsilon": None, "note": "the model's activations are all zero or not finite"}
    basis, explained = found
    sketch = fit_sketch(basis, p, n, method, seed=seed)

    held_out = _activations(*source)[1].abs()
    powers = (held_out / held_out.amax(1, keepdim=True)) ** p
    errors = (powers[:, sketch.indices] @ sketch.weights.to(powers.dtype) / powers.sum(1) - 1).abs()
    return {
        "epsilon": sketch.epsilon,
        "rows": len(sketch.indices),
        "explained_variance": explained,
        "held_out_error": float(errors.nanmedian()),
    }
