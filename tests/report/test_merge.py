import subprocess
import sys
from pathlib import Path

import pytest

from enginegate.plan.machine import Gpu, Machine
from enginegate.report import merge
from enginegate.report.junit import read_report
from enginegate.report.runs import start_run

FOREIGN = '<testsuite name="s"><testcase name="a"/></testsuite>'


def test_merging_twice_counts_once_and_keeps_names_apart(report):
    for name in ("a", "b"):
        Path("reports", name).mkdir(parents=True)
        Path("reports", name, "junit.xml").write_text(FOREIGN)
    assert report("reports").returncode == 0
    assert [case["name"] for case in report("reports").summary["cases"]] == ["a", "a (2)"]


def test_a_missing_report_is_never_a_pass(cli):
    Path("lost").mkdir()
    Path("in.xml").write_text(FOREIGN)
    assert cli("report", "in.xml", "lost").returncode == 1
    assert cli("report", "lost").returncode == 3
    Path("lost/junit.xml").write_text("<testsuites/>")
    assert cli("report", "in.xml", "lost").returncode == 1
    assert cli("report", "in.xml", "nowhere").returncode == 2


def test_a_lost_shard_is_an_error_until_it_turns_up(report, job):
    job("1", shard=(1, 3))
    job("2", shard=(2, 3), checks=0)
    job("3", shard=(3, 3))
    for done in (report("1", "3", out="partial"), report("partial", out="again")):
        assert done.returncode == 1
        assert [error.partition(".")[0] for error in done.errors] == [
            "no report from shard 2/3 of fp8 (pr tier, torch backend)"
        ]
    done = report("again", "2")
    assert (done.returncode, done.summary["counts"]["tests"], len(done.summary["runs"])) == (0, 2, 3)


def test_real_shards_are_reconciled_even_if_one_has_no_case(cli, report, suites):
    folder = suites("smoke: [{model: tiny}]", "def test_planned(case): assert case.id")
    for index in (1, 2):
        cli("run", "--suites", folder, "--backend", "torch", "--shard", f"{index}/2", "--out", f"jobs/{index}")
    done = report("jobs", "--expect", 2)
    assert (done.returncode, done.summary["counts"]["passed"]) == (0, 1)
    assert [run["command"][-3] for run in done.summary["runs"]] == ["1/2", "2/2"]
    assert "shard 2/2 of every suite (smoke tier, torch backend)" in report("jobs/1").errors[0]


@pytest.mark.parametrize(
    "other", [{"suites": ("lora",)}, {"tier": "smoke"}, {"backend": "trtllm"}, {"keyword": "fp8"}, {"shard": (2, 3)}]
)
def test_a_shard_of_another_plan_is_no_substitute(report, job, other):
    job("1", shard=(1, 2))
    job("2", **{"shard": (2, 2)} | other)
    assert len(report("1", "2").errors) == 2


def test_shards_of_two_commits_are_an_error(report, job):
    for number, commit in enumerate(("abc", None, "def"), 1):
        job(f"jobs/{number}", shard=(number, 3), commit=commit)
    (error,) = report("jobs").errors
    assert "different commits: abc, def" in error


def test_expect_counts_runs_and_other_producers_files(report, job):
    job("reports/a")
    job("reports/b")
    Path("reports/gtest.xml").write_text(FOREIGN)
    assert report("reports", "--expect", 3).returncode == 0
    Path("reports/b/junit.xml").unlink()
    assert "only 2 of the 3 reports" in report("reports", "--expect", 3).errors[0]


def test_expect_leaves_a_red_report_when_no_job_left_anything(report, job):
    assert report("nowhere", "--expect", 1).returncode == 1
    job("a")
    job("b")
    assert report("a", "b").returncode == 0
    assert report("reports", "--expect", 2).returncode == 1, "the last merge stood in for the jobs"


def test_a_run_counts_once_but_a_failure_is_never_dropped(report, job):
    job("a")
    job("b")
    report("a", "b", out="both")
    assert report("both", "a", "b").summary["counts"]["tests"] == 2
    Path("edited.xml").write_text(Path("a/junit.xml").read_text().replace("</testcase>", "<failure/></testcase>"))
    assert report("a", "edited.xml").returncode == 1


def test_logs_are_found_from_the_merged_report(report, job):
    job("my jobs/a", facts={"logs": ["logs/1.log"]})
    report("my jobs", out="once")
    assert report("once", out=".").summary["cases"][0]["logs"] == ["my jobs/a/logs/1.log"]


def test_a_fact_of_a_later_release_survives_merges(report, job):
    job("a", facts={"a_later_fact": {"values": [1, None]}})
    report("a", out="once")
    assert report("once").summary["cases"][0]["a_later_fact"] == {"values": [1, None]}


@pytest.mark.parametrize("plot", ["divergence", "by_layer"])
def test_a_large_merge_keeps_only_the_first_plots_of_passed_checks(report, job, monkeypatch, plot):
    monkeypatch.setattr(merge, "MAX_PLOTS", 2)
    job("a", checks=3, facts={plot: {}})
    assert [plot in case for case in report("a").summary["cases"]] == [True, True, False]


def test_the_run_record_describes_this_run_and_survives_merges(report, job, monkeypatch):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    monkeypatch.setenv("ENGINEGATE_IMAGE", "example.invalid/gate:1")
    monkeypatch.setenv("NVIDIA_BUILD_ID", "42")
    machine = Machine((Gpu("GPU-1", "H100", 85.02, 90),), "580.1", (13, 0))
    run = start_run(["enginegate", "run"], machine, suites=["b", "a"]).finished()
    assert run.commit == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (run.image, run.ngc["NVIDIA_BUILD_ID"], run.cuda) == ("example.invalid/gate:1", "42", "13.0")
    assert (run.packages["pytest"], run.suites) == (pytest.__version__, ("a", "b"))
    assert sys.version.startswith(run.python) and run.started <= run.ended

    written = job("a", **run.model_dump(), a_later_field=1)
    report("a", out="once")
    done = report("once")
    assert read_report(Path("reports/junit.xml")).runs == [written]
    assert done.summary["runs"][0]["a_later_field"] == 1
    assert done.summary["cases"][0]["run"] == run.id


def test_a_later_version_of_the_record_is_an_error(report, job):
    job("a")
    file = Path("a/junit.xml")
    file.write_text(file.read_text().replace("version&quot;: 1", "version&quot;: 2"))
    assert "upgrade enginegate" in report("a").errors[0]
