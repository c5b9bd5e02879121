"""Sets a run's results against its plan. Green means tested, so whatever did not run is an error."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from enginegate.errors import GateError
from enginegate.harness.claims import DIRECTION, LEFT_TO_DIRECTION, QUALITY_BUDGET, Claim, claims_of
from enginegate.launch.process.ending import end_all
from enginegate.plan.case import Case
from enginegate.plan.planner import Plan
from enginegate.report.journal import Journal
from enginegate.report.results import Result, of_cases, problem, verdict
from enginegate.report.text import first_and_more

_TICK_SECONDS = 0.01
"""The kernel rounds a process's birth down to a clock tick."""


def untested(plan: Plan, results: Sequence[Result], checked: set[str] | None, keyword: str | None) -> Iterator[Result]:
    """An error for each suite or case that no check judged.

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


def unjudged(plan: Plan, results: Sequence[Result]) -> tuple[list[Result], list[str]]:
    """An error for each thing that a case declares and no check judged, and a note for each that has an excuse."""
    by_case = _by_case(results)
    errors = []
    notes = []
    for case in plan.cases:
        own = by_case.get(case.id, [])
        if verdict(own) != "passed":
            continue  # a check that did not pass may have stopped short of its gate, and the report shows that
        judged = {name for result in own for name in result.facts.get("judged", ())}
        waived = any(result.outcome == "skipped" and result.facts.get("waiver") for result in own)
        for claim in claims_of(case):
            if claim.name in judged or _is_for_other_cases(claim, case, plan):
                continue
            if waived or claim.is_left_to_the_tests(judged):
                notes.append(f"the {claim.name} of {case.id}, which no gate judged")
                continue
            message = (
                f"the case has {claim.name}, but no test in {plan.suites[case.suite]} judges that. Add "
                f'`test_{claim.check} = checks.standard("{claim.check}")`. If that check is skipped, see why.'
            )
            errors.append(problem(case.suite, case.id, message))
    return errors, notes


def lacking_direction(plan: Plan, results: Sequence[Result]) -> Iterator[Result]:
    """An error for each case whose passes left small defects to a direction check that did not judge it."""
    by_case = _by_case(results)
    for case in plan.cases:
        own = by_case.get(case.id, [])
        if verdict(own) != "passed":
            continue  # it is no pass as it is
        # A waived failure was judged. Any other skip reached no verdict, whatever it had noted by then.
        decided = [result for result in own if result.outcome == "passed" or result.facts.get("waiver")]
        judged = {name for result in decided for name in result.facts.get("judged", ())}
        if LEFT_TO_DIRECTION in judged and DIRECTION not in judged:
            message = (
                "rounding changes this model's routes so much that its checks left small defects to the direction "
                'check, which did not judge it. Add `test_direction = checks.standard("direction")` to the suite, '
                "and let any -k match it. If that check is skipped, see why, or try a wider precision."
            )
            yield problem(case.suite, case.id, message)


def _by_case(results: Sequence[Result]) -> dict[str | None, list[Result]]:
    by_case: dict[str | None, list[Result]] = {}
    for result in results:
        by_case.setdefault(result.facts.get("case"), []).append(result)
    return by_case


def _is_for_other_cases(claim: Claim, case: Case, plan: Plan) -> bool:
    """A suite's budget is for its quantized cases, if it has any."""
    return claim.name == QUALITY_BUDGET and not case.settings.quantized and case.suite in plan.quantizing


def left_out(plan: Plan) -> list[str]:
    """The suites and cases that were never planned, in a phrase for each reason."""
    by_reason: dict[str, list[str]] = {}
    for case in plan.left_out:
        by_reason.setdefault(case.reason, []).append(case.id)
    return [*plan.passed_over, *(f"{first_and_more(ids)}: {reason}" for reason, ids in by_reason.items())]


def beyond_the_checks(plan: Plan, reference_option: str) -> list[str]:
    """What the plan's models have and no check can judge. `reference_option` is how the user names an original."""
    shipped = list(dict.fromkeys(case.model_name for case in plan.cases if not case.has_original))
    with_images = list(dict.fromkeys(case.model_name for case in plan.cases if case.shape.images))
    phrases = []
    if shipped:
        phrases.append(
            f"the quality and the scales of {first_and_more(shipped)}, since only the quantized checkpoint is at hand. "
            f"Name the model that it was made from with {reference_option}, and they are judged too"
        )
    if with_images:
        phrases.append(f"images and other inputs that are not text, which {first_and_more(with_images)} can take")
    return phrases


def idle(tests: Sequence[str]) -> list[str]:
    """The tests that apply to no case of this run, in a phrase for each suite."""
    by_suite: dict[str, list[str]] = {}
    for test in dict.fromkeys(tests):
        by_suite.setdefault(test.partition("/")[0], []).append(test.rpartition("::")[2])
    return [f"tests of {suite} that apply to no case here: {', '.join(names)}" for suite, names in by_suite.items()]


def _why_no_case(plan: Plan, suite: str) -> str:
    message = "no case is planned in this tier. See `enginegate plan`."
    for case in plan.left_out:
        if case.id.startswith(f"{suite}-"):
            return f"{message} It leaves out {case.id}: {case.reason}."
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
