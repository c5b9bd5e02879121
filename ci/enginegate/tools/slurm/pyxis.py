"""The image in which a job's steps run, and the flags with which srun's plug-in pyxis starts it. Starts nothing."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from enginegate.errors import InputError
from enginegate.launch.leases import FOLDER_VARIABLE
from enginegate.run.options import RunOptions
from enginegate.tools.container import make_shared_folders, shared_paths

# NGC's images set TensorRT's library path in a start-up file that bash reads.
_THROUGH_BASH = ("/bin/bash", "-c", 'exec "$@"', "bash")
_NAME = re.compile(r"(docker://)?(?P<name>[A-Za-z0-9][\w.:/@#+-]*)", re.ASCII)
_MOUNT = re.compile(r"[./][^:,\s]*:/[^:,\s]*(:[\w+=-]+)?")
_FILE_ENDINGS = (".sqsh", ".sqfs", ".squashfs")


@dataclass(frozen=True, kw_only=True)
class Image:
    """An image and what it is given. The login node makes this, and hands it to each job as JSON."""

    source: str
    """As --container-image takes it."""
    mounts: list[str]
    """Each as --container-mounts takes it."""
    workdir: str
    variables: dict[str, str]
    """They name the mounted folders and the image."""
    setup: list[str]
    """Shell commands, which each node runs in the image before the shard."""

    def unpacking(self, container: str) -> list[str]:
        """srun's options for the job's first step, which leaves the image on each node under this name."""
        return [f"--container-image={self.source}", f"--container-name={container}", *self._common(self.variables)]

    def entering(self, container: str, variables: Iterable[str], mounts: Sequence[str] = ()) -> list[str]:
        """srun's options for each later step. The image's own values of `variables` give way to the step's."""
        # Without no_exec, a step joins one that is running, and gets that one's devices and MPI sockets.
        return [f"--container-name={container}:no_exec", *self._common([*self.variables, *variables], mounts)]

    def _common(self, variables: Iterable[str], mounts: Sequence[str] = ()) -> list[str]:
        return [
            f"--container-mounts={','.join([*self.mounts, *mounts])}",
            f"--container-workdir={self.workdir}",
            f"--container-env={','.join(dict.fromkeys(variables))}",
            "--container-writable",
            # Packages in the user's home would hide the image's.
            "--no-container-mount-home",
        ]


def in_image(srun: Sequence[str], options: Sequence[str]) -> list[str]:
    """An srun command of ours, whose options are all of the form --name or --name=value, with pyxis's added."""
    program = next(index for index, word in enumerate(srun) if index and not word.startswith("--"))
    return [*srun[:program], *options, *_THROUGH_BASH, *srun[program:]]


def plan_image(name: str, mounts: Sequence[str], setup: Sequence[str], options: RunOptions) -> Image:
    """The image that the flags ask for, with the folders that a run needs, each at the path that it has here."""
    source = _source(name)
    given = [mount for listed in mounts for mount in listed.split(",")]
    for mount in given:
        if not _MOUNT.fullmatch(mount):
            raise InputError(f"--container-mounts {mount}: expected SRC:DST or SRC:DST:FLAGS, such as /data:/data:ro.")
    make_shared_folders()
    shared = shared_paths()
    del shared[FOLDER_VARIABLE]  # it is this host's own, and Slurm gives a job its GPUs to itself
    shared = {variable: (path.resolve(), mode) for variable, (path, mode) in shared.items() if path.exists()}
    own = [path for path in (Path.cwd(), options.out, options.suites, options.source) if path]
    variables = {variable: str(path) for variable, (path, _) in shared.items()}
    # The report's image is for docker and podman, which have no '#'.
    variables["ENGINEGATE_IMAGE"] = source if source.startswith("/") else source.replace("#", "/")
    return Image(
        source=source,
        mounts=[*_mounts([*((path, "rw") for path in own), *shared.values()]), *given],
        workdir=str(Path.cwd()),
        variables=variables,
        setup=list(setup),
    )


def _source(name: str) -> str:
    """pyxis knows a file by its leading slash, and a registry by the '#' after it."""
    if name.startswith(("/", ".", "~")) or name.endswith(_FILE_ENDINGS):
        return str(Path(name).expanduser().absolute())
    found = _NAME.fullmatch(name)
    if not found:
        raise InputError(
            f"--container-image {name!r} is neither an image, such as nvcr.io/nvidia/tensorrt-llm/release:1.2.1, "
            "nor a .sqsh file."
        )
    first, _, rest = found["name"].partition("/")
    # As in docker, a first part that looks like a host is the registry.
    if rest and "#" not in found["name"] and (first == "localhost" or "." in first or ":" in first):
        return f"{first}#{rest}"
    return found["name"]


def _mounts(wanted: Sequence[tuple[Path, str]]) -> list[str]:
    """A mount for each path that no other covers. One that is reached through a link is mounted under both names."""
    mounted: dict[Path, str] = {}

    def is_covered(target: Path, mode: str) -> bool:
        around = [folder for folder in mounted if target.is_relative_to(folder)]
        return bool(around) and (mode == "ro" or not mounted[max(around)].endswith(":ro"))

    real = sorted((path.resolve(), mode) for path, mode in wanted)
    linked = sorted((Path(os.path.normpath(path.absolute())), mode) for path, mode in wanted)
    for target, mode in [*real, *linked]:
        if not is_covered(target, mode):
            mounted[target] = mount_of(target.resolve(), target, read_only=mode == "ro")
    return list(mounted.values())


def mount_of(source: Path, target: Path, read_only: bool = False) -> str:
    """One entry of --container-mounts."""
    for path in (source, target):
        if re.search(r"[:,\s]", str(path)):
            raise InputError(f"pyxis cannot mount {path}, because its name has a colon, a comma or a space. Move it.")
    return f"{source}:{target}:ro" if read_only else f"{source}:{target}"
