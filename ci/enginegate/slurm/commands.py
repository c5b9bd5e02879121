"""Runs one of Slurm's commands."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from enginegate.errors import SetupError

_ANSWER_SECONDS = 180


class Refused(SetupError):
    """The command ran and failed. The message is its own."""


def ask(command: Sequence[str], environment: Mapping[str, str] = os.environ) -> str:
    try:
        # In a session of its own, so that Ctrl-C cannot come between sbatch and the id that we need in order to cancel.
        done = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ANSWER_SECONDS,
            start_new_session=True,
        )
    except OSError as error:
        raise SetupError(f"cannot run {command[0]} ({error.strerror}). Slurm's commands must be on PATH.") from None
    except subprocess.TimeoutExpired:
        raise SetupError(f"{command[0]} gave no answer in {_ANSWER_SECONDS} s.") from None
    if done.returncode:
        raise Refused(done.stderr.strip() or f"{command[0]} exited with {done.returncode}")
    return done.stdout
