"""Writes the report folder."""

import html
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from enginegate.errors import InputError
from enginegate.report.junit import junit_text, printable
from enginegate.report.model import OUTCOMES, Result, by_cause, by_suite, counts, ran_on, verdict

SCHEMA = 1
FILES = ("junit.xml", "summary.json", "summary.md")
_CAUSES_IN_MARKDOWN = 10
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


def write_report(results: Sequence[Result], out: Path) -> None:
    results = _unique(results)
    texts = (junit_text(results), _summary_json(results), _summary_markdown(results))
    write_files(dict(zip(FILES, texts, strict=True)), out)


def write_files(texts: Mapping[str, str], out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            partial = out / f"{name}.partial"
            partial.write_text(text, encoding="utf-8")
            partial.replace(out / name)
    except OSError as error:
        raise _unwritable(out, error) from None


def _unwritable(out: Path, error: OSError) -> InputError:
    return InputError(f"cannot write the report to {out} ({error.strerror}). Give --out a writable folder.")


def _unique(results: Sequence[Result]) -> list[Result]:
    """GitLab silently keeps only one of several cases with the same class and name."""
    seen: Counter[tuple[str, str]] = Counter()
    unique = []
    for result in results:
        key = (result.classname, result.name)
        seen[key] += 1
        unique.append(replace(result, name=f"{result.name} ({seen[key]})") if seen[key] > 1 else result)
    return unique


def _summary_json(results: Sequence[Result]) -> str:
    cases = [
        {
            **result.facts,
            "suite": result.suite,
            "classname": result.classname,
            "name": result.name,
            "outcome": result.outcome,
            "seconds": round(result.seconds, 3),
            "message": printable(result.message),
        }
        for result in results
    ]
    summary = {
        "schema": SCHEMA,
        "verdict": verdict(results),
        "counts": counts(results),
        "ran_on": ran_on(results),
    }
    return json.dumps(summary | {"cases": cases}, indent=1) + "\n"


def _summary_markdown(results: Sequence[Result]) -> str:
    lines = [
        f"## enginegate: {verdict(results)}",
        "",
        f"| Suite | {' | '.join(OUTCOMES)} | Ran on |",
        "|---" * 6 + "|",
    ]
    for name, members in by_suite(results).items():
        tally = " | ".join(str(counts(members)[outcome]) for outcome in OUTCOMES)
        lines.append(f"| {inline(name)} | {tally} | {inline(ran_on(members))} |")
    causes = list(by_cause(results).items())
    for message, (first, *others) in causes[:_CAUSES_IN_MARKDOWN]:
        text = "\n".join(filter(None, (printable(message)[:1500], first.facts.get("repeat"))))
        title = inline(first.name) + (f" and {len(others)} more" if others else "")
        lines += ["", f"**{first.outcome}**: {title}", "", *(f"    {line}" for line in text.splitlines())]
    if len(causes) > _CAUSES_IN_MARKDOWN:
        lines += ["", f"{len(causes) - _CAUSES_IN_MARKDOWN} more causes are in junit.xml."]
    return "\n".join(lines) + "\n"


def inline(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~])", r"\\\1", html.escape(" ".join(printable(text).split()), quote=False))
