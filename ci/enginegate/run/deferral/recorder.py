"""Keeps what each check of a `--record` run leaves open, and at the end makes the recording of it all."""

import functools
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from enginegate.artifacts.identity import Identity
from enginegate.artifacts.provenance import snapshot_commit
from enginegate.errors import GateError, SetupError
from enginegate.gates.verdict import Finding, Verdict
from enginegate.harness.context import CaseContext
from enginegate.harness.pending import OpenQuestion, Pending, PendingVerdict, RunQuestion, ScalesQuestion
from enginegate.plan.case import Case
from enginegate.plan.schema import Model, Published
from enginegate.plan.server import Server
from enginegate.plan.suite import bundled_suites
from enginegate.report.redact import redact
from enginegate.report.results import RED, Result
from enginegate.report.runs import RunRecord
from enginegate.run.deferral import archive
from enginegate.run.deferral.format import (
    VERSION,
    Encoder,
    Folder,
    Manifest,
    Role,
    StoredCheck,
    StoredPlan,
    StoredResult,
    StoredVerdict,
    decode,
)
from enginegate.run.options import RunOptions
from enginegate.run.plugin import FixturePlugin

NOT_JUDGED = "NOT JUDGED: this run was only recorded. Give its recording to `enginegate judge`."
CARRIED_BYTES = 2**29
"""A folder that the run made itself goes into the recording if it is no larger than this."""
_SOME_SERVER = Server(url="http://server")
"""Stands for any. Judging needs to know only that there was one, and a server's command may hold a key."""


class Recorder:
    """Each check goes to a file of its own under the report's folder as it ends, since lanes run them side by side."""

    def __init__(self, file: Path, options: RunOptions) -> None:
        self.file = file
        self._options = options
        self._spool = options.out / "recording.partial"
        self._identity = functools.cache(Identity.of)

    def begin(self) -> None:
        shutil.rmtree(self._spool, ignore_errors=True)
        self._spool.mkdir()

    def keep(self, result: Result, printed: str, context: CaseContext | None) -> Result:
        """Store a finished check, and return what this run may say of it. `context` is its case, if it has one."""
        check = StoredCheck.model_construct(result=StoredResult.of(result))
        name = uuid.uuid4().hex
        try:
            if context and any(isinstance(verdict, PendingVerdict) for verdict in context.check.verdicts):
                check = self._with_questions(check, printed, context)
            self._write(name, check)
        except (GateError, OSError, TypeError, ValueError) as error:
            message = f"{result.message}\nthis check could not be recorded: {error}".strip()
            return replace(result, outcome="failed" if result.outcome == "failed" else "errored", message=message)
        facts = result.facts | {"recorded": name}
        if check.verdicts and result.outcome not in RED:
            return replace(result, outcome="errored", message=NOT_JUDGED, facts=facts | {"not_judged": True})
        return replace(result, facts=facts)

    def finish(
        self, fixtures: FixturePlugin, run: RunRecord, results: Sequence[Result], stopped: str | None, bad_input: bool
    ) -> list[str]:
        """Write the recording. Returns a note on each folder that it needs and was too large to hold."""
        options = self._options
        members: dict[str, Path] = {}
        folders: dict[tuple[str, Role], Folder] = {}
        for name in filter(None, (result.facts.get("recorded") for result in results)):
            members |= {f"{archive.CHECKS}/{part}": self._spool / part for part in (f"{name}.json", f"{name}.arrays")}
            for folder in self._read(name).folders:
                if folder.needed or (folder.path, folder.role) not in folders:
                    folders[folder.path, folder.role] = folder
        logs = options.out / archive.LOGS
        named_logs = {Path(log).name for result in results for log in result.facts.get("logs", ())}
        members |= {f"{archive.LOGS}/{name}": logs / name for name in sorted(named_logs) if (logs / name).is_file()}
        made = {folder.path: folder for folder in folders.values() if folder.in_store and folder.needed}
        carried = [path for path in made if 0 < _size(Path(path)) <= CARRIED_BYTES]
        manifest = Manifest.model_construct(
            version=VERSION,
            run=RunRecord.model_validate(redact(run.model_dump())),
            command="run" if options.command == "run" else "check",
            tier=options.tier,
            min_checks=options.min_checks,
            plan=_stored_plan(fixtures),
            results=[StoredResult.of(result) for result in results],
            stopped=redact(stopped),
            bad_input=bad_input,
            folders=list(folders.values()),
            carried=carried,
        )
        archive.write(self.file, manifest, members)
        shutil.rmtree(self._spool, ignore_errors=True)
        return [_too_large(folder) for path, folder in made.items() if path not in carried]

    def _write(self, name: str, check: StoredCheck) -> None:
        encoder = Encoder()
        text = encoder.encode(check)
        decode(StoredCheck, text, bytes(encoder.arrays))  # one odd answer must not make the whole file unreadable
        (self._spool / f"{name}.json").write_bytes(text)
        (self._spool / f"{name}.arrays").write_bytes(encoder.arrays)

    def _read(self, name: str) -> StoredCheck:
        try:
            text = (self._spool / f"{name}.json").read_bytes()
            return decode(StoredCheck, text, (self._spool / f"{name}.arrays").read_bytes())
        except OSError as error:
            raise SetupError(f"cannot write the recording {self.file}: {error}") from None

    def _with_questions(self, check: StoredCheck, printed: str, context: CaseContext) -> StoredCheck:
        verdicts = [_stored_verdict(verdict) for verdict in context.check.verdicts]
        more = {"printed": redact(printed), "verdicts": verdicts, "reference": context.artifacts.reference}
        check = check.model_copy(update=more)
        return check.model_copy(update={"folders": list(self._folders(check, context))})

    def _folders(self, check: StoredCheck, context: CaseContext) -> Iterator[Folder]:
        """The case's models, and every other folder that the check's questions name."""
        case = context.case
        artifacts = context.artifacts
        encoder = Encoder()
        encoder.encode(check)
        exports = {one.export for one in check.questions if isinstance(one, RunQuestion | ScalesQuestion)}

        def described(path: Path, role: Role, name: str, origin: Model | Published | None) -> Folder:
            return Folder(
                path=str(path),
                role=role,
                name=name,
                identity=self._identity(path),
                needed=path in encoder.paths,
                **_whence(path, origin, context.session.store.root),
            )

        yield described(artifacts.source, "model", case.model_name, case.model)
        if case.reference:
            yield described(artifacts.reference, "reference", case.model_name, case.reference)
        for path in encoder.paths.keys() - {artifacts.source, artifacts.reference}:
            if path in exports:
                origin = Published(source=case.engine) if case.engine else None
                yield described(path, "checkpoint", case.id, origin)
            else:
                yield described(path, "adapter", path.name, artifacts.adapter_origins.get(path))


