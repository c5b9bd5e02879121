"""Gathers the JUnit files under some paths, and notices those that should be there and are not."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from enginegate.errors import InputError
from enginegate.report.journal import KILLED, read_journal
from enginegate.report.junit import Report, file_problem, read_report
from enginegate.report.results import RED, Result, of_cases, problem
from enginegate.report.runs import RunRecord
from enginegate.report.stale import JOURNAL

MAX_PLOTS = 2000
"""Of passed checks. Plots are most of a report's bulk, and neither junit.xml nor the page could hold many more."""
_SHARDS_NAMED = 20


def gather(paths: Sequence[Path], out: Path, expect: int = 0) -> Report:
    """`expect` is the least number of reports. Each run is one, and so is each file of another producer."""
    files, results = _find(paths, out, expect)
    runs: dict[str, RunRecord] = {}
    seen: set[tuple[str, ...]] = set()
    foreign = plots = 0
    for file in files:
        report = _completed(read_report(file), file.with_name(JOURNAL))
        if (len(files) > 1 or expect > 1) and _is_merged_file(file, out) and (out / JOURNAL).is_file():
            report = _own_run(report, out / JOURNAL)
            if not report.runs:
                continue
        foreign += not report.runs
        if not report.results and len(files) > 1 and not any(run.shard for run in report.runs):
            results.append(file_problem(file, "lists no test case."))
        folder = os.path.relpath(file.parent, out)
        # Lost shards are found anew, since this merge may hold them.
        own = [(_identity(result), result) for result in report.results if not result.facts.get("shard_missing")]
        for result in (result for identity, result in own if identity not in seen):
            _move_logs(result.facts, folder)
            if result.outcome == "passed" and "divergence" in result.facts and (plots := plots + 1) > MAX_PLOTS:
                del result.facts["divergence"]
            results.append(result)
        seen.update(identity for identity, _ in own if identity)
        runs = {run.id: run for run in report.runs} | runs
    ordered = sorted(runs.values(), key=lambda run: (run.started, run.id))
    results += [
        *_lost_shards(ordered, {result.facts.get("run") for result in results}),
        *_untested_suites(results, runs),
    ]
    if (found := len(runs) + foreign) < expect:
        message = f"only {found} of the {expect} reports that were expected are here. A job broke or never started."
        results.append(problem("enginegate", "(reports)", message))
    return Report(results, ordered)


def _find(paths: Sequence[Path], out: Path, expect: int) -> tuple[list[Path], list[Result]]:
    files: dict[str, Path] = {}
    problems = []
    for path in paths:
        if not path.exists() and not expect:
            raise InputError(f"{path}: no such file or folder. Give JUnit files, or folders that hold them.")
        found = _xml_under(path) if path.is_dir() else [path] * path.exists()
        if path.is_dir() and (len(found) > 1 or expect > 1) and not (out / JOURNAL).is_file():
            # An earlier merge into this folder would count every case twice, or stand in for what is missing.
            found = [file for file in found if not _is_merged_file(file, out)]
        if not found and (len(paths) > 1 or not path.exists()):
            problems.append(problem(path.name, "(suite)", f"{path} holds no report: its run broke or never started."))
        files |= {os.path.realpath(file): file for file in found}
    return list(files.values()), problems


def _is_merged_file(file: Path, out: Path) -> bool:
    return file.name == "junit.xml" and os.path.realpath(file) == os.path.realpath(out / "junit.xml")


def _own_run(report: Report, journal: Path) -> Report:
    """Where a run wrote to the folder that is now merged into, its results stay. Those of an earlier merge do not."""
    ids = {run.id for run in read_journal(journal).runs}
    results = [result for result in report.results if result.facts.get("run") in ids]
    return Report(results, [run for run in report.runs if run.id in ids])


