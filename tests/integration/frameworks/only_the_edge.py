"""Imported first by an agent under test. It stops and reports any connection or look-up that is not for its edge."""

import os
import sys
from urllib.parse import urlsplit

EDGE = urlsplit(os.environ["PARTSEAL_OUTBOUND_URL"])


def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto"):
        allowed = arguments[1] == (EDGE.hostname, EDGE.port)
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        allowed = arguments[0] in (EDGE.hostname, EDGE.hostname.encode())
    else:
        return
    if not allowed:
        sys.stderr.write(f"ROUND THE EDGE: {event} {arguments}\n")
        raise PermissionError("only the edge may be called")


sys.addaudithook(watch)
