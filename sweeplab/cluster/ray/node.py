"""A Ray node of our own. Import this only inside `isolation.private`.

It is made with Ray's Node class, because `ray start` replaces a loopback address by one that it finds with a
public DNS server, and takes fixed ports.
"""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ray._private.node import Node
from ray._private.parameter import RayParams

from sweeplab.cluster.ray.bundles import Amounts

OBJECT_STORE_BYTES = 80 * 2**20  # The least that Ray takes. Results travel through the sweep folder.


class _WithoutDashboard(Node):
    def start_api_server(self, **_: Any) -> None:
        """Even when it is turned off, the dashboard runs, to gather usage statistics."""


@contextlib.contextmanager
def started(home: Path, address: str, amounts: Amounts, head: str | None) -> Iterator[str]:
    """On free ports of `address`. It joins `head`, or else is one. Gives the address of the head."""
    parameters = RayParams(
        gcs_address=head,
        node_ip_address=address,
        num_cpus=int(amounts["CPU"]),
        num_gpus=int(amounts.get("GPU", 0)),
        resources={"TPU": 0},  # If Ray found one, it would ask a cloud's metadata address about it.
        memory=amounts.get("memory") or None,
        object_store_memory=OBJECT_STORE_BYTES,
        temp_dir=str(home),
        dashboard_agent_listen_port=0,
        include_dashboard=False,
        include_log_monitor="",
        no_monitor=True,
    )
    node = _WithoutDashboard(parameters, head=head is None, shutdown_at_exit=False, spawn_reaper=True)
    # Ray's workers end with their raylet, but take it for alive until it has been waited for.
    threading.Thread(target=node.all_processes["raylet"][0].process.wait, daemon=True).start()
    try:
        yield node.address
    finally:
        node.kill_all_processes(check_alive=False, wait=True)
