"""The flags of `enginegate run` that concern Slurm."""

import argparse
import math
import re
from collections.abc import Sequence

from enginegate.errors import InputError
from enginegate.tools.slurm import DEFAULT_MINUTES

_SUBMITTING = (
    *("shards", "nodes", "gpus_per_node", "partition", "time", "sbatch"),
    *("container_image", "container_mounts", "container_setup"),
)
"""The flags that mean nothing without --slurm."""
_MOST_SHARDS = 10_000
_MOST_DAYS = 11
"""A shard's --deadline takes fewer than a million seconds."""
_OURS = {
    "array": "use --shards",
    "nodes": "use --nodes",
    "time": "use --time, from which each shard's deadline follows",
    **dict.fromkeys(("output", "error"), "the logs go to --out"),
    **dict.fromkeys(("wrap", "wait", "chdir", "clusters", "test-only", "requeue"), "we could not follow the job"),
    **dict.fromkeys(("help", "usage", "version", "quiet"), "sbatch would print no job id"),
}
"""The options of sbatch that --sbatch cannot pass on, and why."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Slurm")
    group.add_argument("--mpi", metavar="TYPE", help="srun's, across nodes (default: pmix on trtllm, else none)")
    _add_submitting(group)


def for_the_shards(argv: Sequence[str]) -> list[str]:
    """The arguments after `run`, without those that concern the run as a whole."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    _add_submitting(parser)
    for flag in ("--out", "--deadline", "--min-checks"):
        parser.add_argument(flag)
    return parser.parse_known_args(argv)[1]


def refuse_without_slurm(arguments: argparse.Namespace) -> None:
    """Raise an InputError for a flag that only a run with --slurm takes."""
    for name in _SUBMITTING:
        if getattr(arguments, name):
            hint = " To run one shard here, give --shard I/N." if name == "shards" else ""
            raise InputError(f"--{name.replace('_', '-')} is for a run that submits jobs. Add --slurm.{hint}")


def _add_submitting(group: "argparse._ActionsContainer") -> None:
    group.add_argument("--slurm", action="store_true", help="submit the shards with sbatch, wait, and merge")
    group.add_argument("--shards", type=_positive, metavar="N", help="how many jobs (default: 1)")
    group.add_argument("--nodes", type=_positive, metavar="N", help="the most that a shard may take (default: 1)")
    group.add_argument("--gpus-per-node", type=_positive, metavar="N", help="likewise (default: all of --machine's)")
    group.add_argument("--partition", metavar="NAME", help="default: the cluster's")
    group.add_argument("--time", type=_minutes, help=f"for each shard, as in sbatch (default: {DEFAULT_MINUTES} min)")
    group.add_argument(
        "--sbatch", type=_option, action="append", metavar="OPTION", help="such as --sbatch account=ml; repeatable"
    )
    group.add_argument("--container-image", metavar="IMAGE", help="run shards and ranks in it, through pyxis")
    group.add_argument(
        "--container-mounts", action="append", metavar="SRC:DST", help="further folders for the image; repeatable"
    )
    group.add_argument(
        "--container-setup", action="append", metavar="COMMAND", help="runs first in the image on each node; repeatable"
    )


def _positive(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= _MOST_SHARDS:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to {_MOST_SHARDS:,}")
    return int(text)


def _minutes(text: str) -> int:
    """A time in one of Slurm's six forms, rounded up as Slurm does."""
    if found := re.fullmatch(r"(?:([0-9]{1,3})-)?([0-9]{1,6}(?::[0-9]{1,2}){0,2})", text.strip()):
        parts = [int(part) for part in found[2].split(":")]
        days = found[1]
        if not days and len(parts) < 3:  # then the first part is minutes
            parts.insert(0, 0)
        hours, minutes, seconds = [*parts, 0, 0][:3]
        total = (int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)
        if 0 < total <= _MOST_DAYS * 24 * 60:
            return total
    raise argparse.ArgumentTypeError(
        f"'{text}' is not a time from a minute to {_MOST_DAYS} days, such as 90 (minutes), 2:00:00 or 1-12"
    )


def _option(text: str) -> str:
    found = re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:[= ](.*))?", text.strip(), re.DOTALL)
    if not found:
        raise argparse.ArgumentTypeError(f"'{text}' is not one of sbatch's long options, such as account=ml")
    name, value = found.groups()
    # sbatch takes any unambiguous start of a name.
    if ours := next((option for option in _OURS if option.startswith(name)), None):
        raise argparse.ArgumentTypeError(f"sbatch's --{ours} cannot be passed on: {_OURS[ours]}")
    return f"--{name}" if value is None else f"--{name}={value}"
