"""Gathers the JUnit files under some paths, and notices those that should be there and are not."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from enginegate.errors import InputError
from enginegate.report.journal import KILLED, read_journal
from enginegate.report.junit import Report, file_problem, read_report
from enginegate.report.results import RED, Facts, Result, of_cases, problem
from enginegate.report.runs import SHORT_COMMIT, RunRecord
from enginegate.report.stale import JOURNAL, wrote_junit_in, xml_under

UNCHANGED = "NOT TESTED: no case that can run has an input that changed."
"""What to say when `nothing_changed`."""
MAX_PLOTS = 2000
"""Of passed checks. Plots are most of a report's bulk, and neither junit.xml nor the page could hold many more."""
_SHARDS_NAMED = 20
_NAME_NUMBERS = r"( \(\d{1,9}\)){1,9}$"
"""The endings, such as ` (2)`, that each merge may add to a repeated name."""

_Identity = tuple[str, ...]


def gather(paths: Sequence[Path], out: Path, expect: int = 0) -> Report:
    """Read the reports under `paths` as one, for the folder `out`, with an error for whatever is missing.

    `expect` is the least number of reports. Each run is one, and so is each file of another producer.
    """
    files, results = _find(paths, out, expect)
    runs: dict[str, RunRecord] = {}
    seen: set[_Identity] = set()
    foreign_files = 0
    plots = 0
    only_recorded: dict[str, RunRecord] = {}
    waiting: list[Result] = []
    for file, report in _read_all(files, out, expect):
        if not report.runs:
            foreign_files += 1
        is_shard = any(run.shard for run in report.runs)
        if not report.results and len(files) > 1 and not is_shard:
            results.append(file_problem(file, "lists no test case."))
        folder = os.path.relpath(file.parent, out)
        for result in report.results:
            _move_logs(result.facts, folder)
        recorded = {run.id: run for run in report.runs if run.not_judged}
        only_recorded |= recorded
        waiting += [result for result in report.results if result.facts.get("run") in recorded]
        for result in _take_unseen([one for one in report.results if one.facts.get("run") not in recorded], seen):
            if result.outcome == "passed" and ("divergence" in result.facts or "by_layer" in result.facts):
                plots += 1
                if plots > MAX_PLOTS:
                    result.facts.pop("divergence", None)
                    result.facts.pop("by_layer", None)
            results.append(result)
        runs = {run.id: run for run in report.runs if not run.not_judged} | runs
    # A recording run's own report stands, and is red, until that of `judge` is here too.
    for result in waiting:
        if result.facts["run"] not in runs:
            results += _take_unseen([result], seen)
    runs = only_recorded | runs
    ordered = sorted(runs.values(), key=lambda run: (run.started, run.id))
    runs_with_results = {result.facts.get("run") for result in results}
    results += [*_shard_problems(ordered, runs_with_results), *_untested_suites(results, runs)]
    found = len(runs) + foreign_files
    if found < expect:
        message = f"only {found} of the {expect} reports that were expected are here. A job broke or never started."
        results.append(problem("enginegate", "(reports)", message))
    return Report(results, ordered)


def nothing_changed(results: Sequence[Result], runs: Sequence[RunRecord]) -> bool:
    """Whether every run skipped all of its checks, and rightly, because --changed-since left it none."""
    idle = bool(runs) and all(run.idle and run.changed_since for run in runs)
    return idle and {result.outcome for result in results} == {"skipped"}


def _find(paths: Sequence[Path], out: Path, expect: int) -> tuple[list[Path], list[Result]]:
    """The files to read, each once, and an error for each path that should have given one."""
    files: dict[str, Path] = {}
    problems = []
    for path in paths:
        if path.is_dir():
            found = xml_under(path)
            if (len(found) > 1 or expect > 1) and not (out / JOURNAL).is_file():
                _require_ours(found, out)
                # An earlier merge into this folder would count every case twice, or stand in for what is missing.
                found = [file for file in found if not _is_merged_file(file, out)]
        elif path.exists():
            found = [path]
        elif expect:
            found = []
        else:
            raise InputError(f"{path}: no such file or folder. Give JUnit files, or folders that hold them.")
        if not found and (len(paths) > 1 or not path.exists()):
            problems.append(problem(path.name, "(suite)", f"{path} holds no report: its run broke or never started."))
        files |= {os.path.realpath(file): file for file in found}
    return list(files.values()), problems


def _require_ours(found: Sequence[Path], out: Path) -> None:
    if any(_is_merged_file(file, out) for file in found) and not wrote_junit_in(out):
        raise InputError(
            f"{out / 'junit.xml'} may be another program's, and the merged report would replace it. "
            "Give another --out, or rename that file."
        )


def _is_merged_file(file: Path, out: Path) -> bool:
    return file.name == "junit.xml" and os.path.realpath(file) == os.path.realpath(out / "junit.xml")


def _read_all(files: Sequence[Path], out: Path, expect: int) -> Iterator[tuple[Path, Report]]:
    """Each file with its report, one at a time."""
    several = len(files) > 1 or expect > 1
    for file in files:
        report = _completed(read_report(file), file.with_name(JOURNAL))
        if several and _is_merged_file(file, out) and (out / JOURNAL).is_file():
            report = _own_run(report, out / JOURNAL)
            if not report.runs:
                continue
        yield file, report


def _completed(report: Report, journal: Path) -> Report:
    """Take a run that never ended from its journal, since it may have got further than its report says."""
    if len(report.runs) == 1 and report.runs[0].ended is None and journal.is_file():
        with contextlib.suppress(InputError, OSError):  # the report is red without it
            state = read_journal(journal)
            if [run.id for run in state.runs] == [report.runs[0].id]:
                return Report(state.results(KILLED), state.runs)
    return report


