"""The jobs of a pipeline, and their commands, as both platforms share them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from enginegate.errors import InputError
from enginegate.pipelines.config import FILE_NAME, CiFile, GpuRunner, Runner
from enginegate.pipelines.routing import pools, route
from enginegate.plan.planner import Plan
from enginegate.plan.schema import Tier
from enginegate.plan.shards import split
from enginegate.plan.suite import suite_names

TIERS: tuple[Tier, ...] = ("pr", "nightly")
MAX_JOBS = 200
"""GitLab's limit for one matrix. GitHub's is 256."""
MARGIN_MINUTES = 20
"""Of a job's time, for installing before the run and for reporting after it."""
SMALL_JOB_MINUTES = 30
REPORTS = "reports/suites"
CACHE = ".nox/cache"
"""GitLab caches only what lies in the checkout, and git ignores this."""
_KEPT = {"ENGINEGATE_CACHE": "store", "HF_HUB_CACHE": "hub"}
_TOOLS, _PINS = ".nox/plan", "ci/constraints.txt"
_HOSTED_MINUTES = 180
"""The most that GitLab.com's runners allow. GitHub's allow twice that."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The jobs of one runner in one tier."""

    runner_name: str
    runner: Runner
    tier: Tier
    shards: dict[str, int]
    """How many each suite has."""
    cases: int
    longest_seconds: int

    @property
    def name(self) -> str:
        return f"{self.tier}-{self.runner_name}"

    @property
    def on_gpu(self) -> bool:
        return isinstance(self.runner, GpuRunner)

    @property
    def minutes(self) -> int:
        """Whole hours with room to spare, so that a small change of durations leaves the files as they are."""
        minutes = 60 * math.ceil((3 * self.longest_seconds / 60 + MARGIN_MINUTES) / 60)
        return minutes if self.labels else min(minutes, _HOSTED_MINUTES)

    @property
    def labels(self) -> list[str]:
        return list(self.runner.labels or [self.runner_name] * self.on_gpu)

    @property
    def image(self) -> str | None:
        return self.runner.image or (self.runner.ngc_image if isinstance(self.runner, GpuRunner) else None)


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    config: CiFile
    batches: list[Batch]
    gaps: list[str]
    """What no job tests."""
    requirement: str
    """pip's arguments for the enginegate that this repository uses."""
    pinned: bool

    def expected(self, tier: Tier, gpus: bool) -> int:
        return sum(sum(b.shards.values()) for b in self.batches if b.tier == tier and (gpus or not b.on_gpu))

    def cpu_variables(self) -> dict[str, str]:
        # PyPI's torch brings several GB of CUDA libraries.
        return _set({"UV_TORCH_BACKEND": "cpu"} | self.config.cpu.env)

    def variables(self, batch: Batch) -> dict[str, str]:
        folder = batch.runner.host_folder
        found = {name: f"{folder}/{part}" for name, part in _KEPT.items() if folder}
        found |= {"ENGINEGATE_LEASES": f"{folder}/leases"} if batch.on_gpu else self.cpu_variables()
        found |= {"ENGINEGATE_IMAGE": batch.image} if batch.image else {}
        return _set(found | ({"NOX": "nox --no-venv"} if _image_is_ready(batch) else {}) | batch.runner.env)

    def setup(self, batch: Batch) -> list[str]:
        default = [f"python3 -m pip install {self.requirement} nox peft rouge-score"] * _image_is_ready(batch)
        # The platforms' own names for the checkout can be the host's path, or a container's that never started.
        cached = [] if batch.runner.host_folder else [name for name in _KEPT if name not in batch.runner.env]
        return [*(f'export {name}="$PWD/{CACHE}/{_KEPT[name]}"' for name in cached), *(batch.runner.setup or default)]

    def run_command(self, batch: Batch) -> str:
        """Takes SUITE, SHARD, SHARDS and, in a merge request, SINCE from its environment."""
        flags = [
            f"--tier {batch.tier} --runner {batch.runner_name} --backend {batch.runner.backend}",
            *["--require gpu"] * batch.on_gpu,
            f"--shard $SHARD/$SHARDS --deadline {(batch.minutes - MARGIN_MINUTES) * 60}",
            f"--out {REPORTS}/$SUITE/{batch.runner_name}-$SHARD",
            *["${SINCE:+--changed-since $SINCE}"] * self.follows_changes(batch),
        ]
        return f'make "$SUITE" ARGS="{" ".join(flags)}"'

    def follows_changes(self, batch: Batch) -> bool:
        return self.config.only_changes and batch.tier == "pr"

    def plan_commands(self, check: str) -> list[str]:
        install = f"{_TOOLS}/bin/pip install --quiet {self.requirement}" + f" --constraint {_PINS}" * self.pinned
        return [f"python3 -m venv {_TOOLS}", install, f"{_TOOLS}/bin/{check}"]

    def report_commands(self) -> list[str]:
        # With these folders there is a red report to publish, even when no job left one.
        always = [suite for b in self.batches if b.tier == "pr" and not b.on_gpu for suite in b.shards]
        return [*[f"mkdir -p {' '.join(f'{REPORTS}/{suite}' for suite in always)}"] * bool(always), "make report"]


