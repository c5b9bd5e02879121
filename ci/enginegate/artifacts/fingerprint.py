"""x"""

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import enginegate
from enginegate.artifacts.datasets import data_files
from enginegate.artifacts.digests import REMEMBERED_ABOVE, key_of
from enginegate.artifacts.model_files import model_files
from enginegate.artifacts.sources import config_file, local_folder, locate_adapter
from enginegate.artifacts.store import Store
from enginegate.plan.case import Case
from enginegate.plan.schema import BACKEND_GROUP
from enginegate.report.stale import JOURNAL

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


class CannotFingerprint(Exception):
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
            raise CannotFingerprint(f"{name} is an editable install")
        sources += [source] if source else []
        if record:
            homes.setdefault(name, Path(str(distribution.locate_file(""))).resolve())
        records.append((name, _wheel_digest(record) if record else distribution.version))
    for name, module in engines.items():
        spec = importlib.util.find_spec(module)
        if spec and spec.origin and Path(spec.origin).parent.parent.resolve() not in _homes(name, homes):
            raise CannotFingerprint(f"{module} is imported from {Path(spec.origin).parent}, which no wheel installed")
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


class CaseFiles:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._digests: dict[tuple[Path, ...], str] = {}
        self._revisions: dict[str, str] = {}

    def digest(self, case: Case, revision: str | None = None) -> str:
        """`revision` is the hub's commit that a run used. Otherwise it is the one that a run would use now."""
        files = tuple(self._all(case))
        if files not in self._digests:
            self._digests[files] = self._store.digest(files)
        from_hub = case.model.source and not local_folder(case.model)
        return key_of([self._digests[files], (revision or self._revision(case)) if from_hub else None])

    def stamps(self, case: Case) -> list[tuple[object, ...]]:
        """Which local files the case's names stand for just now. Reads and downloads none."""
        names = [*(adapter.source for adapter in case.model.adapters), *(task.data for task in case.tasks)]
        places = [local_folder(case.model), *(Path(name) for name in (*names, case.prompts) if name)]
        files = [file for place in places if place for file in (place, *place.glob("*")) if file.is_file()]
        return [(str(file), file.stat().st_ino, file.stat().st_ctime_ns) for file in sorted(files)]

    def changed_since(self, case: Case, moment: float) -> bool:
        """A file in the hub's cache may be new, but is never edited."""
        return any(file.stat().st_ctime >= moment for file in self._all(case) if not _in_hub_cache(file))

    def _all(self, case: Case) -> list[Path]:
        folders = [local_folder(case.model), *map(locate_adapter, case.model.adapters)]
        files = [file for folder in folders if folder for file in model_files(folder)]
        return files + data_files(case.tasks, case.settings) + ([Path(case.prompts)] if case.prompts else [])

    def _revision(self, case: Case) -> str | None:
        model = case.model
        if re.fullmatch(r"[0-9a-f]{40}", model.revision or ""):
            return model.revision
        if case.model_name not in self._revisions:
            self._revisions[case.model_name] = config_file(model).parent.name
        return self._revisions[case.model_name]


def _in_hub_cache(file: Path) -> bool:
    return "snapshots" in file.parts and file.is_symlink()
