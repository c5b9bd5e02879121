"""The command line and environment of a local mpirun. Starts nothing but `mpirun --version`."""

import functools
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginegate.errors import INSTALL_HINT, SetupError

# What an outer mpirun or srun leaves behind would make our ranks join its job.
_OUTER_JOB = (
    "OMPI_COMM_",
    "OMPI_MCA_ess",
    "OMPI_MCA_orte_",
    "OMPI_MCA_pmix",
    "PMIX_",
    "PMI_",
    "SLURM_",
    "HYDRA_",
)
_KEPT = ("PMIX_MCA_", "PMIX_HOSTNAME")
"""Exceptions to those prefixes."""
_OPEN_MPI_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
}
_TRANSPORTS = "OMPI_MCA_btl"
_SHARED_MEMORY = "self,vader"
"""Enough for our own ranks, which are all on this host and so need open no port."""
_FOR_SPAWNING = {
    # A process reaches the workers that it spawns only over TCP.
    _TRANSPORTS: f"{_SHARED_MEMORY},tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    # To spawn, Open MPI 5 starts a daemon, which has variables of its own for this.
    "PRTE_ALLOW_RUN_AS_ROOT": "1",
    "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
"""What trtllm-serve and trtllm-bench need to start their workers."""


@dataclass(frozen=True)
class Mpirun:
    """An installed mpirun, and how to call it, which depends on whose it is."""

    path: str
    version: str
    """The first line of `mpirun --version`."""

    @property
    def open_mpi(self) -> bool:
        return "Open MPI" in self.version or "OpenRTE" in self.version

    def command(self, ranks: int, program: Sequence[str]) -> list[str]:
        # Open MPI would pin each rank to one core. MPICH oversubscribes unasked and rejects the flag.
        flags = ["--oversubscribe", "--bind-to", "none"] if self.open_mpi else []
        return [self.path, *flags, "-n", str(ranks), *program]

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The variables for someone else's program, which may spawn ranks."""
        defaults = (_OPEN_MPI_DEFAULTS | _FOR_SPAWNING) if self.open_mpi else {}
        return defaults | without_outer_job(inherited)

    def rank_environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The variables for our own ranks."""
        defaults = (_OPEN_MPI_DEFAULTS | {_TRANSPORTS: _SHARED_MEMORY}) if self.open_mpi else {}
        return defaults | _outside_any_job(inherited)

    def folders(self, scratch: Path, shared_memory: Path) -> dict[str, str]:
        """Variables that keep the job's files where they are removed with it. Open MPI 5 renamed both."""
        if not self.open_mpi:
            return {}
        transport = "vader" if " 4." in self.version else "sm"
        return {
            "OMPI_MCA_orte_tmpdir_base": str(scratch),
            "PRTE_MCA_prte_tmpdir_base": str(scratch),
            f"OMPI_MCA_btl_{transport}_backing_directory": str(shared_memory),
        }


def without_outer_job(inherited: Mapping[str, str]) -> dict[str, str]:
    """The variables for a program that a rank starts. It must neither join our job nor be held to our transport."""
    variables = _outside_any_job(inherited)
    if variables.get(_TRANSPORTS) == _SHARED_MEMORY:
        del variables[_TRANSPORTS]
        return _FOR_SPAWNING | variables
    return variables


def _outside_any_job(inherited: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in inherited.items() if not name.startswith(_OUTER_JOB) or name.startswith(_KEPT)
    }


@functools.cache
def find_mpirun() -> Mpirun:
    """The mpirun to use. This environment's own comes first, because mpi4py prefers the library beside it."""
    path = shutil.which("mpirun", path=sysconfig.get_path("scripts")) or shutil.which("mpirun")
    if path is None:
        raise SetupError(f"mpirun was not found. {INSTALL_HINT}")
    return mpirun_at(path)


def mpirun_at(path: str) -> Mpirun:
    """Ask the mpirun at this path for its version."""
    try:
        answer = subprocess.run(
            [path, "--version"], capture_output=True, text=True, timeout=60, check=True, env=dict(os.environ)
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise SetupError(f"{path} does not start ({error}). {INSTALL_HINT}") from None
    lines = answer.stdout.strip().splitlines()
    return Mpirun(path, lines[0] if lines else "")
