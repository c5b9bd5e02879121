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
from enginegate.cli.earlier_report import report_command, retiring_report
from enginegate.cli.streams import protect_streams, safe
from enginegate.errors import ExitCode, GateError
from enginegate.launch.process.signals import follow_parent

_EXIT_SECONDS = 3.0
"""How long the process may take to exit. Python would wait for ever for a thread that some test has left."""
_KILLED_BY_SIGPIPE = 128 + signal.SIGPIPE
"""The exit code that a shell gives a program whose reader has gone."""
_OBJECTS_BETWEEN_SWEEPS = 50_000
"""Imports and plans make many objects that all stay. At Python's default of 700, sweeping them is much of the time."""


def console() -> int:
    """Run `main` as a whole process, which ends even if a thread does not."""
    gc.set_threshold(_OBJECTS_BETWEEN_SWEEPS)
    stdout = protect_streams()
    code = main()
    gc.freeze()  # or the interpreter sweeps everything once more as it exits
    sys.stdout.flush()
    if stdout.error and code == ExitCode.PASSED and not report_command(sys.argv[1:]):
        code = _lost_output(stdout.error)
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    timer.daemon = True
    timer.start()
    return code


def _lost_output(error: OSError) -> int:
    """The exit code of a command that went well, but whose output is all that it makes."""
    if isinstance(error, BrokenPipeError):
        return _KILLED_BY_SIGPIPE
    print(f"enginegate: cannot write the output ({error.strerror}).", file=sys.stderr)
    return int(ExitCode.NO_VERDICT)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # model output reaches consoles that are not UTF-8
    if argv is None:
        argv = sys.argv[1:]
    try:
        with retiring_report(argv):
            return _run_command(_parse(argv))
    except GateError as error:
        print(safe(f"enginegate: {error}"), file=sys.stderr)
        return int(error.exit_code)
    except KeyboardInterrupt:
        print("enginegate: interrupted", file=sys.stderr)
        return int(ExitCode.NO_VERDICT)
    except BrokenPipeError:  # where a program calls `main` with streams of its own
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return _KILLED_BY_SIGPIPE
    except Exception:
        # Python's own exit code of 1 would say that a check had failed.
        print(safe(traceback.format_exc()), end="", file=sys.stderr)
        return int(ExitCode.NO_VERDICT)


def _parse(argv: Sequence[str]) -> Namespace:
    """argparse's complaints repeat the arguments, which may hold anything."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            arguments = build_parser().parse_args(argv)
    finally:
        print(safe(complaint.getvalue()), end="", file=sys.stderr)
    arguments.argv = ["enginegate", *argv]
    return arguments


def _run_command(arguments: Namespace) -> int:
    follow_parent()
    # Each command imports only what it uses, which keeps `plan` quick.
    command = importlib.import_module(f"enginegate.cli.{arguments.command}")
    return int(command.main(arguments))