def _set(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if value}


def _image_is_ready(batch: Batch) -> bool:
    """TensorRT-LLM comes with the image, so nox must not hide it behind an environment."""
    return batch.runner.backend == "trtllm"


def plan_pipeline(root: Path) -> Pipeline:
    """Depends on the committed files alone."""
    suites = root / "suites"
    if not suites.is_dir():
        raise InputError(f"{suites}: no such folder. Run this at the top of a repository that has its own suites.")
    config, batches, gaps = CiFile.read(suites), [], []
    for tier in TIERS:
        for pool in pools(config):
            plans = route(suites, (), tier, pool)
            batches += [_batch(name, pool[name], tier, plan, config) for name, plan in plans.items() if plan.cases]
            reasons = Counter(aside.reason for plan in plans.values() for aside in plan.set_aside)
            gaps += [
                f"{times} case{'s' * (times > 1)} in the {tier} tier, as {reason}"
                for reason, times in sorted(reasons.items())
            ]
    if not batches:
        raise InputError(f"no runner can run any case of {suites}. Describe yours in {suites / FILE_NAME}.")
    gaps += [f"the {name} suite" for name in suite_names(suites) if not any(name in b.shards for b in batches)]
    requirement = "--requirement requirements.txt" if (root / "requirements.txt").is_file() else "."
    return Pipeline(config=config, batches=batches, gaps=gaps, requirement=requirement, pinned=(root / _PINS).is_file())


def _batch(name: str, runner: Runner, tier: Tier, plan: Plan, config: CiFile) -> Batch:
    lengths = dict(_shard_lengths(plan, runner.backend, config.shard_minutes * 60))
    shards = {suite: len(seconds) for suite, seconds in lengths.items()}
    if (jobs := sum(shards.values())) > MAX_JOBS:
        raise InputError(
            f"{name} would have {jobs} jobs in the {tier} tier, past the limit of {MAX_JOBS}. "
            f"Raise shard_minutes in {FILE_NAME}."
        )
    longest = max(map(max, lengths.values()))
    return Batch(
        runner_name=name, runner=runner, tier=tier, shards=shards, cases=len(plan.cases), longest_seconds=longest
    )


def _shard_lengths(plan: Plan, backend: str, target: int) -> Iterator[tuple[str, list[int]]]:
    for suite in plan.suites:
        if cases := [case for case in plan.cases if case.suite == suite]:
            seconds = plan.durations.of(cases, backend)
            shards = split(cases, seconds, math.ceil(sum(seconds.values()) / target))
            yield suite, [sum(seconds[case.id] for case in shard) for shard in shards]
