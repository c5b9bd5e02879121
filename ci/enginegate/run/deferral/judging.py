"""`enginegate judge`: answers a recording's open questions, and then concludes the run as a direct one would be."""

import contextlib
import itertools
import math
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from enginegate.backends.torch.spec import TORCH
from enginegate.errors import CheckFailed, ExitCode, GateError, InputError, Unsupported
from enginegate.gates.verdict import Finding
from enginegate.harness.deferring import RecordedCase
from enginegate.launch.worker import TooSlow
from enginegate.plan.case import Case
from enginegate.plan.machine import Gpu, Machine
from enginegate.plan.placement import Placement
from enginegate.plan.planner import Plan
from enginegate.plan.suite import bundled_suites, read_catalogue, suites_folder
from enginegate.report.journal import Journal
from enginegate.report.results import Facts, Outcome, Result
from enginegate.report.runs import start_run
from enginegate.run.deferral.archive import LOGS, Recording
from enginegate.run.deferral.finding import Finder
from enginegate.run.deferral.format import Manifest, Role, StoredCheck, StoredVerdict
from enginegate.run.deferral.trust import require_trusted_folders, require_trusted_models
from enginegate.run.options import RunOptions
from enginegate.run.recording import ResultSink
from enginegate.run.reuse import Reuse
from enginegate.run.runner import Conclusion, Ending, PlanRun, Work
from enginegate.run.waivers.applying import Waivers

_WORST_FIRST: tuple[Outcome, ...] = ("failed", "errored", "skipped")


@dataclass(frozen=True, kw_only=True)
class JudgeOptions:
    """Each field is the flag of that name, and docs/recording.md describes them."""

    file: Path
    argv: Sequence[str]
    out: Path
    model: Sequence[str] = ()
    reference: Sequence[str] = ()
    checkpoint: Sequence[str] = ()
    lora: Sequence[str] = ()
    suites: Path | None = None
    trust_remote_code: bool = False
    require: Literal["gpu"] | None = None
    reference_memory: float | None = None
    timeout: float | None = None
    deadline: float | None = None
    silence: float = 600.0
    retries: int = 1


def judge(options: JudgeOptions) -> ExitCode:
    """Judge a recording and write its report. Every file and folder is checked before any weights are loaded."""
    with (
        contextlib.closing(Recording(options.file)) as recording,
        tempfile.TemporaryDirectory(prefix="enginegate-") as scratch,
    ):
        manifest = recording.manifest
        suites = _own_suites(manifest, options.suites)
        catalogue = read_catalogue(suites) if suites else {}
        if not options.trust_remote_code:
            require_trusted_models(manifest.plan.cases, catalogue)
        given: dict[Role, Sequence[str]] = {
            "model": options.model,
            "reference": options.reference,
            "checkpoint": options.checkpoint,
            "adapter": options.lora,
        }
        folders = Finder(recording, catalogue, Path(scratch), options.trust_remote_code).find_all(given)
        if not options.trust_remote_code:
            require_trusted_folders(recording, folders, catalogue)
        return JudgingRun(recording, folders, suites, options).execute()


def _own_suites(manifest: Manifest, given: Path | None) -> Path | None:
    """The folder here of the recorded suites, which has their waivers. Judging can do without it."""
    if manifest.command != "run":
        if given:
            raise InputError("--suites is for a recording of suites, and this is one of `enginegate check`.")
        return None
    folder = suites_folder(given)
    if not given and folder == bundled_suites() and not manifest.plan.bundled:
        return None  # `init` gives a user's suites the same names
    missing = [name for name in manifest.plan.suites if not (folder / name).is_dir()]
    if missing and given:
        raise InputError(f"--suites {given} lacks the recorded suite {missing[0]}.")
    return None if missing else folder


