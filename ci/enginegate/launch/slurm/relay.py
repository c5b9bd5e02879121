"""Lets a controller inside an image run Slurm's commands, which only its host has.

The job's script stays on the host, and serves a socket that is mounted in the image. In place of srun or scontrol, the
controller starts this module's program. That hands over its arguments, its environment and its output, and then exits
as the real command does. If it is ended first, so is the command.
"""

import contextlib
import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from enginegate.errors import GateError

SOCKET_VARIABLE = "ENGINEGATE_SLURM_RELAY"
"""Holds the path of the socket, in an image that has one."""
_NOT_RUN = 127
"""The exit status for a command that could not be run, as a shell gives it."""
_POLL_SECONDS = 0.1

Translate = Callable[[list[str], dict[str, str]], tuple[list[str], dict[str, str]]]
"""From a command and its environment as the image gave them, to those that the host runs."""


def on_host(command: Sequence[str]) -> list[str]:
    """One of Slurm's commands, in the form in which this process can run it."""
    if os.environ.get(SOCKET_VARIABLE):
        return [sys.executable, "-m", "enginegate.launch.slurm.relay", *command]
    return list(command)


def shell_status(status: int) -> int:
    """As a shell would put it: death by a signal is 128 plus its number."""
    return 128 - status if status < 0 else status


class Relay(socketserver.ThreadingUnixStreamServer):
    """The host's end, which serves until it is closed. Its socket must lie in a folder that no other user can enter."""

    daemon_threads = True

    def __init__(self, path: Path, translate: Translate) -> None:
        super().__init__(str(path), socketserver.BaseRequestHandler)
        self._translate = translate
        threading.Thread(target=self.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, caller: Any, _: Any) -> None:
        """Serve one caller, in a thread of its own."""
        # A caller that has died, at whatever point, needs no answer.
        with caller.makefile("rb") as lines, contextlib.suppress(OSError, ValueError):
            _, descriptors, _, _ = socket.recv_fds(caller, 1, 2)
            try:
                stdout, stderr = descriptors
                status = self._run(json.loads(lines.readline()), stdout, stderr, caller)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            caller.sendall(f"{status}\n".encode())

    def _run(self, request: tuple[list[str], dict[str, str]], stdout: int, stderr: int, caller: socket.socket) -> int:
        try:
            command, environment = self._translate(*request)
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        except (GateError, OSError) as error:
            os.write(stderr, f"{error}\n".encode())
            return _NOT_RUN
        while process.poll() is None:
            # The caller sends nothing more, so its socket is readable only once it has gone.
            gone, _, _ = select.select([caller], [], [], _POLL_SECONDS)
            if gone:
                process.terminate()
                break
        return shell_status(process.wait())


def main(command: list[str]) -> int:
    """The image's end."""
    try:
        with socket.socket(socket.AF_UNIX) as host:
            host.connect(os.environ[SOCKET_VARIABLE])
            socket.send_fds(host, [b"\n"], [sys.stdout.fileno(), sys.stderr.fileno()])
            host.sendall(json.dumps([command, dict(os.environ)]).encode() + b"\n")
            with host.makefile("rb") as lines:
                return int(lines.readline())
    except (OSError, ValueError):
        print(f"the job's script on the host, which runs {command[0]} for this image, has gone.", file=sys.stderr)
        return _NOT_RUN


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
