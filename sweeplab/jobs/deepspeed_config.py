"""DeepSpeed's configuration: the job's parameters, over the user's own JSON. No torch."""

import json
from pathlib import Path
from typing import Any

from sweeplab.jobs.groups import DeepSpeed, Optimizer
from sweeplab.sweep.inputs import locate
from sweeplab.sweep.parameters import Key, leaves
from sweeplab.sweep.settings import read_text

# In fp32 without ZeRO the gradient's norm is computed only when clipping, so clip where nothing reaches.
_NEVER_REACHED = 1e30
_NOT_FOR_JSON = {
    "optimizer": "optimizer.kind and the like",
    "scheduler": "optimizer.schedule and optimizer.warmup",
    "train_micro_batch_size_per_gpu": "data.batch and deepspeed.accumulation",
}


def _own(path: Path) -> dict[Key, Any]:
    """Without what is "auto", as in files written for Hugging Face's Trainer."""
    try:
        table = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"deepspeed.config: {path} is not valid JSON: {error}. Correct it") from None
    if not isinstance(table, dict):
        raise ValueError(f"deepspeed.config: {path} must hold a JSON object. Correct it")
    return {key: value for key, value in leaves(table) if value != "auto"}


def configuration(
    settings: DeepSpeed, optimizer: Optimizer, batch: int, directory: Path, size: int = 0
) -> dict[str, Any]:
    """For a model of `size` parameters. Raises ValueError where the JSON contradicts a column of the results."""
    decided: dict[Key, tuple[Any, str]] = {
        ("train_batch_size",): (batch, "data.batch"),
        ("gradient_accumulation_steps",): (settings.accumulation, "deepspeed.accumulation"),
        ("gradient_clipping",): (optimizer.clip or 0.0, "optimizer.clip"),  # Left out it is 1, which hides spikes.
        ("zero_optimization", "stage"): (settings.zero_stage, "deepspeed.zero_stage"),
        **{(half, "enabled"): (settings.precision == half, "deepspeed.precision") for half in ("bf16", "fp16")},
    }
    own = _own(locate(settings.config, directory)) if settings.config else {}
    for key, value in own.items():
        if parameter := _NOT_FOR_JSON.get(key[0]) or (key in decided and value != decided[key][0] and decided[key][1]):
            problem = f"{settings.config} sets {'.'.join(key)} to {json.dumps(value)}"
            raise ValueError(f"deepspeed.config: {problem}. Remove that, or set it in the sweep file, as {parameter}")
    defaults: dict[Key, Any] = {
        ("zero_allow_untested_optimizer",): True,
        ("zero_force_ds_cpu_optimizer",): False,
        # DeepSpeed would allocate the upper bound, whatever the model.
        ("zero_optimization", "reduce_bucket_size"): min(max(size, 2**16), 500_000_000),
    }
    flat = defaults | own | {key: value for key, (value, _) in decided.items()}
    if settings.zero_stage == 0 and settings.precision == "fp32":
        flat["gradient_clipping",] = optimizer.clip or _NEVER_REACHED
    elif settings.zero_stage == 0:  # The same arithmetic, while DeepSpeed's stage 0 strays in half precision.
        flat["zero_optimization", "stage"] = 1
    nested: dict[str, Any] = {}
    for (*tables, name), value in flat.items():
        table = nested
        for part in tables:
            table = table.setdefault(part, {})
        table[name] = value
    return nested
