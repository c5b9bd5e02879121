"""What `enginegate repro` is asked to do."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from enginegate.run.options import CheckOptions, RunOptions
from enginegate.run.repeating import flags_of


@dataclass(frozen=True, kw_only=True)
class ReproOptions:
    """Each field is the argument of that name, and docs/repro.md describes them."""

    report: Path
    case: str
    out: Path
    minimize: bool = False
    container: str | None = None
    """An image, or empty for the report's own."""
    dry_run: bool = False
    suites: Path | None = None
    url: str | None = None
    trust_remote_code: bool = False
    share_gpu: bool = False
    keyword: str | None = None
    """-k"""
    changes: Mapping[str, str] = field(default_factory=dict)
    """--with"""
    max_prompt: int | None = None
    requests: tuple[int, ...] = ()

    def words(self) -> list[str]:
        """The command line that gives these options, apart from --out."""
        flags = flags_of(self, without=("report", "case", "out"))
        return ["enginegate", "repro", str(self.report), self.case, *flags]

    def repeat(self) -> str:
        """The command that shows the same failure again, and does not search."""
        return shlex.join(replace(self, minimize=False).words())


@dataclass(frozen=True)
class RecordedCommand:
    """The `run` or `check` that a report gives for a case, with this machine's folders and server in it."""

    run: RunOptions
    check: CheckOptions | None
    """None for a case of a suite."""
