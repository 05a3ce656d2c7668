"""What is reported of a trained model: its quality on held-out data, and a summary of its logged steps."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from sweeplab.core.data.samples import Corpus, Images
from sweeplab.core.evaluation import evaluate
from sweeplab.core.moment_window import VIOLATIONS

BATCH_VALUES = 2**24  # Of inputs or logits, in one batch of an evaluation.
BATCH_SAMPLES = 64
BLOWN_UP = 1.1  # Times the loss of a model that knows nothing.


def quality(
    forward: Callable[[Tensor], Tensor], samples: Corpus | Images, size: int
) -> tuple[dict[str, float], Counter[tuple[int, int, int]]]:
    """`loss`, with `perplexity` or `accuracy`; and for images, the count of each (class, label, prediction)."""
    batch = samples.spread(size)
    values = math.prod(samples.shape) * (samples.outputs if isinstance(samples, Corpus) else 1)
    loss, predictions = evaluate(forward, batch, min(BATCH_SAMPLES, max(1, BATCH_VALUES // values)))
    if isinstance(samples, Corpus):
        return {"loss": loss, "perplexity": math.inf if loss > 700 else math.exp(loss)}, Counter()
    cells = zip(
        samples.classes[samples.spaced(size)].tolist(), batch.targets.tolist(), predictions.tolist(), strict=True
    )
    return {"loss": loss, "accuracy": float((predictions == batch.targets).double().mean())}, Counter(cells)


def _diverged_step(steps: pa.Table, outputs: int) -> int | None:
    """A finite blow-up is divergence too. It dates from the step after which the loss never came back."""
    loss = steps["loss"].to_numpy()
    last = steps.slice(len(loss) - 1).to_pylist()[0]
    if not all(math.isfinite(last[name] or 0) for name in ("loss", "penalty", "grad_norm")):
        return len(loss)
    limit, tail = BLOWN_UP * max(loss[0], math.log(outputs)), max(1, len(loss) // 10)
    if np.median(loss[-tail:]) <= limit:
        return None
    return int(np.flatnonzero(loss[: len(loss) - tail + 1] <= limit).max(initial=-1)) + 2


def summary(steps: pa.Table, outputs: int, valid_loss: float) -> dict[str, Any]:
    """Of all the rows that a run has logged."""
    step = _diverged_step(steps, outputs) or (None if math.isfinite(valid_loss) else steps.num_rows)
    norms = np.array(steps["grad_norm"].to_pylist(), float)
    norms = norms[np.isfinite(norms)]
    violated = (name for name in VIOLATIONS if name in steps.column_names)
    return {
        "first_loss": steps["loss"][0].as_py(),
        "diverged": step is not None,
        "diverged_step": step and min(step, steps.num_rows),
        "grad_norm_variance": float(norms.var(ddof=1)) if len(norms) > 1 else None,
        **{f"{name.removesuffix('s')}_rate": float((steps[name].to_numpy() > 0).mean()) for name in violated},
    }
