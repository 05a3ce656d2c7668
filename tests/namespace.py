"""A network namespace with no route out, in which the kernel counts every attempt to find one."""

import contextlib
import ctypes
import os
import re
import subprocess
from pathlib import Path

ADDRESSES = ("10.77.0.1", "10.77.0.2")  # Besides loopback.
_NETWORK = 0x40000000  # CLONE_NEWNET


@contextlib.contextmanager
def entered():
    """By this thread, and so by every process that it starts."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(_NETWORK):
            raise PermissionError(os.strerror(ctypes.get_errno()))
        try:
            for words in ("link set lo up", *(f"address add {address}/32 dev lo" for address in ADDRESSES)):
                subprocess.run(["ip", *words.split()], check=True)
            yield
        finally:
            assert libc.setns(outside.fileno(), _NETWORK) == 0


def attempts_to_leave():
    counters = Path("/proc/thread-self/net")
    names, values = (line.split() for line in (counters / "snmp").read_text().splitlines()[:2])
    six = re.search(r"Ip6OutNoRoutes\s+(\d+)", "".join(path.read_text() for path in counters.glob("snmp6")))
    return int(values[names.index("OutNoRoutes")]) + int(six[1] if six else 0)
