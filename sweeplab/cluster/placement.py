"""What a backend tells a worker about where it runs."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    """Where a backend has put this process."""

    worker: int = 0
    restarts: int = 0
    token: str = ""  # Tells this run of the worker from others with as many restarts. The same on all its nodes.
    node: int = 0
    nodes: int = 1  # With fewer than a trial asks for, its ranks share the nodes that there are.
    address: str = "127.0.0.1"  # Of the first node.
    gpus: tuple[str, ...] = ()  # This node's, to divide among the slots.
    megabytes: int | None = None  # On each node, where a scheduler limits it.


def visible_gpus() -> tuple[str, ...]:
    """The indices or UUIDs that this process was given."""
    return tuple(name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name and name != "-1")
