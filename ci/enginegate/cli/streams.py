"""Standard output and error: they may be closed or lose their reader, and what goes to them is made safe."""

import io
import os
import sys
from typing import Any, TextIO

from enginegate.report.redact import redact
from enginegate.report.text import inert, printable


class Outlet(io.FileIO):
    """A standard stream that drops what it cannot write, so that a run still ends, with its report and its verdict."""

    error: OSError | None = None
    """Why output was lost, if any was."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            _open_null_as(self.fileno())  # also for the programs that are started later
            return super().write(data)


def protect_streams() -> Outlet:
    """Put outlets under this process's stdout and stderr. Returns that of stdout."""
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        if stream is None:
            _open_null_as(descriptor)  # or the next file to be opened would take its number, and its output
    out = Outlet(1, "w", closefd=False)
    sys.stdout = _text_stream(out, like=sys.stdout)
    sys.stderr = _text_stream(Outlet(2, "w", closefd=False), like=sys.stderr)
    # pytest turns to these while the others are redirected.
    vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)
    return out


def safe(text: str) -> str:
    """The whole text, with no secret, no control character and no line that a CI runner would obey."""
    return inert(printable(redact(text), limit=sys.maxsize))


def _text_stream(outlet: Outlet, like: TextIO | None) -> TextIO:
    by_line = like is None or bool(like.line_buffering) or getattr(like, "write_through", False)
    encoding = like.encoding if like else "utf-8"
    return io.TextIOWrapper(io.BufferedWriter(outlet), encoding, "backslashreplace", line_buffering=by_line)


def _open_null_as(descriptor: int) -> None:
    null = os.open(os.devnull, os.O_RDWR)
    if null == descriptor:
        os.set_inheritable(null, True)
    else:
        os.dup2(null, descriptor)
        os.close(null)