class JudgingRun(PlanRun):
    """The second half of a recorded run. Its checks come from the recording, and not from pytest."""

    def __init__(
        self, recording: Recording, folders: Mapping[str, Path], suites: Path | None, options: JudgeOptions
    ) -> None:
        manifest = recording.manifest
        # No engine is run, but a session must have a backend.
        work = Work(
            plan=_plan_of(manifest),
            backend=TORCH,
            machine=Machine.detect(),
            repeat=lambda case, keyword: "",
            verbose=manifest.command == "check",
        )
        super().__init__(work, _run_options(manifest, options))
        self._fixtures.checked = set(manifest.plan.checked)
        self._fixtures.idle_tests = manifest.plan.idle_tests
        self._recording = recording
        self._manifest = manifest
        self._folders = folders
        self._suites = suites
        # One pass over a large model may take hours. `silence` still ends a reference that has hung.
        self._session.timeout = options.timeout or math.inf

    def _begin_journal(self, journal: Journal) -> None:
        """It is still the recording's run, so that a merge can count it once and sees the engine's machine."""
        here = start_run(self._options.argv, self._work.machine)
        record = self._manifest.run.model_copy(update={"ended": None, "not_judged": False, "judged_by": here})
        journal.begin(record, {}, resume=False)

    def _read_waivers(self) -> Waivers:
        """Those that hold for the recording's backend and GPUs."""
        run = self._manifest.run
        gpus = tuple(Gpu(str(index), gpu.name, gpu.memory_gb, gpu.sm) for index, gpu in enumerate(run.gpus))
        if self._manifest.command == "run" and self._suites is None:
            self._terminal.say("The recorded suites are not here, so nothing is waived. See --suites.", "yellow")
        return Waivers(self._suites, run.backend, Machine(gpus))

    def _run_suites(self, sink: ResultSink, waivers: Waivers, reuse: Reuse) -> str | None:
        manifest = self._manifest
        results = {str(number): stored.result() for number, stored in enumerate(manifest.results)}
        sink.journal.plan({key: _blank(result) for key, result in results.items()})
        sink.bad_input = manifest.bad_input
        self._recording.unpack_logs(self._options.out / LOGS)
        self._session.assigned = self._session.take_gpus(_one_gpu)
        device = self._session.assigned.gpus[0].name if self._session.assigned.gpus else "CPU"
        self._terminal.say(f"judging a run of the {manifest.run.backend} backend; the reference is on {device}", "bold")
        self._terminal.begin(len(results))
        cases = {case.id: case for case in manifest.plan.cases}
        by_case: dict[str | None, dict[str, Result]] = {}
        for key, result in results.items():
            by_case.setdefault(result.facts.get("case"), {})[key] = result
        for name, own in by_case.items():
            self._judge_case(cases.get(str(name)), own, sink, waivers, device)
        return manifest.stopped and f"the recording was cut short: {manifest.stopped}"

    def _judge_case(
        self, case: Case | None, results: Mapping[str, Result], sink: ResultSink, waivers: Waivers, device: str
    ) -> None:
        checks = {
            key: self._recording.check(result.facts["recorded"], self._folders.__getitem__)
            for key, result in results.items()
            if "recorded" in result.facts
        }
        with_questions = [check for check in checks.values() if check.verdicts]
        judge = _CaseJudge(self._recorded_case(case, with_questions), device) if case and with_questions else None
        for key, result in results.items():
            sink.start(key, result.facts.get("started") or round(time.time(), 3))
            if key not in checks:
                sink.finish(key, result)
                continue
            recorded = checks[key].result.result()
            if "lane" in result.facts:
                recorded.facts["lane"] = result.facts["lane"]
            bad_input = False
            if judge and checks[key].verdicts:
                recorded, bad_input = judge.complete(recorded, checks[key])
            sink.finish(key, waivers.apply(recorded), bad_input)

    def _recorded_case(self, case: Case, checks: Sequence[StoredCheck]) -> RecordedCase:
        self._session.require_packages(("mpi4py", "torch", "transformers"))
        reference = checks[0].reference
        assert reference is not None
        questions = list(itertools.chain.from_iterable(check.questions for check in checks))
        return RecordedCase(self._session, case, reference, questions)

    def _conclude(self, sink: ResultSink, waivers: Waivers, ending: Ending) -> Conclusion:
        conclusion = super()._conclude(sink, waivers, ending)
        record = conclusion.record
        assert record.judged_by is not None
        times = {"ended": self._manifest.run.ended, "judged_by": record.judged_by.finished()}
        return replace(conclusion, record=record.model_copy(update=times))


