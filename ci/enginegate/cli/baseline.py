"""`enginegate baseline`"""

from argparse import Namespace
from pathlib import Path

from enginegate.errors import ExitCode
from enginegate.harness.speed.baselines import FILE, Baselines, in_force
from enginegate.harness.speed.records import Key
from enginegate.plan.suite import suites_folder
from enginegate.report.terminal import Terminal
from enginegate.report.text import plural, printable
from enginegate.tools.baseline import Accepted, accept, read_measurements


def main(arguments: Namespace) -> ExitCode:
    suites = suites_folder(arguments.suites)
    baselines = Baselines.read(suites)
    if arguments.action == "ls":
        _list(baselines, suites)
    else:
        _accept(baselines, suites, arguments)
    return ExitCode.PASSED


def _list(baselines: Baselines, suites: Path) -> None:
    terminal = Terminal()
    for key in dict.fromkeys(baseline.key for baseline in baselines.baselines):
        history = baselines.history(key)
        last_day = history[-1].measured[: len("YYYY-MM-DD")]
        runs = f"{len(in_force(history))} of {len(history)} runs in force, the last from {last_day}"
        terminal.say(printable(f"{_name(key)}\n    {runs}"))
    count = len(baselines.baselines)
    terminal.say(f"{count or 'no'} {plural(count, 'baseline')} in {suites / FILE}")


def _accept(baselines: Baselines, suites: Path, arguments: Namespace) -> None:
    terminal = Terminal()
    measurements = read_measurements(arguments.paths, arguments.keyword)
    for measurement in measurements:
        if measurement.disturbed:
            terminal.say(printable(f"left out: {measurement.key.case}: {measurement.disturbed}"), "yellow")
    for accepted in accept(baselines, measurements, suites, arguments.fresh):
        effect = f"{_effect(accepted)}; runs in force: {accepted.runs_in_force}"
        terminal.say(printable(f"{_name(accepted.key)}\n    {effect}"))
    terminal.say(f"Commit {suites / FILE}", "bold")


def _effect(accepted: Accepted) -> str:
    if not accepted.new_runs:
        return "already accepted"
    if accepted.new_runs[0].restarts:
        return "starts a new baseline"
    return "accepted"


def _name(key: Key) -> str:
    timed_with = key.backend if key.tool == "enginegate" else key.tool
    return f"{key.case}: {timed_with} on {key.hardware()}; {key.workload}"
