"""A recording's file: a zip archive whose first member is the manifest."""

import contextlib
import json
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from enginegate.errors import InputError, SetupError
from enginegate.plan.records import dotted
from enginegate.report.stale import MANIFEST, is_recording
from enginegate.run.deferral.format import VERSION, Encoder, Manifest, StoredCheck, decode

CHECKS = "checks"
LOGS = "logs"
_FOLDERS = "folders"
_INCOMPRESSIBLE = (".safetensors", ".bin")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError, RuntimeError, OSError)
"""What zipfile raises, depending on which bytes are wrong."""


def clear_place(file: Path) -> None:
    """Remove an earlier recording, which must not be judged for this run's, and see that a new one can be written."""
    try:
        if file.exists() and (not file.is_file() or (file.stat().st_size and not is_recording(file))):
            raise InputError(f"--record {file}: that exists, and is no recording. Name another file.")
        file.unlink(missing_ok=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        _partial(file).touch()
        _partial(file).unlink()
    except OSError as error:
        raise InputError(f"--record {file}: cannot be written ({error.strerror}).") from None


def write(file: Path, manifest: Manifest, members: Mapping[str, Path]) -> None:
    """Write the manifest, the files in `members` and the carried folders. Nobody can read a part of the result."""
    members = dict(members)
    for number, path in enumerate(map(Path, manifest.carried)):
        members |= {f"{_FOLDERS}/{number}/{one.relative_to(path)}": one for one in files_in(path)}
    partial = _partial(file)
    try:
        with partial.open("wb") as stream:
            with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
                archive.writestr(MANIFEST, Encoder().encode(manifest))
                for name, source in members.items():
                    archive.write(source, name, zipfile.ZIP_STORED if source.suffix in _INCOMPRESSIBLE else None)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except OSError as error:
        raise SetupError(f"cannot write the recording {file} ({error.strerror}).") from None
    finally:
        partial.unlink(missing_ok=True)


def files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.rglob("*") if file.is_file())


def _partial(file: Path) -> Path:
    return file.with_name(f"{file.name}.{os.getpid()}.partial")


class Recording:
    """A recording that has been read through once, and found whole."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            if not is_recording(file):
                raise InputError(f"{file} is not a recording. Give the file that `enginegate check --record` wrote.")
        except OSError as error:
            raise InputError(f"{file}: cannot be read ({error.strerror}).") from None
        with self._refusing_damage():
            self._archive = zipfile.ZipFile(file)
            self.manifest = self._read_manifest()
            self._require_whole()

    def close(self) -> None:
        self._archive.close()

    def check(self, name: str, relocate: Callable[[str], Path]) -> StoredCheck:
        """The check that a result's fact `recorded` names."""
        with self._refusing_damage():
            text = self._archive.read(f"{CHECKS}/{name}.json")
            return decode(StoredCheck, text, self._archive.read(f"{CHECKS}/{name}.arrays"), relocate)

    def unpack_folder(self, path: str, parent: Path) -> Path:
        """Put a carried folder under `parent`, and return it."""
        number = self.manifest.carried.index(path)
        self._unpack(f"{_FOLDERS}/{number}", parent / str(number))
        return parent / str(number)

    def unpack_logs(self, folder: Path) -> None:
        self._unpack(LOGS, folder)

    def _unpack(self, prefix: str, folder: Path) -> None:
        try:
            for member in self._archive.infolist():
                name = PurePosixPath(member.filename)
                if name.is_relative_to(prefix) and not member.is_dir():
                    target = folder / name.relative_to(prefix)
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with self._archive.open(member) as source, target.open("wb") as out:
                        shutil.copyfileobj(source, out)
        except OSError as error:
            raise SetupError(f"cannot unpack {self.file} into {folder} ({error.strerror}).") from None

    def _read_manifest(self) -> Manifest:
        text = self._archive.read(MANIFEST)
        head = json.loads(text)
        version = head.get("version") if isinstance(head, dict) else None
        if type(version) is not int:
            raise ValueError("it has no version")
        if version != VERSION:
            raise InputError(
                f"{self.file} is of version {version}, and this release reads {VERSION}. Upgrade enginegate."
            )
        return decode(Manifest, text)

    def _require_whole(self) -> None:
        """A pass over a large model may take an hour, so damage must show before it."""
        for name in self._archive.namelist():
            if not re.fullmatch(r"[^/].*", name) or ".." in PurePosixPath(name).parts:
                raise ValueError(f"it has a member named {name}")
        if damaged := self._archive.testzip():
            raise ValueError(f"{damaged} does not match its checksum")
        folders = {folder.path: Path(folder.path) for folder in self.manifest.folders if folder.needed}
        cases = {case.id for case in self.manifest.plan.cases}
        for result in self.manifest.results:
            if "recorded" in result.facts:
                check = self.check(result.facts["recorded"], folders.__getitem__)
                if check.verdicts and (check.reference is None or result.facts.get("case") not in cases):
                    raise ValueError(f"{result.name} has no case")

    @contextlib.contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(
                f"{self.file} holds what this release cannot read ({dotted(first['loc'])}: {first['msg']}). "
                "Judge it with the release that recorded it."
            ) from None
        except _DAMAGE as error:
            raise InputError(f"{self.file} is damaged or cut short ({error}). Copy or record it again.") from None
