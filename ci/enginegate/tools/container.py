"""Builds an image and runs a command in it, with docker or podman.

`make docker-smoke` runs this as `python -m enginegate.tools.container DOCKERFILE [ARGUMENTS OF enginegate run]`.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from enginegate.errors import GateError, InputError, SetupError
from enginegate.launch.leases import FOLDER_MODE, FOLDER_VARIABLE, Leases
from enginegate.launch.process.signals import follow_parent, handle_stop_signals
from enginegate.plan.machine import Machine

ENGINE_VARIABLE = "ENGINEGATE_CONTAINER"
CPU_BASE = "docker.io/library/python:3.12"
SHARED_MEMORY = "16g"
"""The default of 64 MB is too little for NCCL and for MPI's shared memory. This is a limit, and reserves nothing."""
GPU_LIMITS = ("--ulimit=memlock=-1", f"--ulimit=stack={64 * 2**20}")
"""For a container with GPUs: no limit on locked memory, and a stack of 64 MiB."""
_PASSED_ON = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "OPENAI_API_KEY", "CUDA_VISIBLE_DEVICES")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
_REQUIREMENT = Path("requirements.txt")
_WHEELS = Path("dist/image")
_VERSION_SECONDS = 30


def smoke(dockerfile: Path, arguments: Sequence[str]) -> int:
    """Build the image, and run `enginegate run` with these arguments in it. Returns the exit code."""
    image = build(dockerfile, os.environ.get("ENGINEGATE_BASE"))
    make_shared_folders()
    has_gpus = bool(Machine.detect().gpus)
    return _run(container_command(image, ["enginegate", "run", *arguments], gpus=has_gpus))


def build(dockerfile: Path, base: str | None, dry_run: bool = False) -> str:
    """Build this repository's image, or with `dry_run` print the command. Returns the image's name."""
    engine = container_engine()
    has_gpus = bool(Machine.detect().gpus)
    image = own_image()
    arguments = {}
    if base:
        arguments["BASE"] = base
    elif not has_gpus:
        # TensorRT-LLM needs a GPU, so its image would pass nothing without one.
        arguments["BASE"] = CPU_BASE
    if has_gpus:
        arguments["TORCH_BACKEND"] = "cu130"
    if _REQUIREMENT.is_file() and not dry_run:
        arguments["ENGINEGATE"] = str(_make_wheel())
    command = [engine, "build", *build_options(image, dockerfile, arguments)]
    if dry_run:
        print(shlex.join(command))
    elif _run(command) != 0:
        raise SetupError(f"{engine} could not build {dockerfile}.")
    return image


def own_image() -> str:
    """The name of the image that `build` makes, after the working folder."""
    words = re.findall(r"[a-z0-9]+", Path.cwd().name.lower())
    return "localhost/" + "-".join([*words, "smoke"])


def build_options(image: str, dockerfile: Path, arguments: Mapping[str, str]) -> list[str]:
    """What follows `docker build`, `podman build` or `buildah build`. The context is the working folder."""
    options = [f"--file={dockerfile}", f"--tag={_checked_image(image)}"]
    options += [f"--build-arg={name}={value}" for name, value in arguments.items()]
    # As secrets, because a build argument stays in the image's history.
    index_variables = [name for name in ("UV_DEFAULT_INDEX", "PIP_INDEX_URL") if os.environ.get(name)]
    if index_variables:
        options.append(f"--secret=id=index,env={index_variables[0]}")
    if certificates := os.environ.get("SSL_CERT_FILE") or os.environ.get("PIP_CERT"):
        options.append(f"--secret=id=certificates,src={certificates}")
    links = os.environ.get("PIP_FIND_LINKS", "").split()
    if wheels := next((link for link in links if Path(link).is_dir()), None):
        options.append(f"--build-context=wheels={wheels}")
    return [*options, "."]


def container_command(image: str, command: Sequence[str], *, gpus: bool) -> list[str]:
    """The command line that runs `command` as this user, in the working folder mounted at /work.

    Call `make_shared_folders` first.
    """
    engine = container_engine()
    podman = _is_podman(engine)
    options = ["--rm", "--init", f"--shm-size={SHARED_MEMORY}", f"--user={os.getuid()}:{os.getgid()}"]
    if podman and os.getuid() != 0:
        options.append("--userns=keep-id")
    if podman:
        options.append("--security-opt=label=disable")  # under SELinux it could not read the mounts
    if gpus:
        devices = "--device=nvidia.com/gpu=all" if podman else "--gpus=all"
        options += [devices, *GPU_LIMITS]
    options += [_volume(Path.cwd(), "/work"), "--workdir=/work"]
    # docker would make a missing folder as root, and this user could then not write to it.
    for variable, (path, mode) in shared_paths().items():
        if path.exists():
            target = f"/mnt/{variable.lower()}"
            options += [_volume(path, f"{target}:{mode}"), f"--env={variable}={target}"]
    # This user has no home or name in the image, and torch asks for both.
    options += ["--env=HOME=/tmp", "--env=USER=enginegate", f"--env=ENGINEGATE_IMAGE={image}"]
    # By name alone, so that no secret is on the command line.
    options += [f"--env={name}" for name in (*_PASSED_ON, *_PROXIES) if name in os.environ]
    return [engine, "run", *options, _checked_image(image), *command]


