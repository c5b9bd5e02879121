"""The GitLab pipeline, .gitlab-ci.yml."""

from typing import Any

from enginegate.plan.schema import Tier
from enginegate.tools.ci.jobs import (
    CACHE,
    OFF_FOR_FORKS,
    OFF_IN_FILE,
    OFF_VARIABLE,
    RECORDINGS,
    REPORTS,
    SMALL_JOB_MINUTES,
    TEST_JOB_MINUTES,
    TIERS,
    Batch,
    CiPipeline,
    InlineMapping,
)

PATH = ".gitlab-ci.yml"
NOTES = ("An HF_TOKEN among the project's variables reaches every job, or if it is protected, no merge request.",)
_IMAGE = "python:3.12"
_TIER = {"pr": '$CI_PIPELINE_SOURCE != "schedule"', "nightly": '$CI_PIPELINE_SOURCE == "schedule"'}
_NO_FORK = "($CI_MERGE_REQUEST_ID == null || $CI_MERGE_REQUEST_SOURCE_PROJECT_ID == $CI_MERGE_REQUEST_PROJECT_ID)"
_FORK = "$CI_MERGE_REQUEST_ID && $CI_MERGE_REQUEST_SOURCE_PROJECT_ID != $CI_MERGE_REQUEST_PROJECT_ID"
_OFF_BY_VARIABLE = (
    "ENGINEGATE_GPU is not true in this pipeline. If the variable is protected, merge requests do not get it. "
    "Put gpu_jobs: true in suites/ci.yaml."
)
_MERGE_REQUEST = '$CI_PIPELINE_SOURCE == "merge_request_event"'
_SCHEDULE_OR_BUTTON = '$CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"'
_DEFAULT_BRANCH = "$CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH"


def build(pipeline: CiPipeline, check: str) -> dict[str, Any]:
    """The content of the file. `check` is the command that fails if that file is stale."""
    cpu = pipeline.config.cpu
    return {
        "workflow": {"rules": _start_rules(pipeline)},
        "stages": ("lint", "plan", "suites", *(["judge"] if pipeline.judging else []), "report"),
        "default": {"interruptible": True, "retry": {"max": 1, "when": "runner_system_failure"}},
        ".cpu": _place(cpu.image, list(cpu.labels), SMALL_JOB_MINUTES) | {"variables": pipeline.cpu_variables()},
        "lint": _small_job(pipeline, "lint", ["make lint"]),
        "plan": _small_job(pipeline, "plan", pipeline.plan_commands(check)),
        "test": _small_job(pipeline, "suites", ["make test"]) | {"timeout": f"{TEST_JOB_MINUTES} minutes"},
        **{batch.name: _shard_jobs(pipeline, batch) for batch in (*pipeline.batches, *pipeline.judging)},
        "report": _report_job(pipeline),
    }


def _start_rules(pipeline: CiPipeline) -> list[dict[str, str]]:
    merge_request = _MERGE_REQUEST
    # Every job but those on GPUs runs on the CPU runner, so a self-hosted one must refuse the whole pipeline.
    if pipeline.config.cpu.labels:
        merge_request += f" && {_NO_FORK}"
    return [{"if": merge_request}, {"if": _SCHEDULE_OR_BUTTON}, {"if": _DEFAULT_BRANCH}]


def _small_job(pipeline: CiPipeline, stage: str, commands: list[str]) -> dict[str, Any]:
    """A job on the CPU runner that runs no suite."""
    return {"stage": stage, "extends": ".cpu", "script": [*pipeline.config.cpu.setup, *commands]}


def _shard_jobs(pipeline: CiPipeline, batch: Batch) -> dict[str, Any]:
    variables = pipeline.variables(batch)
    script = pipeline.setup(batch)
    if pipeline.follows_changes(batch):
        variables["GIT_DEPTH"] = "0"
        script.append('SINCE="${CI_MERGE_REQUEST_DIFF_BASE_SHA:-}"')
    script.append(pipeline.run_command(batch))
    matrix = [
        InlineMapping(SUITE=suite, SHARD=[str(index + 1) for index in range(count)], SHARDS=str(count))
        for suite, count in batch.shards.items()
    ]
    with_gpus = batch.on_gpu or batch.judges
    rule = {"if": _with_gpus(pipeline, batch.tier) if with_gpus else _TIER[batch.tier]}
    job: dict[str, Any] = {
        "stage": "judge" if batch.judges else "suites",
        **_place(batch.image, batch.labels, batch.minutes),
        "rules": [rule],
        "parallel": {"matrix": matrix},
        "variables": variables,
    }
    if not batch.runner.host_folder:
        key = {"prefix": f"{batch.name}-$SUITE-$SHARD", "files": ("suites/models.yaml", "pyproject.toml")}
        job["cache"] = {"key": key, "paths": (CACHE,), "when": "always"}
    job["script"] = script
    job["artifacts"] = _artifacts(REPORTS, "7 days")
    if batch.records:
        job["artifacts"]["paths"] += (RECORDINGS,)
    if batch.judges:
        rule["when"] = "always"  # or one failed job of the stage before would leave every recording unjudged
        job["dependencies"] = (batch.judges.name,)
        job["artifacts"]["paths"] = (batch.out,)
    return job


def _report_job(pipeline: CiPipeline) -> dict[str, Any]:
    job = _small_job(pipeline, "report", pipeline.report_commands())
    job["rules"] = [rule for tier in TIERS for rule in _report_rules(pipeline, tier)]
    # Only this job publishes JUnit, or each check would show twice.
    job["artifacts"] = _artifacts("reports", "30 days") | {"reports": {"junit": "reports/junit.xml"}}
    return job


def _report_rules(pipeline: CiPipeline, tier: Tier) -> list[dict[str, Any]]:
    """The first that matches tells the report job how many reports to expect, and why the GPU jobs are off."""

    def rule(condition: str, gpus: bool, why_off: str = "") -> dict[str, Any]:
        variables = {"ENGINEGATE_EXPECT": str(pipeline.expected(tier, gpus))}
        if why_off and tier in pipeline.gpu_tiers:
            variables[OFF_VARIABLE] = why_off
        return {"if": condition, "when": "always", "variables": variables}

    switch = pipeline.config.gpu_jobs
    if switch is False:
        return [rule(_TIER[tier], gpus=False, why_off=OFF_IN_FILE)]
    rules = [rule(_with_gpus(pipeline, tier), gpus=True)]
    if switch:
        return [*rules, rule(_TIER[tier], gpus=False, why_off=OFF_FOR_FORKS)]
    if tier == "pr" and tier in pipeline.gpu_tiers:
        rules.append(rule(_FORK, gpus=False, why_off=OFF_FOR_FORKS))
    return [*rules, rule(_TIER[tier], gpus=False, why_off=_OFF_BY_VARIABLE)]


def _with_gpus(pipeline: CiPipeline, tier: Tier) -> str:
    """The condition for a pipeline of this tier whose GPU jobs run."""
    if pipeline.config.gpu_jobs:
        return f"{_TIER[tier]} && {_NO_FORK}"
    return f'{_TIER[tier]} && $ENGINEGATE_GPU == "true" && {_NO_FORK}'


def _place(image: str | None, tags: list[str], minutes: int) -> dict[str, Any]:
    """Where a job runs, and for how long."""
    place: dict[str, Any] = {"image": image or _IMAGE}
    if tags:
        place["tags"] = tuple(tags)
    place["timeout"] = f"{minutes} minutes"
    return place


def _artifacts(path: str, kept: str) -> dict[str, Any]:
    return {"when": "always", "paths": (path,), "expire_in": kept}
