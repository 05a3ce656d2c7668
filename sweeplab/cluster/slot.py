"""A place for one trial at a time: it watches the trial's ranks, and decides how the attempt ended."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Container, Iterator

from sweeplab.cluster.asha import Judge
from sweeplab.cluster.rank import BATCH_SECONDS, Event, Order, Report
from sweeplab.cluster.ranks import Ranks, Waitable
from sweeplab.cluster.rendezvous import reserve
from sweeplab.sweep.context import Attempt
from sweeplab.sweep.ledger import Outcome
from sweeplab.sweep.settings import seconds
from sweeplab.sweep.submission import Stage

# How long a trial may go on after a stop is asked for, if it reads its stop flag and if it does not.
CHECKPOINT_SECONDS = 60
DEAF_SECONDS = 1
LARGEST_BATCH = 128


class Slot:
    """`memory` is its share of what the scheduler gave the worker, for trials that asked for no amount.

    Where trials are so short that handing them over would take most of the time, it takes a batch of them.
    The rank still reports each one, so that a crash is put down to the right trial, and it breaks off a
    batch that turns out slow. What it has not begun is left in `unstarted`.
    """

    def __init__(self, nodes: list[Ranks], stage: Stage, address: str, memory: str | None, judge: Judge | None) -> None:
        self._nodes, self._address, self._resources, self._judge = nodes, address, stage.resources, judge
        self._limits = {"time": stage.resources.time, "memory": stage.resources.memory or memory}
        self._rendezvous = contextlib.ExitStack()
        self._fresh_ranks = stage.distributed or stage.resources.world_size > 1
        self._allowed = seconds(stage.resources.time) if stage.resources.time else math.inf
        self.attempt: Attempt | None = None
        self.unstarted = deque[Attempt]()
        self.appetite = 1  # How many attempts it would take next.
        self.checkpoints = 0

    def start(self, batch: list[Attempt]) -> None:
        if self._fresh_ranks:
            batch = [batch[0]._replace(rendezvous=reserve(self._address, self._rendezvous))]
        for node in self._nodes:
            node.start(batch)
        self.unstarted, self._batch, self._told_to_stop = deque(batch), batch[0].name, False
        self._begin_next()
        self._batch_started = self._started

    def _begin_next(self) -> None:
        self.attempt, self._started = self.unstarted.popleft(), time.monotonic()
        self._ended: dict[int, Outcome | None] = {}
        self._at_barrier, self._listening = 0, False

    def waitables(self) -> list[Waitable]:
        return [each for node in self._nodes for each in node.waitables()]

    def _order(self, order: Order) -> None:
        for node in self._nodes:
            node.order(order)

    def close(self, at_once: bool) -> None:
        self.attempt, self.appetite = None, 1
        for node in reversed(self._nodes):  # This node last, since it is the one that we wait for.
            node.end(at_once)
        self._rendezvous.close()

    def _fail(self, error: str, exhausted: str | None = None) -> Outcome:
        attempt, took = self.attempt, time.monotonic() - self._started
        assert attempt is not None
        self.close(at_once=True)  # Never reuse a process after a failure, which may have broken its state.
        limit = exhausted and self._limits[exhausted] and f"{exhausted}={self._limits[exhausted]}"
        return Outcome(attempt.trial, attempt.name, took, error=error, exhausted=limit)

    def _finish(self, more: bool) -> Outcome | None:
        outcomes = [outcome for outcome in self._ended.values() if outcome]
        first = self._ended[0] if len(outcomes) == len(self._ended) else None
        if first:
            first.artifacts = next((outcome.artifacts for outcome in outcomes if outcome.artifacts), None)
        if more:
            self._begin_next()
        elif self._fresh_ranks:
            self.close(at_once=False)
        else:
            quick = time.monotonic() - self._batch_started < BATCH_SECONDS
            self.attempt = None
            self.appetite = min(2 * self.appetite, LARGEST_BATCH) if quick else max(1, self.appetite // 2)
        return first

    def _take_in(self, report: Report) -> Outcome | None:
        world_size = self._resources.world_size
        if report.event is Event.FAILED:
            return self._fail(*report.error)
        if report.event is Event.GAVE_UP:
            self.attempt = None
            if self._fresh_ranks:
                self.close(at_once=True)
            return report.outcome
        if report.event is Event.LISTENING:
            self._listening = True
        elif report.event is Event.AT_RUNG:
            assert self._judge and self.attempt
            self._order(Order.GO_ON if self._judge.goes_on(self.attempt.trial, *report.rung) else Order.GIVE_UP)
        elif report.event is Event.AT_BARRIER:
            self._at_barrier += 1
        else:
            self._ended[report.rank] = report.outcome
        if len(self._ended) == world_size:
            return self._finish(report.more)
        if self._at_barrier == world_size:
            self._at_barrier, self.checkpoints = 0, self.checkpoints + 1
            self._order(Order.LEAVE_BARRIER)
        elif self._at_barrier and self._ended:
            return self._fail("Some ranks returned while others were in context.checkpoint(): all must call it.")
        return None

    def advance(self, ready: Container[object], stopping_since: float | None) -> Iterator[Outcome]:
        """Take in what the ranks have to say, and give the outcomes of the attempts that have ended."""
        for report in [report for node in self._nodes for report in node.reports(ready)]:
            current = self.attempt and report.batch == self._batch and report.rank not in self._ended
            if current and (outcome := self._take_in(report)):
                yield outcome
        if self.attempt is None:
            return
        now = time.monotonic()
        if now - self._started > self._allowed:
            yield self._fail(f"The trial ran longer than its resources.time of {self._resources.time}.", "time")
        elif stopping_since is not None:
            if not self._told_to_stop:
                self._told_to_stop = True
                self._order(Order.STOP)
            if now - stopping_since > (CHECKPOINT_SECONDS if self._listening else DEAF_SECONDS):
                self.close(at_once=True)
