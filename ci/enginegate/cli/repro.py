"""`enginegate repro`"""

import re
import shlex
from argparse import Namespace
from dataclasses import replace

from enginegate.backends import BackendSpec, choose_backend
from enginegate.cli import check
from enginegate.cli.arguments import build_parser
from enginegate.cli.plan import make_plan
from enginegate.cli.replay import repro_command, run_replay, saved_requests
from enginegate.errors import ExitCode, InputError
from enginegate.plan.case import Case
from enginegate.plan.machine import Machine
from enginegate.plan.planner import Plan
from enginegate.plan.records import parse
from enginegate.plan.settings import Settings
from enginegate.report.journal import read_journal
from enginegate.report.runs import start_run
from enginegate.report.stale import JOURNAL
from enginegate.report.terminal import Terminal
from enginegate.run.runner import execute, open_session
from enginegate.tools.repro.container import in_container
from enginegate.tools.repro.minimize import Minimal, Trials, differing, minimize, nearest, obstacle, varied
from enginegate.tools.repro.original import Original, differences, report_file


def main(arguments: Namespace) -> ExitCode:
    original, terminal, machine = Original.read(arguments.report, arguments.case), Terminal(), Machine.detect()
    recorded = _recorded_command(original, arguments)
    in_flight = saved_requests(original, arguments)
    if arguments.container is not None:
        return in_container(original, arguments, machine)
    if report_file(arguments.report).resolve().parent == arguments.out.resolve():
        raise InputError(f"--out {arguments.out} holds the report to reproduce. Give another folder.")
    terminal.say(f"The report's command: {original.fact('repeat')}", "bold")
    if original.run is None:
        terminal.say("The report does not say what it ran on.")
    elif rows := list(differences(original.run, start_run((), machine))):
        terminal.table(("differs", "there", "here"), rows)
    else:
        terminal.say("This machine differs in nothing that the report records.")
    if arguments.dry_run:
        return ExitCode.PASSED

    backend = choose_backend(recorded.backend)
    whole = _plan(recorded, backend, machine)
    case = _case(whole, original, arguments)
    if reason := obstacle(case, backend):
        raise InputError(f"{case.id}: {reason}.")
    plan = replace(whole, cases=[case], left_out=[])
    if in_flight:
        code = run_replay(in_flight, plan, backend, recorded, arguments)
        if code == ExitCode.FAILED or arguments.requests:
            return code
        terminal.say("\nThe saved requests alone did not kill the engine here, so the whole case is run.", "bold")
    again = shlex.join(arguments.argv)
    code = execute(plan, backend, machine, recorded, lambda _: again, arguments.keyword, verbose=True)
    if arguments.minimize and code == ExitCode.FAILED:
        passing = [
            other.settings
            for other in whole.cases
            if other.id in original.passed_cases and other.model_name == case.model_name
        ]
        plain = Settings() if backend.unsupported(case.shape, Settings()) is None else Settings(dtype="float16")
        _minimize(plan, nearest(case.settings, passing, plain), backend, recorded, arguments)
    elif arguments.minimize:
        terminal.say("No check fails here, so there is nothing to minimize.")
    return code


def _recorded_command(original: Original, arguments: Namespace) -> Namespace:
    """A report is a download. It is read as our own arguments, and may not grant itself trust or receive a key."""
    text = str(original.fact("repeat"))
    try:
        words = shlex.split(text)
    except ValueError:
        words = []
    if words[:2] not in (["enginegate", "run"], ["enginegate", "check"]):
        raise InputError(f"{original.case} has no `run` or `check` command to repeat. It has: {text}")
    recorded = build_parser().parse_args(words[1:])
    if getattr(recorded, "source", None) or getattr(recorded, "slurm", None):
        raise InputError(f"{original.case} runs commands that the report names. Read this, then run it: {text}")
    if getattr(recorded, "trust_remote_code", False) and not arguments.trust_remote_code:
        raise InputError(f"{original.case} ran the model's own code. To allow that here, add --trust-remote-code.")
    if getattr(recorded, "url", None) and not arguments.url:
        raise InputError(f"{original.case} checked the server at {recorded.url}. Name the one to check with --url.")
    own = {name: getattr(arguments, name) for name in ("out", "argv", "url", "suites", "share_gpu")}
    return Namespace(**vars(recorded) | {name: value for name, value in own.items() if value} | {"command": "repro"})


def _plan(recorded: Namespace, backend: BackendSpec, machine: Machine) -> Plan:
    if hasattr(recorded, "model"):
        return check.plan_of(check.make_case(recorded, backend))
    return make_plan(recorded, backend, machine)


def _case(plan: Plan, original: Original, arguments: Namespace) -> Case:
    case = next((case for case in plan.cases if case.id == original.case), None)
    if case is None:
        commit = f" Check out commit {original.run.commit[:12]}." if original.run and original.run.commit else ""
        raise InputError(f"the suites here do not plan {original.case}; `enginegate plan` lists what they do.{commit}")
    if revision := original.fact("revision"):
        case = replace(case, model=case.model.model_copy(update={"revision": str(revision)}))
    changed = dict(case.settings) | dict(arguments.changes)
    return varied(case, parse(Settings, changed, lambda keys: f"--with {keys[0]}"), arguments.max_prompt)


def _minimize(plan: Plan, baseline: Settings, backend: BackendSpec, recorded: Namespace, arguments: Namespace) -> None:
    (case,), terminal = plan.cases, Terminal()
    failed = next(
        result for result in read_journal(arguments.out / JOURNAL).results(None) if result.outcome == "failed"
    )
    terminal.say(f"\nMinimizing {failed.name}, towards {baseline.label()}", "bold")
    with open_session(recorded, backend, Machine.detect(), terminal) as session:
        trials = Trials(session, plan, failed, terminal)
        found = minimize(case.settings, baseline, failed.facts.get("longest_prompt", 0), trials)
    changes = dict(arguments.changes) | {
        axis: _spelled(found.settings, axis) for axis in differing(found.settings, case.settings)
    }
    keyword = " and ".join(re.findall(r"\w+", failed.name.replace(case.id, " ")))
    flags = ["-k", keyword, *(f"--with={axis}={value}" for axis, value in changes.items())]
    flags += [f"--max-prompt={found.max_prompt}"] * bool(found.max_prompt)
    terminal.say(f"\n{_conclusion(found, baseline)}", "bold")
    terminal.say(f"Repeat with: {repro_command(arguments, *flags)}")


def _conclusion(found: Minimal, baseline: Settings) -> str:
    needed = [f"{axis}={_spelled(found.settings, axis)}" for axis in found.axes]
    needed += [f"a prompt of {found.max_prompt} tokens"] * bool(found.max_prompt)
    if not needed:
        return f"It fails with {baseline.label()} too, and with any prompt. Look at the model and the machine."
    caveat = f" The check cannot run without {' or '.join(found.untried)}." * bool(found.untried)
    return f"The smallest change from {baseline.label()} that still fails: {', '.join(needed)}.{caveat}"


def _spelled(settings: Settings, axis: str) -> str:
    return str(getattr(settings, axis)).lower()
