import codecs
import json
from pathlib import Path

import junitparser
import pytest

from enginegate.report import xml_file
from enginegate.report.junit import FACTS_MARK, read_junit
from enginegate.report.results import OUTCOMES


def suite(cases, attributes='name="s"'):
    return f"<testsuite {attributes}>{cases}</testsuite>"


def case(children="", attributes='name="a"'):
    return f"<testcase {attributes}>{children}</testcase>"


PASS, FAIL = case(), case("<failure/>")
# What a producer writes: the exit code, and how many passed, failed, errored and were skipped.
QUIRKS = {
    "a header that claims more": (suite(PASS, 'tests="9" time="2,503.1"'), 0, (1, 0, 0, 0)),
    "nested and empty suites": (
        f"<testsuites>{suite('')}{suite(PASS + suite(suite(PASS)))}</testsuites>",
        0,
        (2, 0, 0, 0),
    ),
    "a case under the root": (f"<testsuites>{FAIL}{suite(PASS)}</testsuites>", 1, (1, 1, 0, 0)),
    "a case in an unknown element": (suite(f"{PASS}<group>{FAIL}</group>"), 1, (1, 1, 0, 0)),
    "a case in a case": (suite(case(FAIL)), 1, (1, 1, 0, 0)),
    "properties on the root": (
        f'<testsuites><properties><property name="a"/></properties>{suite(PASS)}</testsuites>',
        0,
        (1, 0, 0, 0),
    ),
    "no attributes": (suite(case("<failure/>", "") + case("", ""), ""), 1, (1, 1, 0, 0)),
    "several results": (suite(case("<skipped/><failure/><error/>") + case("<skipped/><failure/>")), 1, (0, 1, 1, 0)),
    "several failures": (suite(case("<failure>a</failure><failure>b</failure>")), 1, (0, 1, 0, 0)),
    "a failure and a teardown error": (suite(FAIL + case("<error/>")), 1, (0, 1, 1, 0)),
    "disabled": (suite(case("", 'status="notrun"') + case("", 'status="disabled"')), 3, (0, 0, 0, 2)),
    "gtest's results": (
        suite(case("", 'result="suppressed"') + case("", 'status="run" result="skipped"')),
        3,
        (0, 0, 0, 2),
    ),
    "disabled but failed": (suite(case("<failure/>", 'status="disabled"')), 1, (0, 1, 0, 0)),
    "an expected failure": (suite(PASS + case('<skipped type="pytest.xfail"/>')), 0, (1, 0, 0, 1)),
    "surefire's reruns": (
        suite(case("<flakyFailure/><flakyError/>") + case("<failure/><rerunError/>")),
        1,
        (1, 1, 0, 0),
    ),
    "ctest's missing binary": (suite(case('<skipped message="Unable to find executable"/>')), 1, (0, 0, 1, 0)),
    "ctest's failed fixture": (suite(case('<skipped message="Fixture dependency failed"/>')), 1, (0, 0, 1, 0)),
    "an error on a suite": (suite(PASS + "<error>set-up broke</error>"), 1, (1, 0, 1, 0)),
    "an error on the root": (f"<testsuites><error/>{suite(PASS)}</testsuites>", 1, (1, 0, 1, 0)),
    "a failure in a header alone": (suite("", 'tests="6" failures="1"'), 1, (0, 0, 1, 0)),
    "a failure in the root's header": (f'<testsuites failures="1">{suite(PASS)}</testsuites>', 1, (1, 0, 1, 0)),
    "failures in attributes": (
        suite("".join(case("", a) for a in ('status="failed"', 'status="run" result="FAIL"', 'success="False"'))),
        1,
        (0, 3, 0, 0),
    ),
    "errors in attributes": (suite(case("", 'status="Timed-Out"') + case("", 'result="error"')), 1, (0, 0, 2, 0)),
    "a status that nobody knows": (suite(case("", 'status="purple"')), 1, (0, 0, 1, 0)),
    "skips and passes in attributes": (suite(case("", 'status="SKIPPED"') + case("", 'status="OK"')), 0, (1, 0, 0, 1)),
    "skipped but failed": (suite(case("<skipped/>", 'status="failed"')), 1, (0, 1, 0, 0)),
    "a count on a case": (suite(case("", 'failures="1"') + case("<errors/>", 'failures="0"')), 1, (1, 1, 0, 0)),
    "other elements": (
        suite(case("<Failure/>") + case("<failed/>") + case("<status>FAILED</status>") + case("<rerunFailure/>")),
        1,
        (0, 4, 0, 0),
    ),
    "attributes that are named for an outcome": (
        suite("".join(case("", a) for a in ('passed="0"', 'failure="boom"', 'error="Segfault"', 'failed="no"'))),
        1,
        (1, 2, 1, 0),
    ),
    "attributes that say it never ran": (
        suite(case("", 'skipped="true"') + case("", 'executed="False"')),
        3,
        (0, 0, 0, 2),
    ),
    "a status element with an attribute": (suite(case('<status value="failed"/>')), 1, (0, 1, 0, 0)),
    "a namespace": (suite(case('<failure xmlns="urn:a"/>')), 1, (0, 1, 0, 0)),
    "another name for a header's count": (suite(PASS, 'failed="1"'), 1, (1, 0, 1, 0)),
    "a failed suite": (suite(PASS, 'status="FAILED"'), 1, (1, 0, 1, 0)),
    "cut off": (suite(PASS)[:-5], 1, (0, 0, 1, 0)),
    "an empty file": ("", 1, (0, 0, 1, 0)),
    "another format": ("<coverage/>", 1, (0, 0, 1, 0)),
    "an unknown encoding": ('<?xml version="1.0" encoding="nonesuch"?>' + suite(PASS), 1, (0, 0, 1, 0)),
    "no cases": (suite(""), 3, (0, 0, 0, 0)),
}


