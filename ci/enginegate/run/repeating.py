"""The commands that repeat a check.

They are made from the record of a run's options, and give every field that is not at its default. So a new option is
repeated unless it is listed here as one that must not be.
"""

import dataclasses
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

import pytest

from enginegate.plan.case import Case
from enginegate.run.options import CheckOptions, RunOptions, flag
from enginegate.run.plugin import case_of

Repeat = Callable[[Case, str | None], str]
"""Gives the command that runs a case again, with only the checks that match a -k expression if there is one."""

OF_THE_WHOLE_RUN = ("out", "shard", "changed_since", "resume", "reuse", "jobs", "min_checks", "deadline", "record")
"""The options that divide a run, bound it or keep its results. None changes a case, or how a check is judged."""
_NOT_FLAGS = ("command", "argv", "names")
_OF_NATIVE_SUITES = ("source", "variables", "build_only")
_OTHER_SPELLINGS = {"keyword": "-k", "variables": "--set", "changes": "--with"}


def repeat_case(options: RunOptions, case: Case, keyword: str | None) -> str:
    """The `enginegate run` for one case of a suite."""
    chosen = f"[{case.id}]"
    if keyword:
        chosen += f" and ({keyword})" if re.search(r"[\s()]", keyword) else f" and {keyword}"
    return _run_command(options, case.suite, chosen, _OF_NATIVE_SUITES)


def repeat_step(options: RunOptions, suite: str, step: str) -> str:
    """The `enginegate run` for one step of a native suite."""
    return _run_command(options, suite, f"[{step}]", ())


def repeat_check(wanted: CheckOptions, options: RunOptions, case: Case, keyword: str | None) -> str:
    """The `enginegate check` for its one case."""
    described = flags_of(wanted, without=("model", "tier"))
    return shlex.join(["enginegate", "check", wanted.model, *described, *_run_flags(options, keyword, ())])


def _run_command(options: RunOptions, suite: str, keyword: str, without: Collection[str]) -> str:
    return shlex.join(["enginegate", "run", suite, *_run_flags(options, keyword, without)])


def _run_flags(options: RunOptions, keyword: str | None, without: Collection[str]) -> list[str]:
    """The tier is always given, because `run` and `check` have different defaults."""
    others = flags_of(options, without=(*_NOT_FLAGS, *OF_THE_WHOLE_RUN, "tier", "keyword", *without))
    return ["--tier", options.tier, *others, *_spelled("keyword", keyword)]


def flags_of(options: Any, without: Collection[str]) -> list[str]:
    """The words of a command line that give a record of options, apart from the fields that `without` names."""
    words: list[str] = []
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if field.name not in without and value != field.default:
            words += _spelled(field.name, value)
    return words


def _spelled(name: str, value: object) -> Iterator[str]:
    option = _OTHER_SPELLINGS.get(name) or flag(name)
    if value is True:
        yield option
    elif value is not None:
        for text in _values(value):
            # Standing alone, a value that starts with a dash would be read as a flag.
            if text.startswith("-") or isinstance(value, Mapping | tuple):
                yield f"{option}={text}"
            else:
                yield from (option, text)


def _values(value: object) -> list[str]:
    """What follows the flag, for each time that it is given."""
    if isinstance(value, Mapping):
        return [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list):
        return [str(item) for item in value]
    if isinstance(value, tuple):
        return [",".join(map(str, value))]
    if isinstance(value, float):
        return [f"{Decimal(repr(value)).normalize():f}"]  # the flags take 0.00001, but not Python's 1e-05
    return [str(value)]


def check_keyword(name: str, case_id: str) -> str:
    """The -k expression for the check of this name, such as `[test_trigger-stopping]`.

    It leaves out the case's id, so that it still holds when the user changes a setting in the command.
    """
    function, _, rest = name.partition("[")
    parameters = rest.rpartition("]")[0]
    others = re.sub(rf"(^|-){re.escape(case_id)}(?=-|$)", "", parameters, count=1).removeprefix("-")
    return _exactly(f"{function}-{others}" if others else function)


def _exactly(name: str) -> str:
    """-k matches any part of a name. In brackets, a name is part of no longer one."""
    return "[" + re.sub(r"[^\w.:/+-]", "_", name) + "]"


class Repeats:
    """The pytest plugin that lets -k choose any one check, and gives the command that does so."""

    def __init__(self, repeat: Repeat, keyword: str | None) -> None:
        """`keyword` is this run's own -k."""
        self._repeat = repeat
        self._keyword = keyword
        self._namesakes: dict[str, set[str]] = defaultdict(set)
        """For each check's name, the files and classes that have a check of that name."""
        self._first_checks: dict[str, pytest.Item] = {}

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if case := case_of(item):
            item.extra_keyword_matches |= {check_keyword(item.name, case.id), _exactly(_place(item))}
            self._namesakes[item.name].add(_place(item))

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if case := case_of(item):
                self._first_checks.setdefault(case.id, item)

    def alone(self, item: pytest.Item, case: Case) -> str:
        """The command that runs this check and no other."""
        keyword = check_keyword(item.name, case.id)
        if len(self._namesakes[item.name]) > 1:
            keyword += f" and {_exactly(_place(item))}"
        return self._repeat(case, keyword)

    def with_earlier(self, item: pytest.Item, case: Case) -> str:
        """For a check whose outcome may owe something to those before it: the command that runs them too."""
        if self._first_checks[case.id] is item:
            return self.alone(item, case)
        return self._repeat(case, self._keyword)


def _place(item: pytest.Item) -> str:
    """The file that holds a test, with its class if it has one."""
    return item.nodeid.removesuffix(f"::{item.name}")
