"""The GitHub Actions workflow."""

import json
from collections.abc import Sequence
from typing import Any

from enginegate.tools.ci.jobs import (
    CACHE,
    OFF_FOR_FORKS,
    OFF_IN_FILE,
    OFF_VARIABLE,
    RECORDINGS,
    REPORTS,
    SMALL_JOB_MINUTES,
    TEST_JOB_MINUTES,
    Batch,
    CiPipeline,
    InlineMapping,
)
from enginegate.tools.container import GPU_LIMITS

PATH = ".github/workflows/enginegate.yml"
NOTES = ("This needs github.com: GitHub Enterprise Server does not support its artifact actions.",)
_CHECKOUT = "actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1"  # 7.0.1
_CACHE = "actions/cache@55cc8345863c7cc4c66a329aec7e433d2d1c52a9"  # 6.1.0
_UPLOAD = "actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a"  # 7.0.1
_DOWNLOAD = "actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c"  # 8.0.1
_TIER = {"pr": "github.event_name != 'schedule'", "nightly": "github.event_name == 'schedule'"}
_NO_FORK = "(github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)"
_OFF_BY_VARIABLE = "the variable ENGINEGATE_GPU is not true. Put gpu_jobs: true in suites/ci.yaml."
_AS_ROOT = "--user root"
"""The runner's folders belong to its own user, so under an image's other user even the checkout fails."""
_SHARD = "${{ matrix.suite }}-${{ matrix.shard }}"
_INPUTS_HASH = "${{ hashFiles('suites/**/*.yaml', 'pyproject.toml', '*.txt', 'ci/*.txt') }}"


def build(pipeline: CiPipeline, check: str) -> dict[str, Any]:
    """The content of the workflow's file. `check` is the command that fails if that file is stale."""
    jobs = {
        "lint": _small_job(pipeline, "lint", ["make lint"]),
        "plan": _small_job(pipeline, "plan", pipeline.plan_commands(check)),
        "test": _small_job(pipeline, "test", ["make test"], TEST_JOB_MINUTES),
        **{batch.name: _shard_jobs(pipeline, batch) for batch in (*pipeline.batches, *pipeline.judging)},
        "report": _report_job(pipeline),
    }
    return {
        "name": "enginegate",
        "on": {
            "pull_request": {},
            "push": {"branches": ("main", "master")},
            "schedule": [{"cron": "17 2 * * *"}],
            "workflow_dispatch": {},
        },
        "permissions": {"contents": "read"},
        "concurrency": {
            "group": "${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}",
            "cancel-in-progress": "${{ github.event_name == 'pull_request' }}",
        },
        "defaults": {"run": {"shell": "bash"}},
        "jobs": jobs,
    }


def _small_job(
    pipeline: CiPipeline, name: str, commands: Sequence[str], minutes: int = SMALL_JOB_MINUTES
) -> dict[str, Any]:
    """A job on the CPU runner that runs no suite."""
    cpu = pipeline.config.cpu
    job: dict[str, Any] = {"name": name}
    if cpu.labels:
        job["if"] = _NO_FORK
    job |= _place(cpu.labels, minutes)
    if cpu.image:
        job["container"] = {"image": cpu.image, "options": _AS_ROOT}
    if variables := pipeline.cpu_variables():
        job["env"] = variables
    job["steps"] = [_checkout(), _run(name, [*cpu.setup, *commands])]
    return job


def _shard_jobs(pipeline: CiPipeline, batch: Batch) -> dict[str, Any]:
    job = {
        "name": batch.name + " ${{ matrix.suite }} ${{ matrix.shard }}/${{ matrix.shards }}",
        "needs": (batch.judges.name,) if batch.judges else ("lint", "plan"),
        "if": _shard_condition(pipeline, batch),
        **_place(batch.labels, batch.minutes),
    }
    if batch.image:
        job["container"] = _container(batch)
    rows = [
        InlineMapping(suite=suite, shard=index + 1, shards=count)
        for suite, count in batch.shards.items()
        for index in range(count)
    ]
    job["strategy"] = {"fail-fast": False, "matrix": {"include": rows}}
    job["steps"] = _shard_steps(pipeline, batch)
    return job


def _shard_condition(pipeline: CiPipeline, batch: Batch) -> str:
    if batch.judges:
        # Without this, one failed shard would leave every recording unjudged.
        return _expression(f"!cancelled() && needs.{batch.judges.name}.result != 'skipped'")
    tier = _TIER[batch.tier]
    if batch.on_gpu:
        return f"{tier} && {_gpus_on(pipeline)}"
    if batch.labels:
        return f"{tier} && {_NO_FORK}"
    return tier


def _gpus_on(pipeline: CiPipeline) -> str:
    """The condition under which the workflow's GPU jobs run, if it has any."""
    if pipeline.config.gpu_jobs is None:
        return f"vars.ENGINEGATE_GPU == 'true' && {_NO_FORK}"
    return _NO_FORK


def _container(batch: Batch) -> dict[str, Any]:
    # Ranks talk through shared memory, of which a container gets 64 MB.
    options = ["--gpus all --shm-size 16g", *GPU_LIMITS] if batch.on_gpu else ["--shm-size 2g"]
    container: dict[str, Any] = {"image": batch.image, "options": " ".join([*options, _AS_ROOT])}
    if folder := batch.runner.host_folder:
        container["volumes"] = (f"{folder}:{folder}",)
    return container


