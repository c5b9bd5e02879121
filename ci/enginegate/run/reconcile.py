"""Sets a run's results against its plan. Green means tested, so whatever did not run is an error."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from enginegate.errors import GateError
from enginegate.launch.process.ending import end_all
from enginegate.plan.planner import Plan
from enginegate.report.journal import Journal
from enginegate.report.results import Result, of_cases, problem, verdict

_TICK_SECONDS = 0.01
"""The kernel rounds a process's birth down to a clock tick."""


def untested(plan: Plan, results: Sequence[Result], checked: set[str] | None, keyword: str | None) -> Iterator[Result]:
    """An error for each suite, case or feature that no check judged.

    `checked` are the cases that some test applies to. It is None when bad input has already explained any gap.
    """
    if keyword and not results and not plan.partial:
        message = f"-k {keyword!r} matches no check in this tier. `enginegate plan` lists the cases."
        yield problem("enginegate", "(run)", message)
        return
    for suite, folder in plan.suites.items():
        own = [result for result in results if result.suite == suite]
        cases = [case.id for case in plan.cases if case.suite == suite]
        checks = of_cases(own)
        if checks and all(result.outcome == "skipped" for result in checks) and suite not in plan.partial:
            yield problem(suite, "(suite)", f"every check was skipped: {checks[0].message}")
        elif not cases and not own and not keyword:
            yield problem(suite, "(suite)", _why_no_case(plan, suite))
        elif checked is not None:
            message = f"no test in {folder} applies to this case. Add a test_*.py that takes `engine`."
            yield from (problem(suite, case, message) for case in cases if case not in checked)
        # A failed check may have stopped short of a gate, and -k leaves some out on purpose.
        if keyword or verdict(own) != "passed":
            continue
        for result in own:
            if idle := " and ".join(result.facts.get("unexercised", ())):
                yield problem(suite, result.facts["case"], f"the case has {idle}, but no test in {folder} judges them.")


def _why_no_case(plan: Plan, suite: str) -> str:
    message = "no case is planned in this tier. See `enginegate plan`."
    for left_out in plan.left_out:
        if left_out.id.startswith(f"{suite}-"):
            return f"{message} It leaves out {left_out.id}: {left_out.reason}."
    return message


def set_aside(plan: Plan) -> list[Result]:
    """A skipped result for each case that this run was not to start."""
    unrun = (problem(aside.case.suite, aside.case.id, aside.reason) for aside in plan.set_aside)
    return [replace(result, outcome="skipped", facts={"set_aside": True}) for result in unrun]


def too_few(results: Sequence[Result], least: int) -> Iterator[Result]:
    """An error if fewer checks reached a verdict than --min-checks asks for."""
    executed = sum(result.outcome in ("passed", "failed") for result in results)
    if executed < least:
        yield problem(
            "enginegate", "(run)", f"only {executed} checks reached a verdict; --min-checks asks for {least}."
        )


def never_run(tests: Sequence[str]) -> list[Result]:
    """A skipped result for each test that applies to no case, which only the whole nightly tier can show."""
    message = "it applies to no case on this backend, in any tier"
    return [replace(problem(test.partition("/")[0], test, message), outcome="skipped") for test in tests]


def left_running(journal: Journal, processes: Sequence[psutil.Process], suspects: Sequence[str] = ()) -> None:
    """End what tests started and forgot, which may hold a GPU or a port, and blame the check that started each."""
    # A process's birth is counted from the boot, whose own time is known only to a second.
    boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    state = journal.state
    names: dict[str, list[str]] = {}
    for process in processes:
        with contextlib.suppress(psutil.Error):
            born = process.create_time() - psutil.boot_time() + boot + _TICK_SECONDS
            before = [check for check in suspects or state.started if state.started[check] <= born]
            names.setdefault(before[-1] if before else "(run)", []).append(f"{process.name()} ({process.pid})")
    end_all(processes)
    for check, left in names.items():
        suite = state.planned[check].suite if check in state.planned else "enginegate"
        message = f"it left {', '.join(left)} running, which enginegate has ended."
        # Under the check's own key, so that a resumed run repeats the check instead of forgetting this.
        key = check if check in state.finished else f"{check} (clean-up)"
        blame = problem(suite, f"{check.rpartition('::')[2]} (clean-up)", message)
        with contextlib.suppress(GateError):  # with a full disk, the state has it all the same
            journal.finish(key, [*state.finished.get(key, ()), blame])
