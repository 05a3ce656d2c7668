"""Workers that span several nodes. The first node leads; each other one runs its ranks as it is told."""

import contextlib
import secrets
from collections.abc import Container
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener, wait
from pathlib import Path
from typing import Any

from sweeplab.cluster.invitations import await_invitation, invite
from sweeplab.cluster.rank import Order, Report
from sweeplab.cluster.ranks import WEIGHING_SECONDS, Ranks, Waitable
from sweeplab.sweep.context import Attempt


class NodeLost(ConnectionError):
    """Another node of this worker has gone, through no fault of the trial."""


class RemoteRanks:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def _call(self, method: str, argument: Any) -> None:
        with contextlib.suppress(OSError):  # A lost node shows in the reports.
            self._connection.send((method, argument))

    def start(self, batch: list[Attempt]) -> None:
        self._call("start", batch)

    def order(self, order: Order) -> None:
        self._call("order", order)

    def end(self, at_once: bool) -> None:
        self._call("end", at_once)

    def waitables(self) -> list[Waitable]:
        return [self._connection]

    def reports(self, ready: Container[object]) -> list[Report]:
        try:
            return [self._connection.recv()] if self._connection in ready else []
        except (EOFError, OSError) as error:
            raise NodeLost("another node of this worker has gone") from error


def lead(invitation: Path, address: str, followers: int, closing: contextlib.ExitStack) -> list[Ranks]:
    """Wait for the other nodes. They find us by the invitation."""
    key, joined = secrets.token_bytes(32), list[Ranks]()
    with Listener((address, 0), backlog=followers, authkey=key) as listener:
        invite(invitation, listener.address, key.hex())
        while len(joined) < followers:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                joined.append(RemoteRanks(closing.enter_context(listener.accept())))
    return joined


def follow(invitation: Path, ranks: Ranks) -> None:
    """Relay between the leading node and this node's ranks, until the leader hangs up."""
    address, key = await_invitation(invitation)
    with Client(tuple(address), authkey=bytes.fromhex(key)) as leader:
        try:
            while True:
                ready = wait([leader, *ranks.waitables()], WEIGHING_SECONDS)
                for report in ranks.reports(ready):
                    leader.send(report)
                if leader in ready:
                    method, argument = leader.recv()
                    getattr(ranks, method)(argument)
        except (EOFError, ConnectionError):
            ranks.end(at_once=True)
