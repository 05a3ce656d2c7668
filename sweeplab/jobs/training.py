"""The training loop."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import cross_entropy

from sweeplab.core.activations import recorded
from sweeplab.core.moment_window import MomentWindow
from sweeplab.core.text import Corpus
from sweeplab.jobs import trained
from sweeplab.jobs.engine import Engine, joined
from sweeplab.jobs.train import HELD_OUT_SHARE, Data, Regularizer, Training
from sweeplab.sweep.context import Context

VALIDATION_BATCH_TOKENS = 2048


def _corpora(data: Data) -> tuple[Corpus, Corpus]:
    text = Corpus.open(data.train, data.sequence)
    if data.valid:
        return text, Corpus.open(data.valid, data.sequence)
    return text.split(len(text.tokens) // HELD_OUT_SHARE)


def _window(regularizer: Regularizer, world_size: int) -> MomentWindow | None:
    if regularizer.preset is None or regularizer.preset == "none":
        return None
    return MomentWindow(
        regularizer.preset,
        weight=regularizer.weight,
        orders=regularizer.orders,
        cap=None if regularizer.cap == "none" else regularizer.cap or "preset",
        process_group=dist.group.WORLD if world_size > 1 else None,
    )


class _Trainer:
    def __init__(self, training: Training, context: Context, device: torch.device) -> None:
        self.training, self.context, self.device = training, context, device
        self.text, self.valid_text = _corpora(training.data)
        torch.manual_seed(training.seed)
        model = trained.build(training.model, training.data.sequence).to(device)
        self.window = _window(training.regularizer, context.world_size)
        self.sites = model.norms() if self.window else []
        self.engine = Engine(model, training)

    def _loss(self, windows: Tensor) -> Tensor:
        windows = windows.to(self.device)
        return cross_entropy(self.engine(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def _step(self, step: int) -> tuple[dict[str, float], bool]:
        """One update. Returns its row, and whether to stop; both are the same on every rank."""
        context = self.context
        batch = self.text.batch(self.training.data.batch, self.training.seed, step)
        with recorded(self.sites) as activations:
            loss = self._loss(batch.chunk(context.world_size)[context.rank])
        penalty = self.window(activations) if self.window else loss.new_zeros(())
        grad_norm = self.engine.step(loss + penalty)
        shared = torch.stack([loss.detach(), penalty.detach(), loss.new_tensor(context.should_stop)])
        if context.world_size > 1:
            dist.all_reduce(shared)
        mean_loss, mean_penalty, stop = (shared / context.world_size).tolist()
        return {"loss": mean_loss, "penalty": mean_penalty, "grad_norm": grad_norm}, stop > 0

    @torch.no_grad()
    def _validation_loss(self) -> float:
        """Every rank reads all the windows, so that the figure does not depend on their number."""
        data = self.training.data
        windows = self.valid_text.spread(data.valid_tokens)
        batches = windows.split(max(data.batch // self.context.world_size, VALIDATION_BATCH_TOKENS // data.sequence))
        return sum(float(self._loss(batch)) * len(batch) for batch in batches) / len(windows)

    def _result(self, first_loss: float, broke_at: int | None) -> dict[str, Any]:
        valid_loss, weights = self._validation_loss(), self.engine.weights()
        if self.context.rank == 0:
            samples = self.text.spread(trained.SAMPLE_TOKENS), self.valid_text.spread(trained.SAMPLE_TOKENS)
            trained.store(self.context.artifacts, weights, *samples)
        # A finite blow-up is divergence too. The margin is for runs too short to have learnt anything.
        diverged = broke_at is not None or not valid_loss < 1.1 * first_loss
        return {"valid_loss": valid_loss, "first_loss": first_loss, "diverged": diverged, "diverged_step": broke_at}

    def run(self) -> dict[str, Any] | None:
        context, steps, every = self.context, self.training.steps, self.training.checkpoint_every
        progress = {"step": 0.0, "first_loss": math.nan}
        if context.last_checkpoint:
            progress = self.engine.load(context.last_checkpoint)
            print(f"continuing from the checkpoint at step {progress['step']}")
        for step in range(int(progress["step"]) + 1, steps + 1):
            row, stop = self._step(step)
            context.log(step=step, **row)
            progress = {"step": step, "first_loss": row["loss"] if step == 1 else progress["first_loss"]}
            if context.rank == 0 and step % max(1, steps // 20) == 0:
                print(f"step {step}/{steps}: loss {row['loss']:.4f}, gradient norm {row['grad_norm']:.4f}")
            if not all(map(math.isfinite, row.values())):
                return self._result(progress["first_loss"], step)
            if stop or (every and step % every == 0 and step < steps):
                with context.checkpoint(progress=step / steps) as directory:
                    self.engine.save(directory, progress)
            if stop:
                return None
        return self._result(progress["first_loss"], None)


def run(training: Training, context: Context) -> dict[str, Any] | None:
    with joined(context.rank, context.world_size) as device:
        return _Trainer(training, context, device).run()
