"""Finds the folder under LLM_MODELS_ROOT that stands for a hub name, and says how sure that is."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from enginegate.artifacts.provenance import recorded_commit, recorded_name, snapshot_commit
from enginegate.errors import InputError
from enginegate.plan.schema import Model, Published

_MARKERS = ("config.json", "adapter_config.json")
_SHOWN_DIGITS = 12


@dataclass(frozen=True)
class Search:
    """What LLM_MODELS_ROOT has for one model."""

    folder: Path | None = None
    guessed: bool = False
    """Only the last part of the name matched, and the folder does not say whose model it is."""
    passed_over: tuple[str, ...] = ()
    """For each folder that has the name but holds something else, a sentence that says so."""


def search_root(model: Model | Published) -> Search:
    """Look at the model's `root_path`, at org/name, and at name. The model's source must be a hub name."""
    variable = os.environ.get("LLM_MODELS_ROOT")
    if not variable:
        return Search()
    root = Path(variable)
    if not root.is_dir():
        raise InputError(f"LLM_MODELS_ROOT is {root}, which is not a folder. Correct it or unset it.")
    source = model.source or ""
    last_name = source.rpartition("/")[2]
    passed_over: list[str] = []
    for relative in filter(None, dict.fromkeys((model.root_path, source, last_name))):
        folder = root / relative
        by_last_name = relative not in (model.root_path, source)
        if not folder.is_dir() or (by_last_name and not any((folder / marker).exists() for marker in _MARKERS)):
            continue
        name = recorded_name(folder, root) if by_last_name else None
        if name and name.lower() != source.lower():
            passed_over.append(f"{folder} was passed over, because it holds {name}.")
        elif commit := _other_commit(folder, model.revision):
            passed_over.append(f"{folder} was passed over, because it holds commit {commit[:_SHOWN_DIGITS]}.")
        else:
            return Search(folder, guessed=by_last_name and not name, passed_over=tuple(passed_over))
    return Search(passed_over=tuple(passed_over))


def revision_note(folder: Path, revision: str | None) -> str:
    """A sentence on whether a local folder holds the revision that was asked for. Empty if none was, or it does."""
    if not revision:
        return ""
    if not _is_commit(revision):
        return f"Nothing shows that it holds revision {revision}."
    short = revision[:_SHOWN_DIGITS]
    if commit := _other_commit(folder, revision):
        return f"It holds commit {commit[:_SHOWN_DIGITS]}, and not revision {short}."
    if snapshot_commit(folder.resolve()):
        return ""
    if recorded_commit(folder):
        return f"It was fetched at revision {short}, but its files were not verified."
    return f"Nothing shows that it holds revision {short}."


def _is_commit(revision: str) -> bool:
    """Only the hub knows what a branch or a tag stands for."""
    return bool(re.fullmatch(r"[0-9a-f]{7,40}", revision))


def _other_commit(folder: Path, revision: str | None) -> str | None:
    """The folder's commit, if it is known not to be the pinned one."""
    if not revision or not _is_commit(revision):
        return None
    commit = recorded_commit(folder)
    return commit if commit and not commit.startswith(revision) else None
