"""`enginegate run --slurm`: sizes the shards, submits them, waits for them, and merges their reports."""

import contextlib
import functools
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from enginegate.backends import BackendSpec
from enginegate.errors import ExitCode, GateError, InputError
from enginegate.plan.machine import described_machine
from enginegate.report.files import prepare_folder, write_report
from enginegate.report.journal import Journal
from enginegate.report.merge import UNCHANGED, gather, nothing_changed
from enginegate.report.results import exit_code, problem, verdict
from enginegate.report.terminal import Terminal
from enginegate.run import reconcile
from enginegate.run.options import RunOptions
from enginegate.run.planning import declared_machine, make_plan, native_plans
from enginegate.tools.slurm import DEFAULT_MINUTES
from enginegate.tools.slurm.arrays import Arrays, Waiting, require_commands
from enginegate.tools.slurm.pyxis import Image, plan_image
from enginegate.tools.slurm.shards import Shards, Size, size_for

_SPARE_SHARE = 0.1
_LEAST_SPARE_SECONDS = 20
_MOST_SPARE_SECONDS = 300
"""A shard needs part of its time to start, to end its workers and to write its report."""


@dataclass(frozen=True, kw_only=True)
class SlurmOptions:
    """What to ask Slurm for. Each field but the last is the flag of that name."""

    shards: int | None = None
    nodes: int | None = None
    gpus_per_node: int | None = None
    partition: str | None = None
    time: int | None = None
    """In minutes."""
    sbatch: Sequence[str] | None = None
    container_image: str | None = None
    container_mounts: Sequence[str] | None = None
    container_setup: Sequence[str] | None = None
    shard_arguments: Sequence[str] = ()
    """The arguments of `enginegate run` that each shard is given."""

    @property
    def count(self) -> int:
        return self.shards or 1


def submit(options: RunOptions, slurm: SlurmOptions, backend: BackendSpec) -> ExitCode:
    """Run the shards as Slurm jobs, and return the exit code of their merged report."""
    out = options.out
    terminal = Terminal()
    image = _image(options, slurm)
    if image and backend.planned_line() and not options.runner:
        # The image's own line would otherwise decide what each shard holds, after the shards were sized for this one.
        slurm = replace(slurm, shard_arguments=[f"--line={backend.planned_line()}", *slurm.shard_arguments])
    sizes = _sizes(options, slurm, backend)
    require_commands()
    with contextlib.closing(Journal(out)):  # for its lock
        prepare_folder(out)
        shards = Shards(out / "shards", slurm.count, options.resume)
        arrays = Arrays(shards.folder)
        try:
            with Waiting(arrays, options.deadline, terminal.say) as waiting:
                for size, numbers in sizes.items():
                    if waiting.stopped:
                        break
                    job = _submit_array(arrays, slurm, backend, image, size, numbers)
                    terminal.say(f"job {job}: shard {', '.join(map(str, numbers))} of {slurm.count}, on {size}", "bold")
                    left = f"Slurm job {' '.join(arrays.live)} may still run. `enginegate report {shards.folder}`"
                    write_report([problem("enginegate", "(run)", f"{left} merges what its shards have done.")], out)
                waiting.wait()
        except GateError as error:
            write_report([problem("enginegate", "(run)", f"the run stopped: {error}")], out)
            raise
        report = gather(shards.reports(), out)
        results = [*shards.endings(arrays.tasks, waiting.stopped), *report.results]
        if waiting.stopped and len(arrays.tasks) < slurm.count:
            results.append(problem("enginegate", "(run)", f"not every shard was submitted: {waiting.stopped}"))
        results += reconcile.too_few(results, options.min_checks)
        if note := write_report(results, out, report.runs):
            terminal.say(note, "yellow")
    terminal.summarise(results, out, report.runs)
    if nothing_changed(results, report.runs):
        terminal.say(UNCHANGED, "bold yellow")
        return ExitCode.PASSED
    return exit_code(verdict(results))


def deadline(minutes: int) -> int:
    """The seconds after which a shard with this time limit stops its checks."""
    seconds = minutes * 60
    spare = min(max(round(seconds * _SPARE_SHARE), _LEAST_SPARE_SECONDS), _MOST_SPARE_SECONDS)
    return seconds - spare


def _image(options: RunOptions, slurm: SlurmOptions) -> Image | None:
    """The image in which the shards run, if they have one."""
    if slurm.container_image is None:
        if slurm.container_mounts or slurm.container_setup:
            raise InputError("--container-mounts and --container-setup are for an image. Add --container-image.")
        return None
    if not (options.backend or options.line or options.runner):
        raise InputError("this host cannot see what --container-image has installed. Name the engine with --backend.")
    if any(option.startswith("--container-") for option in slurm.sbatch or ()):
        raise InputError(
            "with --container-image, the job's script must stay on the host. Leave out --sbatch container-*."
        )
    return plan_image(slurm.container_image, slurm.container_mounts or (), slurm.container_setup or (), options)


def _sizes(options: RunOptions, slurm: SlurmOptions, backend: BackendSpec) -> dict[Size, list[int]]:
    """The shards of each size. The tasks of an array all get the same, so there is an array for each."""
    node = declared_machine(options) or described_machine("cpu")  # never the login node
    if options.shard:
        raise InputError("--slurm submits every shard. Give --shards N in place of --shard I/N.")
    if not node.gpus and (slurm.gpus_per_node or options.require):
        raise InputError("GPUs are requested for the cases that fit them. Describe a node, as in --machine 8xH100.")
    if (slurm.gpus_per_node or 0) > len(node.gpus):
        raise InputError(f"--gpus-per-node {slurm.gpus_per_node} is more than --machine's {len(node.gpus)}.")
    most = Size(slurm.nodes or 1, slurm.gpus_per_node or len(node.gpus))
    place = functools.partial(backend.place, share_gpu=options.share_gpu)
    sizes: dict[Size, list[int]] = {}
    for index in range(1, slurm.count + 1):
        # A shard decides for itself what has changed, and must then have the GPUs for it.
        own = replace(options, shard=(index, slurm.count), changed_since=None)
        size = size_for(make_plan(own, backend, most.machine(node)).cases, node, most, place)
        if native_plans(own):
            size = Size(size.nodes, most.gpus_per_node)
        sizes.setdefault(size, []).append(index)
    return sizes


def _submit_array(
    arrays: Arrays, slurm: SlurmOptions, backend: BackendSpec, image: Image | None, size: Size, shards: list[int]
) -> str:
    minutes = slurm.time or DEFAULT_MINUTES
    sbatch = [*size.options(), f"--time={minutes}"]
    if slurm.partition:
        sbatch.append(f"--partition={slurm.partition}")
    sbatch += slurm.sbatch or ()
    arguments = [f"--backend={backend.name}", *slurm.shard_arguments]
    if image:
        orders = [json.dumps(asdict(image)), str(deadline(minutes))]
        return arrays.submit(shards, slurm.count, sbatch, "enginegate.tools.slurm.in_image", [*arguments, *orders])
    return arrays.submit(shards, slurm.count, sbatch, "enginegate", [f"--deadline={deadline(minutes)}", *arguments])
