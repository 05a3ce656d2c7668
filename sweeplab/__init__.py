"""Submit a grid to SLURM, resume it, and analyze the results tables."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeplab.api import Sweep, load, plan, submit
    from sweeplab.sweep.context import Context
    from sweeplab.sweep.errors import BadInput
    from sweeplab.sweep.job import job

__all__ = ["BadInput", "Context", "Sweep", "job", "load", "plan", "submit"]

# Imported on first use, so that each command and each worker loads only what it needs.
_HOMES = {
    "BadInput": "sweep.errors",
    "Context": "sweep.context",
    "Sweep": "api",
    "job": "sweep.job",
    "load": "api",
    "plan": "api",
    "submit": "api",
}


def __getattr__(name: str) -> Any:
    if name == "core":
        return importlib.import_module("sweeplab.core")
    if name not in _HOMES:
        raise AttributeError(f"module 'sweeplab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"sweeplab.{_HOMES[name]}"), name)
