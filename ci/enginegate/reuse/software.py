"""A digest of all the code that a verdict came from, or the reason why there can be none."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import enginegate
from enginegate.plan.schema import BACKEND_GROUP
from enginegate.report.stale import JOURNAL
from enginegate.store import Store, key_of
from enginegate.store.digests import REMEMBERED_ABOVE

_ENGINES = {
    "tensorrt_llm": "tensorrt_llm",
    "tensorrt": "tensorrt",
    "tensorrt_rtx": "tensorrt_rtx",
    "nvidia_modelopt": "modelopt",
    **{name: name for name in ("torch", "transformers", "tokenizers", "peft", "accelerate", "onnxruntime", "triton")},
}
"""Each distribution's module."""
_VARIABLES = (
    *("TRTLLM_", "TLLM_", "TRT_", "NCCL_", "CUBLAS", "CUDNN_", "CUDA_", "NVIDIA_TF32", "PYTORCH_", "TORCH", "TRITON_"),
    *("TRANSFORMERS_", "FORCE_", "ONEDNN_", "MKL_", "OMPI_MCA_", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONOPTIMIZE"),
)
_PLANNING_FILES = ("suite.yaml", "models.yaml", "ci.yaml", "waives.txt", "durations.json", "baselines.json")
"""What these say of a case is in the case itself, so adding a case keeps the others' verdicts."""
_OWN = Path(enginegate.__file__).resolve().parent


class OutOfSight(Exception):
    """Some code could change with nothing to show for it. The message names it."""


def installed(backend: str, store: Store) -> str:
    """Raises OutOfSight for an engine that is edited in place."""
    engines = dict(_ENGINES)
    for entry in importlib.metadata.entry_points(group=BACKEND_GROUP, name=backend):
        engines[_name_of(entry.dist) if entry.dist else entry.name] = entry.module.partition(".")[0]
    records, homes = [], dict[str, Path]()
    sources = [Path(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    for distribution in importlib.metadata.distributions():
        name, record, source = _name_of(distribution), distribution.read_text("RECORD"), _editable(distribution)
        if name == "enginegate":
            continue
        if source and name in engines:
            raise OutOfSight(f"{name} is an editable install")
        sources += [source] if source else []
        if record:
            homes.setdefault(name, Path(str(distribution.locate_file(""))).resolve())
        records.append((name, _wheel_digest(record) if record else distribution.version))
    for name, module in engines.items():
        spec = importlib.util.find_spec(module)
        if spec and spec.origin and Path(spec.origin).parent.parent.resolve() not in _homes(name, homes):
            raise OutOfSight(f"{module} is imported from {Path(spec.origin).parent}, which no wheel installed")
    return key_of(
        {
            "packages": sorted(records),
            "enginegate": _contents(
                _OWN, (f for f in _files(_OWN) if "suites" not in f.relative_to(_OWN).parts), store
            ),
            "sources": [_contents(root, _python_files(root), store) for root in sources if root.is_dir()],
            "python": platform.python_version(),
            "variables": {
                name: value
                for name, value in os.environ.items()
                if name.startswith(_VARIABLES) and name != "CUDA_VISIBLE_DEVICES"
            },
        }
    )


def of_suites(root: Path, store: Store) -> str:
    """All that lies in the suites folder, since any test may read any of it."""
    files = (file for file in _files(root) if file.name not in _PLANNING_FILES)
    return key_of(_contents(root, files, store))


def imported(root: Path, store: Store) -> str:
    """What the tests have imported that neither a package nor the suites folder holds."""
    libraries = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    known = (root, _OWN, *map(Path, libraries))
    prefixes = tuple({f"{place}{os.sep}" for path in known for place in (path, path.resolve())})
    modules = (module for name, module in list(sys.modules.items()) if name != "__main__")
    files = {getattr(module, "__dict__", {}).get("__file__") for module in modules}
    others = [Path(file) for file in files if isinstance(file, str) and not file.startswith(prefixes)]
    return store.digest(filter(Path.is_file, others))


def _homes(name: str, homes: dict[str, Path]) -> set[Path]:
    """A module may come from a variant of its distribution, such as onnxruntime_gpu or tensorrt_cu13."""
    return {home for other, home in homes.items() if other == name or other.startswith(f"{name}_")}


def _name_of(distribution: importlib.metadata.Distribution) -> str:
    # The folder's name holds it. Parsing the metadata of a few hundred packages takes a second.
    folder = getattr(distribution, "_path", None)
    name = folder.name.partition("-")[0] if folder and folder.suffix == ".dist-info" else distribution.name
    return (name or "").lower().replace("-", "_")


def _editable(distribution: importlib.metadata.Distribution) -> Path | None:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return Path(unquote(urlsplit(origin["url"]).path)) if origin.get("dir_info", {}).get("editable") else None


def _wheel_digest(record: str) -> str:
    """The hashes of its files, which tell two builds of one version apart. Scripts hold the environment's path."""
    return key_of([line for line in record.splitlines() if not line.startswith("..") and ".pyc," not in line])


def _contents(root: Path, files: Iterable[Path], store: Store) -> list[tuple[str, str]]:
    """Every run pays for this, so a large file goes by its size and date."""

    def digest(file: Path) -> str:
        stat = file.stat()
        return f"{stat.st_size} {stat.st_mtime_ns}" if stat.st_size > REMEMBERED_ABOVE else store.digests.of(file)

    return sorted((str(file.relative_to(root)), digest(file)) for file in files)


def _python_files(root: Path) -> Iterator[Path]:
    return (file for file in _files(root) if file.suffix in (".py", ".so") and not file.is_relative_to(_OWN))


def _files(root: Path) -> Iterator[Path]:
    """Leaves out hidden folders, and those of reports, models and installed packages, which are known otherwise."""
    seen = set()
    for parent, folders, names in os.walk(root, followlinks=True):
        real = os.path.realpath(parent)
        packages = "pyvenv.cfg" in names or any(folder.endswith(".dist-info") for folder in folders)
        weights = "config.json" in names and any(name.endswith((".safetensors", ".bin")) for name in names)
        apart = packages or ((weights or JOURNAL in names) and parent != str(root) and "suite.yaml" not in names)
        if real in seen or apart:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(folder for folder in folders if not folder.startswith(".") and folder != "__pycache__")
        yield from (file for name in names if (file := Path(parent, name)).is_file())
