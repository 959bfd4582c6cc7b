"""On PYTHONPATH, this ends any Python that reaches for the network, before it gets there."""

import os
import sys

REACHING = {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"}


def _refuse(event, arguments):
    if event in REACHING:
        print(f"Error: {event} was called.", file=sys.stderr, flush=True)
        os._exit(1)


sys.addaudithook(_refuse)
