"""The program of a shard's job that runs in an image. It stays on the host, where Slurm's commands are.

It unpacks the image on each node, starts `enginegate run` in it, and runs srun for that run's ranks.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from enginegate.errors import GateError, SetupError
from enginegate.launch.process.signals import STOP_SIGNALS, swallow_signals
from enginegate.launch.process.tree import private_folders
from enginegate.launch.slurm.allocation import ask, gpus_per_node
from enginegate.launch.slurm.relay import SOCKET_VARIABLE, Relay, shell_status
from enginegate.launch.slurm.srun import Srun
from enginegate.tools.slurm.pyxis import Image, in_image, mount_of

_HOSTS_OWN = re.compile(r"(SLURM|SRUN_|PMI|PYXIS_|ENROOT_|LD_|NVIDIA_VISIBLE_DEVICES).*|PATH|HOME|.*\W.*")
"""The variables that srun keeps as the host has them, whatever their values in the image."""
_WITH_GPUS = {"NVIDIA_VISIBLE_DEVICES": "all", "NVIDIA_DRIVER_CAPABILITIES": "compute,utility"}
_WITHOUT_GPUS = {"NVIDIA_VISIBLE_DEVICES": "void"}
"""Left to itself, an image that names no GPUs gets none, and one that does cannot start on a node without any."""
_HAS_ENGINEGATE = (
    "python3 -m enginegate --version || "
    "{ echo 'The python3 of this image cannot run enginegate. Install it with --container-setup.' >&2; exit 1; }"
)
_REMOVE_SECONDS = 60


class Job:
    """The steps of one job in its image."""

    def __init__(self, image: Image, environment: Mapping[str, str]) -> None:
        self._image = image
        self._container = f"enginegate-{environment['SLURM_JOB_ID']}"
        self._here = environment["SLURMD_NODENAME"]
        self._nodes = tuple(ask(["scontrol", "show", "hostnames", environment["SLURM_JOB_NODELIST"]]).split())
        self._gpus = gpus_per_node()
        devices = _WITH_GPUS if self._gpus else _WITHOUT_GPUS
        self._environment = devices | Srun(self._nodes).environment(environment) | image.variables

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[None]:
        """Within the block, each node holds the image, with the user's set-up done in it."""
        script = "\n".join(["set -e", *self._image.setup, _HAS_ENGINEGATE])
        command = in_image(self._on(self._nodes, ["bash", "-c", script]), self._image.unpacking(self._container))
        try:
            if subprocess.run(command, env=self._environment, stdin=subprocess.DEVNULL).returncode:
                raise SetupError(f"could not prepare {self._image.source}, for the reason above. Is pyxis installed?")
            yield
        finally:
            self._remove()

    def run(self, arguments: Sequence[str]) -> int:
        """Run enginegate with these arguments on the first node, and return its exit code."""
        folder, _ = private_folders(f"{self._container}-{os.getpid()}")
        folder.mkdir(0o700)
        try:
            options = self._image.entering(self._container, [SOCKET_VARIABLE], [mount_of(folder, folder)])
            command = in_image(self._on([self._here], ["python3", "-u", "-m", "enginegate", *arguments]), options)
            environment = self._environment | {SOCKET_VARIABLE: str(folder / "relay")}
            with contextlib.closing(Relay(folder / "relay", self._for_the_host)):
                return shell_status(subprocess.run(command, env=environment, stdin=subprocess.DEVNULL).returncode)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _for_the_host(self, command: list[str], inside: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """The controller's steps run in the image too, and get the variables that it set."""
        if command[0] == "scontrol":
            return command, self._environment
        if command[0] != "srun":
            raise SetupError(f"{command[0]} cannot be run from inside the image.")
        changed = {
            name: value
            for name, value in inside.items()
            if value != self._environment.get(name) and name != SOCKET_VARIABLE and not _HOSTS_OWN.fullmatch(name)
        }
        return in_image(command, self._image.entering(self._container, changed)), self._environment | changed

    def _on(self, nodes: Sequence[str], program: Sequence[str]) -> list[str]:
        """One node may take far longer than another to fetch an image, so none is given up as a straggler."""
        return Srun(tuple(nodes), gpus_per_node=self._gpus).command(program, straggler_seconds=0)

    def _remove(self) -> None:
        """Some clusters keep a named container for ever. The others name it differently, and remove it themselves."""
        command = self._on(self._nodes, ["enroot", "remove", "--force", f"pyxis_{self._container}"])
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, env=self._environment, capture_output=True, timeout=_REMOVE_SECONDS)


def main(arguments: Sequence[str], image: Image, deadline: float) -> int:
    """`deadline` is the shard's, in seconds. Fetching the image counts towards it."""
    began = time.monotonic()
    swallow_signals(STOP_SIGNALS)  # Slurm signals each step itself, and we stay to clean up after them
    job = Job(image, os.environ)
    with job.unpacked():
        left = max(1, round(deadline - (time.monotonic() - began)))
        return job.run([*arguments, f"--deadline={left}"])


if __name__ == "__main__":
    *enginegate_arguments, image_json, seconds = sys.argv[1:]
    try:
        sys.exit(main(enginegate_arguments, Image(**json.loads(image_json)), float(seconds)))
    except GateError as error:
        print(f"enginegate: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
