"""The socket of a command that serves plain HTTP."""

import ipaddress
import socket

from partseal.model.errors import InputError


def bind(listen: str, *, loopback_because: str | None = None) -> socket.socket:
    """Return a socket at `--listen` that accepts nothing yet. With a reason, any address but loopback is refused."""
    host, colon, port = listen.strip().rpartition(":")
    try:
        address = ipaddress.ip_address("127.0.0.1" if host.lower() in ("", "localhost") else host.strip("[]"))
    except ValueError:
        address = None
    if loopback_because and not (address and address.is_loopback):
        raise InputError(f"--listen {listen!r}: this listens only on loopback, such as 127.0.0.1. {loopback_because}")
    if address is None or not (colon and port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
        raise InputError(f"--listen {listen!r}: give an IP address and a port, such as 127.0.0.1:9000")
    listener = socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((str(address), int(port)))
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {listen}: {error.strerror}") from None
    return listener
