"""A digest of the weights, adapters, prompts and data sets of a case."""

import re
from pathlib import Path

from enginegate.data.tasks import data_files
from enginegate.models.folder import model_files
from enginegate.models.sources import config_file, local_folder, locate_adapter
from enginegate.plan.case import Case
from enginegate.store import Store, key_of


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
