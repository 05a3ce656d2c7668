"""An engine's state as whole tensors, which load on any number of ranks. DeepSpeed's own checkpoints do not.

Every rank must make each call, since under ZeRO each holds only a share of a tensor.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from sweeplab.core.compression.blocks import assign
from sweeplab.jobs.engine import Engine, deepspeed

_SCALER = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_COUNTERS = "counters.json"


def _is_sharded(parameter: nn.Parameter) -> bool:
    return parameter.requires_grad and (hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"))


def weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, in full precision where they are trained, and the buffers."""
    for name, parameter in model.named_parameters():
        if _is_sharded(parameter):
            yield name, deepspeed.utils.safe_get_full_fp32_param(parameter)
        else:
            with deepspeed.zero.GatheredParameters(parameter):
                yield name, parameter.detach().clone()
    yield from model.named_buffers()


def _moments(engine: Engine) -> Iterator[tuple[str, Tensor]]:
    keys = sorted({key for state in engine.optimizer.state.values() for key in state} - {"step"})
    for name, parameter in engine.model.named_parameters():
        for key in keys:
            if _is_sharded(parameter):
                yield f"{name}:{key}", deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
            elif parameter in engine.optimizer.state:
                yield f"{name}:{key}", engine.optimizer.state[parameter][key]


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def on_first_rank(model: nn.Module) -> dict[str, Tensor]:
    """The whole model there, and nothing on the others."""
    return {name: _on_cpu(tensor) for name, tensor in weights(model) if dist.get_rank() == 0}


def save(engine: Engine, directory: Path) -> None:
    """The ranks take turns to keep a tensor, so that none has to hold them all."""
    rank, ranks, kept = dist.get_rank(), dist.get_world_size(), dict[str, Tensor]()
    for tensors in (weights(engine.model), _moments(engine)):
        kept |= {name: _on_cpu(tensor) for index, (name, tensor) in enumerate(tensors) if index % ranks == rank}
    save_file(kept, directory / f"{rank}.safetensors")
    if rank == 0:
        updates = max((float(state.get("step", 0)) for state in engine.optimizer.state.values()), default=0)
        scaler = {name: getattr(engine.scaler, name) for name in _SCALER if hasattr(engine.scaler, name)}
        (directory / _COUNTERS).write_text(json.dumps({"updates": updates, "scaler": scaler}))


def read(directory: Path) -> dict[str, Tensor]:
    return {name: tensor for file in directory.glob("*.safetensors") for name, tensor in load_file(file).items()}


def load_weights(model: nn.Module, saved: dict[str, Tensor]) -> None:
    """Before an engine is made of the model."""
    assign(model, {name: tensor for name, tensor in saved.items() if ":" not in name})


def load_rest(engine: Engine, directory: Path, saved: dict[str, Tensor], idle_step: Callable[[], object]) -> None:
    """For an engine made with these weights. `idle_step` moves none, and makes the optimizer allocate its state."""
    idle_step()
    parameters, buffers = dict(engine.model.named_parameters()), dict(engine.model.named_buffers())
    for name, _, key in sorted(entry.partition(":") for entry in saved):
        value = saved[f"{name}:{key}" if key else name].to(engine.device)
        if name in buffers:
            buffers[name].copy_(value)
        elif _is_sharded(parameter := parameters[name]) and key:
            deepspeed.utils.safe_set_full_optimizer_state(parameter, value, key)
        elif _is_sharded(parameter):
            deepspeed.utils.safe_set_full_fp32_param(parameter, value)
        elif key:
            engine.optimizer.state[parameter][key].copy_(value)
    counters = json.loads((directory / _COUNTERS).read_bytes())
    for state in engine.optimizer.state.values():
        if "step" in state:
            state["step"].fill_(counters["updates"])
    for name, value in counters["scaler"].items():
        setattr(engine.scaler, name, value)
