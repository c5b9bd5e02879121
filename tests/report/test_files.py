import json
from pathlib import Path

import junitparser
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from enginegate.report import junit_writer, markdown
from enginegate.report.clean import MAX_FACTS, cleaned
from enginegate.report.files import write_report
from enginegate.report.junit import FACTS_MARK, REPEAT_MARK, read_junit, read_report
from enginegate.report.results import OUTCOMES, Result, counts, problem
from enginegate.report.runs import RunRecord
from enginegate.report.terminal import Terminal
from enginegate.report.text import MAX_TEXT

AWKWARD = (
    "\0",
    "\x1b[31m",
    "\r",
    "\n",
    "\ud800",
    "\U0001fffe",
    "]]>",
    "<&",
    " (2)",
    FACTS_MARK + '{"a":1}',
    REPEAT_MARK,
)
TEXT = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=5), max_size=4).map("".join)
RESULTS = st.builds(
    Result,
    suite=st.sampled_from(("a", "b")) | TEXT,
    classname=st.just("c") | TEXT,
    name=st.sampled_from(("t", "t (2)")) | TEXT,
    outcome=st.sampled_from(OUTCOMES),
    seconds=st.integers(0, 10**7).map(lambda ms: ms / 1000),
    message=TEXT,
    output=TEXT,
    facts=st.fixed_dictionaries({}, optional={"device": TEXT, "repeat": st.just("enginegate run"), "n": st.floats()}),
)


@settings(max_examples=60)
@given(results=st.lists(RESULTS, max_size=5), word=st.text(max_size=5))
@example(results=[Result(suite="s", name=name, outcome="passed") for name in ("t", "t", "t (2)", "t ")], word="\0")
def test_a_report_survives_the_round_trip(tmp_path_factory, results, word):
    out, runs = tmp_path_factory.mktemp("out"), [RunRecord(id="1", command=(word,), shard=(1, 2))]
    write_report(results, out, runs)
    first, back = (out / "junit.xml").read_bytes(), read_report(out / "junit.xml")
    assert back.runs == runs and counts(back.results) == counts(results)
    assert junitparser.JUnitXml.fromfile(str(out / "junit.xml")).tests == len(results)

    by_name = {(result.classname, result.name): result for result in back.results}
    assert len(by_name) == len(results)
    for given_, sent in zip(results, cleaned(results), strict=True):
        got = by_name[sent.classname, sent.name]
        assert (got.suite, got.outcome, got.seconds, got.output) == (
            sent.suite,
            sent.outcome,
            sent.seconds,
            sent.output,
        )
        assert got.facts == json.loads(
            json.dumps(given_.facts, ensure_ascii=False).encode(errors="replace"), parse_constant=str
        )
        assert got.message == ("" if sent.outcome == "passed" else sent.message or sent.outcome)

    write_report(back.results, out, back.runs)
    assert (out / "junit.xml").read_bytes() == first
    summary = json.loads((out / "summary.json").read_text(), parse_constant=pytest.fail)
    assert summary["counts"] == counts(results)


def test_one_case_is_bounded_and_keeps_both_ends(tmp_path):
    log = "start" + "\0x" * 10**6 + "end"
    facts = {"case": "kept", "huge": "x" * 2 * MAX_FACTS}
    write_report([Result(suite=log, name=log, outcome="failed", message=log, output=log, facts=facts)], tmp_path)
    (result,) = read_junit(tmp_path / "junit.xml")
    assert (tmp_path / "junit.xml").stat().st_size < 3 * MAX_TEXT
    assert (result.message[:5], result.output[-3:], result.facts) == ("start", "end", {"case": "kept"})


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ELEMENTS"])
def test_a_large_file_loses_the_output_of_passed_cases_first(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(junit_writer, limit, {"MAX_BYTES": 40_000, "MAX_ELEMENTS": 80}[limit])
    monkeypatch.setattr(junit_writer, "_SAMPLE", 20)
    results = [Result(suite="s", name=str(n), outcome="passed" if n else "failed", output="<" * 500) for n in range(50)]
    assert "holds less output" in write_report(results, tmp_path)
    assert [bool(result.output) for result in read_junit(tmp_path / "junit.xml")] == [True] + [False] * 49
    assert (tmp_path / "junit.xml").stat().st_size < 40_000

    monkeypatch.setattr(junit_writer, limit, 10)
    assert "too large for GitLab" in write_report(results, tmp_path)
    assert counts(read_junit(tmp_path / "junit.xml")) == counts(results)


def test_the_summary_fits_a_merge_request_and_names_red_suites_first(tmp_path):
    results = [Result(suite=f"green {n}", name="t", outcome="passed") for n in range(100)]
    results += [problem("red", "&" * 999, chr(0x1F600 + n) * 9000) for n in range(50)]
    write_report(results, tmp_path)
    text = (tmp_path / "summary.md").read_text()
    assert len(text.encode()) <= markdown.MAX_BYTES
    assert text.index("| red | 0 | 0 | 50 |") < text.index("| 71 more suites | 71 |")


def test_names_and_output_stay_text_in_markdown_and_in_a_job_log(tmp_path, capsys):
    text = "<b>x</b> ![i](a.png) [l](b) | `c` @all #1 www.example.invalid"
    text += "\n```\n# h\r::error::x\n ::group::\n##[error]\x1b[2J"
    facts = {"device": text, "repeat": text, "waiver": text}
    results = [Result(suite=text, name=text, outcome=outcome, message=text, facts=facts) for outcome in OUTCOMES]
    write_report(results, tmp_path)
    blocks = MarkdownIt().enable("table").parse((tmp_path / "summary.md").read_text())
    inline = [child for block in blocks for child in block.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert not any(word in child.content for child in inline for word in ("@all", "#1", "www."))
    kinds = [block.type for block in blocks]
    assert (kinds.count("heading_open"), kinds.count("td_open"), kinds.count("fence")) == (1, 6, 0)

    terminal = Terminal()
    terminal.finished(results[-1])
    terminal.summarise(results, tmp_path)
    said = capsys.readouterr().out
    assert "error::x" in said and "\x1b" not in said and "##[" not in said
    assert not any(line.strip().startswith("::") for line in said.splitlines())


def test_skips_are_summed_by_reason(report):
    reasons = ["needs a GPU", "needs 2 GPUs", "needs 2 GPUs", ""]
    write_report([Result(suite="s", name="t", outcome="skipped", message=why) for why in reasons], Path("a"))
    done = report("a")
    assert done.summary["skipped_because"] == {"needs 2 GPUs": 2, "needs a GPU": 1, "no reason given": 1}
    assert "skipped in 2 checks: needs 2 GPUs" in done.stdout
    assert "- skipped in 2 checks: needs 2 GPUs" in Path("reports/summary.md").read_text()
