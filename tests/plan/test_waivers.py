import itertools
import json
from datetime import date

import pytest

from enginegate.artifacts.sources import shape_of
from enginegate.errors import InputError
from enginegate.plan.machine import described_machine
from enginegate.plan.settings import Settings
from enginegate.plan.suite import suites_folder
from enginegate.run.waivers.file import Waiver, WaiverIndex, names_of, read_waivers
from enginegate.run.waivers.unmatched import unmatched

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


def test_the_tests_that_checks_every_makes_can_be_waived(read, suites):
    folder = suites("smoke: [{model: tiny}]", "from enginegate import checks\nglobals().update(checks.every())")
    waivers = read("demo-tiny-float32\ndemo/test_demo.py::test_ragged_batch\ndemo/test_demo.py::test_gone")
    assert unmatched(waivers, folder, shape_of) == waivers[2:]


def test_every_shipped_waiver_matches_and_says_why():
    folder = suites_folder(None)
    waivers = read_waivers(folder / "waives.txt")
    assert unmatched(waivers, folder, shape_of) == []
    assert all(waiver.reason and waiver.until for waiver in waivers)


@pytest.mark.parametrize(
    "tail",
    [
        "(bug 1, until 31 Mar 2027)",
        "(until March 31st, 2027)",
        "(UNTIL 20270331)",
        "UNTIL 20270331",
        "UNTIL 31-Mar-2027",
        "(expires on 2027-03-31T12:00Z)",
        "(expiry date: 2027.03.31)",
        "(valid through 2027-03-31)",
        "(remove after 31 of March 2027)",
        "(till 2027-03-31, or until 2999-01-01)",
        "(bug 1) # until 2027-03-31",
        "(end date: 2027-03-31)",
        "(temporary, up to 2027-03-31)",
        "(until the fix lands, at most 2027-03-31)",
        "(https://a.invalid/1:until 2027-03-31)",
    ],
)
def test_an_expiry_with_one_reading_is_understood(read, tail):
    assert read(f"a XFAIL {tail}")[0].until == MARCH


@pytest.mark.parametrize(
    "when",
    [
        *("until 2020-01", "until Jan 2020", "until 2020", "until 1/2/20", "until 01/2020", "until the end of March"),
        *("until Q3", "until next week", "expires in 30 days", "until Friday", "deadline 1.2.2020", "until 200101"),
        *("until 2020\u201301\u201301", "until the fix of 2020-01-01", "until 20201301", "until 1 Jan"),
        *("ends 2020-01", "fix by Jan 2020", "until 1 Mai 2020"),
    ],
)
def test_any_other_expiry_is_refused(read, when):
    with pytest.raises(InputError, match=r"waives\.txt:1: .*not a date as YYYY-MM-DD"):
        read(f"a XFAIL (bug 1, {when})")


@pytest.mark.parametrize(
    "reason",
    [
        *("until 1.3 is out", "until bug 5123456 is fixed", "until fixed, filed 2020-01-01", "fine until 2048 tokens"),
        *(
            "broken since 2020-01-01",
            "due to the 2020-01-01 build",
            "until Marlin works",
            "the stream ends in 1-2 tokens",
            "falls through, may hang",
            "accuracy drop after 2020-01-01 upgrade",
            "cert expired 2020-01-01, bug 5",
            "hangs until timeout since 2020-01-01",
            "until Q4_K is supported",
            "until 2nd rank joins",
            "until 512345 is fixed",
            "fix in 2026.1",
            "https://a.invalid/?exp=2020",
        ),
    ],
)
def test_a_reason_may_speak_of_other_numbers_and_days(read, reason):
    assert read(f"a XFAIL ({reason})")[0].until is None


def test_waivers_do_not_make_a_smoke_plan_expand_the_nightly_matrix(cli, suites, monkeypatch):
    axes = {"beams": [*range(1, 21)], "lora": [*range(20)], "max_batch_size": [*range(1, 21)]}
    folder = suites(f"smoke: [{{model: tiny}}]\nmatrices: [{{models: [tiny, moe], axes: {axes}}}]", "def test_a(): ...")
    (folder / "waives.txt").write_text("*-beams21*\ndemo-moe-*-beams20-lora19-max_batch_size20\n*::test_a[*-lora20]")
    made = []
    label = Settings.label
    monkeypatch.setattr(Settings, "label", lambda settings: made.append(settings) or label(settings))
    notes = [line for line in cli("plan", "--suites", folder).stdout.splitlines() if "unmatched" in line]
    assert [note.split()[-1] for note in notes] == ["*-beams21*", "*::test_a[*-lora20]"]
    assert len(made) < 500


def test_the_search_agrees_with_the_whole_nightly_plan(read, suites, cli):
    folder = suites(
        """
        smoke: [{model: moe, kv_cache: fp8, block_reuse: false}]
        matrices:
          - models: [tiny, moe]
            axes: {dtype: [fp16, bf16], attention: [fused, eager], beams: [1, 2, 12], tp: [1, 2, 3]}
            exclude: [{model: moe, beams: 12}]
        rules: [{when: {dtype: bf16}, set: {attention: fused, prefill_chunk: 8}}]
        """,
        "def test_a(engine): ...",
    )
    ids = [row["id"] for row in json.loads(cli("plan", "--suites", folder, "--tier=nightly", "--json").stdout)]
    parts = sorted({part for name in ids for part in name.split("-")} | {"tp3", "FP16", "beams?"})
    patterns = [form.format(*pair) for pair in itertools.permutations(parts, 2) for form in ("*{}-{}", "*-{}*{}*")]
    waivers = read("\n".join([*ids, *patterns]))
    names = [name for case in ids for name in names_of("demo", "test_demo.py", "test_a", case)]
    matching = set(WaiverIndex(waivers).matching(names))
    assert len(ids) < len(matching) < len(waivers)
    assert unmatched(waivers, folder, shape_of) == [waiver for waiver in waivers if waiver not in matching]
