"""What a shard asks Slurm for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from enginegate.plan.case import Case
from enginegate.plan.machine import Machine
from enginegate.plan.placement import Placement


@dataclass(frozen=True)
class Size:
    nodes: int = 1
    gpus_per_node: int = 0

    def options(self) -> list[str]:
        # Unlike --gpus-per-node, --gres works under every select plug-in.
        return [f"--nodes={self.nodes}", *[f"--gres=gpu:{self.gpus_per_node}"] * bool(self.gpus_per_node)]

    def machine(self, node: Machine) -> Machine:
        """All the GPUs of a job of this size."""
        count = self.nodes * self.gpus_per_node
        return replace(node, gpus=tuple(replace(node.gpus[0], uuid=f"GPU-{n}") for n in range(count)))

    def __str__(self) -> str:
        gpus = f"{self.gpus_per_node or 'no'} GPU{'s' * (self.gpus_per_node > 1)}"
        return f"{self.nodes} node{'s' * (self.nodes > 1)} with {gpus}"


def size_for(cases: Iterable[Case], node: Machine, most: Size, place: Callable[[Case, Machine], Placement]) -> Size:
    """The least that runs every case as `most` would. Cases take turns, so the largest decides."""
    largest, gpus, ranks = most.machine(node), 0, 1
    for case in cases:
        if (placement := place(case, largest)).gpus:
            gpus = max(gpus, len(set(placement.gpus)), case.needs.gpu_count)
        elif not placement.skip:
            ranks = max(ranks, case.settings.ranks)
    if not gpus:
        return Size(1 if most.gpus_per_node else min(ranks, most.nodes))
    nodes = -(-gpus // most.gpus_per_node)
    return Size(nodes, -(-gpus // nodes))
