"""A place for one trial at a time: it watches the trial's ranks, and decides how the attempt ended."""

import math
import socket
import time
from collections.abc import Container

from sweeplab.cluster.rank import Event, Order
from sweeplab.cluster.ranks import Ranks, Waitable
from sweeplab.sweep.context import Attempt
from sweeplab.sweep.ledger import Outcome
from sweeplab.sweep.settings import seconds
from sweeplab.sweep.submission import Stage

# How long a trial may go on after a stop is asked for, if it reads its stop flag and if it does not.
CHECKPOINT_SECONDS = 60
DEAF_SECONDS = 1


class Slot:
    """`memory` is its share of what the scheduler gave the worker, for trials that asked for no amount."""

    def __init__(self, nodes: list[Ranks], stage: Stage, address: str, memory: str | None) -> None:
        self._nodes, self._address, self._resources = nodes, address, stage.resources
        self._limits = {"time": stage.resources.time, "memory": stage.resources.memory or memory}
        self._port: socket.socket | None = None
        self._fresh_ranks = stage.distributed or stage.resources.world_size > 1
        self._allowed = seconds(stage.resources.time) if stage.resources.time else math.inf
        self.attempt: Attempt | None = None
        self.checkpoints = 0

    def start(self, attempt: Attempt) -> None:
        if self._fresh_ranks:
            # Bound but not listening: rank 0 can listen there, while no other trial is given the same port.
            self._port = socket.socket()
            self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._port.bind((self._address, 0))
            attempt = attempt._replace(rendezvous=self._port.getsockname())
        for node in self._nodes:
            node.start(attempt)
        self.attempt, self._started = attempt, time.monotonic()
        self._ended: dict[int, Outcome | None] = {}
        self._at_barrier, self._listening, self._told_to_stop = 0, False, False

    def waitables(self) -> list[Waitable]:
        return [each for node in self._nodes for each in node.waitables()]

    def _order(self, order: Order) -> None:
        for node in self._nodes:
            node.order(order)

    def close(self, at_once: bool) -> None:
        self.attempt = None
        for node in reversed(self._nodes):  # This node last, since it is the one that we wait for.
            node.end(at_once)
        if self._port:
            self._port.close()

    def _fail(self, attempt: Attempt, error: str, exhausted: str | None = None) -> Outcome | None:
        self.close(at_once=True)  # Never reuse a process after a failure, which may have broken its state.
        limit = exhausted and self._limits[exhausted] and f"{exhausted}={self._limits[exhausted]}"
        return Outcome(attempt.trial, attempt.name, time.monotonic() - self._started, error=error, exhausted=limit)

    def _finish(self) -> Outcome | None:
        self.attempt = None
        if self._fresh_ranks:
            self.close(at_once=False)
        outcomes = [outcome for outcome in self._ended.values() if outcome]
        if (first := self._ended[0]) is None or len(outcomes) < len(self._ended):
            return None
        first.artifacts = next((outcome.artifacts for outcome in outcomes if outcome.artifacts), None)
        return first

    def advance(self, ready: Container[object], stopping_since: float | None) -> Outcome | None:
        """Take in what the ranks have to say. Returns an outcome when the attempt ends with one."""
        attempt, world_size = self.attempt, self._resources.world_size
        assert attempt is not None
        for report in [report for node in self._nodes for report in node.reports(ready)]:
            if report.attempt != attempt.name or report.rank in self._ended:
                continue
            if report.event is Event.LISTENING:
                self._listening = True
            elif report.event is Event.AT_BARRIER:
                self._at_barrier += 1
            elif report.outcome and report.outcome.error:
                return self._fail(attempt, report.outcome.error, report.outcome.exhausted)
            else:
                self._ended[report.rank] = report.outcome

        if len(self._ended) == world_size:
            return self._finish()
        if self._at_barrier == world_size:
            self._at_barrier, self.checkpoints = 0, self.checkpoints + 1
            self._order(Order.LEAVE_BARRIER)
        elif self._at_barrier and self._ended:
            return self._fail(
                attempt, "Some ranks returned while others were in context.checkpoint(): all must call it."
            )
        now = time.monotonic()
        if now - self._started > self._allowed:
            return self._fail(
                attempt, f"The trial ran longer than its resources.time of {self._resources.time}.", "time"
            )
        if stopping_since is not None:
            if not self._told_to_stop:
                self._told_to_stop = True
                self._order(Order.STOP)
            if now - stopping_since > (CHECKPOINT_SECONDS if self._listening else DEAF_SECONDS):
                self.close(at_once=True)
        return None
