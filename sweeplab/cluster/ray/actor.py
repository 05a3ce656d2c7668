"""The function that Tune runs. It starts a worker on each node of its placement group, and waits.

It is sent whole and imports nothing of ours, since the Python of the user's cluster need not have sweeplab.
"""

import contextlib
import json
import os
import secrets
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


def _environment(code: str) -> dict[str, str]:
    """The user's, where our Ray has one of its own, with the GPUs that Ray has granted."""
    saved = os.environ.get("SWEEPLAB_USER_ENVIRONMENT")
    environment: dict[str, str] = json.loads(Path(saved).read_bytes()) if saved else dict(os.environ)
    if ray.get_gpu_ids():
        environment["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
    path = os.pathsep.join(filter(None, [code, environment.get("PYTHONPATH")]))
    return environment | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}


def _run_node(config: dict[str, Any], placement: dict[str, Any], tick: Callable[[], object]) -> None:
    # As a grandchild, since Ray kills an actor's children, and a worker has to save first.
    command = ["setsid", "--fork", "--wait", *config["command"], json.dumps(placement)]
    with (
        Path(config["logs"], f"{config['worker']}.out").open("ab") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=config["logs"], env=_environment(config["code"])
        ) as worker,
    ):
        while worker.returncode is None:
            tick()
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(1)
    if worker.returncode:
        raise ChildProcessError(f"the worker exited with status {worker.returncode}: see {log.name}")


def run(config: dict[str, Any]) -> None:
    group = ray.util.get_current_placement_group()
    assert group is not None
    placement = {name: config[name] for name in ("worker", "restarts")}
    placement |= {"token": secrets.token_hex(4), "nodes": group.bundle_count}
    if group.bundle_count > 1:
        placement["address"] = ray.util.get_node_ip_address()
    others = [
        ray.remote(_run_node)
        .options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            max_retries=0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, node),
        )
        .remote(config, placement | {"node": node}, str)
        for node, bundle in enumerate(group.bundle_specs)
        if node
    ]

    def watch_others() -> None:
        ray.get(ray.wait(others, num_returns=len(others), timeout=0)[0])  # Raises for one that has failed.
        if ray.util.placement_group_table(group)["state"] != "CREATED":  # A machine that is gone says nothing.
            raise ConnectionError("another node of this worker is lost")

    _run_node(config, placement, watch_others if others else str)
    ray.get(others)