@pytest.mark.parametrize(("xml", "code", "tally"), QUIRKS.values(), ids=QUIRKS)
def test_counts_come_from_the_cases(report, xml, code, tally):
    Path("in.xml").write_text(xml)
    done = report("in.xml")
    assert done.returncode == code
    assert done.summary["counts"] == {"tests": sum(tally), **dict(zip(OUTCOMES, tally, strict=True))}
    assert (done.summary["verdict"] == "passed") == (code == 0)
    assert junitparser.JUnitXml.fromfile("reports/junit.xml").tests == sum(tally)


def test_another_programs_file_is_never_taken_for_an_earlier_merge(cli):
    Path("reports").mkdir()
    Path("reports/junit.xml").write_text(suite(FAIL))
    Path("reports/other.xml").write_text(suite(PASS))
    done = cli("report", "reports")
    assert (done.returncode, "may be another program's" in done.stderr) == (2, True)
    assert Path("reports/junit.xml").read_text() == suite(FAIL)


@pytest.fixture
def read(tmp_path):
    def read(xml):
        (tmp_path / "in.xml").write_bytes(xml.encode() if isinstance(xml, str) else xml)
        return read_junit(tmp_path / "in.xml")

    return read


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_encodings(read, mark, encoding):
    xml = f'<?xml version="1.0" encoding="{encoding[:6]}"?>\r\n' + suite(case("", 'name="é 𝒳"'))  # noqa: RUF001
    assert [result.name for result in read(mark + xml.encode(encoding))] == ["é 𝒳"]  # noqa: RUF001


def test_times(read):
    times = {"2,503.1": 2503.1, "1,5": 1.5, "2.5e-05": 2.5e-5, "-50": 0, "NaN": 0, "inf": 0, "": 0, "1e308": 1e9}
    assert [r.seconds for r in read(suite("".join(case("", f'time="{time}"') for time in times)))] == [*times.values()]


