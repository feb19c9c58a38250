"""Finds and inspects the TCP connections of this process."""

import contextlib
import os
import socket
import struct


def connections():
    """Duplicates of the connected TCP sockets, by their local and remote port."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            each = stack.enter_context(socket.socket(fileno=os.dup(int(name))))
            if each.family != socket.AF_UNIX:
                found[each.getsockname()[1], each.getpeername()[1]] = each
                stack.pop_all()
    return found


def segments_sent(connection):
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 140)
    return struct.unpack_from("I", info, 136)[0]  # tcpi_segs_out


def keepalive_period(connection):
    """The seconds between the probes of an idle connection, or None if there are none."""
    if not connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE):
        return None
    options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL
    return max(connection.getsockopt(socket.IPPROTO_TCP, option) for option in options)
