"""Runs a plan and writes its report, however the run ends. `run`, `check` and `repro` all end in `PlanRun.execute`."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from enginegate.artifacts.sources import describe_sources
from enginegate.artifacts.store import Store
from enginegate.backends import BackendSpec
from enginegate.errors import ExitCode, GateError, InputError
from enginegate.harness.session import Session
from enginegate.launch.worker import Limits
from enginegate.plan.machine import Machine
from enginegate.plan.placement import Placement
from enginegate.plan.planner import Plan
from enginegate.report.files import prepare_folder, write_report
from enginegate.report.journal import KILLED, Journal
from enginegate.report.results import Result, exit_code, problem, verdict
from enginegate.report.runs import RunRecord, start_run
from enginegate.report.terminal import Terminal
from enginegate.report.text import printable
from enginegate.run import reconcile, resume
from enginegate.run.deferral.recorder import NOT_JUDGED, Recorder
from enginegate.run.native.runner import NativeRunner
from enginegate.run.options import RunOptions
from enginegate.run.parallel.dispatch import Dispatcher
from enginegate.run.plugin import FixturePlugin, run_pytest
from enginegate.run.recording import ResultSink, ResultsPlugin
from enginegate.run.repeating import Repeat, Repeats
from enginegate.run.reuse import Reuse
from enginegate.run.stopping import Stopping
from enginegate.run.waivers.applying import Waivers, wholly_waived
from enginegate.run.watchdog import start_watchdog


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a command has planned, and hands over to be run."""

    plan: Plan
    backend: BackendSpec
    machine: Machine
    repeat: Repeat
    native: Sequence[NativeRunner] = ()
    plugins: Sequence[object] = ()
    """Further pytest plugins."""
    of_suites: bool = False
    """The tests are a suite's own, so cases may run side by side and their passes are stored."""
    verbose: bool = False


@dataclass(frozen=True)
class Ending:
    """How the checks came to an end."""

    stopped: str | None = None
    """Why the run ended early, if it did."""
    error: GateError | None = None
    """What stopped it, if that was an error of ours or the user's."""


@dataclass(frozen=True)
class Conclusion:
    """All that the report and the exit code are made from."""

    results: list[Result]
    record: RunRecord


