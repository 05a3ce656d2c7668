"""What runs on each node for a submission to Ray. It is no client of Ray's, so it outlives any fault there."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from sweeplab.cluster.invitations import await_invitation, invite
from sweeplab.cluster.placement import Placement
from sweeplab.cluster.ray import RAY, SCRATCH
from sweeplab.cluster.ray.bundles import Amounts
from sweeplab.cluster.ray.isolation import QUIET, private
from sweeplab.cluster.ray.runs import Runs
from sweeplab.cluster.signals import StopFlag
from sweeplab.sweep.folder import CANCELLED, Folder

TICK_SECONDS = 0.1


class Host:
    """`placement.address` is this node's own."""

    def __init__(self, root: Path, number: int, placement: Placement, stop: StopFlag) -> None:
        self._folder, self._number, self._placement, self._stop = Folder(root), number, placement, stop
        self._submission, self._ended = self._folder.submission(number), f"ray-ended-{placement.restarts}"

    def _start_node(self, amounts: Amounts, closing: contextlib.ExitStack) -> str:
        invitation = self._folder.of_submission(self._number) / "invitations" / f"{RAY}-{self._placement.restarts}.json"
        head, token = await_invitation(invitation) if self._placement.node else (None, secrets.token_hex(32))
        home = closing.enter_context(private(token))
        from sweeplab.cluster.ray.node import started

        address = closing.enter_context(started(home, socket.gethostbyname(self._placement.address), amounts, head))
        if head is None and self._placement.nodes > 1:
            invite(invitation, address, token)
        return address

    def _drive(self, address: str) -> None:
        arguments = [self._folder.root, self._number, address, self._placement.nodes, self._placement.restarts]
        command = [sys.executable, "-u", "-m", "sweeplab.cluster.ray.driver", *map(str, arguments)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | QUIET) as driver:
            while driver.poll() is None and not self._stop:
                time.sleep(TICK_SECONDS)
        if driver.returncode and not self._stop:
            raise ChildProcessError(f"its driver exited with status {driver.returncode}")

    def _follow(self) -> None:
        while not (self._stop or self._folder.marked(self._number, self._ended)):
            time.sleep(5 * TICK_SECONDS)

    def run(self, amounts: Amounts) -> None:
        """`amounts` are what this node offers, if the cluster is not the user's."""
        if self._folder.marked(self._number, CANCELLED):
            return
        with contextlib.ExitStack() as closing:
            try:
                address = self._submission.options.address or self._start_node(amounts, closing)
                self._follow() if self._placement.node else self._drive(address)
            except Exception as error:
                self._folder.add_note(self._number, f"Ray ended before its work did: {error}.")
                raise
            finally:
                for stage in self._submission.work:  # Without their driver, workers save and end.
                    Runs(self._folder, self._number, stage).await_end()
                shutil.rmtree(self._folder.of_submission(self._number) / SCRATCH, ignore_errors=True)
                self._folder.mark(self._number, self._ended)
