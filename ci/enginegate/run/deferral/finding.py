"""Finds on this machine the folders that a recording was made with, and refuses any that is not the same."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from enginegate.artifacts.sources import locate, locate_adapter
from enginegate.artifacts.store import Store
from enginegate.errors import GateError, InputError, SetupError
from enginegate.plan.case import Case
from enginegate.plan.schema import Model, Published
from enginegate.plan.suite import reference_of
from enginegate.run.deferral.archive import Recording
from enginegate.run.deferral.format import Folder, Role

FLAGS: dict[Role, str] = {
    "model": "--model",
    "reference": "--reference",
    "checkpoint": "--checkpoint",
    "adapter": "--lora",
}


class Finder:
    """`catalogue` is this machine's models.yaml, for a recording of suites. Carried folders go under `scratch`."""

    def __init__(self, recording: Recording, catalogue: Mapping[str, Model], scratch: Path, trusted: bool) -> None:
        self._recording = recording
        self._folders = recording.manifest.folders
        self._catalogue = catalogue
        self._scratch = scratch
        self._trusted = trusted

    def find_all(self, given: Mapping[Role, Sequence[str]]) -> dict[str, Path]:
        """For each recorded path that judging reads, the folder here. `given` holds the values of each role's flag."""
        found: dict[str, Path] = {}
        for role, values in given.items():
            for value in values:
                found |= self._match(role, value)
        for folder in self._folders:
            if folder.needed and folder.path not in found:
                found[folder.path] = self._search(folder)
        return found

    def _match(self, role: Role, value: str) -> dict[str, Path]:
        """The recorded folders that a flag's value stands for. It is a source, or NAME=SOURCE."""
        flag = FLAGS[role]
        wanted = [folder for folder in self._folders if folder.role == role]
        if not wanted:
            hint = " Name the model's own weights with --model." if role in ("reference", "checkpoint") else ""
            raise InputError(f"{flag} {value}: nothing in the recording is judged with a separate {role}.{hint}")
        name, _, source = value.partition("=")
        if named := [folder for folder in wanted if source and folder.name == name]:
            wanted = named
        else:
            source = value
        found = {}
        refusals = []
        for folder in wanted:
            try:
                found[folder.path] = self._take(folder, self._origin(folder, source))
            except InputError as error:
                refusals.append(error)
        if not found:
            raise InputError(f"{flag} {value}: {_sentence(refusals[0])}")
        alike = sorted({folder.name for folder in wanted if folder.path in found and not folder.identity.weights})
        if len(found) > 1 and alike:
            raise InputError(f"{flag} {value} could be more than one {role}. Write {flag} {alike[0]}={source}.")
        return found

    def _search(self, folder: Folder) -> Path:
        if folder.path in self._recording.manifest.carried:
            path = self._recording.unpack_folder(folder.path, self._scratch)
            return self._take(folder, Published(source=str(path)))
        refusals = []
        for origin in dict.fromkeys(self._likely(folder)):
            try:
                return self._take(folder, origin)
            except GateError as error:
                refusals.append(error)
        why = " ".join(dict.fromkeys(map(_sentence, refusals)))
        why = why or f"It was {folder.given_path or folder.path}, which is not here."
        if folder.in_store:
            why += " The recording run made it, and another build need not give the same values, so copy it."
        kind = SetupError if any(isinstance(error, SetupError) for error in refusals) else InputError
        raise kind(
            f"the {folder.role} of the recording, {folder.name}, is needed. {why} Name it with {FLAGS[folder.role]}."
        )

    def _likely(self, folder: Folder) -> Iterator[Model | Published]:
        """Where it may be, in order. A path that is not here must not be taken for a name on the hub."""
        yield from self._in_catalogue(folder)
        in_store = str(Store().root / folder.in_store) if folder.in_store else None
        paths = (folder.given_path, in_store, folder.path)
        for path in filter(None, paths):
            if Path(path).expanduser().exists():
                yield self._origin(folder, path)
        if folder.hub_name:
            yield self._origin(folder, folder.hub_name).model_copy(update={"revision": folder.revision})

    def _in_catalogue(self, folder: Folder) -> Iterator[Model | Published]:
        if folder.in_store:
            return
        if folder.role == "adapter":
            cases: Sequence[Case] = self._recording.manifest.plan.cases
            for name in {case.model_name for case in cases} & self._catalogue.keys():
                yield from self._catalogue[name].adapters
        elif model := self._catalogue.get(folder.name):
            listed = reference_of(model, self._catalogue) if folder.role == "reference" else model
            if listed and listed.source:
                yield listed.model_copy(update={"revision": folder.revision or listed.revision})

    def _origin(self, folder: Folder, source: str) -> Model | Published:
        if folder.role == "adapter":
            return Published(source=source)
        return Model(source=source, trust_remote_code=self._trusted)

    def _take(self, folder: Folder, origin: Model | Published) -> Path:
        """The folder of `origin`, if it is the recorded one. A wrong one's weights are never fetched."""
        if isinstance(origin, Model):
            folder.identity.require_same_files(locate(origin, weights=False))
            path = locate(origin, weights=folder.needed)
        else:
            path = locate_adapter(origin) if folder.role == "adapter" else Path(str(origin.source))
            folder.identity.require_same_files(path)
        if folder.needed:
            folder.identity.require_same_weights(path)
        return path


def _sentence(error: GateError) -> str:
    return f"{str(error).rstrip('.')}."
