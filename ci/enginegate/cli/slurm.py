"""`enginegate run` on a cluster: with --slurm on a login node, and inside a job."""

import contextlib
import functools
import sys
from argparse import Namespace

from enginegate.artifacts.store import Store
from enginegate.backends import BackendSpec
from enginegate.cli.native import native_plans
from enginegate.cli.plan import declared_machine, make_plan
from enginegate.cli.report import UNCHANGED, nothing_changed
from enginegate.cli.slurm_flags import DEFAULT_MINUTES, SUBMITTING, deadline, for_the_shards
from enginegate.errors import ExitCode, GateError, InputError
from enginegate.launch.slurm.allocation import with_other_nodes
from enginegate.launch.slurm.srun import NO_MPI
from enginegate.plan.machine import Machine, described_machine
from enginegate.report.files import prepare_folder, write_report
from enginegate.report.journal import Journal
from enginegate.report.merge import gather
from enginegate.report.results import problem, verdict
from enginegate.report.terminal import Terminal
from enginegate.run import reconcile
from enginegate.tools.slurm.arrays import Arrays, Waiting, require_commands
from enginegate.tools.slurm.shards import Shards, Size, size_for

_EXIT_CODES = {"passed": ExitCode.PASSED, "failed": ExitCode.FAILED, "inconclusive": ExitCode.NO_VERDICT}


def allocated(arguments: Namespace, backend: BackendSpec, local: Machine) -> Machine:
    """What a run without --slurm may use: this machine, and the other nodes of its job."""
    if given := [name for name in SUBMITTING if getattr(arguments, name)]:
        hint = " To run one shard here, give --shard I/N." * (given[0] == "shards")
        raise InputError(f"--{given[0].replace('_', '-')} is for a run that submits jobs. Add --slurm.{hint}")
    # Only TensorRT-LLM's ranks talk through MPI, and its images have Open MPI.
    mpi = arguments.mpi or ("pmix" if backend.name == "trtllm" else NO_MPI)
    return with_other_nodes(local, mpi, [arguments.out, Store().root])


def submit(arguments: Namespace, backend: BackendSpec) -> ExitCode:
    out, count, terminal = arguments.out, arguments.shards or 1, Terminal()
    sizes = _sizes(arguments, backend, count)
    require_commands()
    with contextlib.closing(Journal(out)):  # for its lock
        prepare_folder(out)
        shards = Shards(out / "shards", count, arguments.resume)
        arrays = Arrays(shards.folder)
        try:
            with Waiting(arrays, arguments.deadline, terminal.say) as waiting:
                for size, numbers in sizes.items():
                    if not waiting.stopped:
                        job = _submit(arrays, arguments, backend, size, numbers)
                        terminal.say(f"job {job}: shard {', '.join(map(str, numbers))} of {count}, on {size}", "bold")
                        left = f"Slurm job {' '.join(arrays.live)} may still run. `enginegate report {shards.folder}`"
                        write_report([problem("enginegate", "(run)", f"{left} merges what its shards have done.")], out)
                waiting.wait()
        except GateError as error:
            write_report([problem("enginegate", "(run)", f"the run stopped: {error}")], out)
            raise
        report = gather(shards.reports(), out)
        results = [*shards.endings(arrays.tasks, waiting.stopped), *report.results]
        if waiting.stopped and len(arrays.tasks) < count:
            results.append(problem("enginegate", "(run)", f"not every shard was submitted: {waiting.stopped}"))
        results += reconcile.too_few(results, arguments.min_checks)
        if note := write_report(results, out, report.runs):
            terminal.say(note, "yellow")
    terminal.summarise(results, out)
    if nothing_changed(results, report.runs):
        terminal.say(UNCHANGED, "bold yellow")
        return ExitCode.PASSED
    return _EXIT_CODES[verdict(results)]


def _sizes(arguments: Namespace, backend: BackendSpec, count: int) -> dict[Size, list[int]]:
    """The tasks of an array all get the same, so there is an array for each size of shard."""
    node = declared_machine(arguments) or described_machine("cpu")  # never the login node
    if arguments.shard:
        raise InputError("--slurm submits every shard. Give --shards N in place of --shard I/N.")
    if not node.gpus and (arguments.gpus_per_node or arguments.require):
        raise InputError("GPUs are requested for the cases that fit them. Describe a node, as in --machine 8xH100.")
    if (arguments.gpus_per_node or 0) > len(node.gpus):
        raise InputError(f"--gpus-per-node {arguments.gpus_per_node} is more than --machine's {len(node.gpus)}.")
    most = Size(arguments.nodes or 1, arguments.gpus_per_node or len(node.gpus))
    place = functools.partial(backend.place, share_gpu=arguments.share_gpu)
    sizes: dict[Size, list[int]] = {}
    for index in range(1, count + 1):
        # A shard decides for itself what has changed, and must then have the GPUs for it.
        own = Namespace(**vars(arguments) | {"shard": (index, count), "changed_since": None})
        size = size_for(make_plan(own, backend, most.machine(node)).cases, node, most, place)
        if native_plans(own):
            size = Size(size.nodes, most.gpus_per_node)
        sizes.setdefault(size, []).append(index)
    return sizes


def _submit(arrays: Arrays, arguments: Namespace, backend: BackendSpec, size: Size, shards: list[int]) -> str:
    minutes = arguments.time or DEFAULT_MINUTES
    partition = [f"--partition={arguments.partition}"] if arguments.partition else []
    options = [*size.options(), f"--time={minutes}", *partition, *(arguments.sbatch or ())]
    rest = [f"--deadline={deadline(minutes)}", f"--backend={backend.name}", *for_the_shards(arguments.argv[2:])]
    return arrays.submit(shards, arguments.shards or 1, options, sys.executable, rest)