class _CaseJudge:
    """Completes the checks of one case, in the order in which they ran."""

    def __init__(self, context: RecordedCase, device: str) -> None:
        self._context = context
        self._device = device
        self._is_prepared = False
        self._too_slow: TooSlow | None = None
        """The pass met --timeout. Each check would take as long to meet it again."""

    def complete(self, recorded: Result, check: StoredCheck) -> tuple[Result, bool]:
        """The check's result now that its questions are answered, and whether an error was the user's."""
        context = self._context
        pool = context.session.pool
        pool.used.clear()
        pool.incidents.retried.clear()
        context.begin_check()
        began = time.monotonic()
        errors = list(filter(None, map(self._settle, check.verdicts)))
        outcome, message = _ending(recorded, errors)
        seconds = time.monotonic() - began
        facts = self._facts(recorded.facts, outcome, seconds)
        output = "\n".join(filter(None, [check.printed, *map(str, context.check.findings)]))
        seconds += recorded.seconds
        result = replace(recorded, outcome=outcome, seconds=seconds, message=message, output=output, facts=facts)
        return result, any(isinstance(error, InputError) for error in errors)

    def _settle(self, stored: StoredVerdict) -> Exception | None:
        """Make the verdict whole, and return what the test would have met in asking for it and requiring it."""
        context = self._context
        findings: list[Finding] = []
        try:
            self._prepare()
            for entry in stored.findings:
                findings += [entry] if isinstance(entry, Finding) else context.answer(entry)
            verdict = context.conclude(findings)
            if stored.required or verdict.outcome == "failed":
                verdict.require()
            else:
                context.check.verdicts.remove(verdict)
        except Exception as error:
            return error
        return None

    def _prepare(self) -> None:
        if not self._is_prepared:
            self._is_prepared = True
            try:
                self._context.prepare()
            except TooSlow as error:
                self._too_slow = error
            except GateError as error:  # it may concern only one check, which will meet it again
                cause = str(error).partition("\n")[0]
                self._context.session.say(f"the checks are judged one by one, since in one pass for all: {cause}")
        if self._too_slow:
            raise self._too_slow

    def _facts(self, recorded: Facts, outcome: Outcome, seconds: float) -> Facts:
        """Those of the engine and its machine stay as they were recorded."""
        pool = self._context.session.pool
        here = self._context.check_facts(failed=outcome == "failed")
        here.pop("gpu_used_gb", None)
        facts = here | recorded
        facts["findings"] = here["findings"]
        stages = Counter(recorded.get("stages", {}))
        stages.update(here["stages"])
        facts["stages"] = {phase: round(spent, 3) for phase, spent in stages.items()}
        facts["judging"] = {"device": self._device, "seconds": round(seconds, 3), "stages": here["stages"]}
        if judged := {*recorded.get("judged", ()), *here.get("judged", ())}:
            facts["judged"] = sorted(judged)
        if logs := [f"{LOGS}/{log.name}" for worker in pool.used for log in worker.logs]:
            facts["logs"] = [*recorded.get("logs", ()), *logs]
        if pool.incidents.retried:
            facts["retries"] = [*recorded.get("retries", ()), *pool.incidents.retried]
        return facts


def _ending(recorded: Result, errors: Sequence[Exception]) -> tuple[Outcome, str]:
    """The worst of what the check met while it was recorded, and what its verdicts now give."""
    endings = [_explained(error) for error in errors]
    if recorded.outcome != "passed":
        endings.append((recorded.outcome, recorded.message))
    if not endings:
        return "passed", ""
    outcome, message = min(endings, key=lambda ending: _WORST_FIRST.index(ending[0]))
    if recorded.outcome == "failed" and recorded.message not in message:
        message += f"\nAnd while it was recorded: {recorded.message}"
    return outcome, message


def _explained(error: Exception) -> tuple[Outcome, str]:
    if isinstance(error, CheckFailed):
        return "failed", str(error)
    if isinstance(error, Unsupported):
        return "skipped", str(error)
    if isinstance(error, GateError):
        return "errored", str(error)
    return "errored", "".join(traceback.format_exception(error))


def _blank(result: Result) -> Result:
    """What is known of a check if judging never gets to it."""
    facts = result.facts.copy()
    facts.pop("recorded", None)
    facts.pop("not_judged", None)
    return replace(result, facts=facts)


def _one_gpu(machine: Machine) -> Placement:
    if machine.gpus:
        return Placement(machine.gpus[:1])
    return Placement(no_gpu="needs 1 GPU for its reference; this machine has none")


def _plan_of(manifest: Manifest) -> Plan:
    stored = manifest.plan
    return Plan(
        suites={name: Path(folder) for name, folder in stored.suites.items()},
        cases=stored.cases,
        left_out=stored.left_out,
        set_aside=stored.set_aside,
        partial=frozenset(stored.partial),
        passed_over=stored.passed_over,
        quantizing=set(stored.quantizing),
    )


def _run_options(manifest: Manifest, options: JudgeOptions) -> RunOptions:
    """What was asked for comes from the recording, and how to run the reference from this command."""
    run = manifest.run
    return RunOptions(
        command=manifest.command,
        names=run.suites,
        tier=manifest.tier,
        keyword=run.keyword,
        shard=run.shard,
        runner=run.runner,
        changed_since=run.changed_since,
        min_checks=manifest.min_checks,
        argv=options.argv,
        out=options.out,
        require=options.require,
        reference_memory=options.reference_memory,
        deadline=options.deadline,
        silence=options.silence,
        retries=options.retries,
    )
