"""Exit codes, and the errors that reach a user as one message with no traceback."""

import difflib
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any

INSTALL_HINT = 'Install the torch extra (pip install ".[torch]" in a checkout), or run the suite through nox.'


class ExitCode(IntEnum):
    """How a command ends. docs/commands.md says when each applies."""

    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3


class GateError(Exception):
    """An outcome that explains itself."""

    exit_code = ExitCode.NO_VERDICT


class InputError(GateError):
    """The user's arguments or files are wrong."""

    exit_code = ExitCode.BAD_INPUT


class NotApplicable(InputError):
    """The model lacks what a defect of the drill would change."""


class Unsupported(GateError):
    """The engine cannot do what a check asks of it, so the check is skipped with this reason."""


class SetupError(GateError):
    """This machine cannot do what was asked, so nothing is known about the engine."""


class OutOfMemory(GateError):
    """A GPU had no room. Each subclass says who ran out, and so whose fault it is."""


class GpuFull(SetupError, OutOfMemory):
    """Something did not fit beside what the GPU already held, which is no fault of the engine's."""


class ServerBusy(SetupError):
    """A server, or something in front of it, kept turning requests away. That says nothing about the engine."""


class Inconclusive(GateError):
    """The gate ran but could not have seen a defect."""


class CheckFailed(GateError, AssertionError):
    """The engine gave a wrong answer, or none."""

    exit_code = ExitCode.FAILED


class EngineOutOfMemory(CheckFailed, OutOfMemory):
    """The engine or its build ran out of memory on a GPU that no other run was using."""


class EngineDied(CheckFailed):
    """The engine stopped for good while it served requests. A backend's `generate` raises this, in plain words."""

    def __init__(self, message: str, requests: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.requests = tuple(requests)
        """Those in flight, if they may be others than the caller's."""


class NotRun(GateError):
    """The engine died in an earlier check of the case, so this one has nothing to ask."""


def says_out_of_memory(text: str) -> bool:
    """Whether another program's error means that a GPU is full. Past this point, the error's class says so.

    torch's allocator, the driver and cuBLAS each have their own words for it, and a crashed process leaves only a log.
    """
    return "out of memory" in text or "ALLOC_FAILED" in text


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Word a complaint about a name, with the nearest known one."""
    choices = sorted(known)
    near = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean '{near[0]}'?" if near else ""
    return f"unknown {kind} '{name}'.{hint} Known: {', '.join(choices) or 'none'}."
