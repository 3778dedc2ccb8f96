"""On PYTHONPATH, this ends a Python process at its first attempt to use the network, before anything is sent."""

import os
import sys


def _forbid_network(event, _arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        os.write(2, f"network use: {event}\n".encode())
        os._exit(99)


sys.addaudithook(_forbid_network)
