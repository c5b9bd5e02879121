"""What a model's folder says of where it came from. A plain copy says nothing."""

import contextlib
import re
from pathlib import Path

from enginegate.artifacts.model_files import read_json
from enginegate.errors import InputError

_COMMIT = r"[0-9a-f]{40}"
_SNAPSHOT = re.compile(rf"/models--(?P<name>[^/]+)/snapshots/(?P<commit>{_COMMIT})$")
"""The end of a folder's path in the hub's cache."""
_HUB_REMOTE = re.compile(r"(?m)^\s*url\s*=.*(?:huggingface\.co|hf\.co)[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?\s*$")
_DOWNLOAD_RECORDS = ".cache/huggingface/download"
"""Where `hf download --local-dir` keeps a file for each that it fetched. Its first line is the commit."""


def snapshot_commit(folder: Path) -> str | None:
    """The commit of a folder in the hub's cache, whose files are never edited."""
    found = _SNAPSHOT.search(str(folder))
    return found["commit"] if found else None


def recorded_commit(folder: Path) -> str | None:
    """The commit that the folder was downloaded or cloned at. Its files may have been edited since."""
    return snapshot_commit(folder.resolve()) or _downloaded_commit(folder) or _cloned_commit(folder)


def recorded_name(folder: Path, root: Path) -> str | None:
    """The hub name of a folder under `root`, from the surest sign that it has."""
    real = folder.resolve()
    if snapshot := _SNAPSHOT.search(str(real)):
        return snapshot["name"].replace("--", "/")
    if remote := _HUB_REMOTE.search(_text(folder / ".git/config")):
        return remote[1]
    names = []
    if real.parent.parent == root.resolve():  # a link to org/name
        names.append(f"{real.parent.name}/{real.name}")
    with contextlib.suppress(InputError):  # whoever loads the model will say what is wrong with the file
        names.append(str(read_json(folder / "config.json").get("_name_or_path")))
    # A model that was tuned or converted often keeps the name of its base, which is no sign of its own.
    same_last_name = re.compile(rf"\w[\w.-]*/{re.escape(folder.name)}", re.IGNORECASE)
    return next(filter(same_last_name.fullmatch, names), None)


def _downloaded_commit(folder: Path) -> str | None:
    """Files that were fetched at several commits make up none."""
    commits = {_text(record).partition("\n")[0] for record in (folder / _DOWNLOAD_RECORDS).glob("*.metadata")}
    return _as_commit(commits.pop()) if len(commits) == 1 else None


def _cloned_commit(folder: Path) -> str | None:
    """Read from git's files, because git itself refuses a clone that another user owns."""
    head = _text(folder / ".git/HEAD").strip()
    if not head.startswith("ref: "):
        return _as_commit(head)
    branch = head.removeprefix("ref: ")
    packed = re.search(rf"(?m)^({_COMMIT}) {re.escape(branch)}$", _text(folder / ".git/packed-refs"))
    return _as_commit(_text(folder / ".git" / branch).strip()) or (packed[1] if packed else None)


def _as_commit(text: str) -> str | None:
    return text if re.fullmatch(_COMMIT, text) else None


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
