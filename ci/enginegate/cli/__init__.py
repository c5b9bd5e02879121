"""The `enginegate` command."""

import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import threading
import traceback
from argparse import Namespace
from collections.abc import Sequence

from enginegate.cli.arguments import build_parser
from enginegate.errors import ExitCode, GateError
from enginegate.launch.process.signals import follow_parent
from enginegate.report.redact import redact
from enginegate.report.stale import never_stale
from enginegate.report.text import inert

_EXIT_SECONDS = 3.0
"""How long the process may take to exit. Python would wait for ever for a thread that some test has left."""
_KILLED_BY_SIGPIPE = 128 + signal.SIGPIPE
"""The exit code that a shell gives a program whose reader has gone."""
_OBJECTS_BETWEEN_SWEEPS = 50_000
"""Imports and plans make many objects that all stay. At Python's default of 700, sweeping them is much of the time."""


def console() -> int:
    """Run `main` as a whole process, which ends even if a thread does not."""
    gc.set_threshold(_OBJECTS_BETWEEN_SWEEPS)
    code = main()
    gc.freeze()  # or the interpreter sweeps everything once more as it exits
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    timer.daemon = True
    timer.start()
    return code


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # model output reaches consoles that are not UTF-8
    if argv is None:
        argv = sys.argv[1:]
    arguments = build_parser().parse_args(argv)
    arguments.argv = ["enginegate", *argv]
    follow_parent()
    try:
        return _run_command(arguments)
    except GateError as error:
        print(inert(redact(f"enginegate: {error}")), file=sys.stderr)
        return int(error.exit_code)
    except KeyboardInterrupt:
        print("enginegate: interrupted", file=sys.stderr)
        return int(ExitCode.NO_VERDICT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return _KILLED_BY_SIGPIPE
    except Exception:
        # Python's own exit code of 1 would say that a check had failed.
        print(inert(redact(traceback.format_exc())), end="", file=sys.stderr)
        return int(ExitCode.NO_VERDICT)


def _run_command(arguments: Namespace) -> int:
    # Each command imports only what it uses, which keeps `plan` quick.
    command = importlib.import_module(f"enginegate.cli.{arguments.command}")
    if arguments.command in ("run", "check"):
        with never_stale(arguments.out):
            return int(command.main(arguments))
    return int(command.main(arguments))
