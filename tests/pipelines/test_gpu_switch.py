"""A pipeline whose GPU jobs were off says so, whatever switched them off."""

import itertools
import json
import runpy
import shutil
from pathlib import Path

import pytest
import yaml

from enginegate.report import junit_writer
from enginegate.report.files import write_report
from enginegate.report.junit import read_junit
from enginegate.report.results import Result
from enginegate.report.untested import without_phrase
from enginegate.tools.ci.files import write_pipelines

evaluate = runpy.run_path(str(Path(__file__).with_name("conditions.py")))["evaluate"]
RELEASED = Path(__file__).parents[1] / "promises/3931daf"
OFF = "ENGINEGATE_GPU_JOBS_OFF"
GPUS = [{"machine": "1xH100", "backend": "torch", "name": "gpu"}]
MERGE_REQUEST = {"$CI_PIPELINE_SOURCE": "merge_request_event", "$CI_MERGE_REQUEST_ID": "9"}
MERGE_REQUEST |= {"$CI_MERGE_REQUEST_PROJECT_ID": "1", "github.event_name": "pull_request", "github.repository": "us"}
EVENTS = {
    "push": {"$CI_PIPELINE_SOURCE": "push", "github.event_name": "push"},
    "schedule": {"$CI_PIPELINE_SOURCE": "schedule", "github.event_name": "schedule"},
    "branch": MERGE_REQUEST
    | {"$CI_MERGE_REQUEST_SOURCE_PROJECT_ID": "1", "github.event.pull_request.head.repo.full_name": "us"},
    "fork": MERGE_REQUEST
    | {"$CI_MERGE_REQUEST_SOURCE_PROJECT_ID": "2", "github.event.pull_request.head.repo.full_name": "them"},
}


def outcomes(repository, runners, variables=("true", "false", None)):
    """For each event, value of the variable and platform: whether GPU jobs run, and the report job's variables."""
    repository.write({"suites/ci.yaml": json.dumps(runners)})
    gitlab, github = (yaml.safe_load(path.read_text()) for path in write_pipelines(repository.root))
    for event, variable in itertools.product(EVENTS, variables):
        context = EVENTS[event] | ({"$ENGINEGATE_GPU": variable, "vars.ENGINEGATE_GPU": variable} if variable else {})
        ran = any(evaluate(job["rules"][0]["if"], context) for name, job in gitlab.items() if name.endswith("-gpu"))
        rule = next(rule for rule in gitlab["report"]["rules"] if evaluate(rule["if"], context))
        yield event, variable, ran, rule["variables"]
        ran = any(evaluate(job["if"], context) for name, job in github["jobs"].items() if name.endswith("-gpu"))
        given = github["jobs"]["report"]["steps"][2]["env"]
        yield event, variable, ran, {name: evaluate(text, context) for name, text in given.items() if "${{" in text}


@pytest.mark.parametrize("switch", [None, True, False])
def test_the_report_job_is_told_why_exactly_when_no_gpu_job_runs(repository, switch):
    runners = {"gpus": GPUS} | ({} if switch is None else {"gpu_jobs": switch})
    for event, variable, ran, told in outcomes(repository, runners):
        is_on = variable == "true" if switch is None else switch
        assert ran == (is_on and event != "fork"), (event, variable)
        assert (told["ENGINEGATE_EXPECT"], bool(told.get(OFF))) == (("2", False) if ran else ("1", True))
        if not ran:
            why = "gpu_jobs: false" if switch is False else "fork" if event == "fork" else "ENGINEGATE_GPU"
            assert why in told[OFF], (event, variable)


def test_a_tier_with_no_gpu_job_has_none_that_is_off(repository):
    assert not any(told.get(OFF) for *_, told in outcomes(repository, {"gpus": []}))
    matrices = "[{models: tiny, tier: nightly, needs: {gpus: 1}}, {models: moe, backends: tensorrt}]"
    repository.write({"suites/demo/suite.yaml": f"matrices: {matrices}"})
    runners = {"cpu": {"backend": "tensorrt"}, "gpus": GPUS}
    assert {event for event, _, _, told in outcomes(repository, runners, [None]) if told.get(OFF)} == {"schedule"}


def test_the_merged_report_says_so_once_also_when_it_is_merged_again(cli, monkeypatch):
    write_report([Result(suite="demo", name="test", outcome="passed")], Path("job"))
    monkeypatch.setenv(OFF, "the variable is not set.")
    done = cli("report", "job", "--out", "first", "--annotate", "github")
    assert done.returncode == 0
    assert "::warning title=enginegate::The GPU jobs were off: the variable is not set." in done.stdout
    cli("report", "first", "--out", "second")
    monkeypatch.setenv(OFF, "")
    # So large a report that it keeps the fewest facts.
    monkeypatch.setattr(junit_writer, "MAX_BYTES", 1)
    cli("report", "first", "second", "--out", "third")
    for folder in ("first", "second", "third"):
        results = read_junit(Path(folder, "junit.xml"))
        assert without_phrase(results) == " without the GPU jobs"
        assert [result.outcome for result in results].count("skipped") == 1
    cli("report", "job", "--out", "first")
    assert without_phrase(read_junit(Path("first/junit.xml"))) == ""


@pytest.mark.parametrize("platform", ["gitlab", "github"])
def test_the_first_releases_file_passes_its_plan_job_while_its_jobs_are_right(cli, tmp_path, platform):
    shutil.copytree(RELEASED / "repository", tmp_path, dirs_exist_ok=True)
    Path("ci").mkdir()
    Path("ci/constraints.txt").touch()  # the release wrote one, which was not kept
    models = Path("suites/models.yaml")
    models.write_text(models.read_text().replace("/project", str(RELEASED.parent / "project")))
    done = cli("ci", platform, "--check")
    assert (done.returncode, "An earlier release wrote it" in done.stdout) == (0, True), done.stdout
    shutil.rmtree("suites/lora")
    assert cli("ci", platform, "--check").returncode == 1