def _shard_steps(pipeline: CiPipeline, batch: Batch) -> list[dict[str, Any]]:
    steps = [_checkout(whole_history=pipeline.follows_changes(batch))]
    if not batch.runner.host_folder:
        steps.append({"uses": _CACHE, "with": {"path": CACHE, "key": f"{batch.name}-{_SHARD}-{_INPUTS_HASH}"}})
    if batch.judges:
        steps.append({"uses": _DOWNLOAD, "with": {"name": _recording_name(batch.judges), "path": RECORDINGS}})
    commands = []
    if batch.image:
        commands.append('git config --global --add safe.directory "$GITHUB_WORKSPACE"')
    commands += pipeline.setup(batch)
    commands.append(pipeline.run_command(batch))
    title = "Judge the shard" if batch.judges else "Run the shard"
    steps.append(_run(title, commands) | {"env": _shard_variables(pipeline, batch)})
    report = (
        f"shard-{batch.judges.runner_name}-{_SHARD}-judged" if batch.judges else f"shard-{batch.runner_name}-{_SHARD}"
    )
    steps.append(_upload(report, REPORTS, days=7))
    if batch.records:
        steps.append(_upload(_recording_name(batch), RECORDINGS, days=7))
    return steps


def _recording_name(batch: Batch) -> str:
    return f"recording-{batch.runner_name}-{_SHARD}"


def _shard_variables(pipeline: CiPipeline, batch: Batch) -> dict[str, str]:
    variables = pipeline.variables(batch)
    variables["SUITE"] = "${{ matrix.suite }}"
    variables["SHARD"] = "${{ matrix.shard }}"
    variables["SHARDS"] = "${{ matrix.shards }}"
    if pipeline.follows_changes(batch):
        variables["SINCE"] = "${{ github.event.pull_request.base.sha }}"
    if batch.on_gpu or batch.judges:
        variables["HF_TOKEN"] = "${{ secrets.HF_TOKEN }}"
    return variables


def _report_job(pipeline: CiPipeline) -> dict[str, Any]:
    job = _small_job(pipeline, "report", pipeline.report_commands())
    checkout, merge = job.pop("steps")
    if pipeline.config.cpu.labels:
        # GitHub counts a skipped check as passed. On a hosted runner, a fork's report finds no shard and fails.
        own = json.dumps(job["runs-on"]).replace("'", "''")
        job["runs-on"] = _expression(f"{_NO_FORK} && fromJSON('{own}') || 'ubuntu-latest'")
    with_gpus = _expected(pipeline, gpus=True)
    without_gpus = _expected(pipeline, gpus=False)
    variables = {
        "ENGINEGATE_EXPECT": _expression(f"{_gpus_on(pipeline)} && {with_gpus} || {without_gpus}"),
        "ENGINEGATE_ANNOTATE": "github",
    }
    if pipeline.gpu_tiers:
        variables[OFF_VARIABLE] = _expression(_why_off(pipeline))
    job["if"] = "always()"
    job["needs"] = tuple(batch.name for batch in (*pipeline.batches, *pipeline.judging))
    job["steps"] = [
        checkout,
        {"uses": _DOWNLOAD, "with": {"pattern": "shard-*", "path": REPORTS, "merge-multiple": True}},
        merge | {"if": "always()", "env": variables},
        _upload("report", "reports", days=30),
    ]
    return job


def _why_off(pipeline: CiPipeline) -> str:
    """An expression that gives the reason why the GPU jobs are off, or an empty text if none is."""
    reason = f"!{_NO_FORK} && '{OFF_FOR_FORKS}'"
    if pipeline.config.gpu_jobs is None:
        reason += f" || vars.ENGINEGATE_GPU != 'true' && '{_OFF_BY_VARIABLE}'"
    elif not pipeline.config.gpu_jobs:
        reason = f"'{OFF_IN_FILE}'"
    if len(pipeline.gpu_tiers) == 1:
        (tier,) = pipeline.gpu_tiers
        reason = f"{_TIER[tier]} && ({reason})"
    return f"{reason} || ''"


def _expected(pipeline: CiPipeline, gpus: bool) -> str:
    """The part of an expression that gives the number of reports in the tier that is running."""
    nightly = pipeline.expected("nightly", gpus)
    pr = pipeline.expected("pr", gpus)
    return f"({_TIER['nightly']} && '{nightly}' || '{pr}')"


def _expression(text: str) -> str:
    return "${{ " + text + " }}"


def _place(labels: Sequence[str], minutes: int) -> dict[str, Any]:
    """Where a job runs, and for how long."""
    if labels:
        return {"runs-on": tuple(dict.fromkeys(("self-hosted", *labels))), "timeout-minutes": minutes}
    return {"runs-on": "ubuntu-latest", "timeout-minutes": minutes}


def _checkout(whole_history: bool = False) -> dict[str, Any]:
    options: dict[str, Any] = {"persist-credentials": False}
    if whole_history:
        options["fetch-depth"] = 0
    return {"uses": _CHECKOUT, "with": options}


def _run(name: str, commands: Sequence[str]) -> dict[str, Any]:
    return {"name": name, "run": "\n".join(commands)}


def _upload(name: str, path: str, days: int) -> dict[str, Any]:
    # A job that is run again replaces its report.
    options = {"name": name, "path": path, "if-no-files-found": "error", "overwrite": True, "retention-days": days}
    return {"if": "always()", "uses": _UPLOAD, "with": options}
