"""The program of a lane, in the forked process, and the messages that it exchanges with the controller."""

import contextlib
import signal
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any

import pytest

from enginegate.artifacts.store import Store
from enginegate.errors import CheckFailed, GateError
from enginegate.harness.artifacts import Artifacts
from enginegate.launch.blame import OurLimit
from enginegate.launch.leases import Leases
from enginegate.launch.process.parent import adopt_orphans, die_with_parent
from enginegate.launch.process.signals import STOP_SIGNALS, handle_stop_signals, swallow_signals
from enginegate.plan.placement import Placement
from enginegate.report.results import Result
from enginegate.run.plugin import FixturePlugin, case_of
from enginegate.run.recording import ResultsPlugin


@dataclass(frozen=True)
class RunCase:
    """Run the checks of a case on these GPUs."""

    case: str
    placement: Placement
    build_failure: GateError | None
    """Why its build failed, if another lane has tried that already."""


@dataclass(frozen=True)
class Prepare:
    """Do what a waiting case needs that takes no GPU."""

    case: str


@dataclass(frozen=True)
class Vacate:
    """End the workers."""


Order = RunCase | Prepare | Vacate
"""What the controller asks of a lane. The lane answers with any of the records below, and last with `Done`."""


@dataclass(frozen=True)
class Started:
    """A check has begun."""

    check: str
    at: float


@dataclass(frozen=True)
class Finished:
    """A check has its result."""

    check: str
    result: Result
    bad_input: bool


@dataclass(frozen=True)
class Said:
    """A line for the terminal."""

    text: str
    style: str


@dataclass(frozen=True)
class Done:
    """The order has been carried out."""

    build_failure: GateError | None = None


class Relay:
    """Stands in for the result sink, since only the controller writes the journal and the terminal."""

    def __init__(self, link: Connection, number: int) -> None:
        self._link = link
        self._number = number
        self._sending = threading.Lock()

    def start(self, check: str, at: float) -> None:
        self.send(Started(check, at))

    def finish(self, check: str, result: Result, bad_input: bool) -> None:
        self.send(Finished(check, replace(result, facts=result.facts | {"lane": self._number}), bad_input))

    def send(self, message: Started | Finished | Said | Done) -> None:
        with self._sending:
            self._link.send(message)


def serve(
    link: Connection,
    number: int,
    cores: int,
    fixtures: FixturePlugin,
    results: ResultsPlugin,
    checks: Mapping[str, Sequence[pytest.Item]],
) -> None:
    """Obey orders until the link closes. Starts with the stop signals blocked."""
    die_with_parent()
    adopt_orphans()  # so that what its tests leave is blamed on them
    relay = Relay(link, number)
    results.listener = relay
    fixtures.session = replace(
        fixtures.session,
        store=Store(fixtures.session.store.root, lambda text: relay.send(Said(text, "dim"))),
        say=lambda text: relay.send(Said(text, "yellow")),
        leases=Leases(),  # the controller's must outlast this session
        cores=cores,
    )
    handle_stop_signals(_interrupt)
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError), contextlib.ExitStack() as teardown:
        # pytest has no public way to tear down what an interrupted test had set up.
        any_item = next(iter(checks.values()))[0]
        teardown.callback(any_item.session._setupstate.teardown_exact, None)
        with fixtures.session:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            while True:
                relay.send(_obey(link.recv(), fixtures, checks))


def _obey(order: Order, fixtures: FixturePlugin, checks: Mapping[str, Sequence[pytest.Item]]) -> Done:
    session = fixtures.session
    if isinstance(order, RunCase):
        session.assigned = order.placement
        fixtures.build_failure = order.build_failure
        items = checks[order.case]
        for item, following in zip(items, [*items[1:], None], strict=True):
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
    elif isinstance(order, Prepare):
        case = case_of(checks[order.case][0])
        assert case is not None
        try:
            Artifacts(session, case, Placement()).prepare()
        except (CheckFailed, OurLimit) as error:
            return Done(error)
        except GateError:
            pass  # it may be gone by the case's turn, which otherwise meets it again
    else:
        session.loader.release_all()
    return Done()


def _interrupt(*_: Any) -> None:
    """Stop, but only once. Ctrl-C reaches a lane twice: from the terminal, and from the controller."""
    swallow_signals(STOP_SIGNALS)
    raise KeyboardInterrupt
