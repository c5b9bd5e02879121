"""Notices that nox has died. A signal to make or nox alone never reaches the command that they run."""

import contextlib
import os
import signal
import threading
import time

import psutil

PARENT_VARIABLE = "ENGINEGATE_PARENT"


def follow_parent() -> None:
    # Removed, because what we submit to another host must not look for this process there.
    if (pid := os.environ.pop(PARENT_VARIABLE, "")).isdigit():
        threading.Thread(target=_watch, args=(int(pid),), daemon=True).start()


def _watch(pid: int) -> None:
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.25)
    os.kill(os.getpid(), signal.SIGTERM)
