"""`make docker-smoke`: python -m enginegate.starter.image DOCKERFILE [ARGUMENTS OF enginegate run]"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from enginegate.errors import GateError, SetupError
from enginegate.launch.container import build_options, container_command, container_engine, make_shared_folders
from enginegate.launch.parent import follow_parent
from enginegate.plan.machine import Machine

CPU_BASE = "docker.io/library/python:3.12"
_REQUIREMENT = Path("requirements.txt")
_WHEELS = Path("dist/image")


def smoke(dockerfile: Path, arguments: Sequence[str]) -> int:
    image = build(dockerfile, os.environ.get("ENGINEGATE_BASE"))
    make_shared_folders()
    return _run(container_command(image, ["enginegate", "run", *arguments], gpus=bool(Machine.detect().gpus)))


def own_image() -> str:
    return "localhost/" + "-".join(re.findall(r"[a-z0-9]+", f"{Path.cwd().name.lower()} smoke"))


def build(dockerfile: Path, base: str | None, dry_run: bool = False) -> str:
    engine, gpus, image = container_engine(), bool(Machine.detect().gpus), own_image()
    # TensorRT-LLM needs a GPU, so its image would pass nothing without one.
    base = base or (None if gpus else CPU_BASE)
    values = {"BASE": base} if base else {}
    if gpus:
        values["TORCH_BACKEND"] = "cu130"
    if _REQUIREMENT.is_file() and not dry_run:
        values["ENGINEGATE"] = str(_wheel())
    command = [engine, "build", *build_options(image, dockerfile, values)]
    if dry_run:
        print(shlex.join(command))
    elif _run(command):
        raise SetupError(f"{engine} could not build {dockerfile}.")
    return image


def _wheel() -> Path:
    """Made here, because a build can reach neither this machine's folders nor its credentials."""
    shutil.rmtree(_WHEELS, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", f"--requirement={_REQUIREMENT}"]
    if _run([*pip, f"--wheel-dir={_WHEELS}"]) or not (wheels := list(_WHEELS.glob("enginegate-*.whl"))):
        raise SetupError(f"pip could not make a wheel of enginegate from {_REQUIREMENT}.")
    return wheels[0]


def _run(command: Sequence[str]) -> int:
    print(shlex.join(command), flush=True)
    with subprocess.Popen(command) as process:
        # docker and podman pass a signal on to the container, where enginegate then writes its report.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: process.terminate())
        return process.wait()


if __name__ == "__main__":
    follow_parent()
    try:
        sys.exit(smoke(Path(sys.argv[1]), sys.argv[2:]))
    except GateError as error:
        print(f"enginegate: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
