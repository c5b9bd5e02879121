"""Runs the steps of a native plan in order, and gives a result for each step and each test."""

import glob
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from enginegate.errors import CheckFailed, GateError, Inconclusive, SetupError
from enginegate.gates.verdict import Finding
from enginegate.launch.mpirun import find_mpirun
from enginegate.launch.process.tree import ProcessTree, tail
from enginegate.plan.machine import Machine
from enginegate.report.results import RED, Result, problem
from enginegate.report.terminal import Terminal
from enginegate.run.native import outcomes
from enginegate.run.native.commands import command_lines, ctest_folder, programs, shown
from enginegate.run.native.planner import NativePlan
from enginegate.run.native.schema import NativeStep, fill

_PROMPT = "enginegate$ "


class NativeRunner:
    def __init__(
        self, plan: NativePlan, machine: Machine, logs: Path, require_gpu: bool, repeat: Callable[[str], str]
    ) -> None:
        self._plan, self._machine, self._logs = plan, machine, logs.resolve()
        self._require_gpu, self._repeat = require_gpu, repeat
        self._values, self._unmet = dict(plan.values), plan.unmet(machine)
        self._done: dict[str, Result] = {}
        self._tests: dict[str, list[Result]] = {}
        self._blocked: dict[str, str] = {}
        """For each step that did not pass, what to tell those that come after it."""

    @property
    def suite(self) -> str:
        return self._plan.suite

    @property
    def needs_gpus(self) -> bool:
        return any(step.needs.gpu_count for step in self._plan.steps)

    def run(self, terminal: Terminal, after_step: Callable[[], None] = lambda: None) -> None:
        count = len(self._plan.steps)
        terminal.say(f"{count} {self._plan.suite} step{'s' * (count != 1)} in {self._plan.source}", "bold")
        for reason, times in Counter(step.reason for step in self._plan.left_out).items():
            terminal.say(f"{times} left out: {reason}", "dim")
        terminal.begin(count)
        for step in self._plan.steps:
            terminal.running(self._plan.id(step))
            result = self._done[step.name] = self._not_run(step) or self._attempt(step)
            if result.outcome != "passed":
                self._blocked.setdefault(step.name, f"not run, because {result.name} {result.outcome}")
            after_step()
            terminal.finished(result)

    def results(self) -> list[Result]:
        """Steps that `run` never finished are errors."""
        results = []
        for step in self._plan.steps:
            cut_off = replace(
                self._blank(step), outcome="errored", message="the run was interrupted before this step finished"
            )
            own, tests = self._done.get(step.name, cut_off), self._tests.get(step.name, [])
            facts = {name: value for name, value in own.facts.items() if name != "findings"}
            results += [replace(test, suite=own.suite, classname=own.classname, facts=facts) for test in tests]
            # The step keeps the time that is no test's, so that the report's sum is right.
            results.append(replace(own, seconds=max(0, own.seconds - sum(test.seconds for test in tests))))
        return results + [problem(self._plan.suite, "(suite)", message) for message in self._untested()]

    def _untested(self) -> Iterator[str]:
        """Green means tested, even beside other suites that passed."""
        steps = self._plan.steps
        if not steps and not self._plan.narrowed:
            yield "no step is planned in this tier for this checkout. See `enginegate plan`."
        elif steps and len(self._unmet) == len(steps) and not self._require_gpu:
            yield f"every check was skipped: {self._unmet[next((s for s in steps if not s.builds), steps[0]).name]}"

    def _not_run(self, step: NativeStep) -> Result | None:
        if unmet := self._unmet.get(step.name):
            return replace(self._blank(step), outcome="errored" if self._require_gpu else "skipped", message=unmet)
        if cause := next(filter(None, map(self._blocked.get, step.after)), None):
            self._blocked[step.name] = cause
            return replace(self._blank(step), outcome="errored", message=cause)
        return None

    def _attempt(self, step: NativeStep) -> Result:
        result, started = self._blank(step), time.monotonic()
        log = self._logs / f"{result.name}.native.log"
        gpus = step.needs.suitable(self._machine) if step.needs.gpu_count else ()
        facts: dict[str, Any] = result.facts | {"device": gpus[0].name if gpus else "cpu"}
        try:
            # XML goes to a new folder, so no earlier run's can count, and `enginegate report` finds none twice.
            with tempfile.TemporaryDirectory(prefix="enginegate-") as xml:
                self._execute(step, Path(xml), log)
            output = _printed(log) if step.figures or step.fails_on else ""
            if step.fails_on and (found := re.search(step.fails_on, output)):
                raise CheckFailed(f"it printed {found[0]!r}")
            if figures := outcomes.read_figures(step.figures, output):
                summary = ", ".join(f"{name} {value:g}" for name, value in figures.items())
                facts["findings"] = [asdict(Finding("benchmark", "passed", summary, figures))]
        except GateError as error:
            explained = any(test.outcome in RED for test in self._tests.get(step.name, ()))
            ending = "" if explained else f"\n{tail(log)}"
            message = f"{error}. The log is {log}{ending}" if log.exists() else str(error)
            result = replace(result, outcome="failed" if isinstance(error, CheckFailed) else "errored", message=message)
        return replace(result, seconds=time.monotonic() - started, facts=facts)

    def _execute(self, step: NativeStep, xml: Path, log: Path) -> None:
        source, values = self._plan.source, self._values
        env, mpirun = environment(step, values), find_mpirun() if step.ranks else None
        env = mpirun.environment(env) if mpirun else env
        if step.needs.gpu_count:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in step.needs.suitable(self._machine))
        require_targets(step, values, env.get("PATH"))
        literal = {name: glob.escape(value) for name, value in values.items()}
        patterns = {name: fill(pattern, literal) for name, pattern in step.makes.items()}
        before = {name: outcomes.stamps(source, pattern) for name, pattern in patterns.items()}
        for line in command_lines(step, values, xml, mpirun):
            with log.open("a", encoding="utf-8") as file:
                file.write(f"{_PROMPT}{shown(step, values, line)}\n")
            trouble = run_command(line, source, env, log, step.timeout or self._plan.timeout)
            if not step.commands:
                self._tests[step.name] = outcomes.read_tests(step, xml, log)
                outcomes.judge_tests(step, xml, self._tests[step.name], trouble)
            elif trouble:
                raise CheckFailed(f"it {trouble}")
        for name, pattern in patterns.items():
            if not (written := outcomes.stamps(source, pattern) - before[name]):
                raise Inconclusive(f"it wrote no {pattern}")
            values[name] = str(max(written)[1])

    def _blank(self, step: NativeStep) -> Result:
        suite, case = self._plan.suite, self._plan.id(step)
        facts = {"case": case, "backend": "native", "repeat": self._repeat(case)}
        return Result(suite=suite, classname=f"{suite}.{step.name}", name=case, outcome="passed", facts=facts)


def _printed(log: Path) -> str:
    """The log without our own lines, whose arguments a pattern might match."""
    return re.sub(f"(?m)^{re.escape(_PROMPT)}.*$", "", log.read_text(errors="replace"))


# Left over in the user's shell, these would quietly narrow what GoogleTest runs.
_NARROWING = ("GTEST_FILTER", "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX", "GTEST_OUTPUT")


def environment(step: NativeStep, values: Mapping[str, str]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _NARROWING}
    if python := shutil.which(values["python"]):
        # The wheel's own commands, such as trtllm-build, are installed beside this Python.
        inherited["PATH"] = os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])
    return inherited | {"PWD": values["source"]} | {name: fill(value, values) for name, value in step.env.items()}


def require_targets(step: NativeStep, values: Mapping[str, str], path: str | None) -> None:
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
