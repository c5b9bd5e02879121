"""Asks git about a checkout."""

import os
import subprocess
from pathlib import Path

from enginegate.errors import GateError

_TIMEOUT_SECONDS = 60.0


class GitFailed(GateError):
    """git could not be started, took too long, or refused. The message gives its reason."""


def git(folder: Path, *arguments: str, timeout: float = _TIMEOUT_SECONDS) -> str:
    """Run git in `folder` and return all that it printed, with its last line break. Raises GitFailed.

    The output is decoded as file names are, so it need not be UTF-8, and `os.fsencode` gives its bytes back.
    git gets no input to wait for, and takes no optional lock that could fail another git in the same checkout.
    """
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    asked = f"`git {' '.join(arguments)}` in {folder}"
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, check=True)
    except OSError as error:
        raise GitFailed(f"{asked} could not start: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise GitFailed(f"{asked} took more than {timeout:g} s") from None
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip() or f"exit code {error.returncode}"
        raise GitFailed(f"{asked} failed: {reason}") from None
    return os.fsdecode(done.stdout)
