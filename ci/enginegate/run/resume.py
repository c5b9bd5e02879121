"""What a run's results depend on, so that --resume never joins the halves of two different runs."""

import contextlib
import importlib.metadata
import subprocess
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

import enginegate
from enginegate.artifacts.digests import key_of
from enginegate.artifacts.sources import local_folder
from enginegate.backends import BackendSpec
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan

_FLAGS = (
    *("tier", "keyword", "shard", "machine", "runner", "changed_since", "any_sm", "require", "share_gpu"),
    *("reference_memory", "source", "variables", "build_only"),
)


def run_inputs(plan: Plan, backend: BackendSpec, machine: Machine, arguments: Namespace) -> dict[str, str]:
    """A digest under each name that a message would use."""
    models = {case.model_name: case.model for case in plan.cases}
    folders = {name: local_folder(model) for name, model in models.items()}
    own_files = {path for case in plan.cases for path in (case.prompts, *(task.data for task in case.tasks)) if path}
    shared = [file for folder in plan.suites.values() for file in folder.parent.iterdir()]
    inputs: dict[str, object] = {
        "the backend": backend.name,
        "the flags": [str(getattr(arguments, name, None)) for name in _FLAGS],
        "the cases": [case.id for case in plan.cases],
        "the suite files": _contents([*shared, *(f for folder in plan.suites.values() for f in folder.rglob("*"))]),
        "the git commit or its changes": _checkout(Path()),
        "the --source checkout": _checkout(source) if (source := getattr(arguments, "source", None)) else None,
        "the prompts or data sets": _stamps(map(Path, own_files)),
        "enginegate": _contents(Path(enginegate.__file__).parent.rglob("*.py")),
        "the installed packages": sorted({_label(found) for found in importlib.metadata.distributions()}),
        "the GPUs or their driver": [machine.driver, *(gpu.name for gpu in machine.gpus)],
        **{f"the model {name}": _stamps(folder.iterdir()) for name, folder in folders.items() if folder},
    }
    return {name: key_of(value) for name, value in inputs.items()}


def _checkout(folder: Path) -> list[str]:
    """Outside git there is nothing to compare."""
    said = []
    for question in (["rev-parse", "HEAD"], ["diff", "--no-ext-diff", "--no-textconv", "HEAD"]):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["git", "--no-optional-locks", "-C", str(folder), *question]
            said.append(subprocess.run(command, capture_output=True, timeout=60, check=True).stdout.decode("latin-1"))
    return said


def _label(distribution: importlib.metadata.Distribution) -> str:
    # The folder's name holds the version. Parsing the metadata of a few hundred packages takes a second.
    folder = getattr(distribution, "_path", None)
    return folder.name if folder and folder.suffix == ".dist-info" else f"{distribution.name}-{distribution.version}"


def _contents(paths: Iterable[Path]) -> list[str]:
    wanted = {path for path in paths if path.suffix in (".py", ".yaml", ".txt") and path.is_file()}
    return sorted(key_of(path.read_bytes().decode("latin-1")) for path in wanted)


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    stamps = []
    for path in paths:
        with contextlib.suppress(OSError):
            stamps.append((path.name, path.stat().st_size, path.stat().st_mtime_ns))
    return sorted(stamps)
