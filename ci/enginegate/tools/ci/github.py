"""The GitHub Actions workflow."""

import json
from collections.abc import Sequence
from typing import Any

from enginegate.tools.ci.jobs import CACHE, REPORTS, SMALL_JOB_MINUTES, Batch, CiPipeline, InlineMapping

PATH = ".github/workflows/enginegate.yml"
_CHECKOUT = "actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1"  # 7.0.1
_CACHE = "actions/cache@55cc8345863c7cc4c66a329aec7e433d2d1c52a9"  # 6.1.0
_UPLOAD = "actions/upload-artifact@043fb46d1a93c77aae656e7c1c64a875d1fc6a0a"  # 7.0.1
_DOWNLOAD = "actions/download-artifact@3e5f45b2cfb9172054b4087a40e8e0b5a5461e7c"  # 8.0.1
_TIER = {"pr": "github.event_name != 'schedule'", "nightly": "github.event_name == 'schedule'"}
_NO_FORK = "(github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)"
_GPUS_ON = f"vars.ENGINEGATE_GPU == 'true' && {_NO_FORK}"
_SHARD = "${{ matrix.suite }}-${{ matrix.shard }}"


def build(pipeline: CiPipeline, check: str) -> dict[str, Any]:
    cpu, variables = pipeline.config.cpu, pipeline.cpu_variables()

    def small(name: str, *commands: str, minutes: int = SMALL_JOB_MINUTES) -> dict[str, Any]:
        return {
            "name": name,
            **({"if": _NO_FORK} if cpu.labels else {}),
            **_place(cpu.labels, minutes),
            **({"container": {"image": cpu.image}} if cpu.image else {}),
            **({"env": variables} if variables else {}),
            "steps": [_checkout(), _run(name, [*cpu.setup, *commands])],
        }

    jobs = {
        "lint": small("lint", "make lint"),
        "plan": small("plan", *pipeline.plan_commands(check)),
        "test": small("test", "make test", minutes=60),
        **{batch.name: _shards(pipeline, batch) for batch in pipeline.batches},
        "report": _report(pipeline, small("report", *pipeline.report_commands())),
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


def _shards(pipeline: CiPipeline, batch: Batch) -> dict[str, Any]:
    changes, folder = pipeline.follows_changes(batch), batch.runner.host_folder
    variables = pipeline.variables(batch)
    variables |= {name.upper(): f"${{{{ matrix.{name} }}}}" for name in ("suite", "shard", "shards")}
    variables |= {"SINCE": "${{ github.event.pull_request.base.sha }}"} if changes else {}
    variables |= {"HF_TOKEN": "${{ secrets.HF_TOKEN }}"} if batch.on_gpu else {}
    trust = ['git config --global --add safe.directory "$GITHUB_WORKSPACE"'] * bool(batch.image)
    key = f"{batch.name}-{_SHARD}-${{{{ hashFiles('suites/**/*.yaml', 'pyproject.toml', '*.txt', 'ci/*.txt') }}}}"
    container = {
        "image": batch.image,
        # Ranks talk through shared memory, of which a container gets 64 MB.
        "options": "--gpus all --shm-size 16g" if batch.on_gpu else "--shm-size 2g",
        **({"volumes": (f"{folder}:{folder}",)} if folder else {}),
    }
    rows = [
        InlineMapping(suite=suite, shard=index + 1, shards=count)
        for suite, count in batch.shards.items()
        for index in range(count)
    ]
    return {
        "name": f"{batch.name} ${{{{ matrix.suite }}}} ${{{{ matrix.shard }}}}/${{{{ matrix.shards }}}}",
        "needs": ("lint", "plan"),
        "if": " && ".join([_TIER[batch.tier], *([_GPUS_ON] if batch.on_gpu else [_NO_FORK] * bool(batch.labels))]),
        **_place(batch.labels, batch.minutes),
        **({"container": container} if batch.image else {}),
        "strategy": {"fail-fast": False, "matrix": {"include": rows}},
        "steps": [
            _checkout(whole=changes),
            *[{"uses": _CACHE, "with": {"path": CACHE, "key": key}}] * (not folder),
            _run("Run the shard", [*trust, *pipeline.setup(batch), pipeline.run_command(batch)]) | {"env": variables},
            _upload(f"shard-{batch.runner_name}-{_SHARD}", REPORTS, days=7),
        ],
    }


def _report(pipeline: CiPipeline, job: dict[str, Any]) -> dict[str, Any]:
    def count(gpus: bool) -> str:
        nightly, pr = (pipeline.expected(tier, gpus) for tier in ("nightly", "pr"))
        return f"({_TIER['nightly']} && '{nightly}' || '{pr}')"

    checkout, merge = job.pop("steps")
    variables = {"ENGINEGATE_EXPECT": f"${{{{ {_GPUS_ON} && {count(True)} || {count(False)} }}}}"}
    if pipeline.config.cpu.labels:
        # GitHub counts a skipped check as passed. On a hosted runner, a fork's report finds no shard and fails.
        own = json.dumps(job["runs-on"]).replace("'", "''")
        job["runs-on"] = f"${{{{ {_NO_FORK} && fromJSON('{own}') || 'ubuntu-latest' }}}}"
    return job | {
        "if": "always()",
        "needs": tuple(batch.name for batch in pipeline.batches),
        "steps": [
            checkout,
            {"uses": _DOWNLOAD, "with": {"pattern": "shard-*", "path": REPORTS, "merge-multiple": True}},
            merge | {"if": "always()", "env": variables | {"ENGINEGATE_ANNOTATE": "github"}},
            _upload("report", "reports", days=30),
        ],
    }


def _place(labels: Sequence[str], minutes: int) -> dict[str, Any]:
    if labels:
        return {"runs-on": tuple(dict.fromkeys(("self-hosted", *labels))), "timeout-minutes": minutes}
    return {"runs-on": "ubuntu-latest", "timeout-minutes": minutes}


def _checkout(whole: bool = False) -> dict[str, Any]:
    return {"uses": _CHECKOUT, "with": {"persist-credentials": False} | ({"fetch-depth": 0} if whole else {})}


def _run(name: str, commands: Sequence[str]) -> dict[str, Any]:
    return {"name": name, "run": "\n".join(commands)}


def _upload(name: str, path: str, days: int) -> dict[str, Any]:
    # A job that is run again replaces its report.
    options = {"name": name, "path": path, "if-no-files-found": "error", "overwrite": True, "retention-days": days}
    return {"if": "always()", "uses": _UPLOAD, "with": options}
