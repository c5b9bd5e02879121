import json
from pathlib import Path

import junitparser
import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginegate.report.files import write_report
from enginegate.report.junit import read_junit
from enginegate.report.model import OUTCOMES, Result


def suite(cases, attributes='name="s"'):
    return f"<testsuite {attributes}>{cases}</testsuite>"


PASS = '<testcase name="a" time="1,200.5"/>'


@pytest.mark.parametrize(
    ("xml", "code", "tally"),
    [
        (suite(PASS, 'tests="9" time="2,503.1"'), 0, (1, 0, 0, 0)),
        (f"<testsuites>{suite(PASS + suite(PASS))}</testsuites>", 0, (2, 0, 0, 0)),
        (suite("<testcase><failure/></testcase>" + PASS), 1, (1, 1, 0, 0)),
        (suite("<testcase><skipped/><failure/><error/></testcase>"), 1, (0, 0, 1, 0)),
        (suite('<testcase status="notrun"/><testcase><skipped/></testcase>'), 3, (0, 0, 0, 2)),
        (suite('<testcase><skipped message="Unable to find executable"/></testcase>'), 1, (0, 0, 1, 0)),
        (suite(PASS + "<error>set-up broke</error>"), 1, (1, 0, 1, 0)),
        (suite("", 'tests="6" failures="1"'), 1, (0, 0, 1, 0)),
        (suite(PASS, 'tests="5" failures="3"'), 1, (1, 0, 1, 0)),
        (suite(PASS)[:-5], 1, (0, 0, 1, 0)),
        (suite(""), 3, (0, 0, 0, 0)),
    ],
)
def test_counts_come_from_the_cases(cli, xml, code, tally):
    Path("in.xml").write_text(xml)
    assert cli("report", "in.xml").returncode == code
    summary = json.loads(Path("reports/summary.json").read_text())
    assert summary["counts"] == {"tests": sum(tally), **dict(zip(OUTCOMES, tally, strict=True))}
    assert (summary["verdict"] == "passed") == (code == 0)
    assert junitparser.JUnitXml.fromfile("reports/junit.xml").tests == sum(tally)


def test_merging_twice_counts_once_and_keeps_names_apart(cli):
    for name in ("a", "b"):
        Path("reports", name).mkdir(parents=True)
        Path("reports", name, "junit.xml").write_text(suite(PASS))
    assert [cli("report", "reports").returncode for _ in range(2)] == [0, 0]
    assert [result.name for result in read_junit(Path("reports/junit.xml"))] == ["a", "a (2)"]


def test_a_missing_report_is_never_a_pass(cli):
    Path("lost").mkdir()
    Path("in.xml").write_text(suite(PASS))
    assert cli("report", "in.xml", "lost").returncode == 1
    assert cli("report", "lost").returncode == 3
    Path("lost/junit.xml").write_text("<testsuites/>")
    assert cli("report", "in.xml", "lost").returncode == 1
    assert cli("report", "in.xml", "nowhere").returncode == 2


@given(outcome=st.sampled_from(OUTCOMES), text=st.text(min_size=1))
def test_any_text_survives_as_valid_xml_with_its_facts(tmp_path_factory, outcome, text):
    out = tmp_path_factory.mktemp("out")
    facts = {"backend": "torch", "device": text, "repeat": "enginegate run"}
    write_report([Result(suite="s", name=text, outcome=outcome, message=text, output=text, facts=facts)], out)
    (result,) = read_junit(out / "junit.xml")
    assert (result.outcome, result.facts) == (outcome, facts)
