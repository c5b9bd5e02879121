"""Which native suites a command line asks for, and their place in a run."""

import functools
from argparse import Namespace
from collections.abc import Sequence

from enginegate.errors import InputError
from enginegate.harness.session import Session
from enginegate.plan.placement import Placement
from enginegate.plan.suite import is_native, suite_names, suites_folder
from enginegate.report.journal import Journal
from enginegate.report.results import problem
from enginegate.report.terminal import Terminal
from enginegate.run.native.planner import NativePlan, NativeSelection, plan_native
from enginegate.run.native.runner import NativeRunner


def native_plans(arguments: Namespace, line: str | None = None) -> list[NativePlan]:
    """Those named, or with --source and no name, all. Given a `line`, a named one is planned without a checkout."""
    folder, source = suites_folder(arguments.suites), arguments.source
    known = suite_names(folder)
    asked = dict.fromkeys(arguments.names or (known if source else ()))
    names = [name for name in asked if name in known and is_native(folder / name)]
    if names and not source and not line:
        raise InputError(f"the {names[0]} suite builds a source checkout of TensorRT-LLM. Name it with --source DIR.")
    if not names and (source or arguments.variables or arguments.build_only):
        raise InputError(
            "--source, --set and --build-only are for a native suite, as in `enginegate run native --source DIR`."
        )
    selection = NativeSelection(
        source=source,
        line=line or "",
        tier=arguments.tier,
        keyword=getattr(arguments, "keyword", None),
        shard=arguments.shard,
        build_only=arguments.build_only,
        variables=dict(arguments.variables),
    )
    return [plan_native(folder / name, selection) for name in names]


def passed_over(arguments: Namespace) -> list[str]:
    """A command that names no suite says which it did not take, so that green is not read as covering them."""
    folder = suites_folder(arguments.suites)
    names = [] if arguments.names or arguments.source else suite_names(folder)
    return [f"the {name} suite is not included: it needs --source DIR" for name in names if is_native(folder / name)]


def run_native(runners: Sequence[NativeRunner], session: Session, journal: Journal, terminal: Terminal) -> None:
    """They come last, because they install a wheel into the environment that the other suites run in."""

    def record(runner: NativeRunner) -> None:
        journal.finish(runner.suite, runner.results())

    # Each step builds on those before it, so the journal keeps, and a resumed run repeats, a suite as a whole.
    left = [runner for runner in runners if runner.suite not in journal.ledger.finished]
    for runner in left:
        journal.plan({runner.suite: problem(runner.suite, "(suite)", "")})
        record(runner)
    for runner in left:
        session.pool.close()  # the workers hold GPU memory
        if runner.needs_gpus:
            session.take_gpus(lambda machine: Placement(machine.gpus))
        runner.run(terminal, functools.partial(record, runner))
