"""One update of the weights, with the same result however ranks and accumulation divide the batch."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from sweeplab.core.data.samples import Batch
from sweeplab.core.evaluation import mean_loss
from sweeplab.core.moment_window import LARGEST, MomentWindow
from sweeplab.core.sites import Sites
from sweeplab.jobs.engine import Engine
from sweeplab.jobs.groups import Regularizer, Training

Figures = dict[str, Tensor]


def _window(regularizer: Regularizer) -> MomentWindow:
    """Without a preset it only monitors, with `tail`'s whitening."""
    across_ranks = dist.get_world_size() > 1 and regularizer.group is None
    settings = regularizer.model_dump(exclude={"preset", "cap", "sites", "before", "group"})
    return MomentWindow(
        "published" if regularizer.preset == "published" else "tail",
        cap=None if regularizer.cap == "none" or not regularizer.preset else regularizer.cap or "preset",
        process_group=dist.group.WORLD if across_ranks else None,
        **settings,
    )


class Stepper:
    """`sites` is None for a model without norm layers."""

    def __init__(self, engine: Engine, training: Training, sites: Sites | None) -> None:
        self._engine, self._training, self._sites, self._window = engine, training, sites, _window(training.regularizer)
        self._rank, self._ranks, self._parts = dist.get_rank(), dist.get_world_size(), training.deepspeed.accumulation
        self._micro_batch = training.data.batch // (self._ranks * self._parts)
        self._acts, self._group = bool(training.regularizer.preset), training.regularizer.group
        self._spans_parts = sites is not None and self._parts > 1 and self._group is None

    def _forward(self, inputs: Tensor, step: int, part: int) -> tuple[Tensor, list[Tensor]]:
        """The logits and the sites. Dropout is seeded afresh, so there is no state to save."""
        entropy = np.random.SeedSequence([self._training.seed, step, self._rank * self._parts + part + 1])
        seed = int(entropy.generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self._engine.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return self._engine(inputs), self._sites.take() if self._sites else []

    def _measure(self, sites: list[Tensor]) -> Figures:
        if self._group:
            sites = [group for site in sites for group in site.chunk(self._micro_batch // self._group)]
        with torch.set_grad_enabled(self._acts):
            return self._window.measure(sites) if sites else {}

    def _measure_together(self, parts: list[list[Tensor]]) -> tuple[Figures, list[tuple[Tensor, ...]]]:
        """Over all of a step's micro-batches. Also gives the penalty's gradient at each site, for each of them."""
        joined = [torch.stack(site).float().requires_grad_(self._acts) for site in zip(*parts, strict=True)]
        figures = self._measure(joined)
        pulls = torch.autograd.grad(figures["penalty"], joined) if self._acts else ()
        return figures, list(zip(*pulls, strict=True))

    def _shared(self, figures: list[Figures], stop: bool) -> tuple[dict[str, float], bool]:
        """Means over micro-batches and ranks, read back from the device all at once."""
        values = torch.stack([value.detach() for part in figures for value in part.values()]).view(len(figures), -1)
        if self._ranks > 1:
            ours = torch.nn.functional.pad(values, (0, 1), value=float(stop))
            dist.all_gather(everyone := [torch.empty_like(ours) for _ in range(self._ranks)], ours)
            values = torch.cat(everyone)
        columns = list(zip(*values.tolist(), strict=True))
        stop = any(columns.pop()) if self._ranks > 1 else stop
        pairs = zip(figures[0], columns, strict=True)
        return {name: max(column) if name == LARGEST else sum(column) / len(column) for name, column in pairs}, stop

    def __call__(
        self, batch: Batch, step: int, rate: float, *, task: float = 1, penalty: float = 1, stop: bool = False
    ) -> tuple[dict[str, float | None], bool]:
        """The step's row, and whether any rank wants to stop. `task` and `penalty` weigh the objective's terms."""
        self._engine.set_learning_rate(rate)
        parts = batch.split(self._micro_batch)[self._rank * self._parts :][: self._parts]
        figures, kept, together, z_loss = [], [], Figures(), self._training.optimizer.z_loss
        if self._spans_parts and self._acts:
            # No micro-batch's gradient is known before all have been seen, so they are run once without one.
            with torch.no_grad():
                seen = [self._forward(part.inputs, step, index)[1] for index, part in enumerate(parts)]
            together, pulls = self._measure_together(seen)

        for index, (inputs, targets) in enumerate(parts):
            logits, sites = self._forward(inputs, step, index)
            own = {"loss": mean_loss(logits, targets)}
            if z_loss:
                own["z_loss"] = z_loss * logits.logsumexp(-1).square().mean()
            objective = task * (own["loss"] + own["z_loss"] if z_loss else own["loss"])
            if not self._spans_parts:
                own |= self._measure(sites)
                objective = objective + penalty * own["penalty"] if self._acts else objective
            elif self._acts:
                pulled = sum((site * pull).sum() for site, pull in zip(sites, pulls[index], strict=True))
                objective = objective + penalty * self._parts * pulled
            else:
                kept.append([site.detach() for site in sites])
            self._engine.backward(objective)
            figures.append(own)

        together = self._measure_together(kept)[0] if kept else together
        row, stop = self._shared([own | together for own in figures], stop)
        fixed = {"penalty": row.get("penalty", 0.0) if self._acts else 0.0, "grad_norm": self._engine.gradient_norm()}
        return {"loss": row["loss"], **fixed, "lr": rate} | row | fixed, stop
