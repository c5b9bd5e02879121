"""`enginegate baseline`"""

from argparse import Namespace
from pathlib import Path

from enginegate.errors import ExitCode, InputError
from enginegate.harness.speed.baselines import FILE, Baselines, in_force
from enginegate.harness.speed.records import Key, Measurement
from enginegate.plan.records import dotted, parse
from enginegate.plan.suite import suites_folder
from enginegate.report.summary import read_summary
from enginegate.report.terminal import Terminal
from enginegate.report.text import printable


def main(arguments: Namespace) -> ExitCode:
    suites, terminal = suites_folder(arguments.suites), Terminal()
    before = Baselines.read(suites)
    if arguments.action == "ls":
        for key in dict.fromkeys(baseline.key for baseline in before.baselines):
            history = before.history(key)
            runs = (
                f"{len(in_force(history))} of {len(history)} runs in force, the last from {history[-1].measured[:10]}"
            )
            terminal.say(printable(f"{_name(key)}\n    {runs}"))
        terminal.say(f"{len(before.baselines) or 'no'} baseline{'s' * (len(before.baselines) != 1)} in {suites / FILE}")
        return ExitCode.PASSED
    found = [one for path in arguments.paths for one in _measurements(path) if arguments.keyword in one.key.case]
    for one in (one for one in found if one.disturbed):
        terminal.say(printable(f"left out: {one.key.case}: {one.disturbed}"), "yellow")
    if not (usable := [one for one in found if not one.disturbed]):
        raise InputError(
            "no timing here can become a baseline. Give the report of an undisturbed test that calls "
            "speed.against_stored(), as `enginegate run perf` has, and check any -k."
        )
    after = before.accept(usable, arguments.fresh)
    after.write(suites)
    for key in dict.fromkeys(one.key for one in usable):
        history = after.history(key)
        new = history[len(before.history(key)) :]
        did = "already accepted" if not new else "starts a new baseline" if new[0].restarts else "accepted"
        terminal.say(printable(f"{_name(key)}\n    {did}; runs in force: {len(in_force(history))}"))
    terminal.say(f"Commit {suites / FILE}", "bold")
    return ExitCode.PASSED


def _measurements(path: Path) -> list[Measurement]:
    """An interleaved engine shares its caches and its GPU with another, so its figures are no baseline."""
    facts = [result.facts["speed"] for result in read_summary(path) if isinstance(result.facts["speed"], list)]
    found = [parse(Measurement, one, lambda keys: f"{path}: speed.{dotted(keys)}") for own in facts for one in own]
    return [one for one in found if not one.against]


def _name(key: Key) -> str:
    return f"{key.case}: {key.backend if key.tool == 'enginegate' else key.tool} on {key.hardware()}; {key.workload}"
