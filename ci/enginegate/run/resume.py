"""Starts a run's journal. With --resume it goes on from the earlier one, but only if no input has changed."""

import contextlib
from pathlib import Path

from enginegate.artifacts import fingerprint
from enginegate.artifacts.digests import key_of
from enginegate.errors import GateError
from enginegate.harness.session import Session
from enginegate.launch.git import GitFailed, git
from enginegate.plan.planner import Plan
from enginegate.report.journal import Journal, JournalState, read_journal
from enginegate.report.runs import RunRecord
from enginegate.run.options import RunOptions

_FLAGS = (
    *("tier", "keyword", "shard", "machine", "runner", "changed_since", "any_sm", "require", "share_gpu"),
    *("reference_memory", "source", "variables", "build_only"),
)
"""The options that change what is run or how it is judged."""


def begin_journal(journal: Journal, record: RunRecord, plan: Plan, session: Session, options: RunOptions) -> None:
    """Raises an InputError that names what has changed, so that the halves of two different runs are never joined."""
    inputs = _inputs(plan, session, options) if options.command == "run" else {}
    if options.resume:
        # Nothing knew of these as the earlier run began. As new inputs, they count as changed.
        inputs |= dict.fromkeys(_changed_since_use(read_journal(journal.path), plan, session), "changed")
    journal.begin(record, inputs, options.resume)


def _inputs(plan: Plan, session: Session, options: RunOptions) -> dict[str, str]:
    """A digest of each thing that the results depend on, under the name that a message would use."""
    machine = session.machine
    store = session.store
    inputs = {
        "the backend": key_of(repr(session.backend)),
        "the flags": key_of([str(getattr(options, name)) for name in _FLAGS]),
        "the cases": key_of([case.id for case in plan.cases]),
        "the suite files": fingerprint.suites(options.suites_folder, store, with_planning_files=True),
        "the git commit or its changes": _checkout(Path()),
        "the --source checkout": _checkout(options.source) if options.source else "",
        "the GPUs or their driver": key_of([machine.driver, *(gpu.name for gpu in machine.gpus)]),
        **fingerprint.software(store),
    }
    files = fingerprint.CaseFiles(store)
    for case in plan.cases:
        if not session.backend.place(case, machine, options.share_gpu).skip:  # or its weights are read for nothing
            inputs |= files.local(case)
    return inputs


def _changed_since_use(earlier: JournalState, plan: Plan, session: Session) -> list[str]:
    """The modules that finished checks had imported, and the hub models that they ran, which are no longer the same."""
    imported: dict[str, str] = {}
    revisions: dict[str, str] = {}
    for results in earlier.finished.values():
        for result in results:
            imported |= result.facts.get("imported", {})
            if revision := result.facts.get("revision"):
                revisions[result.facts["model"]] = revision
    changed = [f"the module {path}" for path in fingerprint.changed_imports(imported, session.store)]
    files = fingerprint.CaseFiles(session.store)
    models = {case.model_name: case.model for case in plan.cases if case.model_name in revisions}
    for name, model in models.items():
        with contextlib.suppress(GateError):  # its cases will say why the hub is out of reach
            if files.revision(model) != revisions[name]:
                changed.append(f"the hub's commit of {name}")
    return changed


def _checkout(folder: Path) -> str:
    """The commit and the changes to it. Outside git there is nothing to compare."""
    try:
        commit = git(folder, "rev-parse", "HEAD")
        return key_of([commit, git(folder, "diff", "--no-ext-diff", "--no-textconv", "HEAD")])
    except GitFailed:
        return ""
