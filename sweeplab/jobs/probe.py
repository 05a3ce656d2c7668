"""The job that `sweeplab doctor` runs. Its first attempt looks around, saves a checkpoint and kills itself."""

import json
import os
import signal
import socket
import time
from collections.abc import Callable

from sweeplab.sweep.context import Context
from sweeplab.sweep.job import job
from sweeplab.sweep.publish import publish


def _links(context: Context) -> str:
    file = context.artifacts / f"link-{context.rank}"
    if [publish(file, "first"), publish(file, "second"), file.read_text()] != [True, False, "first"]:
        raise OSError("a second link replaced the first")
    return "exclusive"


def _gpus(context: Context) -> str:
    import torch

    if not torch.cuda.is_available():
        given = os.environ.get("CUDA_VISIBLE_DEVICES")
        raise RuntimeError(f"SLURM gave GPUs {given}, but torch {torch.__version__} finds none")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return f"{torch.cuda.get_device_name(device)}, on which 1 + 1 = {int(torch.ones(2, device=device).sum())}"


def _ranks(context: Context) -> str:
    import torch
    import torch.distributed as dist

    from sweeplab.jobs.engine import joined

    with joined(context.rank, context.world_size) as device:
        dist.all_reduce(total := torch.ones(1, device=device))
        return f"{int(total)} of {context.world_size} answered over {dist.get_backend()}"


def _outcome(check: Callable[[Context], str], context: Context) -> tuple[bool, str]:
    try:
        return True, check(context)
    except Exception as error:
        return False, f"{type(error).__name__}: {error} (on {os.environ.get('SLURMD_NODENAME', socket.gethostname())})"


@job(distributed=True)
def probe(context: Context, gpus: bool) -> list[dict[str, object]]:
    if saved := context.last_checkpoint:
        return [row for file in sorted(saved.iterdir()) for row in json.loads(file.read_bytes())]
    checks = {"links on compute nodes": _links} | ({"GPUs": _gpus} if gpus else {}) | {"ranks": _ranks}
    outcomes = {subject: _outcome(check, context) for subject, check in checks.items()}
    rows = [{"subject": subject, "good": good, "text": text} for subject, (good, text) in outcomes.items()]
    with context.checkpoint() as directory:
        (directory / f"{context.rank}.json").write_text(json.dumps(rows))
    if context.rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    while True:  # The worker ends the other ranks.
        time.sleep(1)
