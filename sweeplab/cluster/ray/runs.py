"""The runs of workers under Ray. Each records its process and its end, since it may outlive Ray while it saves."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from sweeplab.sweep.folder import Folder, listed
from sweeplab.sweep.logs import worker_log
from sweeplab.sweep.publish import publish
from sweeplab.sweep.submission import Process, Submission
from sweeplab.sweep.survey import LiveWorker

SAVING_SECONDS = 75  # A worker ends itself this long after it was asked to stop.


class Runs:
    def __init__(self, folder: Folder, number: int, stage: str) -> None:
        self._directory = worker_log(folder, number, stage, 0).parent

    @contextlib.contextmanager
    def recorded(self, worker: int, token: str, pid: int) -> Iterator[None]:
        publish(record := self._directory / f"{worker}-{token}.json", Process.of(pid).model_dump_json())
        try:
            yield
        finally:
            publish(record.with_suffix(".ended"), b"")

    def unended(self) -> Iterator[tuple[int, Path, bool]]:
        """Each one's worker and record, and whether it is known to be alive, which it is only on its own machine."""
        names = set(listed(self._directory))
        for record in (self._directory / name for name in names if name.endswith(".json")):
            if record.with_suffix(".ended").name not in names:
                alive = Process.model_validate_json(record.read_bytes()).alive()
                if alive is not False:
                    yield int(record.name.partition("-")[0]), record, bool(alive)

    def await_end(self, worker: int | None = None) -> None:
        """Of one worker's runs, or of all. They must have been asked to stop."""
        deadline = time.monotonic() + SAVING_SECONDS
        while left := [record for index, record, _ in self.unended() if worker in (None, index)]:
            time.sleep(0.1)
            for record in left if time.monotonic() > deadline else ():  # Its machine has gone.
                publish(record.with_suffix(".ended"), b"")


def live_workers(folder: Folder, submission: Submission, *, hosted: bool, name: str = "") -> list[LiveWorker]:
    """While the host is alive, Tune will get to every worker. After that, some may still be saving."""
    workers = []
    for stage, work in submission.work.items():
        running = {index for index, _, sure in Runs(folder, submission.number, stage).unended() if sure or hosted}
        workers += [LiveWorker(stage, i, i in running, name) for i in (range(work.workers) if hosted else running)]
    return workers
