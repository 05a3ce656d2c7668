"""Looking at the user's Ray cluster before anything is given to it."""

import json
import logging
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

from sweeplab.cluster.ray.bundles import Amounts
from sweeplab.cluster.ray.isolation import QUIET
from sweeplab.sweep.errors import BadInput

CONNECT_SECONDS, ANSWER_SECONDS = 5, 120


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.port or parts.path:
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise BadInput(f"--address {address}: {error}. Give the address that `ray start --head` printed.") from None


def nodes(address: str, folder: Path) -> list[Amounts]:
    """Those that have CPUs. Raises BadInput unless each sees the sweep folder's place, and our Python."""
    if address != "auto":
        _check_reachable(address)
    place = next(path for path in (folder, *folder.parents) if path.exists())
    with tempfile.NamedTemporaryFile(prefix=".draft-", dir=place) as file:
        # In a process of its own, since the caller may have a Ray session.
        command = ["timeout", str(ANSWER_SECONDS), sys.executable, "-P", "-m", __name__, address, file.name]
        done = subprocess.run(command, env=os.environ | QUIET, capture_output=True, text=True)
    if done.returncode:
        said = "".join(done.stderr.strip().splitlines()[-1:]) or "it did not answer"
        remedy = "Run this on one of its nodes, with its version of Ray and its token"
        raise BadInput(f"--address {address}: Ray cannot be used: {said.rstrip('.')}. {remedy}.")
    found = json.loads(done.stdout.splitlines()[-1])
    for path, what, remedy in (
        (file.name, place, "Choose a --dir that all nodes share"),
        (sys.executable, sys.executable, "Install sweeplab in an environment that all nodes share"),
    ):
        if blind := sorted({node["host"] for node in found if path not in node["seen"]}):
            raise BadInput(f"--address {address}: Ray's nodes on {', '.join(blind)} do not see {what}. {remedy}.")
    return [node["amounts"] for node in found]


def _look(address: str, file: str) -> None:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
    paths, usable = (
        [file, sys.executable],
        [node for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]],
    )
    see = ray.remote(lambda: [path for path in paths if os.path.exists(path)])
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in usable)
    seen = ray.get([see.options(num_cpus=0, scheduling_strategy=place).remote() for place in places])
    pairs = zip(usable, seen, strict=True)
    print(json.dumps([{"host": n["NodeManagerAddress"], "amounts": n["Resources"], "seen": s} for n, s in pairs]))


if __name__ == "__main__":
    _look(*sys.argv[1:])
