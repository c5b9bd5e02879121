"""Builds an image and runs a command in it, with docker or podman.

`make docker-smoke` runs this as `python -m enginegate.tools.container DOCKERFILE [ARGUMENTS OF enginegate run]`.
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from enginegate.errors import GateError, InputError, SetupError
from enginegate.launch.leases import FOLDER_VARIABLE, Leases
from enginegate.launch.process.signals import follow_parent
from enginegate.plan.machine import Machine

ENGINE_VARIABLE = "ENGINEGATE_CONTAINER"
# The default of 64 MB is too little for NCCL and for MPI's shared memory. This is a limit, and reserves nothing.
SHARED_MEMORY = "16g"
_PASSED_ON = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "OPENAI_API_KEY", "CUDA_VISIBLE_DEVICES")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")


def container_command(image: str, command: Sequence[str], *, gpus: bool) -> list[str]:
    """Runs `command` as this user, in the working folder mounted at /work. Call `make_shared_folders` first."""
    engine = container_engine()
    podman = "podman" in Path(engine).name
    options = ["--rm", "--init", f"--shm-size={SHARED_MEMORY}", f"--user={os.getuid()}:{os.getgid()}"]
    if podman and os.getuid():
        options.append("--userns=keep-id")
    if podman:
        options.append("--security-opt=label=disable")  # under SELinux it could not read the mounts
    if gpus:
        devices = "--device=nvidia.com/gpu=all" if podman else "--gpus=all"
        options += [devices, "--ulimit=memlock=-1", "--ulimit=stack=67108864"]
    options += [_volume(Path.cwd(), "/work"), "--workdir=/work"]
    # docker would make a missing folder as root, and this user could then not write to it.
    for variable, (path, mode) in _shared().items():
        if path.exists():
            target = f"/mnt/{variable.lower()}"
            options += [_volume(path, f"{target}:{mode}"), f"--env={variable}={target}"]
    # This user has no home or name in the image, and torch asks for both.
    options += ["--env=HOME=/tmp", "--env=USER=enginegate", f"--env=ENGINEGATE_IMAGE={image}"]
    # By name alone, so that no secret is on the command line.
    options += [f"--env={name}" for name in (*_PASSED_ON, *_PROXIES) if name in os.environ]
    return [engine, "run", *options, _image(image), *command]


def build_options(image: str, dockerfile: Path, arguments: Mapping[str, str]) -> list[str]:
    """What follows `docker build`, `podman build` or `buildah build`. The context is the working folder."""
    options = [f"--file={dockerfile}", f"--tag={_image(image)}"]
    options += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    # As secrets, because a build argument stays in the image's history.
    if index := next((name for name in ("UV_DEFAULT_INDEX", "PIP_INDEX_URL") if os.environ.get(name)), None):
        options.append(f"--secret=id=index,env={index}")
    if certificates := os.environ.get("SSL_CERT_FILE") or os.environ.get("PIP_CERT"):
        options.append(f"--secret=id=certificates,src={certificates}")
    if wheels := next((link for link in os.environ.get("PIP_FIND_LINKS", "").split() if Path(link).is_dir()), None):
        options.append(f"--build-context=wheels={wheels}")
    return [*options, "."]


def container_engine() -> str:
    named = os.environ.get(ENGINE_VARIABLE)
    for name in [named] if named else ["docker", "podman"]:
        if shutil.which(name):
            return name
    problem = f"{ENGINE_VARIABLE} is {named}, which is not" if named else "neither docker nor podman is"
    raise SetupError(f"{problem} on PATH. Install one of the two, or run without a container.")


def make_shared_folders() -> None:
    """Without these, a first container would lose its downloads and builds, and hold GPU leases of its own."""
    for variable, (path, mode) in _shared().items():
        if mode == "rw":
            with contextlib.suppress(OSError):
                path.mkdir(parents=True)
                if variable == FOLDER_VARIABLE:
                    path.chmod(0o1777)


def _shared() -> dict[str, tuple[Path, str]]:
    """Each under the variable that names it. HF_HOME itself stays outside, since it holds the user's token."""

    def named(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default).expanduser()

    caches = named("XDG_CACHE_HOME", Path.home() / ".cache")
    writable = {
        "ENGINEGATE_CACHE": named("ENGINEGATE_CACHE", caches / "enginegate"),
        "HF_HUB_CACHE": named("HF_HUB_CACHE", named("HF_HOME", caches / "huggingface") / "hub"),
        FOLDER_VARIABLE: Leases().folder,
    }
    readable = {name: named(name, Path()) for name in ("LLM_MODELS_ROOT", "SSL_CERT_FILE") if os.environ.get(name)}
    return {name: (path, "rw" if name in writable else "ro") for name, path in (writable | readable).items()}


def _volume(path: Path, target: str) -> str:
    if ":" in str(path := path.resolve()):
        raise SetupError(f"{path} cannot be mounted in a container, because its name has a colon. Move it.")
    return f"--volume={path}:{target}"


def _image(name: str) -> str:
    """The name may come from a report, and must not pass for an option."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@+-]*", name, flags=re.ASCII):
        raise InputError(f"{name!r} is not the name of an image, such as registry.example.com/team/enginegate:1.2.")
    return name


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
