""".gitlab-ci.yml"""

from typing import Any

from enginegate.run.select.runners import Runner
from enginegate.tools.ci.jobs import CACHE, REPORTS, SMALL_JOB_MINUTES, TIERS, Batch, CiPipeline, InlineMapping

PATH = ".gitlab-ci.yml"
_IMAGE = "python:3.12"
_TIER = {"pr": '$CI_PIPELINE_SOURCE != "schedule"', "nightly": '$CI_PIPELINE_SOURCE == "schedule"'}
_NO_FORK = "($CI_MERGE_REQUEST_ID == null || $CI_MERGE_REQUEST_SOURCE_PROJECT_ID == $CI_MERGE_REQUEST_PROJECT_ID)"
_GPUS_ON = f'$ENGINEGATE_GPU == "true" && {_NO_FORK}'
_STARTS = (
    '$CI_PIPELINE_SOURCE == "merge_request_event"',
    '$CI_PIPELINE_SOURCE == "schedule" || $CI_PIPELINE_SOURCE == "web"',
    "$CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH",
)


def build(pipeline: CiPipeline, check: str) -> dict[str, Any]:
    cpu = pipeline.config.cpu
    # Every job but those on GPUs runs on the CPU runner, so a self-hosted one must refuse the whole pipeline.
    starts = [{"if": f"{_STARTS[0]} && {_NO_FORK}" if cpu.labels else _STARTS[0]}, *({"if": s} for s in _STARTS[1:])]

    def small(stage: str, *script: str) -> dict[str, Any]:
        return {"stage": stage, "extends": ".cpu", "script": [*cpu.setup, *script]}

    report = small("report", *pipeline.report_commands()) | {
        "rules": [
            {
                "if": f"{_TIER[tier]} && {_GPUS_ON}" if gpus else _TIER[tier],
                "when": "always",
                "variables": {"ENGINEGATE_EXPECT": str(pipeline.expected(tier, gpus))},
            }
            for tier in TIERS
            for gpus in (True, False)
        ],
        # Only this job publishes JUnit, or each check would show twice.
        "artifacts": _artifacts("reports", "30 days") | {"reports": {"junit": "reports/junit.xml"}},
    }
    return {
        "workflow": {"rules": starts},
        "stages": ("lint", "plan", "suites", "report"),
        "default": {"interruptible": True, "retry": {"max": 1, "when": "runner_system_failure"}},
        ".cpu": _place(cpu.image, list(cpu.labels), SMALL_JOB_MINUTES) | {"variables": pipeline.cpu_variables()},
        "lint": small("lint", "make lint"),
        "plan": small("plan", *pipeline.plan_commands(check)),
        "test": small("suites", "make test") | {"timeout": "60 minutes"},
        **{batch.name: _shards(pipeline, batch) for batch in pipeline.batches},
        "report": report,
    }


def _shards(pipeline: CiPipeline, batch: Batch) -> dict[str, Any]:
    variables = pipeline.variables(batch)
    if pipeline.follows_changes(batch):
        variables |= {"GIT_DEPTH": "0"}
    base = ['SINCE="${CI_MERGE_REQUEST_DIFF_BASE_SHA:-}"'] * pipeline.follows_changes(batch)
    matrix = [
        InlineMapping(SUITE=suite, SHARD=[str(index + 1) for index in range(count)], SHARDS=str(count))
        for suite, count in batch.shards.items()
    ]
    return {
        "stage": "suites",
        **_place(batch.image, batch.labels, batch.minutes),
        "rules": [{"if": f"{_TIER[batch.tier]} && {_GPUS_ON}" if batch.on_gpu else _TIER[batch.tier]}],
        "parallel": {"matrix": matrix},
        "variables": variables,
        **_cache(batch.runner, batch.name),
        "script": [*pipeline.setup(batch), *base, pipeline.run_command(batch)],
        "artifacts": _artifacts(REPORTS, "7 days"),
    }


def _place(image: str | None, tags: list[str], minutes: int) -> dict[str, Any]:
    return {"image": image or _IMAGE, **({"tags": tuple(tags)} if tags else {}), "timeout": f"{minutes} minutes"}


def _cache(runner: Runner, name: str) -> dict[str, Any]:
    key = {"prefix": f"{name}-$SUITE-$SHARD", "files": ("suites/models.yaml", "pyproject.toml")}
    return {} if runner.host_folder else {"cache": {"key": key, "paths": (CACHE,), "when": "always"}}


def _artifacts(path: str, kept: str) -> dict[str, Any]:
    return {"when": "always", "paths": (path,), "expire_in": kept}
