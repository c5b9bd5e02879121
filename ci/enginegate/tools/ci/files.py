"""Makes each platform's pipeline file, writes it, and tells how the one on disk differs."""

import difflib
import shlex
from pathlib import Path

from enginegate.errors import InputError
from enginegate.plan.files import read_text
from enginegate.tools.ci import github, gitlab
from enginegate.tools.ci.jobs import MARK, CiPipeline, document, plan_pipeline

_PATHS = {"gitlab": gitlab.PATH, "github": github.PATH}
_BUILDERS = {"gitlab": gitlab.build, "github": github.build}
_MAX_BYTES = 2**22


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
        content = _BUILDERS[platform](pipeline, f"{self.command} --check")
        self.text = document(self.command, pipeline.gaps, content)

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


def write_text(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}).") from None
