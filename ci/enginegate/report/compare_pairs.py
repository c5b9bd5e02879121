"""Finds the cases of two runs that stand for each other although their ids differ, as a model and its copy do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from enginegate.errors import InputError, unknown
from enginegate.report.results import Result

_CHECK_SUITE = "check"
"""The suite of `enginegate check`, whose cases are named after whatever folder it was given."""


@dataclass(frozen=True)
class _Case:
    """What a report says of a case's identity."""

    id: str
    suite: str
    model: str | None
    configuration: str | None


def pair_cases(run_a: Sequence[Result], run_b: Sequence[Result], asked: Sequence[Sequence[str]]) -> dict[str, str]:
    """For some cases that only A has, the id of the case in B that stands for each.

    A suite's models are paired only when that is asked for. One that took another's place is a loss of coverage.
    """
    only_a = _cases(run_a, without=run_b)
    only_b = _cases(run_b, without=run_a)
    paired: dict[str, str] = {}
    for name_a, name_b in asked:
        found = _asked_pairs(_called(name_a, only_a, "A"), _called(name_b, only_b, "B"))
        if not found:
            raise InputError(
                f"--pair {name_a} {name_b}: they have no two cases with the same suite and settings. "
                "To pair cases of one suite whose settings differ, give their ids."
            )
        paired |= found
        only_a = [case for case in only_a if case.id not in found]
        only_b = [case for case in only_b if case.id not in found.values()]
    return paired | _alike([case for case in only_a if case.suite == _CHECK_SUITE], only_b)


def renamed(results: Sequence[Result], ids: Mapping[str, str]) -> list[Result]:
    """The results, with other ids for some of their cases."""
    changed = []
    for result in results:
        old = result.facts.get("case", "")
        if new := ids.get(old):
            result = replace(result, name=result.name.replace(old, new), facts=result.facts | {"case": new})
        changed.append(result)
    return changed


def _cases(results: Sequence[Result], without: Sequence[Result]) -> list[_Case]:
    shared = {result.facts.get("case") for result in without}
    cases = {}
    for result in results:
        facts = result.facts
        if facts.get("case") and facts["case"] not in shared:
            cases[facts["case"]] = _Case(facts["case"], result.suite, facts.get("model"), facts.get("configuration"))
    return list(cases.values())


def _called(name: str, cases: Sequence[_Case], run: str) -> list[_Case]:
    found = [case for case in cases if name in (case.id, case.model)]
    if not found:
        known = {case.model or case.id for case in cases}
        raise InputError(
            f"--pair: of what only {run} has and is not yet paired, {unknown('model or case', name, known)}"
        )
    return found


def _asked_pairs(in_a: Sequence[_Case], in_b: Sequence[_Case]) -> dict[str, str]:
    if len(in_a) == len(in_b) == 1 and in_a[0].suite == in_b[0].suite:
        return {in_a[0].id: in_b[0].id}
    return _alike(in_a, in_b)


def _alike(in_a: Sequence[_Case], in_b: Sequence[_Case]) -> dict[str, str]:
    """The pairs that have the same suite and settings, where there is no other choice on either side."""
    sole_b = _sole(in_b)
    return {case: sole_b[key] for key, case in _sole(in_a).items() if key in sole_b}


def _sole(cases: Sequence[_Case]) -> dict[tuple[str, str], str]:
    """The id of each case that is the only one with its suite and settings."""
    groups: dict[tuple[str, str], list[str]] = {}
    for case in cases:
        if case.configuration:
            groups.setdefault((case.suite, case.configuration), []).append(case.id)
    return {key: ids[0] for key, ids in groups.items() if len(ids) == 1}
