"""The part of `enginegate repro` for a case whose engine died: replays the saved requests, and shrinks them."""

import shlex
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest

from enginegate.backends import BackendSpec
from enginegate.errors import ExitCode, InputError
from enginegate.harness.in_flight import InFlight, describe
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan
from enginegate.report.terminal import Terminal
from enginegate.run.runner import execute, open_session
from enginegate.tools.repro.original import Original
from enginegate.tools.repro.replay import Numbers, Replayer, fewest


class _Saved:
    """The pytest plugin that hands the requests to the test that sends them."""

    def __init__(self, saved: InFlight) -> None:
        self._saved = saved

    @pytest.fixture
    def in_flight(self) -> InFlight:
        return self._saved


def saved_requests(original: Original, arguments: Namespace) -> InFlight | None:
    """None where the case is to be run instead: nothing was saved, or the user asks for certain checks or prompts."""
    saved = original.fact("in_flight")
    if saved is None or arguments.keyword or arguments.max_prompt:
        if arguments.requests:
            raise InputError("--requests is for a report that has saved requests, and takes no -k or --max-prompt.")
        return None
    try:
        in_flight = InFlight.read(saved)
    except InputError as error:
        raise InputError(f"{arguments.report}: {error}") from None
    if max(arguments.requests, default=0) > len(in_flight.requests):
        raise InputError(f"--requests: the report has only {len(in_flight.requests)} saved requests.")
    return in_flight


def run_replay(
    in_flight: InFlight, plan: Plan, backend: BackendSpec, recorded: Namespace, arguments: Namespace
) -> ExitCode:
    """`plan` has the one case. The replay writes a report of its own, and fails if the engine dies."""
    (case,), terminal, machine = plan.cases, Terminal(), Machine.detect()
    numbers: Numbers = arguments.requests or tuple(range(1, len(in_flight.requests) + 1))
    terminal.say(f"Replaying {len(numbers)} of the {len(in_flight.requests)} requests that were in flight.", "bold")
    if in_flight.had_processors:
        terminal.say("They go without their logits processors, which are code and were not saved.", "yellow")
    # With no `reuse`, the run has no lanes and stores no verdict, as under `check`.
    alone = Namespace(**{name: value for name, value in vars(recorded).items() if name != "reuse"})
    plan = replace(plan, suites={case.suite: Path(__file__).parents[1] / "tools" / "repro" / "replayed"})
    again = shlex.join(arguments.argv)
    code = execute(plan, backend, machine, alone, lambda _: again, plugins=[_Saved(in_flight.only(numbers))])
    if code != ExitCode.FAILED or not arguments.minimize:
        return code
    if case.server and case.server.url:
        terminal.say("To minimize, enginegate has to start the server again and again. Give a suite its `command`.")
        return code

    terminal.say("\nMinimizing the requests", "bold")
    with open_session(recorded, backend, machine, terminal) as session:
        needed = fewest(numbers, Replayer(session, case, in_flight, terminal.say).dies_of)
    terminal.say(f"\nThe fewest requests that still kill it: {len(needed)} of {len(in_flight.requests)}.", "bold")
    for number in needed:
        terminal.say(f"  {number}: {describe(in_flight.requests[number - 1])}")
    flags = [f"--with={axis}={value}" for axis, value in arguments.changes]
    terminal.say(f"Repeat with: {repro_command(arguments, *flags, '--requests=' + ','.join(map(str, needed)))}")
    return code


def repro_command(arguments: Namespace, *flags: str) -> str:
    """This `repro`, with what it was told of the place, and with other flags."""
    command = ["enginegate", "repro", str(arguments.report), arguments.case, *flags]
    command += [f"--{name}={getattr(arguments, name)}" for name in ("suites", "url") if getattr(arguments, name)]
    if arguments.trust_remote_code:
        command.append("--trust-remote-code")
    if arguments.share_gpu:
        command.append("--share-gpu")
    return shlex.join(command)
