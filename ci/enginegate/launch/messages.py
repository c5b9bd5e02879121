"""What the controller and a rank say to each other, pickled over a private or authenticated socket."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginegate.errors import GateError

ORDERS = "ENGINEGATE_WORKER"
"""The variable that holds a rank's arguments. Some launchers split a command line at spaces."""
NODE_ORDERS = "ENGINEGATE_NODE"
"""The same for the keeper of a rank that srun starts."""
SECRET = "ENGINEGATE_LAUNCH_SECRET"
"""In the environment, because every user of a node can read a command line."""
SCRATCH = "ENGINEGATE_SCRATCH"
_LAUNCHER_ADDRESS = "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"


def scratch_variables(scratch: Path) -> dict[str, str]:
    """Names a launch's private folder, and a socket in it for trtllm-llmapi-launch.

    Left alone, 1.2's launcher picks the first free port long before it binds it, so two launches can pick the same.
    """
    return {SCRATCH: str(scratch), _LAUNCHER_ADDRESS: f"ipc://{scratch / 'launcher'}"}


@dataclass(frozen=True)
class Hello:
    rank: int
    pid: int
    problem: str | None
    meeting: tuple[str, int] | None = None
    """Where rank 0 of an srun listens for the others."""


@dataclass(frozen=True)
class Welcome:
    """The answer to `Hello` under srun, once all ranks are there."""

    meeting: tuple[str, int] | None
    device: int
    """Which of the GPUs that the rank can see is its own."""
    shares_gpu: bool


@dataclass(frozen=True)
class ReaperReady:
    """The first word of a rank's keeper on its node. A rank's own is None."""

    rank: int


@dataclass(frozen=True)
class Ended:
    """From a keeper whose task has ended although the controller did not ask."""

    status: int | None
    """None if the keeper itself was told to stop."""
    kills_for_memory: int


@dataclass(frozen=True)
class WorkerCall:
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