def test_the_reason_is_found_wherever_it_was_put(read):
    cases = case('<failure message="why"/>') + case("<error><![CDATA[a <b>]]></error>") + case("<error/>")
    attribute, cdata, bare = read(suite(cases + "<system-out>the suite's log</system-out>"))
    assert (attribute.message, cdata.message, bare.output) == ("why", "a <b>", "the suite's log")


ENTITY = '<!DOCTYPE testsuite [<!ENTITY a "text"><!ENTITY b "&a;&a;">]>' + suite(case("", 'name="&b;"'))


@pytest.mark.parametrize(
    ("xml", "words"),
    [
        (lambda: ENTITY, "has a DOCTYPE"),
        (lambda: ENTITY.encode("utf-16"), "has a DOCTYPE"),
        (lambda: "<!DOCTYPE testsuite>" + suite(PASS), "has a DOCTYPE"),
        (lambda: f"<!--{' ' * 2**20}-->{ENTITY}", "no root element in its first megabyte"),
        (lambda: suite(case("", 'name="&b;"')), "undefined entity"),
        (lambda: "<testsuite>" * 5000 + "</testsuite>" * 5000, "more than 64 levels"),
        (lambda: suite("<a/>" * xml_file.MAX_TAGS), "more than 2,000,000 tags"),
    ],
)
def test_files_past_a_limit_are_errors(read, xml, words):
    (result,) = read(xml())
    assert result.outcome == "errored" and words in result.message


def test_an_oversized_file_is_an_error(tmp_path):
    with (tmp_path / "in.xml").open("wb") as file:
        file.truncate(xml_file.MAX_BYTES + 1)
    assert "larger than 128 MB" in read_junit(tmp_path / "in.xml")[0].message


@pytest.mark.parametrize(
    "facts",
    [
        '{"repeat": 1, "device": [], "emulated": 3, "logs": [1], "findings": [{}], "run": {}, "waiver": [2]}',
        '{"device": "CPU", "outcome": "passed", "started": NaN, "figure": Infinity}',
        '{"deep": ' + "[" * 400 + "]" * 400 + "}",
        "[" * 5000,
    ],
    ids=["wrong types", "not numbers", "deep", "not JSON"],
)
def test_damaged_facts_change_no_verdict(report, facts):
    Path("in.xml").write_text(suite(case(f"<failure/><system-out>{FACTS_MARK}{facts}</system-out>")))
    done = report("in.xml")
    assert (done.returncode, done.summary["cases"][0]["outcome"]) == (1, "failed")
    json.loads(Path("reports/summary.json").read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (suite(case("<failure>\x1b[31mred</failure>")), r"\x1b[31mred"),
        (suite(case("<failure>&#27;[31m&#10;red</failure>")), "&#27;[31m\nred"),
        (suite(case("<failure>caf\xe9</failure>")).encode("latin-1"), r"caf\xe9"),
        ('\n<?xml version="1.0"?>' + suite(case("<failure>why</failure>")), "why"),
        (
            ('<?xml version="1.0" encoding="Shift_JIS"?>' + suite(case("<failure>失敗</failure>"))).encode("sjis"),
            "失敗",
        ),
    ],
    ids=["escape", "its reference", "stray byte", "blank line", "shift-jis"],
)
def test_what_producers_get_wrong_is_read_all_the_same(read, xml, message):
    assert [(result.outcome, result.message) for result in read(xml)] == [("failed", message)]


@pytest.mark.parametrize(
    ("xml", "words"),
    [
        (suite(PASS)[:-5], "may have been cut off"),
        (suite(case("<failure>a & b</failure>")), "is not well-formed XML"),
        (suite(PASS) * 2, "is not well-formed XML: junk after document element"),
        ('<?xml version="1.0" encoding="nonesuch"?>' + suite(PASS), "the encoding nonesuch"),
        ('\n<?xml version="1.0"?>' + ENTITY, "has a DOCTYPE"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_true_cause(read, xml, words):
    (result,) = read(xml)
    assert words in result.message
    assert ("cut off" in result.message) == ("cut off" in words)
