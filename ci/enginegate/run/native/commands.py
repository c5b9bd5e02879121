"""The command lines of a step. Starts nothing."""

import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from enginegate.launch.mpirun import Mpirun
from enginegate.plan.machine import Machine
from enginegate.run.native.planner import NativePlan
from enginegate.run.native.schema import Ctest, NativeStep, fill, fill_arguments

_NOT_BUILT = "_NOT_BUILT$"
"""CMake registers the test `<target>_NOT_BUILT` for a missing binary. A filter must not hide it."""


def programs(step: NativeStep, values: Mapping[str, str]) -> list[list[str]]:
    """What a step with `commands` or `gtest` starts, before mpirun and the report's path are added."""
    if test := step.gtest:
        program = Path(values["source"], fill(test.program, values))
        arguments = list(test.arguments)
        if test.filter:
            arguments.insert(0, f"--gtest_filter={test.filter}")
        return [[str(program), *fill_arguments(arguments, values)]]
    return [fill_arguments(command, values) for command in step.commands]


def ctest_folder(test: Ctest, values: Mapping[str, str]) -> Path:
    return Path(values["source"], fill(test.folder, values))


def command_lines(step: NativeStep, values: Mapping[str, str], xml: Path, mpirun: Mpirun | None) -> list[list[str]]:
    """The commands that a step runs, in order. Tests write `<rank>.xml` into the folder `xml`."""
    if step.ctest:
        return [_ctest_line(step.ctest, values, xml)]
    lines = programs(step, values)
    if step.gtest and step.ranks:
        # A file for each rank: they cannot share one, and the leader's would miss what fails on another.
        wrapper = Path(__file__).with_name("rank.py")
        lines = [[sys.executable, "-I", "-S", str(wrapper), str(xml), *lines[0]]]
    elif step.gtest:
        lines = [[*lines[0], f"--gtest_output=xml:{xml / '0.xml'}"]]
    if mpirun and step.ranks:
        return [mpirun.command(step.ranks, line) for line in lines]
    return lines


def _ctest_line(test: Ctest, values: Mapping[str, str], xml: Path) -> list[str]:
    line = ["ctest", "--test-dir", str(ctest_folder(test, values)), "--output-on-failure", "--no-tests=error"]
    if include := fill(test.include, values):
        line += ["-R", f"{include}|{_NOT_BUILT}"]
    if exclude := fill(test.exclude, values):
        line += ["-E", exclude]
    return [*line, "--output-junit", str(xml / "0.xml")]


def shown(step: NativeStep, values: Mapping[str, str], line: list[str]) -> str:
    """A command with the step's environment variables, as one would type it in the checkout."""
    assignments = [f"{name}={shlex.quote(fill(value, values))}" for name, value in step.env.items()]
    return " ".join([*assignments, shlex.join(line)])


def plan_rows(plan: NativePlan, machine: Machine, with_commands: bool) -> Iterator[dict[str, Any]]:
    """Each step as `enginegate plan` lists it."""
    # Nothing is run, so these stand in for the real ones.
    mpirun = Mpirun("mpirun", "Open MPI")
    xml = Path("/XML")
    unmet = plan.unmet(machine)
    for step in plan.steps:
        skip = unmet.get(step.name)
        device = None
        if not skip:
            device = "cuda" if step.needs.gpu_count else "cpu"
        row: dict[str, Any] = {
            "id": plan.id(step),
            "suite": plan.suite,
            "backend": "native",
            "device": device,
            "skip": skip,
        }
        if with_commands:
            lines = command_lines(step, plan.values, xml, mpirun)
            row["commands"] = [shown(step, plan.values, line) for line in lines]
        yield row