def _whence(path: Path, origin: Model | Published | None, store: Path) -> dict[str, Any]:
    """The fields of a `Folder` by which another machine may find it."""
    if origin is None or origin.source is None:
        return {"in_store": str(path.relative_to(store))} if path.is_relative_to(store) else {}
    given = Path(origin.source).expanduser()
    if given.is_file() or (given.is_dir() and given.resolve() != path.resolve()):
        return {"given_path": str(given.absolute())}  # a GGUF file, whose folder is only this machine's
    if given.is_dir():
        return {"given_path": origin.source}
    return {"hub_name": origin.source, "revision": snapshot_commit(path) or origin.revision}


def _stored_verdict(verdict: Verdict) -> StoredVerdict:
    findings: list[Finding | OpenQuestion] = []
    for finding in verdict.findings:
        if isinstance(finding, Pending):
            findings.append(finding.question)
        else:
            findings.append(replace(finding, summary=redact(finding.summary), details=tuple(redact(finding.details))))
    return StoredVerdict(findings, verdict.required)


def _stored_plan(fixtures: FixturePlugin) -> StoredPlan:
    plan = fixtures.plan
    bundled = bundled_suites()
    homes = {folder.parent.resolve() for folder in plan.suites.values()}
    return StoredPlan.model_construct(
        suites={name: str(folder) for name, folder in plan.suites.items()},
        cases=[_without_secrets(case) for case in plan.cases],
        left_out=plan.left_out,
        set_aside=[replace(aside, case=_without_secrets(aside.case)) for aside in plan.set_aside],
        partial=sorted(plan.partial),
        passed_over=plan.passed_over,
        quantizing=sorted(plan.quantizing),
        checked=sorted(fixtures.checked),
        idle_tests=fixtures.idle_tests,
        bundled=bundled is not None and bundled.resolve() in homes,
    )


def _without_secrets(case: Case) -> Case:
    return replace(case, options={}, server=_SOME_SERVER if case.server else None)


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in archive.files_in(folder))


def _too_large(folder: Folder) -> str:
    flag = "--lora" if folder.role == "adapter" else f"--{folder.role}"
    return (
        f"This run made the {folder.role} {folder.path}, which is too large for the recording. Judge it where this "
        f"store is, or copy that folder and name it with {flag}."
    )
