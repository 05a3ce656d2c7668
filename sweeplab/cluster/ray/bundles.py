"""What a worker asks of Ray, and how many workers a cluster holds."""

import math
from typing import TypeAlias

from sweeplab.sweep.errors import BadInput
from sweeplab.sweep.settings import as_memory, megabytes
from sweeplab.sweep.submission import Work
from sweeplab.sweep.sweep_file import Resources

Amounts: TypeAlias = dict[str, float]  # By Ray's names: CPU, GPU, and memory in bytes.


def bundles(resources: Resources, nodes: int) -> list[Amounts]:
    """One for each of a trial's nodes; or one for them all, on a cluster with fewer."""
    together = 1 if resources.nodes <= nodes else resources.nodes
    amounts = {
        "CPU": resources.cpus_per_node,
        "GPU": resources.whole_gpus * 10_000 // resources.trials_per_gpu / 10_000,  # Ray keeps four decimals.
        "memory": megabytes(resources.memory) * 2**20 if resources.memory else 0,
    }
    return [{name: together * amount for name, amount in amounts.items() if amount}] * (resources.nodes // together)


def capacity(wanted: list[Amounts], nodes: list[Amounts]) -> int:
    """How many workers fit at once, if no worker has two of its bundles on one node."""
    fit = [min(math.floor(node.get(name, 0) / need + 1e-6) for name, need in wanted[0].items()) for node in nodes]
    workers = sum(fit) // len(wanted)
    while (usable := sum(min(each, workers) for each in fit) // len(wanted)) < workers:
        workers = usable
    return workers


def _words(amounts: Amounts) -> str:
    memory = f" and {as_memory(amounts['memory'] / 2**20)} of memory" if amounts.get("memory") else ""
    return f"{amounts.get('CPU', 0):g} CPUs, {amounts.get('GPU', 0):g} GPUs{memory}"


def work(stage: str, count: int, resources: Resources, nodes: list[Amounts], most: int | None) -> Work:
    """As many workers as fit, each of which runs one trial at a time."""
    wanted = bundles(resources, len(nodes))
    if not (workers := capacity(wanted, nodes)):
        offered = "; ".join(sorted({_words(node) for node in nodes})) or "nothing"
        problem = f"a trial needs {len(wanted)} × {_words(wanted[0])}, and Ray's nodes have {offered}"
        raise BadInput(f"stages.{stage}: {problem}. Ask for less, or add nodes.")
    return Work(count=count, resources=resources, workers=min(workers, count, most or count), slots=1, bundles=wanted)
