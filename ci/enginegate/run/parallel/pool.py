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

from enginegate.launch.process.ending import GRACE_SECONDS, terminate_then_kill, wait_until
from enginegate.launch.process.signals import STOP_SIGNALS
from enginegate.launch.process.tree import leaked_processes
from enginegate.run.parallel.lane import Done, Finished, Order, Said, Started, Vacate
from enginegate.run.recording import ResultSink

_STOP_SECONDS = 5.0
"""How long a lane gets to exit before it is killed."""
_POLL_SECONDS = 0.5


@dataclass
class Lane:
    """The controller's record of one lane: a fork of itself that runs one case at a time."""

    number: int
    pid: int = 0
    """0 until it is given an order."""
    link: Connection | None = None
    order: Order | None = None
    """What it is busy with."""
    warm: bool = False
    """It may have workers."""
    checks: list[str] = field(default_factory=list)
    """Those that it has started."""
    crash_message: str = ""
    """The traceback that it sent before it exited, if any."""

    def exited(self) -> "os.waitid_result | None":
        """Its exit status, or None while it runs. Leaves it unreaped, so that its pid cannot become another's."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def ending(self) -> str:
        """Wait for it to exit, and say how it did."""
        status = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert status is not None
        if status.si_code == os.CLD_EXITED:
            return self.crash_message or f"it exited with status {status.si_status}"
        return signal.strsignal(status.si_status) or f"signal {status.si_status}"

    def leftovers(self) -> list[psutil.Process]:
        """What its tests started and have not ended. Ask once its workers are gone."""
        return leaked_processes(None, psutil.Process(self.pid).children())


class LanePool:
    """Forks lanes as they are needed, gives them orders, hears their answers, and ends them with its block."""

    def __init__(self, count: int, program: Callable[[Connection, int], None], sink: ResultSink) -> None:
        """Each lane runs `program` with its link and its number."""
        self._lanes = [Lane(number) for number in range(1, count + 1)]
        self._program = program
        self._sink = sink

    def __enter__(self) -> "LanePool":
        return self

    def __exit__(self, *_: Any) -> None:
        busy = [lane for lane in self.started() if lane.order]
        children = [child for lane in busy for child in psutil.Process(lane.pid).children()]
        deadline = time.monotonic() + _STOP_SECONDS
        had_to_kill = self._end_busy_lanes(busy)
        for lane in self.started():
            self.dismiss(lane, max(0, deadline - time.monotonic()))
        # The reapers of a lane that had to be killed are still ending its workers.
        psutil.wait_procs(children, timeout=GRACE_SECONDS if had_to_kill else 0)

    def started(self) -> list[Lane]:
        return [lane for lane in self._lanes if lane.pid]

    def idle(self) -> list[Lane]:
        return [lane for lane in self._lanes if not lane.order]

    def order(self, lane: Lane, order: Order) -> None:
        """Send a lane an order, and fork it first if need be."""
        if not lane.pid:
            self._fork(lane)
        assert lane.link
        lane.order = order
        lane.warm = not isinstance(order, Vacate)
        with contextlib.suppress(OSError):  # its death is noticed when its answer is due
            lane.link.send(order)

    def next_answer(self) -> tuple[Lane, Done | None]:
        """Wait until a lane has done its order, or has died, which gives None. Passes on all else that lanes say."""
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
        """End a lane by closing its link, and kill it after `patience` seconds. A later order starts it afresh."""
        assert lane.link
        lane.link.close()
        wait_until(lambda: bool(lane.exited()), patience, lambda: time.sleep(0.01))
        os.kill(lane.pid, signal.SIGKILL)
        os.waitpid(lane.pid, 0)
        self._lanes[lane.number - 1] = Lane(lane.number)

    def _end_busy_lanes(self, busy: list[Lane]) -> bool:
        """Returns whether one had to be killed. They stay unreaped until `dismiss`, so their pids stay theirs."""

        def running() -> list[Lane]:
            return [lane for lane in busy if not lane.exited()]

        def send(number: int) -> None:
            for lane in running():
                os.kill(lane.pid, number)

        def listen() -> None:
            # A check may have finished just now.
            for lane in self._readable(running(), 0.05):
                with contextlib.suppress(EOFError, OSError):
                    self._hear(lane)

        def wait_for_all(seconds: float) -> bool:
            return wait_until(lambda: not running(), seconds, listen)

        return terminate_then_kill(send, wait_for_all, grace=_STOP_SECONDS, after_kill=0)

    def _readable(self, lanes: list[Lane], timeout: float) -> list[Lane]:
        ready = wait([lane.link for lane in lanes if lane.link], timeout)
        return [lane for lane in lanes if lane.link in ready]

    def _hear(self, lane: Lane) -> Done | None:
        """Take one message: the answer to an order, a crash's traceback, or news for the result sink."""
        assert lane.link
        message = lane.link.recv()
        match message:
            case Done():
                return message
            case str():
                lane.crash_message = message
            case Started(check, at):
                lane.checks.append(check)
                self._sink.start(check, at)
            case Finished(check, result, bad_input):
                self._sink.finish(check, result, bad_input)
            case Said(text, style):
                self._sink.say(text, style)
        return None

    def _fork(self, lane: Lane) -> None:
        ours, theirs = Pipe()
        old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # the controller's handlers are not a lane's
        try:
            with warnings.catch_warnings():
                # Our other threads draw the progress bar and watch the clock, and a lane touches neither.
                warnings.simplefilter("ignore", DeprecationWarning)
                lane.pid = os.fork()
            lane.link = ours
            if not lane.pid:
                self._run_in_fork(lane, theirs)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)
        theirs.close()

    def _run_in_fork(self, lane: Lane, link: Connection) -> NoReturn:
        try:
            for other in self._lanes:
                if other.link:
                    other.link.close()
            self._program(link, lane.number)
        except BaseException:
            link.send(traceback.format_exc(limit=-3))
        finally:
            os._exit(0)
