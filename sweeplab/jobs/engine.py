"""DeepSpeed, set up so that it changes nothing that was not asked for. Safe to import before a fork."""

import contextlib
import logging
import math
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sweeplab.core.evaluation import logits_of
from sweeplab.jobs.deepspeed_config import configuration
from sweeplab.jobs.groups import Optimizer, Training

ON_GPU = int(os.environ.get("SWEEPLAB_GPUS", 0)) > 0
# Read when DeepSpeed is imported. Left to itself it would take a GPU that the trial did not ask for.
os.environ["DS_ACCELERATOR"] = "cuda" if ON_GPU and torch.cuda.is_available() else "cpu"

import deepspeed as deepspeed  # noqa: E402
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: E402 - otherwise imported by each trial, slowly

# With no operator marked as compatible, DeepSpeed neither probes the GPU nor compiles at its first start.
deepspeed.ops.__compatible_ops__ = {}
deepspeed.utils.logger.setLevel(logging.WARNING)
if not ON_GPU:  # DeepSpeed asks for fp16 in the processor, although torch can do without.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextlib.contextmanager
def joined(rank: int, world_size: int) -> Iterator[torch.device]:
    """Join the trial's other ranks. Gives this rank's device."""
    if ON_GPU and not torch.cuda.is_available():
        raise RuntimeError(f"resources.gpus is set, but torch {torch.__version__} finds no GPU. Install a CUDA build")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    store: dist.Store = dist.HashStore()
    if world_size > 1 and (file := os.environ.get("SWEEPLAB_STORE")):
        store = dist.FileStore(file, world_size)
    elif world_size > 1:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # Our own socket, since torch's would listen on every interface.
        listener = socket.create_server((address, port)).detach() if rank == 0 else None
        store = dist.TCPStore(address, port, world_size, is_master=rank == 0, master_listen_fd=listener)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=rank, world_size=world_size)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
    yield device
    dist.destroy_process_group()


def _optimizer(model: nn.Module, settings: Optimizer) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if settings.kind == "sgd":
        return torch.optim.SGD(trained, settings.lr, settings.beta1, weight_decay=settings.weight_decay)
    betas = (settings.beta1, settings.beta2)
    return torch.optim.AdamW(trained, settings.lr, betas, weight_decay=settings.weight_decay, fused=True)


class Engine:
    def __init__(self, model: nn.Module, training: Training, device: torch.device) -> None:
        size = sum(parameter.numel() for parameter in model.parameters())
        config = configuration(training.deepspeed, training.optimizer, training.data.batch, Path(), size)
        self.model, self.device, self._dtype = model, device, _DTYPES[training.deepspeed.precision]
        self.optimizer = _optimizer(model, training.optimizer)
        self._engine, wrapped, *_ = deepspeed.initialize(model=model, optimizer=self.optimizer, config=config)
        self.scaler = wrapped.loss_scaler if self._dtype == torch.float16 else None
        if self.scaler:
            self.scaler.raise_error_at_min_scale = False  # That is divergence, which is a result.

    def __call__(self, inputs: Tensor) -> Tensor:
        """Logits, in float32."""
        output = self._engine(inputs.to(self.device, self._dtype if inputs.is_floating_point() else inputs.dtype))
        return logits_of(output)

    def set_learning_rate(self, rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def backward(self, objective: Tensor) -> None:
        """For one micro-batch. After a step's last one, the weights are updated."""
        self._engine.backward(objective)
        self._engine.step()

    def gradient_norm(self) -> float | None:
        """Of the last step, before any clipping. None if fp16 skipped the step to lower its loss scale."""
        if self.scaler and not self._engine.was_step_applied():
            return None if self.scaler.cur_scale > getattr(self.scaler, "min_scale", math.inf) else math.nan
        norm = float(self._engine.get_global_grad_norm())
        return norm if norm >= 0 else math.nan  # ZeRO says -1 for a norm that is not finite.
