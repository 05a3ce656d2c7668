"""The one training loop."""

import json
import math
import resource
import time
from dataclasses import asdict, dataclass

import torch
from torch import nn

from sweeplab.core.data.samples import Corpus, Images
from sweeplab.core.evaluation import forward_flops
from sweeplab.core.models.network import Network
from sweeplab.core.moments import FLOPS_PER_ELEMENT
from sweeplab.core.sites import Sites, norm_layers
from sweeplab.jobs import engine_state
from sweeplab.jobs.engine import Engine
from sweeplab.jobs.groups import Optimizer, Training
from sweeplab.jobs.stepping import Stepper
from sweeplab.sweep.context import Context

PROGRESS = "progress.json"
PROBED_BATCHES = 3


def learning_rate(settings: Optimizer, step: int, steps: int) -> float:
    """Rises linearly to its peak at step `warmup`. A schedule then takes it to 0, one step after the last."""
    peak = settings.lr * settings.lr_factor
    if step <= settings.warmup:
        return peak * step / settings.warmup
    gone = (step - 1 - settings.warmup) / (steps - settings.warmup)
    return peak * {"constant": 1, "linear": 1 - gone, "cosine": (1 + math.cos(math.pi * gone)) / 2}[settings.schedule]


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0  # In steps, without set-up and checkpoints.
    peak_bytes: int = 0


class Trainer:
    """Must be made inside `engine.joined`. It continues from the trial's checkpoint, if there is one."""

    def __init__(
        self, model: nn.Module, samples: Corpus | Images, training: Training, context: Context, device: torch.device
    ) -> None:
        self._samples, self._training, self._context, self._device = samples, training, context, device
        regularizer, self._sites = training.regularizer, None
        if regularizer.preset or regularizer.sites or norm_layers(model):
            in_place = not isinstance(model, Network)
            self._sites = Sites(model, regularizer.sites or "*", before=regularizer.before, copy=in_place)
        self.step_flops = self._count_flops(model)
        self.steps = int(training.flops // self.step_flops) if training.flops else training.steps
        if not self.steps:
            raise ValueError(f"flops = {training.flops:g} is less than one step, which takes {self.step_flops:g}")

        if checkpoint := context.last_checkpoint:
            saved = engine_state.read(checkpoint)
            engine_state.load_weights(model, saved)
        self.engine = Engine(model.to(device).train(), training, device)
        self._step, self.progress = Stepper(self.engine, training, self._sites), Progress()
        if checkpoint:
            engine_state.load_rest(self.engine, checkpoint, saved, lambda: self._probe(0, task=0, penalty=0))
            self.progress = Progress(**json.loads((checkpoint / PROGRESS).read_bytes()))
            print(f"continuing from the checkpoint at step {self.progress.step}")

    def _count_flops(self, model: nn.Module) -> int:
        """The backward pass counts as twice the forward. Monitoring and recomputation are free."""
        forward = forward_flops(model.to(self._device).eval(), self._samples.batch(1, 0, 0).inputs.to(self._device))
        elements = sum(site.numel() for site in self._sites.take()) if self._sites else 0
        penalty = FLOPS_PER_ELEMENT * elements if self._training.regularizer.preset else 0
        return self._training.data.batch * max(1, 3 * forward + penalty)

    def _probe(self, step: int, *, task: float, penalty: float) -> float | None:
        """The norm of a gradient, by a step that moves no weight. It does spoil the optimizer's state."""
        batch = self._samples.batch(self._training.data.batch, self._training.seed, step)
        return self._step(batch, step, 0.0, task=task, penalty=penalty)[0]["grad_norm"]

    def penalty_gradient_share(self) -> float | None:
        """‖∇ penalty‖ / ‖∇ task loss‖ over the weights as they are now. Training cannot go on afterwards."""
        steps = range(self.steps + 1, self.steps + 1 + PROBED_BATCHES)
        pairs = [(self._probe(step, task=0, penalty=1), self._probe(step, task=1, penalty=0)) for step in steps]
        shares = [penalty / task for penalty, task in pairs if penalty is not None and task]
        return sum(shares) / len(shares) if shares else None

    def _note_memory(self) -> None:
        on_gpu = self._device.type == "cuda"
        peak = (
            torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        )
        self.progress.peak_bytes = max(self.progress.peak_bytes, peak)

    def _save(self) -> None:
        self._note_memory()
        with self._context.checkpoint(progress=self.progress.step / self.steps) as directory:
            engine_state.save(self.engine, directory)
            if self._context.rank == 0:
                (directory / PROGRESS).write_text(json.dumps(asdict(self.progress)))

    def run(self) -> bool:
        """Train until the last step, or one that is not finite. False if it was asked to stop before."""
        training, context, progress = self._training, self._context, self.progress
        for step in range(progress.step + 1, self.steps + 1):
            started = time.perf_counter()
            batch = self._samples.batch(training.data.batch, training.seed, step)
            rate = learning_rate(training.optimizer, step, self.steps)
            row, stop = self._step(batch, step, rate, stop=context.should_stop)
            context.log(step=step, **row)
            progress.step, progress.seconds = step, progress.seconds + time.perf_counter() - started
            if context.rank == 0 and step % max(1, self.steps // 20) == 0:
                print(f"step {step}/{self.steps}: loss {row['loss']:.4f}")
            if not all(math.isfinite(row[name] or 0) for name in ("loss", "penalty", "grad_norm")):
                break
            if stop or (training.checkpoint_every and step % training.checkpoint_every == 0 and step < self.steps):
                self._save()
            if stop:
                return False
        self._note_memory()
        return True
