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
from enginegate.store import Store, key_of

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
_PLANNING_FILES = ("suite.yaml", "suite.schema.json")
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


def of_suite(folder: Path, store: Store) -> str:
    """Its own files, the helpers beside it, and whatever else its tests have imported that no package holds."""
    root = folder.resolve().parent
    own = [file for file in _files(folder.resolve()) if file.name not in _PLANNING_FILES]
    shared = [
        file for file in _python_files(root) if not (root / file.relative_to(root).parts[0] / "suite.yaml").exists()
    ]
    known = (
        root,
        _OWN,
        *map(Path, (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))),
    )
    prefixes = tuple({f"{place}{os.sep}" for path in known for place in (path, path.resolve())})
    modules = (
        vars(module).get("__file__") for name, module in list(sys.modules.items()) if name != "__main__" and module
    )
    imported = [Path(file) for file in modules if isinstance(file, str) and not file.startswith(prefixes)]
    return key_of([_contents(root, [*own, *shared], store), store.digest(filter(Path.is_file, set(imported)))])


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
    return sorted((str(file.relative_to(root)), store.digests.of(file)) for file in files)


def _python_files(root: Path) -> Iterator[Path]:
    return (file for file in _files(root) if file.suffix in (".py", ".so") and not file.is_relative_to(_OWN))


def _files(root: Path) -> Iterator[Path]:
    """Leaves out what is hidden or generated, and folders of installed packages, which have their records."""
    for parent, folders, names in os.walk(root, followlinks=True):
        if "pyvenv.cfg" in names or any(folder.endswith(".dist-info") for folder in folders):
            folders.clear()
            continue
        folders[:] = [folder for folder in folders if not folder.startswith(".") and folder != "__pycache__"]
        yield from (file for name in names if (file := Path(parent, name)).is_file())
