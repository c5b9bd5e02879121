"""Links between nodes. Both ends prove that they know the launch's secret before either unpickles a byte."""

import contextlib
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge

from enginegate.errors import SetupError

_HANDSHAKE_SECONDS = 60
"""How long a caller may be silent before it has proven that it knows the secret."""


class AuthenticatedListener:
    """Listens on one address, at a port that the kernel picks. `admit` gets each proven link in a thread of its own."""

    def __init__(self, host: str, admit: Callable[[Connection], None]) -> None:
        self.secret = secrets.token_hex(32)
        self._admit = admit
        self._listener = listen_on(host)
        self.address: tuple[str, int] = self._listener.getsockname()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                with contextlib.suppress(ConnectionError):
                    caller, _ = self._listener.accept()
                    link = Connection(caller.detach())
                    # So that a caller who says nothing, such as a port scanner, holds up no rank.
                    threading.Thread(target=self._authenticate, args=(link,), daemon=True).start()

    def _authenticate(self, link: Connection) -> None:
        try:
            bound_waits(link, _HANDSHAKE_SECONDS)
            deliver_challenge(link, self.secret.encode())
            answer_challenge(link, self.secret.encode())
            bound_waits(link, None)
            _send_at_once(link)
        except (AuthenticationError, AssertionError, EOFError, OSError):
            link.close()
        else:
            self._admit(link)


def listen_on(host: str) -> socket.socket:
    """Listen on one address of this node, at a port that the kernel picks."""
    try:
        address = socket.gethostbyname(host)
        if address == "0.0.0.0":
            raise SetupError(f"'{host}' means every interface. Name the one address by which the nodes reach this one.")
        return socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot listen on {host} ({error}). It must be an IPv4 address of this node.") from None


def dial(host: str, port: int, secret: str) -> Connection:
    """Connect to an `AuthenticatedListener`."""
    link = Client((host, port), authkey=secret.encode())
    _send_at_once(link)
    return link


def own_address(link: Connection) -> str:
    """The IP address of our end of a link."""
    with _socket(link) as duplicate:
        return str(duplicate.getsockname()[0])


def hang_up(link: Connection) -> None:
    """Close our direction of a link. The other end then reads the end of the stream, and can still answer."""
    with contextlib.suppress(OSError), _socket(link) as duplicate:
        duplicate.shutdown(socket.SHUT_WR)


def bound_waits(link: Connection, seconds: float | None) -> None:
    """Limit how long a send or a receive may block. None lifts the limit.

    A stopped rank would block a long message for ever, in either direction.
    """
    whole_seconds = 0 if seconds is None else int(seconds) + 1
    limit = struct.pack("ll", whole_seconds, 0)  # a struct timeval, in which zero means no limit
    with _socket(link) as duplicate:
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            duplicate.setsockopt(socket.SOL_SOCKET, option, limit)


def _send_at_once(link: Connection) -> None:
    with _socket(link) as duplicate:
        duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _socket(link: Connection) -> socket.socket:
    return socket.fromfd(link.fileno(), socket.AF_INET, socket.SOCK_STREAM)
