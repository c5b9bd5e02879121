"""Runs a plan and writes its report, however the run ends. `run` and `check` both end here."""

import contextlib
import functools
from argparse import Namespace
from collections.abc import Callable, Sequence

from enginegate.artifacts.store import Store
from enginegate.backends import BackendSpec
from enginegate.cli.native import run_native
from enginegate.errors import ExitCode, GateError
from enginegate.harness.session import Session
from enginegate.launch.worker import Limits
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan
from enginegate.plan.suite import suites_folder
from enginegate.report.files import prepare_folder, write_report
from enginegate.report.journal import KILLED, Journal
from enginegate.report.results import Result, verdict
from enginegate.report.runs import start_run
from enginegate.report.terminal import Terminal
from enginegate.report.text import printable
from enginegate.run import reconcile
from enginegate.run.native.runner import NativeRunner
from enginegate.run.parallel.dispatch import Dispatcher
from enginegate.run.plugin import GatePlugin, run_pytest
from enginegate.run.recording import ResultSink, ResultsPlugin
from enginegate.run.resume import run_inputs
from enginegate.run.reuse import Reuse
from enginegate.run.stopping import Stopping
from enginegate.run.waivers.applying import Waivers, wholly_waived
from enginegate.run.watchdog import start_watchdog

_EXIT_CODES = {"passed": ExitCode.PASSED, "failed": ExitCode.FAILED, "inconclusive": ExitCode.NO_VERDICT}


def open_session(arguments: Namespace, backend: BackendSpec, machine: Machine, terminal: Terminal) -> Session:
    return Session(
        backend=backend,
        machine=machine,
        logs=arguments.out / "logs",
        store=Store(notify=lambda text: terminal.say(text, "dim")),
        require_gpu=arguments.require == "gpu",
        share_gpu=arguments.share_gpu,
        reference_memory_gb=arguments.reference_memory,
        patience=Limits(arguments.silence, arguments.retries),
        say=lambda text: terminal.say(text, "yellow"),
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
    plugins: Sequence[object] = (),
) -> ExitCode:
    out, terminal, given = arguments.out, Terminal(verbose), vars(arguments).get
    with contextlib.closing(Journal(out)) as journal, contextlib.ExitStack() as guards:
        _begin(journal, plan, backend, machine, arguments, keyword)
        waiving = Waivers(
            suites_folder(arguments.suites) if arguments.command == "run" else None, backend.name, machine
        )
        left_by_tests = guards.enter_context(start_watchdog(out, journal.lock))
        session, scribe = open_session(arguments, backend, machine, terminal), ResultSink(journal, terminal)
        gates = GatePlugin(session, plan)
        recorder = ResultsPlugin(gates, scribe, repeat, waiving)
        stopping = Stopping(given("deadline"), lambda: session.pool.close(at_once=True))
        reuse = Reuse(gates, scribe, waiving, replay=arguments.command == "run" and arguments.reuse)
        lanes = Dispatcher(
            gates, recorder, scribe, given("jobs", 0), functools.partial(reconcile.left_running, journal)
        )
        # `check` has one case, and no suite for a stored verdict to belong to.
        plugins = [gates, recorder, stopping, *plugins, *([lanes, reuse] if "reuse" in arguments else [])]
        stopped, error = None, None
        narrowed = bool(given("shard") or given("runner") or plan.set_aside)
        try:
            guards.enter_context(stopping)
            with session:
                if plan.suites or not (native or narrowed):
                    backend.require_installed()
                    _announce(plan, backend, machine, terminal)
                if plan.suites:
                    stopped = run_pytest(plan, plugins, keyword)
                if stopping.reason:
                    raise KeyboardInterrupt  # pytest has swallowed it
                if not stopped:
                    run_native(native, session, journal, terminal)
            stopping.disarm()
        except KeyboardInterrupt:
            stopped = stopping.reason or "the run was interrupted"
        except GateError as raised:
            stopped, error = f"the run stopped: {raised}", raised
        stopping.disarm()
        terminal.end()

        reconcile.left_running(journal, left_by_tests())
        results = journal.ledger.results(stopped)
        if not stopped:
            results += _gaps(gates, results, arguments, keyword, narrowed, scribe.bad_input)
        # The cases that could give a verdict fell to other jobs or did not change, so the merged report decides.
        idle = narrowed and not stopped and all(r.outcome == "skipped" and r.suite in plan.partial for r in results)
        results += reconcile.set_aside(plan)
        run = journal.ledger.runs[0].finished().model_copy(update={"idle": idle})
        run = run.model_copy(update={"waiver_notes": () if stopped else tuple(waiving.notes(results))})
        note = write_report(run.claim(results), out, [run])
        with contextlib.suppress(GateError):  # the report is written, so a full disk costs nothing more
            journal.end()
    if not stopped:
        reuse.keep_passes()
    if error:
        raise error
    if note:
        terminal.say(note, "yellow")
    for stale in run.waiver_notes:
        terminal.say(f"waiver {printable(stale)}", "yellow")
    if idle:
        terminal.say(f"NOT TESTED: no check was left for this run. The report is in {out}", "bold yellow")
        return ExitCode.PASSED
    terminal.summarise(results, out)
    code = _EXIT_CODES[verdict(results)]
    return ExitCode.BAD_INPUT if scribe.bad_input and code != ExitCode.FAILED else code


def _gaps(
    gates: GatePlugin, results: list[Result], arguments: Namespace, keyword: str | None, narrowed: bool, bad_input: bool
) -> list[Result]:
    """What a run that came to its end has left untested."""
    plan, gaps = gates.plan, []
    if plan.suites or not narrowed:
        # Only -k may take a case's checks away. A conftest.py that does so must not go unseen.
        checked = gates.checked if keyword else {str(result.facts.get("case")) for result in results}
        gaps += list(reconcile.untested(plan, results, None if bad_input else checked, keyword))
    gaps += wholly_waived([result for result in results + gaps if result.suite not in plan.partial])
    gaps += reconcile.too_few(results, getattr(arguments, "min_checks", 0))
    if arguments.command == "run" and arguments.tier == "nightly" and not (narrowed or keyword):
        gaps += reconcile.never_run(gates.idle_tests)
    return gaps


def _begin(
    journal: Journal, plan: Plan, backend: BackendSpec, machine: Machine, arguments: Namespace, keyword: str | None
) -> None:
    """From here until the run ends, the report on disk is red."""
    resume = getattr(arguments, "resume", False)
    if not resume:
        prepare_folder(arguments.out)
    run = start_run(
        arguments.argv,
        machine,
        tier=arguments.tier,
        backend=backend.name,
        suites=getattr(arguments, "names", list(plan.suites)),
        keyword=keyword,
        shard=getattr(arguments, "shard", None),
    )
    narrowing = {name: getattr(arguments, name, None) for name in ("runner", "changed_since")}
    run = run.model_copy(update=narrowing | {"plan": plan.digest})
    journal.begin(run, run_inputs(plan, backend, machine, arguments), resume)
    unfinished = f"{KILLED}, or is still going. `enginegate report` on this folder reads its journal"
    write_report(journal.ledger.results(unfinished), arguments.out, journal.ledger.runs)


def _announce(plan: Plan, backend: BackendSpec, machine: Machine, terminal: Terminal) -> None:
    gpus, count = ", ".join(gpu.name for gpu in machine.gpus) or "no GPU", len(plan.cases)
    terminal.say(f"{count} case{'s' * (count != 1)} on the {backend.name} backend; {gpus}", "bold")
    if plan.left_out:
        terminal.say(f"{len(plan.left_out)} left out; `enginegate plan` says why", "dim")
