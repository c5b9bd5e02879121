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

# CMake registers `<target>_NOT_BUILT` for a missing binary. A filter must not hide it.
_NOT_BUILT = "_NOT_BUILT$"


def programs(step: NativeStep, values: Mapping[str, str]) -> list[list[str]]:
    """What a step with `commands` or `gtest` starts, before mpirun and the report's path are added."""
    if test := step.gtest:
        program = Path(values["source"], fill(test.program, values))
        chosen = [f"--gtest_filter={test.filter}"] * bool(test.filter)
        return [[str(program), *fill_arguments([*chosen, *test.arguments], values)]]
    return [fill_arguments(command, values) for command in step.commands]


def ctest_folder(test: Ctest, values: Mapping[str, str]) -> Path:
    return Path(values["source"], fill(test.folder, values))


def command_lines(step: NativeStep, values: Mapping[str, str], xml: Path, mpirun: Mpirun | None) -> list[list[str]]:
    """Tests write `<rank>.xml` into the folder `xml`."""
    if test := step.ctest:
        include, exclude = fill(test.include, values), fill(test.exclude, values)
        line = ["ctest", "--test-dir", str(ctest_folder(test, values)), "--output-on-failure", "--no-tests=error"]
        line += ["-R", f"{include}|{_NOT_BUILT}"] * bool(include) + ["-E", exclude] * bool(exclude)
        return [[*line, "--output-junit", str(xml / "0.xml")]]
    lines = programs(step, values)
    if step.gtest and step.ranks:
        # A file for each rank: they cannot share one, and the leader's would miss what fails on another.
        lines = [[sys.executable, "-I", "-S", str(Path(__file__).with_name("rank.py")), str(xml), *lines[0]]]
    elif step.gtest:
        lines = [[*lines[0], f"--gtest_output=xml:{xml / '0.xml'}"]]
    return [mpirun.command(step.ranks, line) for line in lines] if mpirun and step.ranks else lines


def shown(step: NativeStep, values: Mapping[str, str], line: list[str]) -> str:
    """As one would type it in the checkout."""
    assignments = [f"{name}={shlex.quote(fill(value, values))}" for name, value in step.env.items()]
    return " ".join([*assignments, shlex.join(line)])


def plan_rows(plan: NativePlan, machine: Machine, with_commands: bool) -> Iterator[dict[str, Any]]:
    """Each step as `enginegate plan` lists it."""
    mpirun, xml = Mpirun("mpirun", "Open MPI"), Path("/XML")
    unmet = plan.unmet(machine)
    for step in plan.steps:
        skip = unmet.get(step.name)
        device = None if skip else "cuda" if step.needs.gpu_count else "cpu"
        row: dict[str, Any] = {"id": plan.id(step), "suite": plan.suite, "backend": "native"}
        row |= {"device": device, "skip": skip}
        if with_commands:
            lines = command_lines(step, plan.values, xml, mpirun)
            row["commands"] = [shown(step, plan.values, line) for line in lines]
        yield row
