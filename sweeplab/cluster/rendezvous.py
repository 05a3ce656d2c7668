"""Where the ranks of one attempt find each other."""

import contextlib
import ipaddress
import os
import socket


def reserve(address: str, closing: contextlib.ExitStack) -> dict[str, str]:
    """The variables that tell them. What those name is theirs alone until `closing` is closed."""
    # Bound but not listening: rank 0 can listen there, while no other trial is given the same port.
    port = closing.enter_context(socket.socket())
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind((address, 0))
    host, number = port.getsockname()
    variables = {"MASTER_ADDR": host, "MASTER_PORT": str(number)}
    if ipaddress.ip_address(host).is_loopback:  # On one machine a file will do. torch's sockets would ask DNS.
        closing.callback(os.close, file := os.memfd_create("store"))
        variables["SWEEPLAB_STORE"] = f"/proc/{os.getpid()}/fd/{file}"
    return variables
