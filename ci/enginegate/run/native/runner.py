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
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from enginegate.errors import CheckFailed, GateError, Inconclusive, SetupError
from enginegate.gates.verdict import Finding
from enginegate.launch.mpirun import find_mpirun
from enginegate.launch.process.tree import ProcessTree, tail
from enginegate.plan.machine import Machine
from enginegate.report.results import RED, Facts, Result, problem
from enginegate.report.terminal import Terminal
from enginegate.run.native import outcomes
from enginegate.run.native.commands import command_lines, ctest_folder, programs, shown
from enginegate.run.native.planner import NativePlan, first_reason
from enginegate.run.native.schema import NativeStep, fill

_PROMPT = "enginegate$ "
"""Starts each line of a log that shows a command, and is not a command's output."""
_NARROWING = ("GTEST_FILTER", "GTEST_TOTAL_SHARDS", "GTEST_SHARD_INDEX", "GTEST_OUTPUT")
"""Left over in the user's shell, these would quietly narrow what GoogleTest runs."""
_CHECK_THE_STEP = "Check the step in suite.yaml against this checkout."


class NativeRunner:
    """Runs one native suite, and keeps the results so far, so that an interrupted run can still report them."""

    def __init__(
        self, plan: NativePlan, machine: Machine, logs: Path, require_gpu: bool, repeat: Callable[[str], str]
    ) -> None:
        """`repeat` gives, for a step's id, the command that runs the step again."""
        self._plan = plan
        self._machine = machine
        self._logs = logs.resolve()
        self._require_gpu = require_gpu
        self._repeat = repeat
        self._values = dict(plan.values)
        """The values of the placeholders. Each step adds the files that it has made."""
        self._unmet = plan.unmet(machine)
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
        noun = "step" if count == 1 else "steps"
        terminal.say(f"{count} {self._plan.suite} {noun} in {self._plan.source}", "bold")
        for reason, times in Counter(step.reason for step in self._plan.left_out).items():
            terminal.say(f"{times} left out: {reason}", "dim")
        terminal.begin(count)
        for step in self._plan.steps:
            terminal.running(self._plan.id(step))
            result = self._not_run(step) or self._attempt(step)
            self._done[step.name] = result
            if result.outcome != "passed":
                self._blocked.setdefault(step.name, f"not run, because {result.name} {result.outcome}")
            after_step()
            terminal.finished(result)

    def results(self) -> list[Result]:
        """A result for each test and each step. Steps that `run` never finished are errors."""
        results = []
        for step in self._plan.steps:
            own = self._done.get(step.name)
            if own is None:
                message = "the run was interrupted before this step finished"
                own = replace(self._blank(step), outcome="errored", message=message)
            tests = self._tests.get(step.name, [])
            test_facts = own.facts.copy()
            test_facts.pop("findings", None)
            results += [replace(test, suite=own.suite, classname=own.classname, facts=test_facts) for test in tests]
            # The step keeps the time that is no test's, so that the report's sum is right.
            test_seconds = sum(test.seconds for test in tests)
            results.append(replace(own, seconds=max(0, own.seconds - test_seconds)))
        if reason := self._why_untested():
            results.append(problem(self._plan.suite, "(suite)", reason))
        return results

    def _why_untested(self) -> str | None:
        """Why the suite tested nothing, if that is an error. Green means tested, even beside suites that passed."""
        steps = self._plan.steps
        if not steps and not self._plan.narrowed:
            return "no step is planned in this tier for this checkout. See `enginegate plan`."
        if steps and len(self._unmet) == len(steps) and not self._require_gpu:
            first_check = next((step for step in steps if not step.builds), steps[0])
            return f"every check was skipped: {self._unmet[first_check.name]}"
        return None

    def _not_run(self, step: NativeStep) -> Result | None:
        """The result of a step that this machine or an earlier step keeps from running, or None if it can run."""
        if unmet := self._unmet.get(step.name):
            return replace(self._blank(step), outcome="errored" if self._require_gpu else "skipped", message=unmet)
        if cause := first_reason(step.after, self._blocked):
            self._blocked[step.name] = cause
            return replace(self._blank(step), outcome="errored", message=cause)
        return None

    def _attempt(self, step: NativeStep) -> Result:
        result = self._blank(step)
        started = time.monotonic()
        log = self._logs / f"{result.name}.native.log"
        gpus = step.needs.suitable(self._machine) if step.needs.gpu_count else ()
        facts = result.facts.copy()
        facts["device"] = gpus[0].name if gpus else "cpu"
        try:
            # XML goes to a new folder, so no earlier run's can count, and `enginegate report` finds none twice.
            with tempfile.TemporaryDirectory(prefix="enginegate-") as xml:
                self._execute(step, Path(xml), log)
            if figures := _judge_output(step, log):
                summary = ", ".join(f"{name} {value:g}" for name, value in figures.items())
                facts["findings"] = [asdict(Finding("benchmark", "passed", summary, figures))]
        except GateError as error:
            message = self._failure_message(step, error, log)
            result = replace(result, outcome="failed" if isinstance(error, CheckFailed) else "errored", message=message)
        return replace(result, seconds=time.monotonic() - started, facts=facts)

    def _failure_message(self, step: NativeStep, error: GateError, log: Path) -> str:
        """The error, with the end of the log unless the result of one of the step's tests explains it."""
        if not log.exists():
            return str(error)
        message = f"{error}. The log is {log}"
        explained = any(test.outcome in RED for test in self._tests.get(step.name, ()))
        if not explained:
            message += f"\n{tail(log)}"
        return message

    def _execute(self, step: NativeStep, xml: Path, log: Path) -> None:
        """Run the step's commands, and keep its tests' results and the files that it made. Raises unless it passed."""
        source = self._plan.source
        values = self._values
        env = environment(step, values)
        mpirun = None
        if step.ranks:
            mpirun = find_mpirun()
            env = mpirun.environment(env)
        if step.needs.gpu_count:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in step.needs.suitable(self._machine))
        require_targets(step, values, env.get("PATH"))

        escaped = {name: glob.escape(value) for name, value in values.items()}
        patterns = {name: fill(pattern, escaped) for name, pattern in step.makes.items()}
        before = {name: outcomes.stamps(source, pattern) for name, pattern in patterns.items()}

        for line in command_lines(step, values, xml, mpirun):
            with log.open("a", encoding="utf-8") as file:
                file.write(f"{_PROMPT}{shown(step, values, line)}\n")
            trouble = run_command(line, source, env, log, step.timeout or self._plan.timeout)
            if step.ctest or step.gtest:
                self._tests[step.name] = outcomes.read_tests(step, xml, log)
                outcomes.judge_tests(step, xml, self._tests[step.name], trouble)
            elif trouble:
                raise CheckFailed(f"it {trouble}")

        for name, pattern in patterns.items():
            written = outcomes.stamps(source, pattern) - before[name]
            if not written:
                raise Inconclusive(f"it wrote no {pattern}")
            _, newest = max(written)
            values[name] = str(newest)

    def _blank(self, step: NativeStep) -> Result:
        """The step's result before anything is known of it, which is a pass."""
        suite = self._plan.suite
        case = self._plan.id(step)
        facts = Facts(case=case, backend="native", repeat=self._repeat(case))
        return Result(suite=suite, classname=f"{suite}.{step.name}", name=case, outcome="passed", facts=facts)