def container_engine() -> str:
    """The program that ENGINEGATE_CONTAINER names, else docker, else podman."""
    named = os.environ.get(ENGINE_VARIABLE)
    candidates = [named] if named else ["docker", "podman"]
    for name in candidates:
        if shutil.which(name):
            return name
    problem = f"{ENGINE_VARIABLE} is {named}, which is not" if named else "neither docker nor podman is"
    raise SetupError(f"{problem} on PATH. Install one of the two, or run without a container.")


def _is_podman(engine: str) -> bool:
    """The name does not tell: `docker` may be a link to podman, or the script of the package podman-docker."""
    program = Path(shutil.which(engine) or engine)
    # Called through a link, podman puts the link's name in its version.
    if "podman" in program.name or "podman" in program.resolve().name:
        return True
    try:
        answer = subprocess.run([program, "--version"], capture_output=True, timeout=_VERSION_SECONDS)
    except (OSError, subprocess.TimeoutExpired):  # running it in earnest will say what is wrong
        return False
    return b"podman" in answer.stdout.lower()


def make_shared_folders() -> None:
    """Make the host's folders that a container writes to.

    Without these, a first container would lose its downloads and builds, and hold GPU leases of its own.
    """
    for variable, (path, mode) in shared_paths().items():
        if mode == "rw":
            with contextlib.suppress(OSError):
                path.mkdir(parents=True)
                if variable == FOLDER_VARIABLE:
                    path.chmod(FOLDER_MODE)


def shared_paths() -> dict[str, tuple[Path, str]]:
    """What to mount, and in which mode, each under the variable that names it.

    HF_HOME itself stays outside, since it holds the user's token.
    """

    def named(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default).expanduser()

    caches = named("XDG_CACHE_HOME", Path.home() / ".cache")
    hf_home = named("HF_HOME", caches / "huggingface")
    shared = {
        "ENGINEGATE_CACHE": (named("ENGINEGATE_CACHE", caches / "enginegate"), "rw"),
        "HF_HUB_CACHE": (named("HF_HUB_CACHE", hf_home / "hub"), "rw"),
        FOLDER_VARIABLE: (Leases().folder, "rw"),
    }
    for variable in ("LLM_MODELS_ROOT", "SSL_CERT_FILE"):
        if path := os.environ.get(variable):
            shared[variable] = (Path(path).expanduser(), "ro")
    return shared


def _volume(path: Path, target: str) -> str:
    path = path.resolve()
    if ":" in str(path):
        raise SetupError(f"{path} cannot be mounted in a container, because its name has a colon. Move it.")
    return f"--volume={path}:{target}"


def _checked_image(name: str) -> str:
    """The name may come from a report, and must not pass for an option."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.:/@+-]*", name, flags=re.ASCII):
        raise InputError(f"{name!r} is not the name of an image, such as registry.example.com/team/enginegate:1.2.")
    return name


def _make_wheel() -> Path:
    """A wheel of enginegate. Made here, because a build can reach neither the host's folders nor its credentials."""
    shutil.rmtree(_WHEELS, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", f"--requirement={_REQUIREMENT}"]
    status = _run([*pip, f"--wheel-dir={_WHEELS}"])
    wheels = list(_WHEELS.glob("enginegate-*.whl"))
    if status != 0 or not wheels:
        raise SetupError(f"pip could not make a wheel of enginegate from {_REQUIREMENT}.")
    return wheels[0]


def _run(command: Sequence[str]) -> int:
    print(shlex.join(command), flush=True)
    with subprocess.Popen(command) as process:
        # docker and podman pass a signal on to the container, where enginegate then writes its report.
        handle_stop_signals(lambda *_: process.terminate())
        return process.wait()


if __name__ == "__main__":
    follow_parent()
    try:
        sys.exit(smoke(Path(sys.argv[1]), sys.argv[2:]))
    except GateError as error:
        print(f"enginegate: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
