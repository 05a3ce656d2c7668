"""How the workers of one submission divide a stage's trials, with no lock, lease or clock.

A claim is a file named by the position of its first trial, and holds the position after its last. So the
claims form a chain, and whoever publishes the next link owns it, for good.
"""

import json
from pathlib import Path
from typing import NamedTuple

from sweeplab.sweep.folder import Folder
from sweeplab.sweep.publish import publish


class Claim(NamedTuple):
    worker: int
    start: int
    stop: int


class Claims:
    def __init__(self, folder: Folder, submission: int, stage: str) -> None:
        self._directory = folder.of_submission(submission) / "claims" / stage
        self._chain: list[Claim] = []

    @property
    def end(self) -> int:
        """The position of the first trial that is not known to be claimed."""
        return self._chain[-1].stop if self._chain else 0

    def _next_link(self) -> Path:
        return self._directory / f"{self.end}.json"

    def read(self) -> list[Claim]:
        while self._next_link().exists():
            self._chain.append(Claim(**json.loads(self._next_link().read_bytes())))
        return self._chain

    def take(self, worker: int, size: int, total: int) -> Claim | None:
        """Claim up to `size` of the `total` trials. None once all are claimed."""
        self.read()
        while self.end < total:
            claim = Claim(worker, self.end, min(self.end + size, total))
            if publish(self._next_link(), json.dumps(claim._asdict())):
                self._chain.append(claim)
                return claim
            self.read()
        return None
