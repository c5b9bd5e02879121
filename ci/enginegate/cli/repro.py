"""`enginegate repro`"""

import shlex
from argparse import Namespace
from dataclasses import replace

from enginegate.cli.arguments import build_parser, options_from
from enginegate.errors import ExitCode, InputError
from enginegate.run.options import CheckOptions, RunOptions
from enginegate.tools.repro.options import RecordedCommand, ReproOptions
from enginegate.tools.repro.original import Original
from enginegate.tools.repro.reproduce import reproduce


def main(arguments: Namespace) -> ExitCode:
    options = options_from(ReproOptions, arguments)
    original = Original.read(options.report, options.case)
    return reproduce(original, _recorded_command(original, options, arguments.argv), options)


def _recorded_command(original: Original, options: ReproOptions, argv: list[str]) -> RecordedCommand:
    """A report is a download. It is read as our own arguments, and may not grant itself trust or receive a key."""
    text = original.command
    try:
        words = shlex.split(text)
    except ValueError:
        words = []
    if words[:2] not in (["enginegate", "run"], ["enginegate", "check"]):
        raise InputError(f"{original.case} has no `run` or `check` command to repeat. It has: {text}")
    recorded = build_parser().parse_args(words[1:])
    run = options_from(RunOptions, recorded, command="repro", argv=argv, out=options.out, keyword=options.keyword)
    run = replace(run, suites=options.suites or run.suites, share_gpu=options.share_gpu or run.share_gpu, reuse=False)
    run = replace(run, require=None)  # the job insisted on its GPUs, but `repro` is for another machine too
    if recorded.command == "run":
        if recorded.source or recorded.slurm:
            raise InputError(f"{original.case} runs commands that the report names. Read this, then run it: {text}")
        return RecordedCommand(run, None)
    if recorded.trust_remote_code and not options.trust_remote_code:
        raise InputError(f"{original.case} ran the model's own code. To allow that here, add --trust-remote-code.")
    if recorded.url and not options.url:
        raise InputError(f"{original.case} checked the server at {recorded.url}. Name the one to check with --url.")
    return RecordedCommand(replace(run, names=["check"]), options_from(CheckOptions, recorded, url=options.url))
