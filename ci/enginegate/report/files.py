"""Writes the report folder."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from enginegate.errors import InputError
from enginegate.report.clean import as_json, cleaned
from enginegate.report.junit_writer import junit_text
from enginegate.report.markdown import summary_markdown
from enginegate.report.page import page_html
from enginegate.report.redact import redact, redact_logs
from enginegate.report.results import Result, counts, ran_on, skip_reasons, verdict
from enginegate.report.runs import RunRecord
from enginegate.report.stale import FILES
from enginegate.report.untested import not_tested

SCHEMA = 1
"""The version of summary.json."""
_OUR_LOG = re.compile(r"(\d{3,}-\w+\.(mpirun|rank\d+)|.+\.native)\.log")


def prepare_folder(out: Path, files: Sequence[str] = FILES) -> None:
    """Remove an earlier run's report, so that it cannot stand in for this one's. Other files are left alone."""
    try:
        (out / "logs").mkdir(parents=True, exist_ok=True)
        ours = [log for log in (out / "logs").iterdir() if _OUR_LOG.fullmatch(log.name)]
        for stale in [*ours, *(out / name for name in files)]:
            stale.unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(out, error) from None


def write_report(results: Sequence[Result], out: Path, runs: Sequence[RunRecord] = ()) -> str | None:
    """Write every file of the report. Returns a note for the user if junit.xml had to be cut down."""
    redact_logs(out)
    results = cleaned(results)
    runs = [RunRecord.model_validate(redact(run.model_dump())) for run in runs]
    junit, note = junit_text(results, runs)
    write_files({"junit.xml": junit}, out)
    write_files({"summary.json": _summary_json(results, runs), "summary.md": summary_markdown(results, runs)}, out)
    write_files({"index.html": page_html(results, runs)}, out)
    return note


def write_files(texts: Mapping[str, str | Iterator[str]], out: Path) -> None:
    """Write each text under its name. A file is published by renaming, so nobody reads a part of one."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            partial = out / f"{name}.partial"
            with partial.open("w", encoding="utf-8") as file:
                if isinstance(text, str):
                    file.write(text)
                else:
                    file.writelines(text)
            partial.replace(out / name)
    except OSError as error:
        raise _unwritable(out, error) from None


def _unwritable(out: Path, error: OSError) -> InputError:
    return InputError(f"cannot write the report to {out} ({error.strerror}). Give --out a writable folder.")


def _summary_json(results: Sequence[Result], runs: Sequence[RunRecord]) -> Iterator[str]:
    """The text of summary.json in pieces, with one line for each case."""
    head = {
        "schema": SCHEMA,
        "verdict": verdict(results),
        "counts": counts(results),
        "ran_on": ran_on(results),
        "skipped_because": skip_reasons(results),
        "not_tested": [
            {"kind": one.kind, "what": one.what, "checks": len(one.checks)} for one in not_tested(results, runs)
        ],
        "runs": [run.model_dump() for run in runs],
    }
    yield json.dumps(head, indent=1).removesuffix("\n}") + ',\n "cases": ['
    separator = ""
    for result in results:
        case = {
            **result.facts,
            "suite": result.suite,
            "classname": result.classname,
            "name": result.name,
            "outcome": result.outcome,
            "seconds": round(result.seconds, 3),
            "message": result.message,
        }
        yield f"{separator}\n  {as_json(case)}"
        separator = ","
    yield "\n ]\n}\n"
