"""How the nodes of a job find its first one: by a file with an address and a key, which only its owner can read."""

import json
import time
from pathlib import Path
from typing import Any

from sweeplab.sweep.folder import listed
from sweeplab.sweep.publish import publish

JOIN_SECONDS = 300  # NFS can take a minute to show a new file on another node.


def invite(invitation: Path, address: object, key: str) -> None:
    publish(invitation, json.dumps({"address": address, "key": key}), mode=0o600)


def await_invitation(invitation: Path) -> tuple[Any, str]:
    deadline = time.monotonic() + JOIN_SECONDS
    while invitation.name not in listed(invitation.parent):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the first node never wrote {invitation}: do all nodes share this folder?")
        time.sleep(0.1)
    found = json.loads(invitation.read_bytes())
    return found["address"], found["key"]
