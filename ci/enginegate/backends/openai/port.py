"""A port for a server that may take minutes to load before it listens."""

import contextlib
import random
import socket
from collections.abc import Iterator

from enginegate.backends.openai.spec import HOST
from enginegate.errors import SetupError

PORTS = range(20000, 29000)
"""Below those that Linux hands to any program that asks, and below torch's and Kubernetes' own."""


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """Holding the port itself would lock the server out, so other runs are kept off by a name that dies with us."""
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(f"\0enginegate-port-{port}")
                with socket.socket() as trial:
                    trial.bind((HOST, port))
            except OSError:
                continue
            yield port
            return
    raise SetupError(f"no port from {PORTS[0]} to {PORTS[-1]} is free on {HOST}.")
