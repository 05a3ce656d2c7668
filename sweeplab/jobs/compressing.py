"""A trial of the `compress` job. Every figure of the compressed model has the original's beside it, as `dense_`."""

import copy
import statistics
import time
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from sweeplab.core.activations import arguments_of
from sweeplab.core.compression.blocks import find_blocks
from sweeplab.core.compression.compress import compress
from sweeplab.core.evaluation import logits_of
from sweeplab.jobs import engine_state, outcomes, trained
from sweeplab.jobs.compress import Compression
from sweeplab.jobs.engine import joined
from sweeplab.jobs.groups import Training
from sweeplab.jobs.training import Trainer
from sweeplab.sweep.context import Context

TIMINGS = 7


@torch.no_grad()
def _inference_seconds(models: list[nn.Module], batch: Tensor) -> list[float]:
    """The models take turns, so that whatever else the machine is doing slows them alike."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(TIMINGS):
        for model, own in zip(models, times, strict=True):
            started = time.perf_counter()
            logits_of(model(batch)).flatten()[0].item()  # Reading a value waits for a GPU.
            own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]


def _sizes(model: nn.Module, sample: Tensor) -> dict[str, int]:
    """`activation_bytes` is of one sample's wide activations, in all the FFNs, whether compressed or not."""
    downs = (model.get_submodule(block.down) for block in find_blocks(model))
    wide = (h.nbytes for down in downs for h in arguments_of(model, down, [sample]))
    return {"activation_bytes": sum(wide), "parameters": sum(parameter.numel() for parameter in model.parameters())}


def _prefixed(prefix: str, figures: dict[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in figures.items()}


def _narrow(model: nn.Module, batches: list[Tensor], settings: Compression, context: Context) -> dict[str, Any]:
    blocks, started = find_blocks(model), time.perf_counter()
    if not all(-len(blocks) <= layer < len(blocks) for layer in settings.layers or ()):
        raise ValueError(f"layers: the model has {len(blocks)} FFNs that are known as such")
    chosen = [blocks[layer] for layer in sorted({layer % len(blocks) for layer in settings.layers or ()})]
    how = settings.model_dump(include={"ratio", "method", "fill", "fold", "d", "p", "seed"})
    narrowed = compress(model, batches, blocks=chosen or None, **how)
    seconds = time.perf_counter() - started
    for each in narrowed:
        fit = {"sketch_rows": len(each.sketch.indices), "epsilon": each.sketch.epsilon} if each.sketch else {}
        row = {"block": each.block.down, "m": each.m, "kept": len(each.kept)}
        context.log("blocks", **row, **fit, explained_variance=each.explained_variance)
    return {"kept": sum(len(each.kept) for each in narrowed), "m": sum(each.m for each in narrowed), "seconds": seconds}


def run(settings: Compression, context: Context) -> dict[str, Any] | None:
    dense, splits, data = trained.subject(context, settings.pretrained, settings.data)
    if not all(parameter.isfinite().all() for parameter in dense.parameters()):
        return {"note": "the model's weights are not finite"}  # A result, like the parent's divergence.
    with joined(context.rank, context.world_size) as device:

        def quality(model: nn.Module) -> dict[str, float]:
            figures, _ = outcomes.quality(lambda x: logits_of(model(x.to(device))), splits.valid, data.valid_size)
            return figures

        model = copy.deepcopy(dense.to(device))
        batches = list(trained.input_batches(splits.train, settings.calibration, device))
        row = _narrow(model, batches, settings, context)
        times = _inference_seconds([dense, model], batches[0])
        for prefix, each, seconds in zip(("dense_", ""), (dense, model), times, strict=True):
            row |= _prefixed(prefix, quality(each) | _sizes(each, batches[0][:1]) | {"inference_seconds": seconds})
        del dense, batches
        if settings.finetune.steps:
            training = Training(**dict(settings.finetune), seed=settings.seed, data=data)
            if not (trainer := Trainer(model, splits.train, training, context, device)).run():
                return None
            model.eval()
            tuned = outcomes.quality(trainer.engine, splits.valid, data.valid_size)[0]
            row |= _prefixed("untuned_", {name: row[name] for name in tuned}) | tuned
        weights = engine_state.on_first_rank(model)
    if context.rank == 0:
        (context.artifacts / trained.WEIGHTS).write_bytes(save(weights))
    return row
