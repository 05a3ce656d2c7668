"""A trial of the `train` job, from its parameters to its row."""

import math
from typing import Any

import torch

from sweeplab.core.data.samples import Corpus
from sweeplab.core.evaluation import forward_flops
from sweeplab.core.models.network import Architecture, Network
from sweeplab.jobs import engine_state, outcomes, trained
from sweeplab.jobs.engine import joined
from sweeplab.jobs.groups import Model, Training
from sweeplab.jobs.loading import Splits, build_model, load_data
from sweeplab.jobs.training import Trainer
from sweeplab.sweep.context import Context

# The first count sets torch's dispatcher up. Done here, in the template, it is not done by every trial.
with torch.device("meta"):
    forward_flops(Network(Architecture(layers=1), (2,), 2), torch.zeros(1, 2, dtype=torch.long))


def _quality(trainer: Trainer, splits: Splits, size: int, context: Context) -> dict[str, float]:
    """Every rank evaluates all the samples, so that the figures do not depend on their number."""
    trainer.engine.model.eval()
    figures, counts = outcomes.quality(trainer.engine, splits.valid, size)
    row = {"valid_loss": figures.pop("loss"), **figures}
    if counts:
        on_train, train_counts = outcomes.quality(trainer.engine, splits.train, size)
        row["train_accuracy"] = on_train["accuracy"]
        for split, cells in (("train", train_counts), ("test", counts)):
            for (feature, label, prediction), count in sorted(cells.items()):
                context.log("counts", split=split, feature=feature, label=label, prediction=prediction, count=count)
    trainer.engine.model.train()
    return row


def run(model: Model, training: Training, context: Context) -> dict[str, Any] | None:
    splits = load_data(context, training.data, model, training.seed)
    network = build_model(model, splits.train, training.seed)
    parameters = sum(parameter.numel() for parameter in network.parameters())
    with joined(context.rank, context.world_size) as device:
        trainer = Trainer(network, splits.train, training, context, device)
        if not trainer.run():
            return None
        row = _quality(trainer, splits, training.data.valid_size, context)
        weights = engine_state.on_first_rank(network)
        share = trainer.penalty_gradient_share() if training.regularizer.preset else None
    if context.rank:
        return None
    trained.store(context.artifacts, weights, splits)
    progress, is_text = trainer.progress, isinstance(splits.train, Corpus)
    seen = progress.step * training.data.batch * (math.prod(splits.train.shape) if is_text else 1)
    return row | {
        **outcomes.summary(context.logged(), splits.train.outputs, row["valid_loss"]),
        "penalty_gradient_share": share,
        "parameters": parameters,
        "steps_run": progress.step,
        "flops_used": float(progress.step * trainer.step_flops),
        "tokens_per_second" if is_text else "images_per_second": seen / progress.seconds,
        "peak_memory_bytes": progress.peak_bytes,
    }
