"""Which line of TensorRT-LLM is installed: 1.2 builds TensorRT engines, and later ones only run PyTorch."""

import functools
import importlib.util
import os
import pkgutil
import subprocess
import sys
from typing import Literal

from packaging.version import Version

from enginegate.errors import SetupError
from enginegate.launch.mpirun import find_mpirun
from enginegate.plan.machine import installed_version
from enginegate.plan.settings import Settings

Line = Literal["1.2", "1.3", "1.4"]
Runtime = Literal["engine", "runner", "pytorch"]
"""A built engine under the LLM API, one under the older ModelRunner, or no engine."""

INSTALL = (
    "Run in NGC's nvidia/tensorrt-llm/release image with `nox --no-venv`, or let nox install it: "
    'ENGINEGATE_TRTLLM=1.2.1 make smoke ARGS="--backend trtllm". See docs/trtllm.md.'
)
_IMPORT_SECONDS = 600


def installed_line() -> Line | None:
    """By feature, since early 1.3 candidates still build engines. Imports nothing."""
    package = importlib.util.find_spec("tensorrt_llm")
    if package is None or package.origin is None:
        return None
    modules = {module.name for module in pkgutil.iter_modules(package.submodule_search_locations)}
    if "_tensorrt_engine" in modules:
        return "1.2"
    # No feature that we use tells the later two apart.
    return "1.4" if Version(installed_release() or "1.3").release >= (1, 4) else "1.3"


def installed_release() -> str:
    """Empty for a checkout that was never installed."""
    return installed_version("tensorrt_llm") or ""


def runtime_of(line: Line, settings: Settings) -> Runtime:
    if line != "1.2" or settings.runtime == "pytorch":
        return "pytorch"
    return "engine" if settings.attention_plugin else "runner"


@functools.cache
def require_import() -> None:
    """In a process of its own, because a wrong CUDA or MPI library can end the one that imports it."""
    if installed_line() is None:
        raise SetupError(f"TensorRT-LLM is not installed. {INSTALL}")
    command = [sys.executable, "-c", "import tensorrt_llm"]
    environment = find_mpirun().environment(os.environ) | {"TRTLLM_NO_USAGE_STATS": "1"}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, timeout=_IMPORT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise SetupError(
            f"importing TensorRT-LLM took more than {_IMPORT_SECONDS} s. Check MPI and the driver."
        ) from None
    if done.returncode:
        said = "\n".join(done.stderr.decode(errors="replace").splitlines()[-12:])
        raise SetupError(f"TensorRT-LLM is installed but fails to import (exit {done.returncode}):\n{said}\n{INSTALL}")
