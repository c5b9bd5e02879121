"""Runs a plan under pytest and writes its report. `run` and `check` both end here."""

import contextlib
import io
import os
import signal
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import pytest

from enginegate.backends import BackendSpec
from enginegate.errors import ExitCode, InputError
from enginegate.harness.session import Session
from enginegate.native import NativeRunner
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan
from enginegate.plugin import GatePlugin
from enginegate.report.files import prepare_folder, write_report
from enginegate.report.model import Result, problem, verdict
from enginegate.report.redact import redacting_logs
from enginegate.report.runs import start_run
from enginegate.report.terminal import Terminal

_EXIT_CODES = {"passed": ExitCode.PASSED, "failed": ExitCode.FAILED, "inconclusive": ExitCode.NO_VERDICT}
# The user's pytest configuration and plugins must not change a verdict, or import torch into this process.
_PYTEST_ENVIRONMENT = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
_PYTEST_OPTIONS = (
    *("-c", os.devnull, "-p", "no:cacheprovider", "--import-mode=importlib", "--strict-markers"),
    *("--capture=sys", "--tb=short", "--color=no", "--continue-on-collection-errors"),
)


def open_session(arguments: Namespace, backend: BackendSpec, machine: Machine) -> Session:
    return Session(
        backend=backend,
        machine=machine,
        logs=arguments.out / "logs",
        require_gpu=arguments.require == "gpu",
        share_gpu=arguments.share_gpu,
        reference_memory_gb=arguments.reference_memory,
    )


def execute(
    plan: Plan,
    backend: BackendSpec,
    machine: Machine,
    arguments: Namespace,
    repeat: Callable[[Case], str],
    keyword: str | None = None,
    verbose: bool = False,
    native: Sequence[NativeRunner] = (),
) -> ExitCode:
    out, terminal = arguments.out, Terminal(verbose)
    prepare_folder(out)
    run = start_run(
        arguments.argv,
        machine,
        tier=arguments.tier,
        backend=backend.name,
        suites=getattr(arguments, "names", list(plan.suites)),
        keyword=keyword,
        shard=getattr(arguments, "shard", None),
    )
    if plan.suites or not native:
        backend.require_installed()
        gpus, count = ", ".join(gpu.name for gpu in machine.gpus) or "no GPU", len(plan.cases)
        terminal.say(f"{count} case{'s' * (count != 1)} on the {backend.name} backend; {gpus}", "bold")
    if plan.left_out:
        terminal.say(f"{len(plan.left_out)} left out; `enginegate plan` says why", "dim")
    with redacting_logs(out), open_session(arguments, backend, machine) as session:
        plugin = GatePlugin(session, plan, terminal, repeat)
        try:
            broken = _run_pytest(plan, plugin, keyword) if plan.suites else []
            if native and not broken and not plugin.unfinished():
                session.pool.close()  # the workers hold GPU memory
                _run_native(native, terminal)
        finally:
            terminal.end()
        results = plugin.results + plugin.unfinished() + broken
        results += [result for runner in native for result in runner.results()]
        results += _untested(plan, plugin, results, keyword)
        write_report(run.claim(results), out, [run.finished()])
    terminal.summarise(results, out)
    code = _EXIT_CODES[verdict(results)]
    return ExitCode.BAD_INPUT if plugin.bad_input and code != ExitCode.FAILED else code


def _run_pytest(plan: Plan, plugin: GatePlugin, keyword: str | None) -> list[Result]:
    folders = [str(folder.resolve()) for folder in plan.suites.values()]
    root = os.path.commonpath([folder.resolve().parent for folder in plan.suites.values()])
    options = [
        *_PYTEST_OPTIONS,
        f"--rootdir={root}",
        f"--confcutdir={root}",
        *(["-k", keyword] if keyword else []),
    ]
    said = io.StringIO()
    with (
        mock.patch.dict(os.environ, _PYTEST_ENVIRONMENT),
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(said),
        _terminate_as_interrupt(),
    ):
        code = pytest.main([*options, *folders], plugins=[plugin])
    if code == pytest.ExitCode.USAGE_ERROR:
        raise InputError(said.getvalue().rpartition("ERROR: ")[2].strip())
    if code == pytest.ExitCode.INTERNAL_ERROR or (code == pytest.ExitCode.INTERRUPTED and not plugin.unfinished()):
        return [problem("enginegate", "(run)", f"the run stopped early:\n{said.getvalue()[-4000:]}")]
    return []


def _run_native(runners: Sequence[NativeRunner], terminal: Terminal) -> None:
    """They come last, because they install a wheel into the environment that the other suites run in."""
    with contextlib.suppress(KeyboardInterrupt), _terminate_as_interrupt():
        for runner in runners:
            runner.run(terminal)


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """CI cancels a job with SIGTERM. Taken as Ctrl-C, it still ends the workers and leaves a report."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _untested(plan: Plan, plugin: GatePlugin, results: list[Result], keyword: str | None) -> list[Result]:
    """Green means tested: a suite or a case on which nothing ran is an error."""
    if keyword and not results:
        message = f"-k {keyword!r} matches no check in this tier. `enginegate plan` lists the cases."
        return [problem("enginegate", "(run)", message)]
    found = []
    for suite in plan.suites:
        own = [result for result in results if result.suite == suite]
        cases = [case for case in plan.cases if case.suite == suite]
        if own and all(result.outcome == "skipped" for result in own):
            found.append(problem(suite, "(suite)", f"every check was skipped: {own[0].message}"))
        elif not cases and not own and not keyword:
            found.append(problem(suite, "(suite)", "no case is planned in this tier. See `enginegate plan`."))
        elif not plugin.bad_input:
            message = f"no test in {plan.suites[suite]} applies to this case. Add a test_*.py that takes `engine`."
            found += [problem(suite, case.id, message) for case in cases if case.id not in plugin.checked]
        # A failed check may have stopped short of a gate, and -k leaves some out on purpose.
        for case in cases if not keyword and verdict(own) == "passed" else ():
            if idle := plugin.unexercised.get(case.id):
                found.append(
                    problem(
                        suite,
                        case.id,
                        f"the case has {' and '.join(idle)}, but no test in {plan.suites[suite]} judges them.",
                    )
                )
    return found
