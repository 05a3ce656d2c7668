"""The worker loop, the same on every backend. It supervises trials and never runs their code itself."""

import contextlib
import ipaddress
import secrets
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

from sweeplab.cluster.feed import attempts
from sweeplab.cluster.nodes import follow, lead
from sweeplab.cluster.rank import RankSetup
from sweeplab.cluster.ranks import LocalRanks, Ranks, warm_up
from sweeplab.cluster.signals import TIME_LIMIT_WARNING, StopFlag, ignore_stop_signals
from sweeplab.cluster.slot import Slot
from sweeplab.sweep import checkpoints
from sweeplab.sweep.code import USER
from sweeplab.sweep.context import Attempt
from sweeplab.sweep.folder import CANCELLED, Folder
from sweeplab.sweep.ledger import Ledger, Outcome

PUBLISH_SECONDS = 1.0
TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Placement:
    """Where a backend has put this process."""

    worker: int = 0
    restarts: int = 0
    node: int = 0
    nodes: int = 1  # With fewer than a trial asks for, its ranks share the nodes that there are.
    address: str = "127.0.0.1"  # Of the first node.
    gpus: tuple[str, ...] = ()  # To divide among the slots. None are named where the scheduler has chosen.


class Worker:
    def __init__(self, root: Path, submission: int, stage: str, placement: Placement, stop: StopFlag) -> None:
        self._folder, self._name, self._placement, self._stop = Folder(root), stage, placement, stop
        self._submission = self._folder.submission(submission)
        self._stage = self._submission.stages[stage]
        self._ledger = Ledger(self._folder)
        self._finished: list[Outcome] = []
        self._published = 0

    def _local_ranks(self, slot: int) -> Ranks:
        placement, resources = self._placement, self._stage.resources
        here = resources.world_size // placement.nodes
        shared = {"WORLD_SIZE": str(resources.world_size), "LOCAL_WORLD_SIZE": str(here)}
        if placement.gpus:
            each = resources.gpus * resources.nodes // placement.nodes
            shared["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus[slot * each : (slot + 1) * each])
        if placement.nodes == 1 or ipaddress.ip_address(socket.gethostbyname(placement.address)).is_loopback:
            shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        stem = f"{self._submission.number:04d}-{self._name}-{placement.restarts:03d}-{secrets.token_hex(4)}"
        setups = []
        for local_rank, rank in enumerate(range(placement.node * here, (placement.node + 1) * here)):
            log = self._folder.logs / f"{stem}-{rank}.log"
            environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            directory = self._submission.source.path.parent
            setups.append(RankSetup(self._folder.root, self._stage, directory, rank, log, environment))
        return LocalRanks(setups)

    def _publish(self) -> None:
        finished, self._finished = self._finished, []
        if finished:
            self._ledger.publish(finished, self._submission.number, self._submission.code)
            checkpoints.discard(self._folder, {outcome.trial for outcome in finished if not outcome.error})
            self._published += len(finished)

    def _supervise(self, slots: list[Slot], feed: Iterator[Attempt]) -> None:
        due = 0.0
        while True:
            if time.monotonic() >= due:
                self._publish()
                if self._folder.marked(self._submission.number, CANCELLED):
                    self._stop.set()
                due = time.monotonic() + PUBLISH_SECONDS
            for slot in slots:
                if slot.attempt is None and not self._stop and (attempt := next(feed, None)):
                    slot.start(attempt)
            busy = [slot for slot in slots if slot.attempt]
            if not busy:
                return
            ready = wait([each for slot in busy for each in slot.waitables()], TICK_SECONDS)
            for slot in busy:
                outcome = slot.advance(ready, self._stop.since)
                # What breaks while everything is being stopped is not the trial's failure.
                if outcome and not (outcome.error and self._stop):
                    self._finished.append(outcome)

    def run(self) -> bool:
        """Work until no trial is left or a stop is asked for. True if it should now be requeued."""
        number, placement = self._submission.number, self._placement
        self._folder.logs.mkdir(exist_ok=True)
        warm_up(self._stage, self._folder.code / self._submission.code / USER)
        name = f"{self._name}-{placement.worker}-{placement.restarts}.json"
        invitation = self._folder.of_submission(number) / "invitations" / name
        if placement.node > 0:
            ignore_stop_signals()
            follow(invitation, self._local_ranks(0))
            return False

        with contextlib.ExitStack() as closing:
            others = lead(invitation, placement.address, placement.nodes - 1, closing) if placement.nodes > 1 else []
            slots = [
                Slot([self._local_ranks(slot), *others], self._stage, placement.address)
                for slot in range(self._submission.work[self._name].slots)
            ]
            try:
                self._supervise(slots, attempts(self._ledger.refresh(), self._submission, self._name, placement.worker))
            finally:
                for slot in slots:
                    closing.callback(slot.close, at_once=slot.attempt is not None)
                self._publish()
        # Only after progress: otherwise a trial too long for the time limit would be retried for ever.
        progressed = self._published > 0 or any(slot.checkpoints for slot in slots)
        return progressed and self._stop.signals == {TIME_LIMIT_WARNING}
