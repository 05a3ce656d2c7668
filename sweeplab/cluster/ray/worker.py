"""The worker on one node of a placement group."""

import json
import os
import sys
import time
from pathlib import Path

from sweeplab.cluster.signals import StopFlag, when_input_ends


def _work(root: Path, number: int, stage: str, placed: str) -> None:
    stop = StopFlag()  # Before the slow imports, since until then a warning would kill us.
    from sweeplab.cluster.placement import Placement, visible_gpus
    from sweeplab.cluster.ray.runs import SAVING_SECONDS, Runs
    from sweeplab.cluster.worker import Worker
    from sweeplab.sweep.folder import CANCELLED, Folder

    def end() -> None:
        stop.set()
        time.sleep(SAVING_SECONDS)  # Outlasted only by waiting for a node that will never come.
        os._exit(1)

    when_input_ends(end)
    placement, runs = Placement(**json.loads(placed), gpus=visible_gpus()), Runs(Folder(root), number, stage)
    if placement.node:
        return Worker(root, number, stage, placement, stop).run()
    runs.await_end(placement.worker)
    with runs.recorded(placement.worker, placement.token, os.getpid()):
        Worker(root, number, stage, placement, stop).run()
    if stop and not Folder(root).marked(number, CANCELLED):
        sys.exit("Stopped by a signal, or by the end of its actor.")  # So that Tune does not take it for finished.
    return None


if __name__ == "__main__":
    _work(Path(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:])
