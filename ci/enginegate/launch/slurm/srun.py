"""The nodes of a Slurm allocation, and the command line and environment of an srun on them. Starts nothing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from enginegate.errors import SetupError
from enginegate.plan.machine import Gpu, Machine

NO_MPI = "none"
STRAGGLER_SECONDS = 30
"""After one task has exited, srun kills those that their own reapers have not ended by then."""
# srun takes these as its defaults, and they describe the job or an outer step, not ours.
_OUTER_SHAPE = (
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_NNODES",
    "SLURM_JOB_NUM_NODES",
    "SLURM_DISTRIBUTION",
    "SLURM_HOSTFILE",
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_GPUS",
    "SLURM_GRES",
    "SLURM_TRES_BIND",
    "SLURM_CPU_BIND",
    "SLURM_GPU_BIND",
)


@dataclass(frozen=True)
class Srun:
    """Where the ranks of one launch go, and how to call srun for that."""

    nodes: tuple[str, ...]
    """One for each rank."""
    address: str = ""
    """This host, as those nodes reach it."""
    mpi: str = NO_MPI
    """One of `srun --mpi=list`."""
    gpus: tuple[tuple[str, ...], ...] = ()
    """For each rank, the UUIDs of the GPUs that it computes on. Empty on the CPU."""
    gpus_per_node: int = 0
    """How many the job holds on each node."""

    def command(self, program: Sequence[str], straggler_seconds: int = STRAGGLER_SECONDS) -> list[str]:
        """With `straggler_seconds` at 0, srun waits for every task."""
        layout = [f"--ntasks={len(self.nodes)}", f"--nodelist={','.join(self.nodes)}", "--distribution=arbitrary"]
        # Workers are steps side by side, each of which may use all that the job has on its nodes.
        sharing = ["--overlap", "--overcommit", "--cpu-bind=none"]
        if self.gpus_per_node:
            # A step that names none inherits the job's --gpus or --gpus-per-task, which do not fit its shape.
            sharing.append(f"--gres=gpu:{self.gpus_per_node}")
        # Slurm would end the other tasks with SIGKILL, which leaves their reapers no time to clean up.
        ending = ["--kill-on-bad-exit=0", f"--wait={straggler_seconds}"]
        return ["srun", f"--mpi={self.mpi}", *layout, *sharing, *ending, "--export=ALL", "--input=none", *program]

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in inherited.items() if not name.startswith(_OUTER_SHAPE)}

    @property
    def most_on_a_node(self) -> int:
        """The largest number of ranks that share a node."""
        return max(Counter(self.nodes).values())

    def visible(self, rank: int) -> list[str]:
        """The GPUs of all the ranks on this rank's node, as engines that choose by local rank expect."""
        uuids: list[str] = []
        for node, gpus in zip(self.nodes, self.gpus, strict=False):
            if node == self.nodes[rank]:
                uuids += gpus
        return list(dict.fromkeys(uuids))


@dataclass(frozen=True, kw_only=True)
class Allocation(Machine):
    """A job of several nodes as one machine. The controller's node comes first, and so do its GPUs."""

    nodes: tuple[str, ...]
    address: str
    mpi: str
    homes: Mapping[str, str] = field(default_factory=dict)
    """The node of each GPU, by UUID."""
    gpus_per_node: int = 0
    """As Slurm counts them."""

    def launcher(self, ranks: int, gpus: Sequence[Gpu]) -> Srun | None:
        """The srun for these ranks, or None if they all belong on this node.

        `gpus` are one for each rank, or all those of a single process.
        """
        homes = [self.homes[gpu.uuid] for gpu in gpus]
        if ranks == 1 and len(set(homes)) > 1:
            raise SetupError(
                f"this engine is one process, but its {len(gpus)} GPUs are on {', '.join(dict.fromkeys(homes))}. "
                "Run the case on a node that has them all."
            )
        nodes = homes[:ranks] if gpus else self._spread(ranks)
        if set(nodes) == {self.nodes[0]}:
            return None
        uuids = tuple(gpu.uuid for gpu in gpus)
        by_rank = (uuids,) if ranks == 1 and uuids else tuple((uuid,) for uuid in uuids)
        return Srun(tuple(nodes), self.address, self.mpi, by_rank, self.gpus_per_node)

    def _spread(self, ranks: int) -> list[str]:
        """A node for each rank on the CPU.

        There is no reason to go to another node but to test that it works, so all are used.
        """
        nodes_used = min(ranks, len(self.nodes))
        return [self.nodes[rank * nodes_used // ranks] for rank in range(ranks)]
