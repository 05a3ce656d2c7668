"""The worker loop, the same on every backend. It supervises trials and never runs their code itself."""

import contextlib
import errno
import ipaddress
import itertools
import secrets
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path

from sweeplab.cluster.asha import Judge
from sweeplab.cluster.feed import attempts
from sweeplab.cluster.nodes import follow, lead
from sweeplab.cluster.placement import Placement
from sweeplab.cluster.rank import RankSetup
from sweeplab.cluster.ranks import LocalRanks, Ranks, warm_up
from sweeplab.cluster.scouts import Scouts
from sweeplab.cluster.signals import StopFlag, ignore_stop_signals
from sweeplab.cluster.slot import Slot
from sweeplab.sweep import checkpoints
from sweeplab.sweep.code import USER
from sweeplab.sweep.context import Attempt
from sweeplab.sweep.folder import CANCELLED, DISK_FULL, HALTED, Folder
from sweeplab.sweep.ledger import Ledger, Outcome
from sweeplab.sweep.settings import as_memory

PUBLISH_SECONDS = 1.0
TICK_SECONDS = 0.1


class _WithoutPandas:
    """Arrow imports pandas wherever it is installed, which would cost a worker 0.3 s and 50 MB for nothing."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


class Worker:
    def __init__(self, root: Path, submission: int, stage: str, placement: Placement, stop: StopFlag) -> None:
        self._folder, self._name, self._placement, self._stop = Folder(root), stage, placement, stop
        self._submission = self._folder.submission(submission)
        self._work = self._submission.work[stage]
        self._stage = self._submission.stages[stage].model_copy(update={"resources": self._work.resources})
        self._ledger = Ledger(self._folder, check_tables=False)
        self._judge = Judge(self._folder, self._submission, stage) if self._stage.asha else None
        self._finished: list[Outcome] = []
        self._progressed = False  # Whether this run has left a result or a checkpoint.

    def _local_ranks(self, slot: int) -> Ranks:
        placement, resources = self._placement, self._stage.resources
        here = resources.world_size // placement.nodes
        shared = {"WORLD_SIZE": str(resources.world_size), "LOCAL_WORLD_SIZE": str(here)}
        if placement.gpus and resources.gpus:
            each = resources.whole_gpus * resources.nodes // placement.nodes
            first = slot % (len(placement.gpus) // each) * each  # Trials that share GPUs are spread over all.
            shared["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus[first : first + each])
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

    def _marked(self, marker: str) -> bool:
        return self._folder.marked(self._submission.number, marker)

    def _publish(self) -> None:
        if self._judge:
            self._judge.publish(self._finished)
        if self._finished:
            self._ledger.publish(self._finished, self._submission.number, self._submission.code)
            checkpoints.discard(self._folder, {outcome.trial for outcome in self._finished if not outcome.error})
            self._finished = []
            self._record_progress()

    def _record_progress(self) -> None:
        if not self._progressed:
            self._progressed, placement = True, self._placement
            self._folder.mark_progress(self._submission.number, self._name, placement.worker, placement.restarts)

    def _supervise(self, slots: list[Slot], feed: Iterator[Attempt], scouts: Scouts) -> None:
        due, judging, returned = 0.0, False, deque[Attempt]()
        while True:
            if judging or time.monotonic() >= due:
                self._publish()
                if judging:
                    scouts.judge()
                if any(slot.checkpoints for slot in slots):
                    self._record_progress()
                if self._marked(CANCELLED):
                    self._stop.set()
                if self._marked(HALTED.format(stage=self._name)):
                    feed, returned = iter(()), deque()
                due, judging = time.monotonic() + PUBLISH_SECONDS, False
            for slot in (slot for slot in slots if slot.attempt is None and not self._stop):
                batch = [returned.popleft() for _ in range(min(slot.appetite, len(returned)))]
                if batch := batch or list(itertools.islice(feed, slot.appetite)):
                    slot.start(batch)
            busy = [slot for slot in slots if slot.attempt]
            if not busy:
                return
            ready = wait([each for slot in busy for each in slot.waitables()], TICK_SECONDS)
            for slot in busy:
                for outcome in slot.advance(ready, self._stop.since):
                    # What breaks while everything is being stopped is not the trial's failure.
                    if not (outcome.error and self._stop):
                        self._finished.append(outcome)
                        judging |= scouts.concerns(outcome)
                if slot.attempt is None:
                    returned += slot.unstarted

    def _lead(self, invitation: Path) -> None:
        placement, slots = self._placement, list[Slot]()
        share = as_memory(placement.megabytes / self._work.slots) if placement.megabytes else None
        with contextlib.ExitStack() as closing:
            others = lead(invitation, placement.address, placement.nodes - 1, closing) if placement.nodes > 1 else []
            for index in range(self._work.slots):
                slots.append(
                    Slot([self._local_ranks(index), *others], self._stage, placement.address, share, self._judge)
                )
            try:
                feed = attempts(self._ledger.refresh(), self._submission, self._name, placement.worker)
                self._supervise(slots, feed, Scouts(self._ledger, self._submission, self._name))
            finally:
                for slot in slots:
                    closing.callback(slot.close, at_once=slot.attempt is not None)
                self._publish()
        if any(slot.checkpoints for slot in slots):
            self._record_progress()

    def run(self) -> None:
        """Work until no trial is left or a stop is asked for. This takes over the process."""
        number, placement = self._submission.number, self._placement
        name = f"{self._name}-{placement.worker}-{placement.restarts}{placement.token}.json"
        invitation = self._folder.of_submission(number) / "invitations" / name
        sys.meta_path.insert(0, _WithoutPandas())
        try:
            self._folder.logs.mkdir(exist_ok=True)
            warm_up(self._stage, self._folder.code / self._submission.code / USER)
            if placement.node == 0:
                self._lead(invitation)
            else:
                ignore_stop_signals()
                follow(invitation, self._local_ranks(0))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._folder.mark(number, DISK_FULL)
            raise
