"""What the controller and a rank say to each other, pickled over a private or authenticated socket."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from enginegate.errors import GateError

ORDERS = "ENGINEGATE_WORKER"
"""The variable that holds a rank's arguments. Some launchers split a command line at spaces."""
NODE_ORDERS = "ENGINEGATE_NODE"
"""The same for the reaper of a rank that srun starts."""
SECRET = "ENGINEGATE_LAUNCH_SECRET"
"""The variable that holds the key to the controller's socket. Every user of a node could read it on a command line."""
SCRATCH = "ENGINEGATE_SCRATCH"
"""The variable that names a launch's private folder."""
STACKS_SIGNAL = signal.SIGUSR1
"""Makes a rank write the stacks of its threads to its log."""
_LAUNCHER_ADDRESS = "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"


def launcher_log(log_prefix: Path) -> Path:
    """Where the launcher writes its output."""
    return Path(f"{log_prefix}.mpirun.log")


def rank_log(log_prefix: Path | str, rank: int) -> Path:
    """Where a rank writes its output."""
    return Path(f"{log_prefix}.rank{rank}.log")


def scratch_variables(scratch: Path) -> dict[str, str]:
    """Names a launch's private folder, and a socket in it for trtllm-llmapi-launch.

    Left alone, 1.2's launcher picks the first free port long before it binds it, so two launches can pick the same.
    """
    return {SCRATCH: str(scratch), _LAUNCHER_ADDRESS: f"ipc://{scratch / 'launcher'}"}


@dataclass(frozen=True)
class Hello:
    """A rank's report that it has started."""

    rank: int
    pid: int
    problem: str | None
    """Why the rank is of no use, if so."""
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
    """A reaper's first message under srun, which tells its link from a rank's. A rank first sends None."""

    rank: int


@dataclass(frozen=True)
class Ended:
    """From a reaper whose task has ended although the controller did not ask."""

    status: int | None
    """None if the reaper itself was told to stop."""
    kills_for_memory: int


@dataclass(frozen=True)
class WorkerCall:
    """The controller's order to run a function and send back its result."""

    function: str
    """`module:name`, so that the controller need not import what it calls."""
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Moved:
    """A sign of progress during a call: not the answer yet, but the rank's code has moved on."""


@dataclass(frozen=True)
class Raised:
    """The answer to a call whose function raised an exception."""

    when: float
    summary: str
    explained: GateError | None
    """The error itself, when it is one of ours and so needs no traceback."""
    ours: bool = False
    """It rose in enginegate's own code or libraries, and not in the engine."""
    modules: frozenset[str] = frozenset()
    """Those that it passed through."""
