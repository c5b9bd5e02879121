"""The program of a lane, in the forked process, and the messages that it exchanges with the controller."""

import contextlib
import ctypes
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
from enginegate.launch.leases import Leases
from enginegate.plan.placement import Placement
from enginegate.report.results import Result
from enginegate.run.plugin import GatePlugin, case_of
from enginegate.run.recording import ResultsPlugin


@dataclass(frozen=True)
class RunCase:
    case: str
    placement: Placement
    build_failure: str | None


@dataclass(frozen=True)
class Prepare:
    """Do what a waiting case needs that takes no GPU."""

    case: str


@dataclass(frozen=True)
class Vacate:
    """End the workers."""


@dataclass(frozen=True)
class Done:
    build_failure: str | None = None


Order = RunCase | Prepare | Vacate


STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class Relay:
    """Stands in for the scribe, since only the controller writes the journal and the terminal."""

    def __init__(self, link: Connection, number: int) -> None:
        self._link, self._number, self._sending = link, number, threading.Lock()

    def start(self, check: str, at: float) -> None:
        self.send(("start", check, at))

    def finish(self, check: str, result: Result, bad_input: bool) -> None:
        self.send(("finish", check, replace(result, facts=result.facts | {"lane": self._number}), bad_input))

    def say(self, text: str, style: str = "") -> None:
        self.send(("say", text, style))

    def send(self, message: object) -> None:
        with self._sending:
            self._link.send(message)


def serve(
    link: Connection,
    number: int,
    cores: int,
    gates: GatePlugin,
    recorder: ResultsPlugin,
    checks: Mapping[str, Sequence[pytest.Item]],
) -> None:
    """Obey orders until the link closes. Starts with `STOPS` blocked."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that what its tests leave is blamed on them
    recorder.scribe = relay = Relay(link, number)
    gates.session = replace(
        gates.session,
        store=Store(gates.session.store.root, lambda text: relay.say(text, "dim")),
        say=lambda text: relay.say(text, "yellow"),
        leases=Leases(),  # the controller's must outlast this session
        cores=cores,
    )
    for stop in STOPS:
        if stop == signal.SIGTERM or signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, _interrupt)
    with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError), contextlib.ExitStack() as fixtures:
        # pytest has no public way to tear down what an interrupted test had set up.
        (first, *_), *_ = checks.values()
        fixtures.callback(first.session._setupstate.teardown_exact, None)
        with gates.session:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
            while True:
                relay.send(_obey(link.recv(), gates, checks))


def _obey(order: Order, gates: GatePlugin, checks: Mapping[str, Sequence[pytest.Item]]) -> Done:
    session = gates.session
    if isinstance(order, RunCase):
        session.assigned, items = order.placement, checks[order.case]
        gates.build_failure = order.build_failure
        for item, following in zip(items, [*items[1:], None], strict=True):
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
    elif isinstance(order, Prepare):
        case = case_of(checks[order.case][0])
        assert case is not None
        try:
            Artifacts(session, case, Placement()).prepare()
        except CheckFailed as error:
            return Done(str(error))
        except GateError:
            pass  # no fault of the engine's, and the case meets it again in its turn
    else:
        session.pool.close()
    return Done()


def _interrupt(*_: Any) -> None:
    """Ctrl-C reaches a lane twice: from the terminal, and from the controller."""
    for stop in STOPS:
        signal.signal(stop, lambda *_: None)
    raise KeyboardInterrupt