def _completed(report: Report, journal: Path) -> Report:
    """A run that never ended may have got further than its report says."""
    if len(report.runs) == 1 and report.runs[0].ended is None and journal.is_file():
        with contextlib.suppress(InputError, OSError):  # the report is red without it
            ledger = read_journal(journal)
            if [run.id for run in ledger.runs] == [report.runs[0].id]:
                return Report(ledger.results(KILLED), ledger.runs)
    return report


def _xml_under(folder: Path) -> list[Path]:
    """A link to nothing is kept, to become an error."""
    return sorted(file for file in folder.rglob("*.[xX][mM][lL]") if file.is_file() or not file.exists())


def _identity(result: Result) -> tuple[str, ...] | None:
    """A run's result counts once, though both the run's own report and a merge of it are here."""
    if not (run := result.facts.get("run")):
        return None
    name = re.sub(r"( \(\d{1,9}\)){1,9}$", "", result.name) if result.name.endswith(")") else result.name
    return run, result.classname, name, result.outcome


def _move_logs(facts: dict[str, Any], folder: str) -> None:
    """Logs stay where they are, so their paths must now start from the merged report."""
    if "logs" in facts:
        facts["logs"] = [_joined(folder, log) for log in facts["logs"]]


@functools.lru_cache
def _joined(folder: str, log: str) -> str:
    return os.path.normpath(f"{folder}/{log}")


def _lost_shards(runs: Sequence[RunRecord], with_results: set[object]) -> Iterator[Result]:
    groups: dict[tuple[str, int], list[RunRecord]] = {}
    for run in runs:
        if run.shard:
            what = ", ".join(run.suites) or "every suite"
            what += f" on {run.runner}" if run.runner else ""
            what += f" ({run.tier} tier, {run.backend} backend" + (f", -k {run.keyword})" if run.keyword else ")")
            groups.setdefault((what, run.shard[1]), []).append(run)
    for (what, count), members in groups.items():
        lost = sorted(set(range(1, count + 1)) - {run.shard[0] for run in members if run.shard})
        messages = []
        if lost:
            names = ", ".join(f"{index}/{count}" for index in lost[:_SHARDS_NAMED])
            names += f" and {len(lost) - _SHARDS_NAMED} more" if len(lost) > _SHARDS_NAMED else ""
            messages.append(f"no report from shard {names} of {what}. Its job broke, or its files were not fetched.")
        elif members[0].keyword and not any(run.id in with_results for run in members):
            messages.append(f"no shard of {what} has a check that matches.")
        if len(commits := sorted({run.commit[:12] for run in members if run.commit})) > 1:
            messages.append(f"the shards of {what} ran on different commits: {', '.join(commits)}. Remove old reports.")
        elif len(plans := sorted({run.plan or "unknown" for run in members})) > 1:
            messages.append(
                f"the shards of {what} split different plans ({', '.join(plans)}), so cases may be lost. "
                "Give them the same suite files, durations.json, --machine and --line."
            )
        for message in messages:
            yield replace(problem("enginegate", f"(shards of {what})", message), facts={"shard_missing": True})


def _untested_suites(results: Sequence[Result], runs: Mapping[str, RunRecord]) -> Iterator[Result]:
    """One shard of a suite may hold only skipped or waived checks, but not all of them together."""
    groups: dict[tuple[str, str, bool], list[Result]] = {}
    for result in results:
        if (run := runs.get(str(result.facts.get("run")))) and (run.shard or run.runner):
            groups.setdefault((result.suite, run.backend, bool(run.changed_since)), []).append(result)
    for (suite, backend, only_changes), members in groups.items():
        own = [result for result in members if not result.facts.get("set_aside")]
        unwaived = [result for result in own if "waiver" not in result.facts]
        tested = any(result.outcome == "passed" and "waiver" not in result.facts for result in of_cases(own))
        if tested or any(result.outcome in RED for result in own):
            continue
        # A change may touch nothing but a waived case.
        if unwaived or (own and not (only_changes and len(own) < len(members))):
            message = f"in every shard on the {backend} backend, every check was skipped or waived: {own[0].message}"
            yield replace(problem(suite, "(suite)", message), facts={"shard_missing": True})