def _judge_output(step: NativeStep, log: Path) -> dict[str, float]:
    """The figures that the step printed. Raises if one is missing, or if it printed what `fails_on` looks for."""
    if not step.figures and not step.fails_on:
        return {}
    output = _printed(log)
    if step.fails_on:
        found = re.search(step.fails_on, output)
        if found:
            raise CheckFailed(f"it printed {found[0]!r}")
    return outcomes.read_figures(step.figures, output)


def _printed(log: Path) -> str:
    """The log without our own lines, whose arguments a pattern might match."""
    return re.sub(f"(?m)^{re.escape(_PROMPT)}.*$", "", log.read_text(errors="replace"))


def environment(step: NativeStep, values: Mapping[str, str]) -> dict[str, str]:
    """The environment variables of a step's commands: the user's, and over them the step's own."""
    env = {name: value for name, value in os.environ.items() if name not in _NARROWING}
    if python := shutil.which(values["python"]):
        # The wheel's own commands, such as trtllm-build, are installed beside this Python.
        env["PATH"] = os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])
    env["PWD"] = values["source"]
    return env | {name: fill(value, values) for name, value in step.env.items()}


def require_targets(step: NativeStep, values: Mapping[str, str], path: str | None) -> None:
    """Raise SetupError unless the step's programs, scripts and ctest folder exist.

    What is absent says nothing about the code, so it is an error and not a failure.
    """
    if step.ctest:
        folder = ctest_folder(step.ctest, values)
        if not (folder / "CTestTestfile.cmake").exists():
            raise SetupError(f"{folder} holds no tests for ctest. {_CHECK_THE_STEP}")
        _require_on_path("ctest", path)
        return
    source = Path(values["source"])
    for line in programs(step, values):
        if not line:
            raise SetupError("a command has only empty variables. Give them values with --set.")
        program, *arguments = line
        if "/" in program:
            _require_file(source / program)
        else:
            _require_on_path(program, path)
        if arguments and arguments[0].endswith(".py"):
            _require_file(source / arguments[0])


def _require_on_path(program: str, path: str | None) -> None:
    if not shutil.which(program, path=path):
        raise SetupError(f"{program} is not on PATH. Install it.")


def _require_file(file: Path) -> None:
    if not file.is_file():
        raise SetupError(f"{file} is missing. {_CHECK_THE_STEP}")


def run_command(line: Sequence[str], source: Path, env: Mapping[str, str], log: Path, timeout: float) -> str | None:
    """Run a command in the checkout, and end all that it started. Returns how it went wrong, if it did."""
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
