"""Sends an engine the requests that once killed it, and searches for the fewest of them that still do."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from enginegate.contract import WITHHELD, Request
from enginegate.errors import CheckFailed, Unsupported
from enginegate.harness.context import CaseContext
from enginegate.harness.engine import EngineHandle
from enginegate.harness.in_flight import InFlight
from enginegate.harness.session import Session
from enginegate.plan.case import Case
from enginegate.plan.records import parse
from enginegate.plan.settings import Settings

ROUNDS = 3
"""Which requests share a step depends on when each arrives, so an engine that survives is sent them again."""

Numbers = tuple[int, ...]
"""Some of the saved requests, counting from 1."""


def replay(context: CaseContext, in_flight: InFlight) -> None:
    """Raises CheckFailed if the engine dies. Its answers are not judged."""
    settings = parse(Settings, dict(context.case.settings) | in_flight.variant)
    engine = EngineHandle(context, settings, in_flight.weights_only, extras=frozenset(in_flight.extras))
    requests = [_with_local_adapter(context, request) for request in in_flight.requests]
    for _ in range(ROUNDS):
        for completion in engine.generate(requests):
            if completion.error and completion.error.startswith(WITHHELD):
                raise Unsupported(f"{completion.error}. Only a server that a suite starts is sent that.")


def _with_local_adapter(context: CaseContext, request: Request) -> Request:
    """The saved path is another machine's, and a downloaded report must not choose what is loaded."""
    if request.adapter is None:
        return request
    for adapter in context.artifacts.adapters:
        if adapter.name == request.adapter.name:
            return replace(request, adapter=adapter)
    raise Unsupported(f"a saved request has the adapter {request.adapter.name}, which is none of this case's")


class Replayer:
    """An engine that is sent one selection of the saved requests after another, and is started again when it dies."""

    def __init__(self, session: Session, case: Case, in_flight: InFlight, say: Callable[[str], None]) -> None:
        self._session = session
        self._case = case
        self._in_flight = in_flight
        self._say = say
        self._survivor: CaseContext | None = None

    def dies_of(self, numbers: Numbers) -> bool:
        """A start is slow, so a survivor is used again. Its death may owe something to the past, and is confirmed."""
        was_used = self._survivor is not None
        died = self._send(numbers)
        if died and was_used:
            died = self._send(numbers)
        self._say(f"{'dies' if died else 'survives':9}requests {', '.join(map(str, numbers))}")
        return died

    def _send(self, numbers: Numbers) -> bool:
        context = self._survivor or CaseContext(self._session, self._case)
        self._survivor = None
        try:
            replay(context, self._in_flight.only(numbers))
        except CheckFailed:
            if context.check.in_flight is None:  # it never came to the requests
                raise
            return True
        self._survivor = context
        return False


def fewest(numbers: Numbers, kills: Callable[[Numbers], bool]) -> Numbers:
    """Delta debugging: keep a part that is enough, else drop a part that is not needed, else cut into smaller parts.

    No single request of the result can be dropped.
    """
    harmless: set[Numbers] = set()
    parts = 2
    while len(numbers) > 1:
        for candidate in _selections(numbers, parts):
            if candidate not in harmless and kills(candidate):
                numbers = candidate
                parts = 2
                break
            harmless.add(candidate)
        else:
            if parts >= len(numbers):
                break
            parts = min(2 * parts, len(numbers))
    return numbers


def _selections(numbers: Numbers, parts: int) -> Sequence[Numbers]:
    """Each part alone, and then all but each part."""
    edges = [len(numbers) * part // parts for part in range(parts + 1)]
    spans = list(itertools.pairwise(edges))
    return [numbers[start:end] for start, end in spans] + [numbers[:start] + numbers[end:] for start, end in spans]
