"""What `enginegate repro` is asked to do."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from enginegate.run.options import CheckOptions, RunOptions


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
    keyword: str | None = None
    """-k"""
    changes: Sequence[tuple[str, str]] = ()
    """--with"""
    max_prompt: int | None = None
    requests: tuple[int, ...] = ()
    url: str | None = None
    trust_remote_code: bool = False
    share_gpu: bool = False
    suites: Path | None = None

    def command(self, *flags: str) -> str:
        """This `repro`, with what it was told of the place, and with other flags."""
        command = ["enginegate", "repro", str(self.report), self.case, *flags]
        if self.suites:
            command.append(f"--suites={self.suites}")
        if self.url:
            command.append(f"--url={self.url}")
        if self.trust_remote_code:
            command.append("--trust-remote-code")
        if self.share_gpu:
            command.append("--share-gpu")
        return shlex.join(command)


@dataclass(frozen=True)
class RecordedCommand:
    """The `run` or `check` that a report gives for a case, with this machine's folders and server in it."""

    run: RunOptions
    check: CheckOptions | None
    """None for a case of a suite."""