def _own_run(report: Report, journal: Path) -> Report:
    """The part of a report that the journal's run wrote.

    Where a run wrote to the folder that is merged into, its results stay. Those of an earlier merge do not.
    """
    ids = {run.id for run in read_journal(journal).runs}
    results = [result for result in report.results if result.facts.get("run") in ids]
    return Report(results, [run for run in report.runs if run.id in ids])


def _take_unseen(results: Sequence[Result], seen: set[_Identity]) -> list[Result]:
    """The results of one file that no earlier file had. Adds them to `seen`."""
    # Lost shards are found anew, since this merge may hold them.
    own = [(_identity(result), result) for result in results if not result.facts.get("shard_missing")]
    unseen = [result for identity, result in own if identity not in seen]
    seen.update(identity for identity, _ in own if identity)
    return unseen


def _identity(result: Result) -> _Identity | None:
    """What makes a run's result count once, though both the run's own report and a merge of it are here."""
    if result.facts.get("switched_off"):
        return "switched off", result.message
    run = result.facts.get("run")
    if not run:
        return None
    name = result.name
    if name.endswith(")"):
        name = re.sub(_NAME_NUMBERS, "", name)
    return run, result.classname, name, result.outcome


def _move_logs(facts: Facts, folder: str) -> None:
    """Make the paths of logs start from the merged report. The logs themselves stay where they are."""
    if "logs" in facts:
        facts["logs"] = [_joined(folder, log) for log in facts["logs"]]


@functools.lru_cache
def _joined(folder: str, log: str) -> str:
    return os.path.normpath(f"{folder}/{log}")


def _shard_problems(runs: Sequence[RunRecord], runs_with_results: set[str | None]) -> Iterator[Result]:
    """An error for each selection whose shards do not add up to one whole run."""
    groups: dict[tuple[str, int], list[RunRecord]] = {}
    for run in runs:
        if run.shard:
            _, count = run.shard
            groups.setdefault((_selection(run), count), []).append(run)
    for (selection, count), shards in groups.items():
        messages = (_incomplete(selection, count, shards, runs_with_results), _disagreement(selection, shards))
        for message in messages:
            if message:
                yield _merge_problem("enginegate", f"(shards of {selection})", message)


def _selection(run: RunRecord) -> str:
    """What a run was asked to test, in words that all of its shards share."""
    suites = ", ".join(run.suites) or "every suite"
    if run.runner:
        suites += f" on {run.runner}"
    flags = f"{run.tier} tier, {run.backend} backend"
    if run.keyword:
        flags += f", -k {run.keyword}"
    return f"{suites} ({flags})"


def _incomplete(
    selection: str, count: int, shards: Sequence[RunRecord], runs_with_results: set[str | None]
) -> str | None:
    """A message if a shard is lost, or if -k matched nothing in any."""
    present = {run.shard[0] for run in shards if run.shard}
    lost = [index for index in range(1, count + 1) if index not in present]
    if lost:
        names = ", ".join(f"{index}/{count}" for index in lost[:_SHARDS_NAMED])
        if len(lost) > _SHARDS_NAMED:
            names += f" and {len(lost) - _SHARDS_NAMED} more"
        return f"no report from shard {names} of {selection}. Its job broke, or its files were not fetched."
    if shards[0].keyword and not any(run.id in runs_with_results for run in shards):
        return f"no shard of {selection} has a check that matches."
    return None


def _disagreement(selection: str, shards: Sequence[RunRecord]) -> str | None:
    """A message if the shards come from different commits or plans."""
    commits = sorted({run.commit[:SHORT_COMMIT] for run in shards if run.commit})
    if len(commits) > 1:
        return f"the shards of {selection} ran on different commits: {', '.join(commits)}. Remove old reports."
    plans = sorted({run.plan or "unknown" for run in shards})
    if len(plans) > 1:
        return (
            f"the shards of {selection} split different plans ({', '.join(plans)}), so cases may be lost. "
            "Give them the same suite files, durations.json, --machine and --line."
        )
    return None


def _untested_suites(results: Sequence[Result], runs: Mapping[str, RunRecord]) -> Iterator[Result]:
    """An error for each suite that tested nothing.

    One shard of a suite may hold only skipped or waived checks, but not all of them together.
    """
    groups: dict[tuple[str, str, bool], list[Result]] = {}
    for result in results:
        run = runs.get(str(result.facts.get("run")))
        if run and (run.shard or run.runner):
            groups.setdefault((result.suite, run.backend, bool(run.changed_since)), []).append(result)
    for (suite, backend, only_changes), members in groups.items():
        own = [result for result in members if not result.facts.get("set_aside")]
        tested = any(result.outcome == "passed" and "waiver" not in result.facts for result in of_cases(own))
        if not own or tested or any(result.outcome in RED for result in own):
            continue
        all_waived = all("waiver" in result.facts for result in own)
        some_set_aside = len(own) < len(members)
        if only_changes and some_set_aside and all_waived:
            continue  # a change may touch nothing but a waived case
        message = f"in every shard on the {backend} backend, every check was skipped or waived: {own[0].message}"
        yield _merge_problem(suite, "(suite)", message)


def _merge_problem(suite: str, name: str, message: str) -> Result:
    """An error that a later merge drops and looks for anew, since it may hold more shards."""
    return replace(problem(suite, name, message), facts={"shard_missing": True})