class PlanRun:
    """One run of a plan. `execute` is the whole of it, and the methods below it are its steps, in order."""

    def __init__(self, work: Work, options: RunOptions) -> None:
        self._work = work
        self._options = options
        self._terminal = Terminal(work.verbose)
        self._session = open_session(options, work.backend, work.machine, self._terminal)
        self._fixtures = FixturePlugin(self._session, work.plan)
        self._stopping = Stopping(options.deadline, lambda: self._session.loader.release_all(at_once=True))
        self._recorder = Recorder(options.record, options) if options.record else None
        self._narrowed = bool(options.shard or options.runner or work.plan.set_aside)
        """Other jobs have some of the cases, or some did not change, so only a merged report can judge a suite."""

    def execute(self) -> ExitCode:
        """Returns the run's exit code, or raises the error that stopped it. Either way the report is written."""
        with contextlib.closing(Journal(self._options.out)) as journal, contextlib.ExitStack() as guards:
            sink = self._begin_report(journal)
            waivers = self._read_waivers()
            leaked_processes = guards.enter_context(start_watchdog(self._options.out, journal.lock))
            reuse = Reuse(self._fixtures, sink, waivers, replay=self._options.reuse)
            ending = self._run_checks(sink, waivers, reuse, guards)
            reconcile.left_running(journal, leaked_processes())
            conclusion = self._conclude(sink, waivers, ending)
            self._write_report(journal, conclusion)
            self._write_recording(sink, ending, conclusion.record)
        if ending.error:
            raise ending.error
        if not ending.stopped and not self._recorder:
            reuse.keep_passes()
        return self._sum_up(conclusion, sink.bad_input)

    def _begin_report(self, journal: Journal) -> ResultSink:
        """From here until the run ends, the report on disk is red."""
        options = self._options
        if not options.resume:
            prepare_folder(options.out)
        if self._recorder:
            self._recorder.begin()
        self._begin_journal(journal)
        unfinished = f"{KILLED}, or is still going. `enginegate report` on this folder reads its journal"
        write_report(journal.state.results(unfinished), options.out, journal.state.runs)
        return ResultSink(journal, self._terminal)

    def _begin_journal(self, journal: Journal) -> None:
        work = self._work
        options = self._options
        record = start_run(
            options.argv,
            work.machine,
            tier=options.tier,
            backend=work.backend.name,
            suites=options.names,
            keyword=options.keyword,
            shard=options.shard,
        )
        narrowing = {"runner": options.runner, "changed_since": options.changed_since, "plan": work.plan.digest}
        record = record.model_copy(update=narrowing | {"not_judged": bool(self._recorder)})
        resume.begin_journal(journal, record, work.plan, self._session, options)

    def _read_waivers(self) -> Waivers:
        """Only `run` has any. `repro` is asked to show a failure, waived or not."""
        folder = self._options.suites_folder if self._options.command == "run" else None
        return Waivers(folder, self._work.backend.name, self._work.machine)

    def _run_checks(self, sink: ResultSink, waivers: Waivers, reuse: Reuse, guards: contextlib.ExitStack) -> Ending:
        """Each result goes to the sink as it comes. A signal or the deadline stops this step, and no later one."""
        try:
            guards.enter_context(self._stopping)
            with self._session:
                stopped = self._run_suites(sink, waivers, reuse)
                if self._stopping.reason:
                    raise KeyboardInterrupt  # pytest has swallowed it
                if not stopped:
                    self._run_native_suites(sink.journal)
            self._stopping.disarm()
            ending = Ending(stopped)
        except KeyboardInterrupt:
            ending = Ending(self._stopping.reason or "the run was interrupted")
        except GateError as error:
            ending = Ending(f"the run stopped: {error}", error)
        self._stopping.disarm()
        self._terminal.end()
        return ending

    def _run_suites(self, sink: ResultSink, waivers: Waivers, reuse: Reuse) -> str | None:
        """Hand the suites' tests to pytest. Returns why it stopped early, if it did."""
        work = self._work
        if work.plan.suites or not (work.native or self._narrowed):
            work.backend.require_installed()
            self._announce()
        if not work.plan.suites:
            return None
        repeats = Repeats(work.repeat, self._options.keyword)
        results = ResultsPlugin(self._fixtures, sink, repeats, waivers, self._recorder)
        plugins = [self._fixtures, repeats, results, self._stopping, *work.plugins]
        if work.of_suites:
            plugins += [Dispatcher(self._fixtures, results, sink, self._options.jobs), reuse]
        return run_pytest(work.plan, plugins, self._options.keyword)

    def _announce(self) -> None:
        plan = self._work.plan
        gpus = ", ".join(gpu.name for gpu in self._work.machine.gpus) or "no GPU"
        cases = "1 case" if len(plan.cases) == 1 else f"{len(plan.cases)} cases"
        self._terminal.say(f"{cases} on the {self._work.backend.name} backend; {gpus}", "bold")
        for source in describe_sources(plan.cases):
            self._terminal.say(printable(source), "yellow")
        if plan.left_out:
            self._terminal.say(f"{len(plan.left_out)} left out; `enginegate plan` says why", "dim")

    def _run_native_suites(self, journal: Journal) -> None:
        """They come last, because they install a wheel into the environment that the other suites run in."""

        def record(runner: NativeRunner) -> None:
            journal.finish(runner.suite, runner.results())

        # Each step builds on those before it, so the journal keeps, and a resumed run repeats, a suite as a whole.
        left = [runner for runner in self._work.native if runner.suite not in journal.state.finished]
        for runner in left:
            journal.plan({runner.suite: problem(runner.suite, "(suite)", "")})
            record(runner)
        for runner in left:
            self._session.loader.release_all()
            if runner.needs_gpus:
                self._session.take_gpus(lambda machine: Placement(machine.gpus))
            runner.run(self._terminal, functools.partial(record, runner))

    def _conclude(self, sink: ResultSink, waivers: Waivers, ending: Ending) -> Conclusion:
        """Set the results against the plan. Whatever should have been tested and was not becomes an error."""
        plan = self._work.plan
        results = sink.results(ending.stopped)
        left_out = self._left_out()
        idle = False
        if not ending.stopped:
            results += self._untested(results, sink.bad_input)
            # -k leaves checks out on purpose, and so does `repro`.
            if not self._options.keyword and self._options.command in ("run", "check"):
                errors, excused = reconcile.unjudged(plan, results)
                results += errors
                left_out += excused
            results += list(reconcile.lacking_direction(plan, results))
            idle = self._narrowed and all(one.outcome == "skipped" and one.suite in plan.partial for one in results)
        results += reconcile.set_aside(plan)
        if self._recorder:
            idle = False
            results.append(replace(problem("enginegate", "(recording)", NOT_JUDGED), facts={"not_judged": True}))
        notes = () if ending.stopped else tuple(waivers.notes(results))
        concluded = {"idle": idle, "waiver_notes": notes, "left_out": tuple(left_out)}
        return Conclusion(results, sink.journal.state.runs[0].finished().model_copy(update=concluded))

    def _left_out(self) -> list[str]:
        """What this run was never going to test, which the report lists all the same."""
        options = self._options
        phrases = reconcile.left_out(self._work.plan)
        reference_option = "`reference` in models.yaml" if options.command == "run" else "--reference"
        phrases += reconcile.beyond_the_checks(self._work.plan, reference_option)
        if options.keyword:
            phrases.append(f"any check that -k {options.keyword!r} does not match")
        elif options.command == "run" and options.tier != "nightly" and not self._narrowed:
            phrases += reconcile.idle(self._fixtures.idle_tests)
        return phrases

    def _untested(self, results: list[Result], bad_input: bool) -> list[Result]:
        plan = self._work.plan
        options = self._options
        gaps: list[Result] = []
        if plan.suites or not self._narrowed:
            # Only -k may take a case's checks away. A conftest.py that does so must not go unseen.
            checked = self._fixtures.checked if options.keyword else {str(one.facts.get("case")) for one in results}
            gaps += reconcile.untested(plan, results, None if bad_input else checked, options.keyword)
        gaps += wholly_waived([result for result in results + gaps if result.suite not in plan.partial])
        gaps += reconcile.too_few(results, options.min_checks)
        if options.command == "run" and options.tier == "nightly" and not (self._narrowed or options.keyword):
            gaps += reconcile.never_run(self._fixtures.idle_tests)
        return gaps

    def _write_report(self, journal: Journal, conclusion: Conclusion) -> None:
        record = conclusion.record
        note = write_report(record.claim(conclusion.results), self._options.out, [record])
        with contextlib.suppress(GateError):  # the report is written, so a full disk costs nothing more
            journal.end()
        if note:
            self._terminal.say(note, "yellow")

    def _write_recording(self, sink: ResultSink, ending: Ending, record: RunRecord) -> None:
        """It takes the checks' own results. `judge` sets them against the plan again, once they are complete."""
        if self._recorder is None:
            return
        results = [result for result in sink.results(ending.stopped) if result.name != "(run)"]
        bad_input = sink.bad_input or isinstance(ending.error, InputError)
        for note in self._recorder.finish(self._fixtures, record, results, ending.stopped, bad_input):
            self._terminal.say(note, "yellow")

    def _sum_up(self, conclusion: Conclusion, bad_input: bool) -> ExitCode:
        """Print the closing table, and turn the run's verdict into its exit code."""
        out = self._options.out
        for note in conclusion.record.waiver_notes:
            self._terminal.say(f"waiver {printable(note)}", "yellow")
        if conclusion.record.idle:
            self._terminal.say(f"NOT TESTED: no check was left for this run. The report is in {out}", "bold yellow")
            return ExitCode.PASSED
        if self._recorder:
            self._terminal.summarise_recording(conclusion.results, self._recorder.file)
        else:
            self._terminal.summarise(conclusion.results, out, [conclusion.record])
        code = exit_code(verdict(conclusion.results))
        if bad_input and code != ExitCode.FAILED:
            return ExitCode.BAD_INPUT
        return code


def open_session(options: RunOptions, backend: BackendSpec, machine: Machine, terminal: Terminal) -> Session:
    """A session with the limits that the options set. It starts no worker until one is needed."""
    return Session(
        backend=backend,
        machine=machine,
        logs=options.out / "logs",
        store=Store(notify=lambda text: terminal.say(text, "dim")),
        require_gpu=options.require_gpu,
        share_gpu=options.share_gpu,
        reference_memory_gb=options.reference_memory,
        recording=options.record is not None,
        limits=Limits(options.silence, options.retries),
        say=lambda text: terminal.say(text, "yellow"),
    )
