"""The controller's end of the lanes: their processes, and a socket to each."""

import contextlib
import os
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import psutil

from enginegate.launch.process.reaper import GRACE_SECONDS
from enginegate.launch.process.tree import strays
from enginegate.run.parallel.lane import STOPS, Done, Order, Vacate
from enginegate.run.recording import ResultSink

_STOP_SECONDS = 5.0
_POLL_SECONDS = 0.5


@dataclass
class Lane:
    number: int
    pid: int = 0
    """0 until it is given an order."""
    link: Connection | None = None
    order: Order | None = None
    warm: bool = False
    """It may have workers."""
    checks: list[str] = field(default_factory=list)
    """Those that it has started."""
    last_words: str = ""

    def exited(self) -> "os.waitid_result | None":
        """Leaves it unreaped, so that its id cannot become another process's."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def ending(self) -> str:
        status = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert status is not None
        if status.si_code == os.CLD_EXITED:
            return self.last_words or f"it exited with status {status.si_status}"
        return signal.strsignal(status.si_status) or f"signal {status.si_status}"

    def leftovers(self) -> list[psutil.Process]:
        """What its tests started and have not ended. Ask once its workers are gone."""
        return strays(None, psutil.Process(self.pid).children())


class LanePool:
    def __init__(self, count: int, program: Callable[[Connection, int], None], scribe: ResultSink) -> None:
        self._lanes = [Lane(number) for number in range(1, count + 1)]
        self._program, self._scribe = program, scribe

    def __enter__(self) -> "LanePool":
        return self

    def __exit__(self, *_: Any) -> None:
        busy = [lane for lane in self.started() if lane.order]
        children = [child for lane in busy for child in psutil.Process(lane.pid).children()]
        for lane in busy:
            os.kill(lane.pid, signal.SIGTERM)
        deadline = time.monotonic() + _STOP_SECONDS
        # A check may have finished just now.
        while (busy := [lane for lane in busy if not lane.exited()]) and time.monotonic() < deadline:
            for lane in self._readable(busy, 0.05):
                with contextlib.suppress(EOFError, OSError):
                    self._hear(lane)
        for lane in self.started():
            self.dismiss(lane, max(0, deadline - time.monotonic()))
        # The keepers of a lane that had to be killed are still ending its workers.
        psutil.wait_procs(children, timeout=GRACE_SECONDS if busy else 0)

    def started(self) -> list[Lane]:
        return [lane for lane in self._lanes if lane.pid]

    def idle(self) -> list[Lane]:
        return [lane for lane in self._lanes if not lane.order]

    def order(self, lane: Lane, order: Order) -> None:
        if not lane.pid:
            self._fork(lane)
        assert lane.link
        lane.order, lane.warm = order, not isinstance(order, Vacate)
        with contextlib.suppress(OSError):  # its death is noticed when its answer is due
            lane.link.send(order)

    def next_answer(self) -> tuple[Lane, Done | None]:
        """Passes on all else that the lanes say. None stands for a lane's death."""
        while True:
            ready = self._readable(self.started(), _POLL_SECONDS)
            for lane in ready:
                try:
                    if answer := self._hear(lane):
                        return lane, answer
                except (EOFError, OSError):
                    return lane, None
            for lane in self.started():
                # A process that a test forked would keep the socket open.
                if lane.exited() and not self._readable([lane], 0):
                    return lane, None

    def dismiss(self, lane: Lane, patience: float = _STOP_SECONDS) -> None:
        """A later order starts it afresh."""
        assert lane.link
        lane.link.close()
        deadline = time.monotonic() + patience
        while not lane.exited() and time.monotonic() < deadline:
            time.sleep(0.01)
        os.kill(lane.pid, signal.SIGKILL)
        os.waitpid(lane.pid, 0)
        self._lanes[lane.number - 1] = Lane(lane.number)

    def _readable(self, lanes: list[Lane], timeout: float) -> list[Lane]:
        ready = wait([lane.link for lane in lanes if lane.link], timeout)
        return [lane for lane in lanes if lane.link in ready]

    def _hear(self, lane: Lane) -> Done | None:
        assert lane.link
        match message := lane.link.recv():
            case Done():
                return message
            case str():
                lane.last_words = message
            case (method, *arguments):
                lane.checks += arguments[:1] if method == "start" else []
                getattr(self._scribe, method)(*arguments)
        return None

    def _fork(self, lane: Lane) -> None:
        ours, theirs = Pipe()
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)  # the controller's handlers are not a lane's
        try:
            with warnings.catch_warnings():
                # Our other threads draw the progress bar and watch the clock, and a lane touches neither.
                warnings.simplefilter("ignore", DeprecationWarning)
                lane.pid, lane.link = os.fork(), ours
            if not lane.pid:
                self._become(lane, theirs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        theirs.close()

    def _become(self, lane: Lane, link: Connection) -> NoReturn:
        try:
            for other in self._lanes:
                if other.link:
                    other.link.close()
            self._program(link, lane.number)
        except BaseException:
            link.send(traceback.format_exc(limit=-3))
        finally:
            os._exit(0)
