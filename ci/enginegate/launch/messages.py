"""What the controller and a rank say to each other, pickled over a socket in a private folder."""

from dataclasses import dataclass
from typing import Any

from enginegate.errors import GateError

ORDERS = "ENGINEGATE_WORKER"
"""The variable that holds a rank's arguments. Some launchers split a command line at spaces."""


@dataclass(frozen=True)
class Hello:
    rank: int
    pid: int
    problem: str | None


@dataclass(frozen=True)
class Call:
    function: str
    """`module:name`, so that the controller need not import what it calls."""
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Moved:
    """Not the answer yet, but the rank's code has moved on."""


@dataclass(frozen=True)
class Raised:
    when: float
    summary: str
    explained: GateError | None
    """The error itself, when it is one of ours and so needs no traceback."""
