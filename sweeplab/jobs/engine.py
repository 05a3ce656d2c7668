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

from sweeplab.jobs.train import Training

ON_GPU = int(os.environ.get("SWEEPLAB_GPUS", 0)) > 0
# Read when DeepSpeed is imported. Left to itself it would take a GPU that the trial did not ask for.
os.environ["DS_ACCELERATOR"] = "cuda" if ON_GPU and torch.cuda.is_available() else "cpu"

import deepspeed  # noqa: E402
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: E402 - otherwise imported by each trial, slowly

# With no operator marked as compatible, DeepSpeed neither probes the GPU nor compiles at its first start.
deepspeed.ops.__compatible_ops__ = {}
deepspeed.utils.logger.setLevel(logging.WARNING)

# In fp32 without ZeRO the gradient's norm is computed only when clipping, so clip where nothing reaches.
_NEVER_REACHED = 1e30


@contextlib.contextmanager
def joined(rank: int, world_size: int) -> Iterator[torch.device]:
    """Join the trial's other ranks. Gives this rank's device."""
    if ON_GPU and not torch.cuda.is_available():
        raise RuntimeError(f"resources.gpus is set, but torch {torch.__version__} finds no GPU. Install a CUDA build")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")
    if ON_GPU:
        torch.cuda.set_device(device)
    store: dist.Store = dist.HashStore()
    if world_size > 1:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        # Our own socket, since torch's would listen on every interface.
        listener = socket.create_server((address, port)).detach() if rank == 0 else None
        store = dist.TCPStore(address, port, world_size, is_master=rank == 0, master_listen_fd=listener)
    dist.init_process_group("nccl" if ON_GPU else "gloo", store=store, rank=rank, world_size=world_size)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
    yield device
    dist.destroy_process_group()


class Engine:
    def __init__(self, model: nn.Module, training: Training) -> None:
        settings, stage = training.optimizer, training.deepspeed.zero_stage
        betas = (settings.beta1, settings.beta2)
        optimizer = torch.optim.AdamW(
            model.parameters(), settings.lr, betas, weight_decay=settings.weight_decay, fused=True
        )
        size = sum(parameter.numel() for parameter in model.parameters())
        bucket = min(max(size, 2**16), 500_000_000)  # DeepSpeed would allocate the upper bound, whatever the model.
        config = {
            "train_batch_size": training.data.batch,
            "gradient_accumulation_steps": 1,
            # Left out, it would be 1.0, and would hide the very spikes under study.
            "gradient_clipping": settings.clip or (_NEVER_REACHED if stage == 0 else 0.0),
            "zero_optimization": {"stage": stage, "reduce_bucket_size": bucket},
        }
        self._model = model
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def __call__(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self._engine(tokens)
        return logits

    def step(self, objective: Tensor) -> float:
        """Update the weights. Returns the norm of the whole gradient, before any clipping."""
        self._engine.backward(objective)
        self._engine.step()
        norm = float(self._engine.get_global_grad_norm())
        return norm if norm >= 0 else math.nan  # ZeRO says -1 for a norm that is not finite.

    def save(self, directory: Path, progress: dict[str, float]) -> None:
        self._engine.save_checkpoint(str(directory), tag="engine", client_state={"ours": progress}, save_latest=False)

    def load(self, directory: Path) -> dict[str, float]:
        _, state = self._engine.load_checkpoint(str(directory), tag="engine")
        return dict(state["ours"])

    def weights(self) -> dict[str, Tensor]:
        """The whole model. Every rank must call this, since at stage 3 each holds only a share."""
        with deepspeed.zero.GatheredParameters(list(self._model.parameters())):
            return {name: value.detach().to("cpu", copy=True) for name, value in self._model.state_dict().items()}
