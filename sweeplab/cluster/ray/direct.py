"""The Ray backend in the foreground: on a private Ray on this machine, or on the user's cluster."""

import sys
from collections.abc import Callable
from pathlib import Path

from sweeplab.cluster import attached, local
from sweeplab.cluster.demand import Demand, Layout, Say
from sweeplab.cluster.local import cancel as cancel
from sweeplab.cluster.local import check_available as check_available
from sweeplab.cluster.local import scripts as scripts
from sweeplab.cluster.placement import Placement
from sweeplab.cluster.ray import RAY, bundles, probe, runs
from sweeplab.cluster.signals import StopFlag, when_input_ends
from sweeplab.sweep.folder import Folder
from sweeplab.sweep.submission import Options, Submission
from sweeplab.sweep.survey import LiveWorker

FOREGROUND = True


def place(folder: Folder, demands: list[Demand], options: Options, say: Say) -> Layout:
    if options.address is None:  # As many at once as the local backend would run.
        works = local.place(folder, demands, options, say).work
        for work in works.values():
            work.workers, work.slots, work.bundles = work.slots, 1, bundles.bundles(work.resources, 1)
        return Layout(works)
    nodes = probe.nodes(options.address, folder.root)
    memory = max((node["memory"] for node in nodes), default=0) // 2**20
    needs = {demand.name: demand.resources(say, memory=memory) for demand in demands}
    return Layout({d.name: bundles.work(d.name, d.count, needs[d.name], nodes, options.workers) for d in demands})


def launch(folder: Folder, submission: Submission, tick: Callable[[], object]) -> None:
    attached.run(folder, submission, RAY, __name__, tick)


def live_workers(folder: Folder, submissions: list[Submission]) -> dict[int, list[LiveWorker]]:
    return {
        s.number: runs.live_workers(folder, s, hosted=attached.is_alive(folder, s.number, RAY)) for s in submissions
    }


def _host(root: Path, number: int) -> None:
    when_input_ends((stop := StopFlag()).set)
    from sweeplab.cluster.ray.host import Host

    works = Folder(root).submission(number).work.values()
    amounts = {name: max(w.workers * w.bundles[0].get(name, 0) for w in works) for name in ("CPU", "GPU", "memory")}
    Host(root, number, Placement(), stop).run(amounts | {"GPU": len(local.all_gpus()) if amounts["GPU"] else 0})


if __name__ == "__main__":
    _host(Path(sys.argv[1]), int(sys.argv[2]))
