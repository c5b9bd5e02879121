"""Makes each platform's pipeline file, writes it, and tells how the one on disk differs."""

import difflib
import shlex
from dataclasses import replace
from pathlib import Path

from enginegate.errors import InputError
from enginegate.plan.files import read_text
from enginegate.tools.ci import github, gitlab
from enginegate.tools.ci.jobs import MARK, CiPipeline, document, plan_pipeline

_PATHS = {"gitlab": gitlab.PATH, "github": github.PATH}
_BUILDERS = {"gitlab": gitlab.build, "github": github.build}
_NOTES = {"gitlab": gitlab.NOTES, "github": github.NOTES}
_MAX_BYTES = 2**22
_FIRST_RELEASE_NOTE = "# Set the variable ENGINEGATE_GPU to `true` to switch the GPU jobs on."
"""Only the files of the first release have this line."""


class PipelineFile:
    """The file that one platform should have for a pipeline."""

    def __init__(self, pipeline: CiPipeline, platform: str, file: Path | None = None, root: Path = Path()) -> None:
        """`file` replaces the platform's usual path. Either starts from `root`."""
        words = ["enginegate", "ci", platform]
        if file:
            words += ["--file", str(file)]
        self.command = shlex.join(words)
        """What writes the file again."""
        self.path = root / (file or _PATHS[platform])
        self._pipeline = pipeline
        self._platform = platform
        self.text = self._generate(pipeline)

    def _generate(self, pipeline: CiPipeline) -> str:
        content = _BUILDERS[self._platform](pipeline, f"{self.command} --check")
        notes = [pipeline.switch_note(), *_NOTES[self._platform], *(f"Not tested: {gap}." for gap in pipeline.gaps)]
        return document(self.command, notes, content)

    def is_first_releases(self, found: str) -> bool:
        """Whether the first release wrote `found`, with the jobs that are still needed. Its `plan` job must pass."""
        if _FIRST_RELEASE_NOTE not in found.splitlines():
            return False
        silent_about_gpus = self._generate(replace(self._pipeline, gpu_tiers=frozenset()))
        return _job_lines(found) == _job_lines(silent_about_gpus)

    def on_disk(self) -> str:
        """The text that is there, which is empty if the file is missing."""
        return read_text(self.path, _MAX_BYTES) if self.path.exists() else ""

    def diff(self, found: str) -> list[str]:
        """The lines of a unified diff from `found` to the generated text."""
        old = found.splitlines()
        new = self.text.splitlines()
        return list(difflib.unified_diff(old, new, str(self.path), "generated", n=1, lineterm=""))

    def require_replaceable(self) -> None:
        found = self.on_disk()
        if found and not found.startswith(MARK):
            raise InputError(
                f"{self.path} was not generated, so it is left alone. Remove it, or name another with --file."
            )

    def write(self) -> None:
        """Write the file, unless a person wrote the one that is there."""
        self.require_replaceable()
        write_text(self.path, self.text)


def write_pipelines(root: Path) -> list[Path]:
    """Write both platforms' files for the suites in root/suites, and return their paths."""
    pipeline = plan_pipeline(root)
    files = [PipelineFile(pipeline, platform, root=root) for platform in _PATHS]
    for file in files:
        file.require_replaceable()  # so that a refusal leaves both as they were
    for file in files:
        file.write()
    return [file.path for file in files]


def _job_lines(text: str) -> list[str]:
    """A file without its comments and its containers' options."""
    return [line for line in text.splitlines() if not line.lstrip().startswith(("#", "options: "))]


def write_text(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}).") from None
