"""From a GGUF file to a folder that looks like any other model's, which the store keeps.

The folder has config.json, the tokenizer, `INDEX`, and links to the model's files. Making it takes transformers, so
another process does that.
"""

import importlib.metadata
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from enginegate.artifacts.digests import key_of
from enginegate.artifacts.model_files import read_json
from enginegate.artifacts.store import Store
from enginegate.errors import InputError, SetupError
from enginegate.launch.blame import OurLimit

INDEX = "gguf_tensors.json"
"""Says where each weight lies. The `gguf` package takes many seconds over a header, because of the vocabulary."""
INDEX_VERSION = 1
NEEDS_EXTRA = "Install enginegate with its `gguf` extra."
_SUFFIX = ".gguf"
_MAGIC = b"GGUF"
_PART = re.compile(r"(?P<model>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")
_MAKER = "enginegate.modeling.gguf_folder"
_MAKERS_PACKAGES = ("gguf", "torch", "transformers", "tokenizers")

_in_use: dict[str, tuple[Path, Store]] = {}
"""The folders that this process has been given. While its Store lives, a folder cannot be pruned."""


def find_file(path: Path) -> Path | None:
    """The file that a source stands for, if it is one, or is a folder with a GGUF model and no config.json."""
    if path.is_file():
        return path
    if not path.is_dir() or (path / "config.json").exists():
        return None
    # A model that sees images has its encoder in a second file.
    files = sorted(file for file in path.glob(f"*{_SUFFIX}") if "mmproj" not in file.name)
    models = list(dict.fromkeys(map(_first_part, files)))
    if len(models) > 1:
        raise InputError(f"{path} holds {len(models)} GGUF models. Name one, such as {models[0]}.")
    return models[0] if models else None


def folder_of(file: Path) -> Path:
    """The folder for a GGUF model, which is made unless the store has one for the files as they are."""
    files = _parts(file)
    store = Store()
    maker = Path(__file__).parents[1].joinpath(*_MAKER.split(".")[1:])
    inputs = {
        "files": {str(part): _identity(part) for part in files},
        "versions": _versions(file),
        "code": store.digest([Path(__file__), *maker.glob("*.py")]),
    }
    # The folder is named like the file, so that a message about the one points to the other.
    name = files[0].name
    key = key_of([str(store.root), inputs])
    if key not in _in_use:
        made = store.get("gguf", inputs, lambda out: _make(out / name, files), name, str(files[0]))
        _in_use[key] = (made.path.resolve() / name, store)
    return _in_use[key][0]


def path_to_serve(folder: Path) -> Path:
    """What a server is started from: a model's folder, or the first file if the folder stands for a GGUF model."""
    if not (folder / INDEX).is_file():
        return folder
    return folder / str(read_json(folder / INDEX)["files"][0])


def link_name(file: Path) -> str:
    """Ollama's files have no suffix."""
    return file.name.removesuffix(_SUFFIX) + _SUFFIX


def _first_part(file: Path) -> Path:
    part = _PART.fullmatch(file.name)
    return file.with_name(f"{part['model']}-00001-of-{part['count']}{_SUFFIX}") if part else file


def _parts(file: Path) -> list[Path]:
    """All of a model's files, given any of them. Links keep their names, by which the others are found."""
    file = file.parent.resolve() / file.name
    files = [file]
    if part := _PART.fullmatch(file.name):
        numbers = range(1, max(int(part["count"]), 1) + 1)
        files = [file.with_name(f"{part['model']}-{number:05}-of-{part['count']}{_SUFFIX}") for number in numbers]
    for one in files:
        _require_gguf(one)
    return files


def _require_gguf(file: Path) -> None:
    try:
        with file.open("rb") as stream:
            magic = stream.read(len(_MAGIC))
    except FileNotFoundError:
        raise InputError(f"{file} is missing. Download all of the model's files into one folder.") from None
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}).") from None
    if magic == _MAGIC:
        return
    if file.suffix == _SUFFIX:
        raise InputError(f"{file} is damaged: it does not begin as a GGUF file does. Download or convert it again.")
    raise InputError(f"{file} is not a GGUF file. Give a model's folder, a GGUF file, or a hub name such as org/model.")


def _identity(file: Path) -> str:
    """Changes whenever the file does."""
    stat = file.stat()
    return key_of([stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])


def _versions(file: Path) -> dict[str, str]:
    try:
        return {package: importlib.metadata.version(package) for package in _MAKERS_PACKAGES}
    except importlib.metadata.PackageNotFoundError as error:
        raise SetupError(f"reading {file} takes the package {error.name}. {NEEDS_EXTRA}") from None


def _make(out: Path, files: Sequence[Path]) -> None:
    command = [sys.executable, "-m", _MAKER, str(out), *map(str, files)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return
    for kind in (InputError, SetupError):
        if done.returncode == kind.exit_code and done.stdout:
            raise kind(json.loads(done.stdout.splitlines()[-1]))
    last_words = done.stderr.strip().rpartition("\n")[2] or f"it ended with the status {done.returncode}"
    raise OurLimit.because(f"it could not read {files[0]}: {last_words}")
