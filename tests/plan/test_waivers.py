from datetime import date

import pytest

from enginegate.artifacts.sources import shape_of
from enginegate.errors import InputError
from enginegate.plan.machine import described_machine
from enginegate.plan.suite import suites_folder
from enginegate.run.waivers.applying import unmatched
from enginegate.run.waivers.file import Waiver, WaiverIndex, names_of, read_waivers

MARCH = date(2027, 3, 31)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "waives.txt").write_bytes(text.encode(encoding))
        return read_waivers(tmp_path / "waives.txt")

    return read


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("a", {}),
        ("a SKIP # (why)", {"marker": "SKIP"}),
        ("a\tskip(why (not))  # so", {"marker": "SKIP", "reason": "why (not)"}),
        ("a (https://example.org/1#c2)", {"reason": "https://example.org/1#c2"}),
        ("a (was SKIP once)", {"reason": "was SKIP once"}),
        ("a UNSTABLE (why) UNTIL 2027-03-31", {"marker": "UNSTABLE", "reason": "why", "until": MARCH}),
        ("a XFAIL expires: 2027/3/31", {"until": MARCH}),
        ("a until 2027-03-31 # so", {"until": MARCH}),
        ("a (bug, until 2027-03-31)", {"reason": "bug, until 2027-03-31", "until": MARCH}),
        ("a TIMEOUT (90)", {"marker": "TIMEOUT", "reason": "90", "seconds": 5400}),
        ("full:B200_PCIe/a/b.py::c[d e:1]", {"platform": "B200_PCIe", "pattern": "a/b.py::c[d e:1]"}),
        ('a -m "not (b or c)"  SKIP (d)', {"pattern": 'a -m "not (b or c)"', "marker": "SKIP", "reason": "d"}),
    ],
)
def test_each_form_of_line(read, line, fields):
    expected = [Waiver(**{"line": 3, "pattern": "a"} | fields)]
    assert read(f"# version: 1\n\n{line}") == read(f"Version: 1\r\n \r\n {line}\t\r\n", "utf-16") == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a SKPI (why)", "Did you mean 'skip'"),
        ("a SKIP because", "A reason needs parentheses"),
        ("a SKIP (why", "A reason needs parentheses"),
        ("a SKIP XFAIL", "cannot read"),
        ("a;SKIP;(why)", "put a space"),
        ("a XFAIL UNTIL 01/02/2027", "not a date as YYYY-MM-DD"),
        ("a XFAIL (until 2027-02-30)", "not a date"),
        ("a TIMEOUT", "minutes in parentheses"),
        ("SKIP (why)", "names no check"),
        ("full:H100 SKIP", "a platform and a slash"),
        ("% if x:", "Mako"),
        ("# version: 2", "reads format version 1, not 2"),
        ("a" * 2001, "past the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(InputError, match=f"waives.txt:2: .*{message}"):
        read(f"fine\n{line}\n")


def test_what_a_pattern_matches(read):
    hits = [
        "demo/test_a.py::test_b[demo-m-float16-long]",
        "demo/test_a.py::test_b[demo-m-float16]",
        "demo/test_a.py::test_b",
        "demo/test_a.py",
        "demo",
        "test_b[demo-m-float16]",
        "Demo-M-FP16",
        "demo-?-*",
        "*::test_b[*-long]",
    ]
    misses = ["demo-m", "demo-m-float16-tp2", "demo/test_a.py::test_", "*test_[ab]*", "other/test_a.py::test_b", "dem"]
    names = names_of("demo", "test_a.py", "test_b[demo-m-float16-long]", "demo-m-float16")
    assert [waiver.pattern for waiver in WaiverIndex(read("\n".join(hits + misses))).matching(names)] == hits


def test_platforms_and_the_last_day(read):
    waivers = read("\n".join(f"full:{name}/a" for name in ("H200", "GH200", "sm90", "torch", "trtllm_h200", "cpu")))

    def holding(backend, machine):
        return [waiver.platform for waiver in waivers if waiver.holds_on(backend, described_machine(machine))]

    assert holding("trtllm", "2xH200") == ["H200", "sm90", "trtllm_h200"]
    assert holding("torch", "cpu") == ["torch", "cpu"]
    (dated,) = read("a UNTIL 2027-03-31")
    assert (dated.expired(MARCH), dated.expired(date(2027, 4, 1))) == (False, True)


def test_unmatched_is_judged_against_every_backends_nightly_plan(read, suites):
    folder = suites(
        "matrices: [{models: tiny, axes: {tp: [1, 2, 3, auto]}, tier: nightly, backends: trtllm}]",
        "import absent\ndef test_a(engine): ...\n@pytest.mark.parametrize('n', [1])\ndef test_b(engine, n): ...",
    )
    known = ["*-tp2", "*-tp_auto", "demo/test_demo.py::test_a[demo-tiny-float32]", "test_b[demo-tiny-float32-tp2-1]"]
    stale = ["*-tp3", "demo-moe-*", "demo/test_demo.py::test_c", "test_a[demo-tiny-float32-tp4]", "gone/*"]
    assert [waiver.pattern for waiver in unmatched(read("\n".join(known + stale)), folder, shape_of)] == stale


def test_every_shipped_waiver_matches_and_says_why():
    folder = suites_folder(None)
    waivers = read_waivers(folder / "waives.txt")
    assert unmatched(waivers, folder, shape_of) == []
    assert all(waiver.reason and waiver.until for waiver in waivers)
