"""The command lines of a step. Starts nothing."""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from enginegate.launch.mpirun import Mpirun
from enginegate.native.planner import NativePlan
from enginegate.native.schema import Ctest, Step
from enginegate.native.variables import fill, fill_arguments

# CMake registers `<target>_NOT_BUILT` for a missing binary. A filter must not hide it.
_NOT_BUILT = "_NOT_BUILT$"


def programs(step: Step, values: Mapping[str, str]) -> list[list[str]]:
    """What a step with `commands` or `gtest` starts, before mpirun and the report's path are added."""
    if test := step.gtest:
        program = Path(values["source"], fill(test.program, values))
        chosen = [f"--gtest_filter={test.filter}"] * bool(test.filter)
        return [[str(program), *fill_arguments([*chosen, *test.arguments], values)]]
    return [fill_arguments(command, values) for command in step.commands]


def ctest_folder(test: Ctest, values: Mapping[str, str]) -> Path:
    return Path(values["source"], fill(test.folder, values))


def command_lines(step: Step, values: Mapping[str, str], xml: Path, mpirun: Mpirun | None) -> list[list[str]]:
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


def shown(step: Step, values: Mapping[str, str], line: list[str]) -> str:
    """As one would type it in the checkout."""
    assignments = [f"{name}={shlex.quote(fill(value, values))}" for name, value in step.env.items()]
    return " ".join([*assignments, shlex.join(line)])


def describe(plan: NativePlan) -> dict[str, list[str]]:
    """Each step's id, with the commands that it would run in the checkout."""
    mpirun, xml = Mpirun("mpirun", "Open MPI"), Path("/XML")
    return {
        plan.id(step): [shown(step, plan.values, line) for line in command_lines(step, plan.values, xml, mpirun)]
        for step in plan.steps
    }
