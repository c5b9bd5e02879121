"""Runs one command of a step: in the checkout, with a deadline and a log."""

import os
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from enginegate.errors import SetupError
from enginegate.launch.process import ProcessTree
from enginegate.native.commands import ctest_folder, programs
from enginegate.native.schema import Step
from enginegate.native.variables import fill

# Left over in the user's shell, these would quietly narrow what GoogleTest runs.
_NARROWING = ("GTEST_FILTER", "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX", "GTEST_OUTPUT")


def environment(step: Step, values: Mapping[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _NARROWING}
    if python := shutil.which(values["python"]):
        # The wheel's own commands, such as trtllm-build, are installed beside this Python.
        inherited["PATH"] = os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])
    return inherited | {"PWD": values["source"]} | {name: fill(value, values) for name, value in step.env.items()}


def require_targets(step: Step, values: Mapping[str, str], path: str | None) -> None:
    """What is absent says nothing about the code, so it is an error and not a failure."""
    source = Path(values["source"])
    fix = "Check the step in suite.yaml against this checkout."
    if step.ctest and not (folder := ctest_folder(step.ctest, values)).joinpath("CTestTestfile.cmake").exists():
        raise SetupError(f"{folder} holds no tests for ctest. {fix}")
    for line in [["ctest"]] if step.ctest else programs(step, values):
        if not line:
            raise SetupError("a command has only empty variables. Give them values with --set.")
        if "/" not in line[0] and not shutil.which(line[0], path=path):
            raise SetupError(f"{line[0]} is not on PATH. Install it.")
        for target in [line[0]] * ("/" in line[0]) + [script for script in line[1:2] if script.endswith(".py")]:
            if not (source / target).is_file():
                raise SetupError(f"{source / target} is missing. {fix}")


def run_command(line: Sequence[str], source: Path, env: Mapping[str, str], log: Path, timeout: float) -> str | None:
    """How the command went wrong, if it did."""
    here = Path.cwd()
    try:
        os.chdir(source)
        tree = ProcessTree(line, env, log)
    except OSError as error:
        raise SetupError(f"{line[0]} does not start: {error.strerror}.") from None
    finally:
        os.chdir(here)
    try:
        status = tree.root.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"did not finish in {timeout:g} s"
    finally:
        tree.end()
    if status < 0:
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else None
