"""What runs on each node of the SLURM job that holds a Ray cluster."""

import dataclasses
import sys
from pathlib import Path

from sweeplab.cluster.signals import StopFlag
from sweeplab.cluster.slurm import job


def _work(root: Path, number: int) -> None:
    stop = StopFlag()  # Before the slow imports, since until then a warning would kill us.
    from sweeplab.cluster.ray.allocated import offered
    from sweeplab.cluster.ray.host import Host

    if (placement := job.placement()).node:
        placement = dataclasses.replace(placement, address=job.node_address(placement.node))
    amounts = offered(job.variable("CPUS_PER_TASK"), len(placement.gpus), placement.megabytes)
    job.requeueing(root, number, "Ray", "*/*", stop, lambda: Host(root, number, placement, stop).run(amounts))


if __name__ == "__main__":
    _work(Path(sys.argv[1]), int(sys.argv[2]))
